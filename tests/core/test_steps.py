"""Whole steps, run eagerly on every array library."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ann_accel.backends import eager
from ann_accel.backends.interface import Job, Steps
from ann_accel.core.activations import ACTIVATIONS, softmax
from ann_accel.core.losses import LOSSES
from ann_accel.core.objective import LossScalars, Objective
from ann_accel.core.optimizers import ADAM, NESTEROV, SGD
from ann_accel.core.sequential import multilayer
from ann_accel.core.steps import Accumulate, Predict, Train, TrainOnMicrobatch, UpdateScalars

random = np.random.default_rng(0)
PARAMETERS = [random.normal(size=shape) for shape in [(4, 5), (5,), (5, 3), (3,)]]
ZEROS = [np.zeros_like(array) for array in PARAMETERS]
X, LABELS = random.normal(size=(12, 4)), random.integers(3, size=(12, 1))
MODEL = Objective(multilayer((4, 5, 3), ACTIVATIONS["tanh"]), LOSSES["log_loss"])


def run(library, function, state, data, *steps):
    """Run steps given as (start, count, scalars). Return the outputs and the state."""
    starts, counts, scalars = map(np.array, zip(*steps, strict=True))
    with eager.load(library, None, Job(function, state, data, scalars.shape[1], 12)) as runner:
        outputs = runner.run(Steps(np.arange(12), starts, counts, scalars))
        return library.download(outputs), runner.read(slice(None))


def cost_and_gradient(library, data=(X, LABELS), decay=0.0, model=MODEL, parameters=PARAMETERS):
    cost, state = run(library, Accumulate(model), parameters + ZEROS, data, (0, 12, [1, decay]))
    return cost[0], state[4:]


def assert_all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, rtol=1e-10, atol=1e-13)


def test_prediction_joins_its_chunks(library):
    w1, b1, w2, b2 = PARAMETERS
    function = Predict(MODEL.network, softmax)
    outputs, _ = run(library, function, PARAMETERS, [X], (0, 5, []), (5, 7, []))
    powers = np.exp(np.tanh(X @ w1 + b1) @ w2 + b2)
    assert_allclose(outputs, powers / powers.sum(axis=1, keepdims=True))


def test_gradient_matches_the_slope_of_the_cost(library):
    direction = [random.normal(size=array.shape) * 1e-6 for array in PARAMETERS]
    above, below = (
        cost_and_gradient(
            library,
            decay=0.3,
            parameters=[p + sign * d for p, d in zip(PARAMETERS, direction, strict=True)],
        )[0]
        for sign in (1, -1)
    )
    _, gradient = cost_and_gradient(library, decay=0.3)
    assert_allclose((above - below) / 2, sum(map(np.vdot, gradient, direction)), rtol=1e-7)


def test_l2_term_skips_biases(library):
    (plain, before), (penalised, after) = (cost_and_gradient(library, decay=d) for d in (0, 2))
    w1, _, w2, _ = PARAMETERS
    assert_allclose(penalised - plain, (w1**2).sum() + (w2**2).sum())
    assert_all_close([a - b for a, b in zip(after, before, strict=True)], [2 * w1, 0, 2 * w2, 0])


def test_class_numbers_stand_for_one_hot_rows(library):
    one_hot = cost_and_gradient(library, [X, np.eye(3)[LABELS[:, 0]]])
    assert_all_close(one_hot[1], cost_and_gradient(library)[1])


def test_a_weight_of_two_repeats_a_row(library):
    weighted = cost_and_gradient(library, [X, LABELS, np.tile([[2], [0]], (6, 1))])
    repeated = cost_and_gradient(library, [a[::2].repeat(2, axis=0) for a in (X, LABELS)])
    assert_all_close([weighted[0], *weighted[1]], [repeated[0], *repeated[1]])


def test_the_cap_limits_the_cost_but_not_the_gradient(library):
    large = [1e3 * array for array in PARAMETERS]
    free, capped = (
        cost_and_gradient(library, model=MODEL._replace(capped=c), parameters=large)
        for c in (False, True)
    )
    assert capped[0] <= -12 * np.log(np.finfo(float).eps) < free[0]
    assert_all_close(capped[1], free[1])


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [(SGD, [0.1, 0.9]), (NESTEROV, [0.1, 0.9]), (ADAM, [0.1, 0.9, 0.99, 1e-8])],
)
def test_microbatches_add_up_to_the_whole_batch(library, optimizer, settings):
    state, data = PARAMETERS + ZEROS * len(optimizer.moments), [X, LABELS]
    whole = [(0, 12, [*LossScalars(1 / 12, 0.01), *UpdateScalars(), *settings])] * 3
    parts = [
        (0, 5, [*LossScalars(1 / 12), *UpdateScalars(is_last=0), *settings]),
        (5, 7, whole[0][2]),
    ] * 3
    costs, expected = run(library, Train(MODEL, optimizer), state, data, *whole)
    pieces, actual = run(library, TrainOnMicrobatch(MODEL, optimizer), state + ZEROS, data, *parts)
    assert costs[-1] < costs[0]
    assert_all_close([pieces.reshape(3, 2).sum(axis=1), *actual], [costs, *expected, *ZEROS])
