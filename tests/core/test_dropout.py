"""Dropout's masks, and their effect on training."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ann_accel import MLPRegressor, check_gradients
from ann_accel.core.dropout import DropoutMasks
from ann_accel.training import step_sizes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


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
    assert distance(ours, classifier(**options).fit(toy.X, toy.labels)) < 1e-12  # in microbatches


def test_each_step_drops_other_units(regressor, toy):
    options = {"solver": "sgd", "momentum": 0, "batch_size": 60, "alpha": 0}
    options |= {"shuffle": False, "learning_rate_init": 1e-30, "dropout": 0.5}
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
