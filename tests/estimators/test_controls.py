"""Class weights, dropout, weight decay, the cosine schedule, the time limit and the new losses."""

import itertools
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_sample_weight

from ann_accel import MLPClassifier, MLPRegressor, check_gradients
from ann_accel.core.dropout import DropoutMasks
from ann_accel.training import batches, step_sizes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

PLAIN_DESCENT = {"solver": "sgd", "momentum": 0, "batch_size": 60, "alpha": 0}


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weight": {"0": 2}}, "class_weight names"),
        ({"class_weight": {0: -1}}, "none negative"),
        ({"dropout": 1.0}, "dropout"),
        ({"dropout": 0.1, "solver": "lbfgs"}, "dropout needs"),
        ({"weight_decay": 0.1, "solver": "lbfgs"}, "weight_decay needs"),
        ({"weight_decay": 1e3}, "wipe out the weights"),
        ({"max_time": 0}, "max_time"),
        ({"scoring": "nonsense"}, "scoring"),
        ({"missing": "zero"}, "missing"),
    ],
)
def test_bad_settings(toy, options, message):
    MLPClassifier(max_iter=1).fit(toy.X, toy.labels)  # Settings that passed must not excuse others.
    with pytest.raises(ValueError, match=message):
        MLPClassifier(max_iter=1, **options).fit(toy.X, toy.labels)


def test_class_weights_that_cannot_be_known_are_refused(toy):
    with pytest.raises(ValueError, match="partial_fit"):
        MLPClassifier(class_weight="balanced").partial_fit(toy.X, toy.labels, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="one class a row"):
        MLPClassifier(class_weight="balanced").fit(toy.X, toy.X > 0)


def test_masks_are_fair_and_independent(library):
    like = library.upload(np.zeros((2000, 1)))
    a, *others = (
        library.download(DropoutMasks(0.25, first).mask(library.xp, like, layer, 64))
        for first, layer in [(7.0, 0), (7.0, 1), (2.0**32 - 5, 0)]
    )
    assert set(a.flat) == {0, 4 / 3}
    assert abs(a.mean() - 1) < 0.01
    assert abs(a.mean(axis=0) - 1).max() < 0.06
    for b in (*others, np.roll(a, 1, axis=0), np.roll(a, 1, axis=1)):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.015


def test_dropout_is_the_same_everywhere_and_only_in_training(
    classifier, toy, distance, monkeypatch
):
    options = {"dropout": 0.4, "hidden_layer_sizes": (9, 5)}
    ours = classifier(**options).fit(toy.X, toy.labels)
    assert distance(ours, classifier(**options | {"dropout": 0}).fit(toy.X, toy.labels)) > 1e-3
    assert (
        distance(ours, classifier(**options, backend="cpu", jit=False).fit(toy.X, toy.labels))
        < 1e-12
    )
    assert check_gradients(ours, toy.X, toy.labels).relative_error < 1e-8
    assert_array_equal(ours.predict_proba(toy.X), ours.set_params(dropout=0).predict_proba(toy.X))
    monkeypatch.setattr(step_sizes, "FEWEST_STEP_ROWS", 5)
    monkeypatch.setattr(
        step_sizes, "LIMITS", dict.fromkeys(step_sizes.LIMITS, step_sizes.Limits(1, 1, 1))
    )
    assert distance(ours, classifier(**options).fit(toy.X, toy.labels)) < 1e-12  # in parts


def test_each_step_drops_other_units(regressor, toy):
    options = PLAIN_DESCENT | {"shuffle": False, "learning_rate_init": 1e-30, "dropout": 0.5}
    assert len(set(regressor(**options).fit(toy.X, toy.y).loss_curve_)) == 5


