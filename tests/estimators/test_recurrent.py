import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV

from ann_accel import RNNClassifier, RNNRegressor, check_gradients
from ann_accel.backends.sequences import Packed
from ann_accel.training import step_sizes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

random = np.random.default_rng(0)
X = [random.normal(size=(length, 2)) for length in random.integers(1, 7, 30)]
SUMS = [x[:, 0].cumsum() for x in X]
TARGETS = {
    (RNNRegressor, "sequence"): np.array([[s[-1], s[0]] for s in SUMS]),
    (RNNRegressor, "step"): SUMS,
    (RNNClassifier, "sequence"): np.array([np.digitize(s[-1], [-1, 1]) for s in SUMS]),
    (RNNClassifier, "step"): [np.where(s > 0, "up", "down") for s in SUMS],
}
TOTALS = np.array([s[-1] for s in SUMS])
TINY = {"hidden_layer_sizes": (4, 3), "batch_size": 8, "max_iter": 2, "random_state": 0}

each_task = pytest.mark.parametrize(("kind", "per"), TARGETS)
each_feedback = pytest.mark.parametrize("feedback", ["hidden", "output"])


def flat(model):
    return np.concatenate(
        [a.ravel() for a in model.coefs_ + model.intercepts_ + model.recurrent_coefs_]
    )


def by_hand(model, x):
    """Return one sequence's outputs and first hidden layer, one step at a time."""
    output = {
        "identity": lambda z: z,
        "logistic": scipy.special.expit,
        "softmax": scipy.special.softmax,
    }[model.out_activation_]
    contexts, outputs, first = [np.zeros(len(u)) for u in model.recurrent_coefs_], [], []
    for a in x:
        states = []
        for j, u in enumerate(model.recurrent_coefs_):
            states.append(
                a := np.tanh(a @ model.coefs_[j] + model.intercepts_[j] + contexts[j] @ u)
            )
        outputs.append(output(a @ model.coefs_[-1] + model.intercepts_[-1]))
        contexts = states if model.feedback == "hidden" else [outputs[-1]] * len(states)
        first.append(states[0])
    return np.array(outputs), np.array(first)


@each_task
@each_feedback
def test_predictions_follow_the_recurrence(execution, kind, per, feedback):
    model = kind(**TINY, feedback=feedback, **execution).fit(X, TARGETS[kind, per])
    outputs = model.predict_proba(X) if kind is RNNClassifier else model.predict(X)
    assert model.target_per_ == per
    for x, actual, hidden in zip(X, outputs, model.hidden_activations(X, 0), strict=True):
        expected, states = by_hand(model, x)
        if per == "step":
            assert_allclose(actual.reshape(len(x), -1)[:, -1], expected[:, -1], atol=1e-12)
        else:
            assert_allclose(actual, expected[-1], atol=1e-12)
        assert_allclose(hidden, states if per == "step" else states[-1], atol=1e-12)


@each_task
@each_feedback
def test_gradients(execution, kind, per, feedback):
    options = {"feedback": feedback, "dropout": 0.3, "standardize": True, "alpha": 0.5}
    model = kind(**TINY, **options, **execution).fit(X, y := TARGETS[kind, per])
    result = check_gradients(model, X[:6], y[:6], sample_weight=np.arange(6), max_parameters=4)
    assert result.relative_error < 1e-8
    assert len(result.layer_errors) == 3


@pytest.mark.parametrize(("activation", "loss"), [("relu", "poisson"), ("gelu", "huber")])
def test_gradients_through_other_outputs(activation, loss):
    y = [abs(s) for s in SUMS]
    model = RNNRegressor(3, activation, loss=loss, feedback="output", max_iter=1, random_state=0)
    assert check_gradients(model.fit(X, y), X[:5], y[:5]).relative_error < 1e-8


@each_task
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_every_execution_trains_the_same_model(execution, kind, per, solver):
    options = TINY | {"solver": solver, "dropout": 0.2 * (solver == "adam"), "clip_norm": 0.1}
    ours, reference = (kind(**options, **e).fit(X, TARGETS[kind, per]) for e in (execution, {}))
    assert_allclose(flat(ours), flat(reference), atol=1e-10)


def test_a_sequences_neighbours_never_change_its_result(execution):
    model = RNNRegressor(**TINY, **execution).fit(X, SUMS)
    together = model.predict([np.full((50, 2), 1e6), *X[:5]])[1:]
    for x, expected in zip(X[:5], together, strict=True):
        assert_allclose(model.predict(x[None])[0], expected, atol=1e-14)


def test_the_loss_is_a_mean_over_real_steps(execution):
    options = {"batch_size": 30, "max_iter": 1, "alpha": 0, "learning_rate_init": 1e-30}
    model = RNNRegressor(**TINY | options, **execution).fit(X, SUMS)
    errors = np.concatenate(model.predict(X)) - np.concatenate(SUMS)
    assert_allclose(model.loss_, np.mean(errors**2) / 2)


