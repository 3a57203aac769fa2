"""What only a classifier has: its losses, class weights, probabilities and score."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_expit, log_softmax
from sklearn import neural_network
from sklearn.metrics import accuracy_score
from sklearn.utils.class_weight import compute_sample_weight

from ann_accel import MLPClassifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(700, 19))
y = X[:, :3].argmax(axis=1)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_one_vs_all_is_multilabel_training_on_one_hot_rows(classifier, toy, distance, solver):
    options = {"hidden_layer_sizes": (4,), "batch_size": 16, "max_iter": 5, "solver": solver}
    ours = classifier(loss="one_vs_all", **options).fit(toy.X, toy.labels)
    theirs = neural_network.MLPClassifier(random_state=0, **options)
    outputs = theirs.fit(toy.X, np.eye(3)[toy.labels]).predict_proba(toy.X)
    assert ours.out_activation_ == "logistic"
    assert distance(ours, theirs) < 1e-10
    assert ours.loss_ == pytest.approx(theirs.loss_, rel=1e-10)
    assert_allclose(ours.predict_proba(toy.X), outputs / outputs.sum(axis=1, keepdims=True))
    assert_array_equal(ours.predict(toy.X), outputs.argmax(axis=1))


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
def test_squared_error_takes_the_textbooks_step(classifier, toy, kind):
    X, hot = toy.X, np.eye(3)[toy.labels]
    y, Y = {
        "binary": (toy.labels == 0, hot[:, :1]),
        "multiclass": (toy.labels, hot),
        "multilabel": (1 - hot, 1 - hot),
    }[kind]
    plain = {"solver": "sgd", "momentum": 0.0, "alpha": 0.0, "batch_size": 60}
    model = classifier(loss="squared_error", hidden_layer_sizes=(), learning_rate_init=1, **plain)
    W, b = model.fit(X, y).coefs_[0].copy(), model.intercepts_[0].copy()
    p = expit(X @ W + b)
    model.partial_fit(X, y)
    assert model.loss_ == pytest.approx(((p - Y) ** 2).sum() / 120, rel=1e-12)
    assert_allclose(model.coefs_[0], W - X.T @ ((p - Y) * p * (1 - p)) / 60)


@pytest.mark.parametrize("setting", ["balanced", {"a": 5, "c": 0}])
@pytest.mark.parametrize("options", [{}, {"dropout": 0.1}, {"solver": "lbfgs"}], ids=str)
def test_class_weights_are_sample_weights(classifier, toy, distance, setting, options):
    y = np.array(list("abc"))[np.digitize(toy.y, [-4, 0])]
    ours = classifier(class_weight=setting, **options).fit(toy.X, y)
    weighted = classifier(**options).fit(toy.X, y, compute_sample_weight(setting, y))
    assert distance(ours, weighted) < 1e-12 < distance(ours, classifier(**options).fit(toy.X, y))


def test_class_and_sample_weights_multiply(classifier, toy, distance):
    weight = np.arange(60) % 4
    ours = classifier(class_weight={1: 3}).fit(toy.X, toy.labels, weight)
    assert (
        distance(ours, classifier().fit(toy.X, toy.labels, weight * (1 + 2 * (toy.labels == 1))))
        == 0
    )


def test_class_weights_that_cannot_be_known_are_refused(toy):
    with pytest.raises(ValueError, match="partial_fit"):
        MLPClassifier(class_weight="balanced").partial_fit(toy.X, toy.labels, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="one class a row"):
        MLPClassifier(class_weight="balanced").fit(toy.X, toy.X > 0)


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


def logits(model, X):
    (hidden, last), (hidden_bias, last_bias) = model.coefs_, model.intercepts_
    return np.maximum(X @ hidden + hidden_bias, 0) @ last + last_bias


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


@pytest.mark.parametrize(
    "labels", [y, y > 0, y.astype(float), np.array(list("abc"))[y], pd.Series(list("abc"))[y]]
)
def test_the_score_is_scikit_learns(labels):
    model = MLPClassifier(max_iter=3, random_state=0).fit(X, labels)
    assert model.score(X, labels) == accuracy_score(labels, model.predict(X))
    assert type(model.score(X, labels)) is float
    with pytest.raises(ValueError, match="inconsistent"):
        model.score(X, labels[:1])


def test_later_multilabel_targets_need_as_many_columns(classifier, toy):
    model = classifier().partial_fit(toy.X, toy.X > 0, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="3 labels, but y's columns hold 2"):
        model.partial_fit(toy.X, toy.X[:, :2] > 0)
