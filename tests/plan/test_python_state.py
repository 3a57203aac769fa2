"""Custom functions that read Python variables give the same model, compiled or not."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ann_accel import MLPClassifier, MLPRegressor
from ann_accel.backends import compiled
from ann_accel.core.activations import ACTIVATIONS, Activation, gated
from ann_accel.core.losses import LOSSES, Loss
from ann_accel.plan.graph import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:.*(converge|[Mm]aximum iterations)")

X = np.random.default_rng(0).normal(size=(40, 3))
SETTINGS = {"hidden_layer_sizes": (4,), "max_iter": 3, "random_state": 0}


def predictions(jit, **settings):
    return MLPRegressor(jit=jit, **SETTINGS, **settings).fit(X, X[:, 0]).predict(X)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_variable_that_changes_between_fits_is_read_again(monkeypatch, is_wrapped):
    if is_wrapped:
        activation = gated(lambda z: gain * z, lambda z: gain)
    else:
        activation = Activation(lambda xp, z: gain * z, lambda xp, z, a: gain)
    monkeypatch.setitem(ACTIVATIONS, "custom", activation)
    for gain in (1.0, 3.0):  # noqa: B007
        actual, expected = (predictions(jit, activation="custom") for jit in (True, False))
        assert_allclose(actual, expected, atol=1e-9)


@dataclass
class WeightedError:
    weight: float

    def __call__(self, xp, z, y):
        return 0.5 * self.weight * (z - y) ** 2, self.weight * (z - y)


def test_an_unhashable_loss_is_compiled(monkeypatch):
    monkeypatch.setitem(LOSSES, "custom", Loss(WeightedError(2.0), "identity"))
    assert_allclose(predictions(True, loss="custom"), predictions(False, loss="custom"), atol=1e-9)


def test_a_function_that_changes_with_each_call_is_refused(monkeypatch):
    calls = count(1)
    loss = Loss(lambda xp, z, y: WeightedError(1 / next(calls))(xp, z, y), "identity")
    monkeypatch.setitem(LOSSES, "custom", loss)
    with pytest.raises(UnsupportedError, match="from one call to the next"):
        predictions(True, loss="custom")


@pytest.mark.parametrize("settings", [{"activation": "gelu", "dropout": 0.1}, {"solver": "lbfgs"}])
def test_built_in_functions_are_traced_once(monkeypatch, settings):
    model = MLPClassifier(jit=True, early_stopping=True, **SETTINGS, **settings)
    expected = model.fit(X, X[:, 0] > 0).predict_proba(X)
    monkeypatch.delattr(compiled, "trace")
    assert_allclose(model.fit(X, X[:, 0] > 0).predict_proba(X), expected)
