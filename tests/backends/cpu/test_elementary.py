"""The vector series against NumPy in higher precision, over each dtype's whole range."""

import numpy as np
import pytest

from ann_accel.backends.cpu import runner
from ann_accel.backends.cpu.elementary import OPERATIONS
from ann_accel.backends.interface import Job, Steps
from ann_accel.plan import graph
from ann_accel.plan.graph import COMPARISONS

ULPS = 5
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


def compiled(formula, *columns):
    data, dtype = [column[None, :] for column in columns], columns[0].dtype
    job = Job(lambda xp, s, d, _: (s, formula(xp, *d)), [np.zeros(1, dtype)], data, 0, 1)
    with runner.load(1, job) as running:
        return running.run(Steps(None, np.array([0]), np.array([1]), np.empty((1, 0))))[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sqrt"])
def test_accuracy(target, name, dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    sizes = 2.0 ** random.uniform(info.minexp + 2, info.maxexp - 1, 5000)
    edge = np.log(info.max)
    spans = [random.uniform(-bound, bound, 5000) for bound in (1, 2, 25, edge + 2)]
    x = np.concatenate([sizes, -sizes, *spans, SPECIAL]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    actual = compiled(lambda xp, x: getattr(xp, name)(x), x)
    np.testing.assert_allclose(actual, expected, ULPS * info.eps, atol=3 * info.smallest_normal)


@pytest.mark.parametrize("name", sorted(COMPARISONS | {"maximum", "minimum", "divide"}))
def test_special_values(name):
    a, b = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    actual = compiled(lambda xp, a, b: xp.astype(getattr(xp, name)(a, b), a.dtype), a, b)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual, getattr(np, name)(a, b))


def test_every_recorded_operation_has_vector_code():
    assert set(OPERATIONS) == graph.OPERATIONS


def test_subnormals_are_flushed_inside_only():
    tiny = np.array([np.finfo(np.float32).smallest_normal])
    assert compiled(lambda xp, x: x * 0.25, tiny)[0] == 0
    assert (tiny * 0.25).view(np.uint32)[0] != 0
