"""The smallest and largest problems, and inputs that saturate the outputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_expit, log_softmax
from sklearn import neural_network

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def logits(model, X):
    (hidden, last), (hidden_bias, last_bias) = model.coefs_, model.intercepts_
    return np.maximum(X @ hidden + hidden_bias, 0) @ last + last_bias


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize(("rows", "features"), [(1, 3), (60, 1), (1, 1)])
def test_one_row_or_one_feature(regressor, toy, distance, rows, features, solver):
    X, y = toy.X[:rows, :features], toy.y[:rows]
    options = {"hidden_layer_sizes": (4,), "batch_size": "auto", "max_iter": 3, "solver": solver}
    ours = regressor(**options).fit(X, y)
    theirs = neural_network.MLPRegressor(random_state=0, **options).fit(X, y)
    assert distance(ours, theirs) < 1e-10
    assert_allclose(ours.predict(X[:1]), theirs.predict(X[:1]), strict=True)


def test_a_thousand_classes_train_on_integer_labels(classifier, distance, loads):
    X, y = np.random.RandomState(0).standard_normal((3000, 3)), np.arange(3000) % 1000
    options = {"hidden_layer_sizes": (4,), "batch_size": 200, "max_iter": 2}
    ours = classifier(**options).fit(X, y)
    labels = loads[0].job.data[1]
    assert labels.shape == (3000, 1)
    assert labels.dtype.kind in "iu"
    theirs = neural_network.MLPClassifier(random_state=0, **options).fit(X, y)
    assert distance(ours, theirs) < 1e-10
    assert_array_equal(ours.predict(X), theirs.predict(X))


def test_an_enormous_batch_size_means_all_rows(regressor, toy, distance):
    with pytest.warns(UserWarning, match="batch_size.*clipped"):
        model = regressor(batch_size=10**30).fit(toy.X, toy.y)
    assert distance(model, regressor(batch_size=60).fit(toy.X, toy.y)) == 0


def test_many_rows_are_predicted_in_chunks(regressor, toy, loads):
    model = regressor().fit(toy.X, toy.y)
    X = np.random.RandomState(1).standard_normal((1_000_003, 3))
    assert_allclose(model.predict(X), logits(model, X)[:, 0], atol=1e-12)
    assert loads[-1].job.max_rows < len(X) / 10


def test_uint8_features_reach_the_backend_unconverted(regressor, toy, loads):
    X = np.random.RandomState(0).randint(256, size=(300, 3), dtype=np.uint8)
    regressor().fit(X[:60], toy.y).predict(X)
    assert [np.shares_memory(load.job.data[0], X) for load in loads] == [True, True]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["multiclass", "one_vs_all", "binary", "multilabel"])
def test_log_probabilities_stay_finite_where_probabilities_underflow(classifier, toy, kind, dtype):
    y = {"binary": toy.labels % 2, "multilabel": np.eye(3)[toy.labels]}.get(kind, toy.labels)
    model = classifier(loss="one_vs_all" if kind == "one_vs_all" else "log_loss")
    model.fit(toy.X.astype(dtype), y)
    X = (toy.X * 1e4).astype(dtype)
    z = logits(model, X.astype(np.float64))
    expected = {
        "multiclass": log_softmax(z, axis=1),
        "one_vs_all": log_softmax(log_expit(z), axis=1),
        "binary": log_expit(np.hstack([-z, z])),
        "multilabel": log_expit(z),
    }
    assert model.predict_proba(X).min() == 0
    assert_allclose(model.predict_log_proba(X), expected[kind], atol=1e5 * np.finfo(dtype).eps)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_one_class_has_one_column_of_probabilities(classifier, toy, solver):
    model = classifier(solver=solver).fit(toy.X, ["only"] * 60)
    assert_array_equal(model.predict_proba(toy.X), np.ones((60, 1)), strict=True)
    assert_array_equal(model.predict_log_proba(toy.X), np.zeros((60, 1)), strict=True)
    assert set(model.predict(toy.X * 1e4)) == {"only"}