def test_dropout_lessens_overfitting():
    random = np.random.default_rng(0)
    X = random.normal(size=(600, 30))
    y = X[:, 0] + random.normal(size=600)
    plain, thinned = (
        MLPRegressor(dropout=rate, learning_rate_init=0.01, random_state=0)
        .fit(X[:100], y[:100])
        .score(X[100:], y[100:])
        for rate in (0, 0.8)
    )
    assert thinned > plain + 0.03


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_weight_decay_is_decoupled_and_spares_biases(regressor, toy, solver):
    options = {"solver": solver, "batch_size": 60, "max_iter": 1, "learning_rate_init": 0.1}
    start, plain, decayed = (
        regressor(**options | extra).fit(toy.X, toy.y)
        for extra in ({"learning_rate_init": 1e-30}, {}, {"weight_decay": 2.0})
    )
    for j in range(2):
        assert_allclose(decayed.coefs_[j], plain.coefs_[j] - 0.2 * start.coefs_[j], atol=1e-14)
        assert_array_equal(decayed.intercepts_[j], plain.intercepts_[j])


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_the_cosine_schedule(regressor, toy, distance, solver):
    options = {"solver": solver, "batch_size": 30, "shuffle": False, "weight_decay": 0.5}
    scheduled = regressor(learning_rate="cosine", learning_rate_init=0.01, **options)
    by_hand = regressor(**options)
    for step in range(10):
        rows = slice(step % 2 * 30, step % 2 * 30 + 30)
        by_hand.set_params(learning_rate_init=0.005 * (1 + np.cos(np.pi * step / 10)))
        by_hand.partial_fit(toy.X[rows], toy.y[rows])
    assert distance(scheduled.fit(toy.X, toy.y), by_hand) < 1e-12


def test_partial_fit_follows_the_cosine_and_starts_it_again(regressor, toy, distance):
    whole = regressor(learning_rate="cosine", warm_start=True, dropout=0.1)
    pieces = regressor(learning_rate="cosine", dropout=0.1)
    for _ in range(10):
        pieces.partial_fit(toy.X, toy.y)
    assert distance(pieces, whole.fit(toy.X, toy.y).fit(toy.X, toy.y)) < 1e-12


@pytest.fixture
def clock(monkeypatch):
    """Makes each look at the clock take a second."""
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_max_time_ends_a_fit(regressor, toy, clock, solver):
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = regressor(solver=solver, max_iter=999, max_time=14).fit(toy.X, toy.y)
    assert 1 < model.n_iter_ <= 14


def test_max_time_ends_a_long_epoch(regressor, toy, clock, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_BATCHES", 1)
    model = regressor(max_time=2.5).fit(toy.X, toy.y)
    assert (model.n_iter_, model.t_) == (1, 32)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model.partial_fit(toy.X, toy.y)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"loss": "absolute_error"}, 50),
        ({"loss": "quantile", "quantile": 0.9}, 90),
        ({"loss": "huber", "huber_delta": 10.0}, 50),
        ({"loss": "huber", "huber_delta": 1e4}, 59),
    ],
)
def test_each_loss_finds_its_own_centre(regressor, options, expected):
    y = np.append(np.arange(100.0), 1009)
    schedule = {"learning_rate": "cosine", "learning_rate_init": 3, "n_iter_no_change": 999}
    model = regressor(hidden_layer_sizes=(), batch_size=101, max_iter=300, **schedule, **options)
    assert_allclose(model.fit(np.zeros((101, 1)), y).predict([[0]]), expected, atol=0.2)
    assert check_gradients(model, np.ones((9, 1)), y[::12]).relative_error < 1e-8


@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "silu", "gelu"])
def test_hidden_activations_lead_to_the_prediction(regressor, toy, activation):
    options = {"activation": activation, "standardize": True, "dropout": 0.5}
    model = regressor(hidden_layer_sizes=(5, 4), **options).fit(toy.X, toy.y)
    last, first = model.hidden_activations(toy.X), model.hidden_activations(toy.X, layer=0)
    outputs = (last @ model.coefs_[2] + model.intercepts_[2]) * model.target_scale_
    assert_allclose(outputs[:, 0] + model.target_mean_, model.predict(toy.X), atol=1e-12)
    assert (first.shape, first.min() < 0) == ((60, 5), True)
    with pytest.raises(ValueError, match="2 hidden layers"):
        model.hidden_activations(toy.X, layer=2)
