"""The same seed gives scikit-learn's weights, losses and predictions."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neural_network

import ann_accel

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

# A correct model is within 1e-14 and 4e-7. The nearest known wrong ones are at 5e-8 and 3e-5.
FLOAT64, FLOAT32 = 1e-10, 3e-6
SOLVERS = ["adam", "sgd", "lbfgs"]


def relative_error(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs)


@pytest.fixture
def pair(execution):
    """Makes our estimator and scikit-learn's, with the same arguments."""

    def make(kind="MLPClassifier", **options):
        options = {"hidden_layer_sizes": (16,), "max_iter": 10, "random_state": 0} | options
        ours = getattr(ann_accel, kind)(**options, **execution)
        return ours, getattr(neural_network, kind)(**options)

    return make


@pytest.fixture
def compare(pair, distance):
    """Fits both estimators, checks that they agree, and returns them."""

    def fit(X, y, kind="MLPClassifier", weight=None, tolerance=FLOAT64, outputs=1, **options):
        ours, theirs = (model.fit(X, y, weight) for model in pair(kind, **options))
        assert ours.n_iter_ == theirs.n_iter_
        assert distance(ours, theirs) < tolerance
        if ours.solver == "lbfgs":
            assert relative_error(ours.loss_, theirs.loss_) < tolerance
        elif outputs == 1:
            assert relative_error(ours.loss_curve_, theirs.loss_curve_) < tolerance
        return ours, theirs

    return fit


def targets(kind, digit):
    return {
        "multiclass": digit,
        "binary": digit % 2,
        "multilabel": np.column_stack([digit % 2, digit > 4, digit % 3 == 0]),
    }[kind]


def uneven_weights(n_rows):
    random = np.random.RandomState(1)
    return random.uniform(0.1, 3, n_rows) * (random.uniform(size=n_rows) > 0.1)


@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_and_activations(compare, digits, solver, activation):
    compare(*digits, solver=solver, activation=activation)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "sgd", "nesterovs_momentum": False},
        {"solver": "sgd", "momentum": 0.5},
        {"solver": "sgd", "momentum": 0.0},
        {"solver": "sgd", "learning_rate": "invscaling", "learning_rate_init": 0.1},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.1},
        {"learning_rate": "invscaling"},
        {"beta_1": 0.7, "beta_2": 0.9, "epsilon": 1e-3},
        {"learning_rate_init": 0.01},
        {"alpha": 0.0},
        {"alpha": 5.0},
        {"shuffle": False},
        {"batch_size": 1796},
        {"batch_size": 1, "max_iter": 1},
        {"hidden_layer_sizes": ()},
        {"hidden_layer_sizes": 16},
        {"hidden_layer_sizes": [17, 9, 5]},
        {"solver": "lbfgs", "alpha": 5.0},
        {"solver": "lbfgs", "max_fun": 4},
        {"solver": "lbfgs", "tol": 0.1},
    ],
    ids=str,
)
def test_each_setting(compare, digits, options):
    compare(*digits, **options)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_float32(compare, digits, solver):
    X, y = digits[0].astype(np.float32), digits[1]
    ours, theirs = compare(X, y, tolerance=FLOAT32, solver=solver, activation="tanh", alpha=1)
    assert ours.coefs_[0].dtype == theirs.coefs_[0].dtype == np.float32


def test_float32_relu_scores_alike(pair, digits):
    X, y = digits[0].astype(np.float32), digits[1]
    ours, theirs = (model.fit(X, y).score(X, y) for model in pair(learning_rate_init=0.01))
    assert ours == pytest.approx(theirs, abs=0.01)
    assert ours > 0.9


def test_a_random_state_object_is_drawn_from_alike(pair, digits, distance):
    ours, theirs = pair()
    for model in (ours, theirs):
        model.set_params(random_state=np.random.RandomState(3)).fit(*digits)
    assert distance(ours, theirs) < FLOAT64
    assert ours.random_state.uniform() == theirs.random_state.uniform()


def test_patience_ends_in_the_same_epoch(compare, digits):
    ours, _ = compare(*digits, tol=10.0, n_iter_no_change=3)
    assert ours.n_iter_ == 5


def test_adaptive_schedule_cuts_until_the_rate_is_spent(compare, digits):
    schedule = {"solver": "sgd", "learning_rate": "adaptive", "n_iter_no_change": 1}
    ours, _ = compare(*digits, tol=10.0, max_iter=100, **schedule)
    assert ours.n_iter_ == 13


@pytest.mark.parametrize("solver", SOLVERS)
def test_sample_weights(compare, digits, solver):
    compare(*digits, weight=uneven_weights(1797), solver=solver, alpha=1.0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_sparse_features(compare, digits, solver):
    X = scipy.sparse.csr_matrix(digits[0])
    ours, theirs = compare(X, digits[1], solver=solver)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), rtol=1e-8)