def test_long_batches_run_as_microbatches(execution, monkeypatch, loads):
    whole = RNNRegressor(**TINY, **execution).fit(X, SUMS)
    monkeypatch.setattr(step_sizes, "FEWEST_STEP_ROWS", 15)
    monkeypatch.setattr(
        step_sizes, "LIMITS", dict.fromkeys(step_sizes.LIMITS, step_sizes.Limits(10**9, 1, 99))
    )
    assert_allclose(flat(RNNRegressor(**TINY, **execution).fit(X, SUMS)), flat(whole), atol=1e-12)
    assert loads[-1].job.max_rows == 2


def test_clipping_bounds_the_step(execution):
    options = {"solver": "sgd", "momentum": 0, "learning_rate_init": 1, "batch_size": 30}
    start, clipped, free = (
        flat(RNNRegressor(**TINY | options | extra, **execution).partial_fit(X, 100 * TOTALS))
        for extra in ({"learning_rate_init": 1e-30}, {"clip_norm": 0.5}, {"clip_norm": None})
    )
    assert_allclose(
        clipped - start, 0.5 * (free - start) / np.linalg.norm(free - start), atol=1e-12
    )


@each_feedback
def test_it_learns_what_only_memory_can(feedback):
    x = random.choice([-1.0, 1.0], (200, 8, 1))
    model = RNNRegressor(8, feedback=feedback, learning_rate_init=0.01, max_iter=60, random_state=0)
    y = x[..., 0].cumsum(axis=1)
    assert model.set_params(standardize=True, target_per="step").fit(x, y).score(x, y) > 0.9
    assert model.predict(x).shape == y.shape


