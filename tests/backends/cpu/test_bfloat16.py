"""Rounded products. Padding is NaN here, so a pair that took any of it would show."""

from functools import partial

import numpy as np
import pytest
from random_jobs import assert_matches_eager, random_case, random_sparse_case, results

from ann_accel import MLPClassifier
from ann_accel.backends.cpu import layout, program, runner
from ann_accel.backends.cpu.target import host
from ann_accel.backends.interface import Job, Steps

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
load = partial(runner.load, None, precision="bfloat16")


@pytest.fixture
def always_rounding(monkeypatch, poisoned):
    if not host().has_bfloat16:
        pytest.skip("this processor has no bfloat16 product")
    monkeypatch.setattr(layout, "CACHED_WEIGHT_BYTES", 0)
    monkeypatch.setattr(runner, "FEWEST_BFLOAT16_ROWS", 1)
    yield
    program.lay_out.cache_clear()
    program._programs.cache_clear()


def rounded(array):
    """To the nearest bfloat16, with ties to even."""
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(float)


def every_form(xp, state, data, scalars):
    (weights, products, sums), (a, b) = state, data
    return [weights, products + a.T @ b, sums + xp.sum(b, axis=0)], a @ weights


def transposed_form(xp, state, data, scalars):
    return state, data[1] @ state[0].T


@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(1, 1, 1), (7, 33, 5), (201, 48, 81), (98, 2101, 67), (2103, 3, 2)]
)
def test_each_product_is_that_of_the_rounded_operands(always_rounding, rows, depth, width):
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    a, b, weights = normal((rows, depth)), normal((rows, width)), normal((depth, width))
    state = [weights, np.zeros_like(weights), np.zeros(width, np.float32)]
    steps = Steps(None, np.array([0]), np.array([rows]), np.empty((1, 0)))
    forward, _, products, sums = results(load(Job(every_form, state, [a, b], 0, rows)), steps)
    backward, _ = results(load(Job(transposed_form, state[:1], [a, b], 0, rows)), steps)
    a, b, weights = map(rounded, (a, b, weights))
    expected = [a @ weights, a.T @ b, b.sum(axis=0), b @ weights.T]
    for actual, exact in zip([forward, products, sums, backward], expected, strict=True):
        np.testing.assert_allclose(actual, exact, atol=1e-5 * abs(exact).max())


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 8, 9, 10, 12, 13, 16, 17])
@pytest.mark.parametrize("case", [random_case, random_sparse_case])
def test_training_steps_stay_near_eager_ones(always_rounding, monkeypatch, case, seed):
    job, steps = case(seed, dtype="f")
    assert_matches_eager(load, job, steps, tolerance=0.1)
    expected = results(load(job), steps)
    monkeypatch.setattr(runner, "most_threads", lambda *_: 3)
    np.testing.assert_equal(results(load(job), steps), expected)


@pytest.mark.parametrize(("hidden", "is_large"), [(20, False), (400, True)])
def test_only_a_large_network_is_rounded_and_only_where_the_processor_can(target, hidden, is_large):
    X = np.random.default_rng(0).standard_normal((500, 201), np.float32)
    plain, coarse = (
        MLPClassifier(hidden, max_iter=5, random_state=0, jit=True, precision=precision).fit(
            X, X[:, :3].argmax(axis=1)
        )
        for precision in ("float32", "bfloat16")
    )
    assert (plain.loss_curve_ != coarse.loss_curve_) == (is_large and target.has_bfloat16)
    assert coarse.coefs_[0].dtype == np.float32
    np.testing.assert_allclose(coarse.loss_curve_, plain.loss_curve_, rtol=0.01)