@pytest.mark.parametrize("kind", ["multiclass", "binary", "multilabel"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_kinds_of_label_and_their_predictions(compare, digits, solver, kind):
    X, y = digits[0], targets(kind, digits[1])
    ours, theirs = compare(X, y, solver=solver)
    assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), rtol=1e-8, strict=True)
    assert_allclose(ours.predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-8)
    assert ours.score(X, y) == theirs.score(X, y)


@pytest.mark.parametrize("kind", ["multiclass", "binary"])
def test_reported_log_loss_is_capped_alike(compare, digits, kind):
    X, y = digits[0] * 1e4, targets(kind, digits[1])
    compare(X, y, max_iter=1, learning_rate_init=1e-9, tolerance=1e-3)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_regression(compare, digits, solver, loss):
    X, y = digits[0], digits[1] / 2
    ours, theirs = compare(X, y, "MLPRegressor", solver=solver, loss=loss)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-8, strict=True)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_weighted_regression(compare, digits, loss):
    compare(digits[0], digits[1] / 2, "MLPRegressor", uneven_weights(1797), loss=loss)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_three_targets_take_the_same_steps_and_report_the_summed_loss(compare, digits, solver):
    X, y = digits[0], np.column_stack([digits[1] / 9, digits[1] % 2, digits[1] % 3])
    ours, theirs = compare(X, y, "MLPRegressor", outputs=3, solver=solver, alpha=0.0)
    assert relative_error(ours.loss_curve_, 3 * np.array(theirs.loss_curve_)) < FLOAT64
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-8, strict=True)
    compare(X, y, "MLPRegressor", outputs=3, solver=solver, alpha=1.0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["binary", "multilabel", "regression"])
def test_early_stopping(compare, digits, kind, weighted):
    X, digit = digits
    problem = (digit / 9, "MLPRegressor") if kind == "regression" else (targets(kind, digit),)
    stopping = {"early_stopping": True, "validation_fraction": 0.2, "n_iter_no_change": 2}
    weight = uneven_weights(len(X)) if weighted else None
    options = {"learning_rate_init": 0.01, "tol": 0.02, "max_iter": 50}
    ours, theirs = compare(X, *problem, weight=weight, **stopping, **options)
    assert ours.n_iter_ < 50
    assert_allclose(ours.validation_scores_, theirs.validation_scores_, atol=FLOAT64)
    assert ours.best_validation_score_ == pytest.approx(theirs.best_validation_score_)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
def test_batches_that_run_as_microbatches(compare, digits, solver, weighted):
    X, y = np.tile(digits[0], (4, 1)), np.tile(digits[1], 4)
    weight = uneven_weights(len(y)) if weighted else None
    compare(X, y, weight=weight, solver=solver, batch_size=4500, alpha=1.0)


@pytest.mark.parametrize("options", [{}, {"solver": "sgd", "learning_rate": "invscaling"}], ids=str)
def test_partial_fit_without_shuffling(pair, digits, distance, options):
    ours, theirs = pair(shuffle=False, **options)
    for rows in np.array_split(np.arange(1797), 4):
        for model in (ours, theirs):
            model.partial_fit(digits[0][rows], digits[1][rows], classes=np.arange(10))
    assert distance(ours, theirs) < FLOAT64
    assert relative_error(ours.loss_curve_, theirs.loss_curve_) < FLOAT64
    assert (ours.t_, ours.n_iter_) == (theirs.t_, theirs.n_iter_)


@pytest.mark.parametrize(
    "options",
    [
        {"max_iter": 3},
        {"tol": 10.0},
        {"tol": 10.0, "early_stopping": True},
        {"tol": 10.0, "solver": "sgd", "learning_rate": "adaptive", "max_iter": 100},
        {"verbose": False},
    ],
    ids=str,
)
def test_verbose_lines(pair, digits, capsys, options):
    printed = []
    for model in pair(**{"verbose": True, "n_iter_no_change": 1} | options):
        model.fit(digits[0], digits[1] % 2)
        printed.append(capsys.readouterr().out.splitlines())
    assert printed[0] == printed[1]


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize(("rows", "features"), [(1, 3), (60, 1), (1, 1)])
def test_one_row_or_one_feature(regressor, toy, distance, rows, features, solver):
    X, y = toy.X[:rows, :features], toy.y[:rows]
    options = {"hidden_layer_sizes": (4,), "batch_size": "auto", "max_iter": 3, "solver": solver}
    ours = regressor(**options).fit(X, y)
    theirs = neural_network.MLPRegressor(random_state=0, **options).fit(X, y)
    assert distance(ours, theirs) < 1e-10
    assert_allclose(ours.predict(X[:1]), theirs.predict(X[:1]), strict=True)
