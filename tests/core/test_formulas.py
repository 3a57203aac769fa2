"""Each formula against a worked example or another implementation, on every array library."""

from functools import partial

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from ann_accel.core import optimizers, readouts
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.losses import LOSSES

Z = np.array([[-2.0, 0.5, 1.5], [3.0, -0.25, -1.0]])
Y = np.array([[0.0, 0.0, 1.0], [0.0, 1.0, 0.0]])
EXTREME = np.array([[-1e4, 0.0, 1e4], [1e4, -1e4, -1e4]])
P, SOFTMAX = scipy.special.expit(Z), scipy.special.softmax(Z, axis=1)
STEP, SETTING = 1e-6, 0.8

EXPECTED_ACTIVATIONS = {
    "identity": Z,
    "logistic": P,
    "tanh": np.tanh(Z),
    "relu": [[0, 0.5, 1.5], [3, 0, 0]],
    "leaky_relu": [[-0.02, 0.5, 1.5], [3, -0.0025, -0.01]],
    "elu": np.where(Z > 0, Z, np.exp(Z) - 1),
    "silu": Z * P,
    "gelu": Z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (Z + 0.044715 * Z**3))),
    "sign": [[-1, 1, 1], [1, -1, -1]],
}
EXPECTED_COSTS = {
    "log_loss": -Y * np.log(SOFTMAX),
    "one_vs_all": -Y * np.log(P) - (1 - Y) * np.log(1 - P),
    "squared_error": (Z - Y) ** 2 / 2,
    "logistic_squared_error": (P - Y) ** 2 / 2,
    "poisson": scipy.special.kl_div(Y, np.exp(Z)),
    "absolute_error": np.abs(Z - Y),
    "quantile": np.maximum(SETTING * (Y - Z), (SETTING - 1) * (Y - Z)),
    "huber": scipy.special.huber(SETTING, Z - Y),
}


@pytest.fixture
def call(library):
    def call(function, *arguments):
        with np.errstate(all="ignore"):
            result = function(library.xp, *map(library.upload, arguments))
        return (
            [*map(library.download, result)]
            if isinstance(result, tuple)
            else library.download(result)
        )

    return call


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(call, name):
    assert_allclose(call(ACTIVATIONS[name].function, Z), EXPECTED_ACTIVATIONS[name])


@pytest.mark.parametrize("name", [name for name, entry in ACTIVATIONS.items() if entry.slope])
def test_slope_is_the_derivative(call, name):
    function, slope, *_ = ACTIVATIONS[name]
    analytic = call(lambda xp, z: xp.ones_like(z) * slope(xp, z, function(xp, z)), Z)
    numeric = (call(function, Z + STEP) - call(function, Z - STEP)) / (2 * STEP)
    assert_allclose(analytic, numeric, atol=1e-8)


def test_outputs(call):
    expected = {"identity": Z, "logistic": P, "softmax": SOFTMAX, "exp": np.exp(Z)}
    for name, (function, backward) in OUTPUTS.items():
        assert_allclose(call(function, Z), expected[name])
        shifts = STEP * np.eye(3)
        slopes = [(call(function, Z + s) - call(function, Z - s)) / (2 * STEP) for s in shifts]
        numeric = (slopes * Y).sum(axis=2).T
        assert_allclose(call(backward, expected[name], Y), numeric, atol=1e-7)


@pytest.mark.parametrize("name", LOSSES)
def test_cost_and_its_derivative(call, name):
    function = partial(LOSSES[name].evaluate, setting=SETTING)

    def costs(z):
        return call(function, z, Y)[0].sum(axis=1)

    assert_allclose(costs(Z), EXPECTED_COSTS[name].sum(axis=1))
    numeric = [(costs(Z + shift) - costs(Z - shift)) / (2 * STEP) for shift in STEP * np.eye(3)]
    assert_allclose(call(function, Z, Y)[1], np.transpose(numeric), atol=1e-7)


@pytest.mark.parametrize(
    ("name", "expected"), [("log_loss", [0, 2e4]), ("one_vs_all", [np.log(2), 2e4])]
)
def test_cross_entropies_do_not_overflow(call, name, expected):
    terms, delta = call(LOSSES[name].function, EXTREME, Y)
    assert_allclose(terms.sum(axis=1), expected)
    assert np.abs(delta).max() == 1


@pytest.mark.parametrize(
    ("readout", "logits", "decision", "probability"),
    [
        (readouts.SOFTMAX, Z, [[2], [0]], SOFTMAX),
        (readouts.ONE_VS_ALL, Z, [[2], [0]], P / P.sum(axis=1, keepdims=True)),
        (readouts.BINARY, Z[:, :1], [[0], [1]], np.c_[1 - P[:, 0], P[:, 0]]),
        (readouts.MULTILABEL, Z, Z > 0, P),
    ],
)
def test_readout(call, readout, logits, decision, probability):
    assert_allclose(call(readout.decision, logits), decision)
    assert_allclose(call(readout.probability, logits), probability)
    assert_allclose(call(readout.log_probability, logits), np.log(probability))
    assert -3e4 < call(readout.log_probability, EXTREME[:, : logits.shape[1]]).min() < -5e3


@pytest.mark.parametrize(
    ("optimizer", "moments", "settings", "expected"),
    [
        (optimizers.SGD, [0.5], (0.1, 0.9), [1.25, 0.25]),
        (optimizers.NESTEROV, [0.5], (0.1, 0.9), [1.025, 0.25]),
        # mean = 1.5 and square = 0.75 * 4 + 0.25 * 4, so the step is 0.1 * 1.5 / (2 + 1).
        (optimizers.ADAM, [1.0, 4.0], (0.1, 0.5, 0.75, 1.0), [0.95, 1.5, 4.0]),
    ],
)
def test_one_update_by_hand(call, optimizer, moments, settings, expected):
    def update(xp, w, g, *moments):
        return tuple(optimizer.update(xp, w, g, moments, *settings))

    assert_allclose(np.ravel(call(update, *np.c_[[1.0, 2.0, *moments]])), expected)


def test_adams_first_step_has_the_size_of_the_rate():
    rate = optimizers.adam_rate(0.01, 1, 0.9, 0.999, 0)
    w, *_ = optimizers.adam(np, np.zeros(2), np.array([5.0, -1e-3]), [0, 0], rate, 0.9, 0.999, 0)
    assert_allclose(w, [-0.01, 0.01])