FORMS = {
    "nested lists": lambda X: [x.tolist() for x in X],
    "objects": lambda X: np.array(X, dtype=object),
    "series": pd.Series,
    "pandas": lambda X: [pd.DataFrame(x, columns=["a", "b"]).astype("Float64") for x in X],
    "polars": lambda X: tuple(pl.DataFrame(x, schema=["a", "b"], orient="row") for x in X),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_model(form):
    ours = RNNRegressor(**TINY).fit(FORMS[form](X), [s.tolist() for s in SUMS])
    assert_array_equal(flat(ours), flat(RNNRegressor(**TINY).fit(X, SUMS)))
    assert hasattr(ours, "feature_names_in_") == (form in ("pandas", "polars"))


def test_a_block_equals_a_list_and_a_square_target_can_be_either():
    x, y = random.normal(size=(20, 3, 2)).astype(np.float32), random.normal(size=(20, 3))
    block, listed = (RNNRegressor(**TINY, target_per="step") for _ in range(2))
    block.fit(x, y)
    listed.fit(list(x), list(y))
    assert_array_equal(block.predict(x), listed.predict(list(x)))
    assert (block.n_outputs_, block.predict(x).dtype) == (1, np.float32)
    assert RNNRegressor(**TINY, target_per="sequence").fit(x, y).n_outputs_ == 3
    assert RNNRegressor(**TINY).fit(x, x).predict(x).shape == x.shape


BLOCK = np.random.default_rng(1).normal(size=(20, 4, 2))
SQUARE = BLOCK[:, :, 0]


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("x", [BLOCK, list(BLOCK)], ids=["block", "list"])
@pytest.mark.parametrize("y", [SQUARE, list(SQUARE), SQUARE.tolist(), pd.DataFrame(SQUARE)])
def test_a_target_that_fits_both_readings_is_read_by_step_with_one_warning(method, x, y):
    model = RNNRegressor(**TINY, n_ensemble=2)
    with pytest.warns(UserWarning, match='4 columns.*target_per="sequence"') as caught:
        getattr(model, method)(x, y)
    assert [each.filename for each in caught if "ambiguous" in str(each.message)] == [__file__]
    assert model.partial_fit(x, y).target_per_ == "step"


def test_labels_are_ambiguous_only_if_they_could_be_multilabel():
    with pytest.warns(UserWarning, match="ambiguous"):
        RNNClassifier(**TINY).fit(BLOCK, SQUARE > 0)
    for y in (np.digitize(SQUARE, [-0.5, 0.5]), np.where(SQUARE > 0, "up", "down")):
        assert RNNClassifier(**TINY).fit(BLOCK, y).target_per_ == "step"


@pytest.mark.parametrize(
    ("y", "weight", "per"),
    [
        (SQUARE[:, :3], None, "sequence"),
        (SQUARE[:, :, None], None, "step"),
        (list(SQUARE[:, :, None]), None, "step"),
        (SQUARE, np.ones(SQUARE.shape), "step"),
    ],
)
def test_a_target_that_fits_one_reading_needs_no_warning(y, weight, per):
    assert RNNRegressor(**TINY).fit(BLOCK, y, weight).target_per_ == per


@pytest.mark.parametrize(
    ("kind", "metric"), [(RNNRegressor, r2_score), (RNNClassifier, accuracy_score)]
)
@pytest.mark.parametrize("scorer", [False, True])
def test_scores_count_every_step(execution, kind, metric, scorer):
    y, weight = TARGETS[kind, "step"], np.arange(30.0)
    scoring = metric.__name__.removesuffix("_score") if scorer else None
    model = kind(**TINY, scoring=scoring, **execution)
    model.fit(X, y, X_val=X, y_val=y, sample_weight_val=weight)
    each = weight.repeat([len(x) for x in X])
    expected = metric(np.concatenate(y), np.concatenate(model.predict(X)), sample_weight=each)
    assert_allclose([model.score(X, y, weight), model.validation_scores_[-1]], expected)


def test_a_step_of_weight_zero_has_no_say():
    weights = [np.arange(len(s)) > 0 for s in SUMS]
    spoiled = [np.where(w, s, 99.0) for s, w in zip(SUMS, weights, strict=True)]
    a, b = (flat(RNNRegressor(**TINY).fit(X, y, weights)) for y in (SUMS, spoiled))
    assert_array_equal(a, b)


def test_a_warm_up_step_still_counts_as_an_input():
    x = random.normal(size=(20, 3, 1))
    weight = np.broadcast_to([[0], [1], [1]], x.shape)
    model = RNNRegressor(**TINY, standardize=True).fit(x, x, weight)
    assert_allclose([model.input_mean_[0], model.target_mean_[0]], [x.mean(), x[:, 1:].mean()])


def test_one_long_sequence_makes_no_work_for_the_short_ones():
    heights, bounds = [], np.cumsum([0, 1, 1, 1, 5])
    xp = Packed(np, bounds, slice(0, 4))

    def step(carried, x):
        heights.append(len(carried[0] if carried[0].base is None else carried[0].base))
        return [carried[0] + x[0]], []

    (totals,), _ = xp.scan(step, [1], [[np.ones((8, 1))]])
    assert (totals.ravel().tolist(), heights[2:]) == ([5, 1, 1, 1], [1, 1, 1])


@each_task
def test_early_stopping_and_carrying_on(execution, kind, per):
    y = TARGETS[kind, per]
    stopped = kind(**TINY, early_stopping=True, standardize=True, **execution).fit(X, y)
    assert len(stopped.validation_loss_curve_) == 2
    model = kind(**TINY | {"max_iter": 1}, warm_start=True, dropout=0.2, **execution).fit(X, y)
    model = pickle.loads(pickle.dumps(model)).partial_fit(X, y)
    assert_allclose(flat(model), flat(kind(**TINY, dropout=0.2, **execution).fit(X, y)), atol=1e-14)


def test_gaps_are_filled_or_their_sequences_dropped():
    gappy = [x.copy() for x in X]
    gappy[3][-1, 1] = np.nan
    with pytest.raises(ValueError, match=f"column 1, step {len(X[3]) - 1} of sequence 3"):
        RNNRegressor(**TINY).fit(gappy, SUMS)
    filled = RNNRegressor(**TINY, missing="mean").fit(gappy, SUMS)
    assert_allclose(filled.fill_values_, np.nanmean(np.concatenate(gappy), axis=0))
    with pytest.warns(UserWarning, match="1 of 30"):
        dropped = RNNRegressor(**TINY, missing="drop").fit(gappy, SUMS)
    assert_allclose(
        flat(dropped), flat(RNNRegressor(**TINY).fit(X[:3] + X[4:], SUMS[:3] + SUMS[4:]))
    )


def test_a_search_takes_a_list():
    search = GridSearchCV(RNNClassifier(**TINY), {"feedback": ["hidden", "output"]}, cv=2)
    assert search.fit(X, TOTALS > 0).best_estimator_.feedback in ("hidden", "output")


@pytest.mark.parametrize(
    ("inputs", "y", "message"),
    [
        (np.ones((30, 4)), TOTALS, r"X\[:, :, None\]"),
        ([], [], "3-D array"),
        (np.ones((30, 0, 2)), TOTALS, "empty"),
        ([x[:, 0] for x in X], TOTALS, "item 0"),
        ([*X[1:], np.ones((0, 2))], TOTALS, "Sequence 29 of X has no steps"),
        ([*X[1:], np.ones((2, 3))], TOTALS, "Sequence 29 of X has 3 columns"),
        ([pd.DataFrame({name: [1.0]}) for name in "ab"], [0, 1], r"\['b'\] columns"),
        (X, TOTALS[1:], r"\[30, 29\]"),
        (X, SUMS[1:], "each step of 30 sequences"),
        (X, [np.ones(9), *SUMS[1:]], "Sequence 0 has . steps, but y has 9"),
        (X, None, "y is None"),
    ],
)
def test_bad_sequences(inputs, y, message):
    with pytest.raises(ValueError, match=message):
        RNNRegressor(**TINY).fit(inputs, y)


def test_feedback_needs_a_hidden_layer():
    with pytest.raises(ValueError, match="hidden_layer_sizes"):
        RNNRegressor(()).fit(X, TOTALS)
