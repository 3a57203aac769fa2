"""The array-API functions that users may call: each is compiled as NumPy runs it, or refused."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.special
from random_formulas import lstm_case, random_steps
from random_jobs import assert_matches_eager, results

from ann_accel.backends import eager, select
from ann_accel.backends.interface import Job, SequenceLayout, Steps
from ann_accel.plan.graph import UnsupportedError


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "cuda":
        request.getfixturevalue("exact_bounds")
    return select(request.param, jit=True)


def compare(backend, job, steps):
    assert_matches_eager(backend.loader(True), job, steps, backend.library.download)


def case(formulas, width, dtype="d"):
    """Return a job whose output has the results of `formula(xp, x, matrix, vector)` in a row."""

    def function(xp, state, data, scalars):
        return state, xp.concat([f(xp, data[0], *state) for f in formulas], axis=1)

    random = np.random.default_rng(0)
    state = [random.normal(size=shape).astype(dtype) for shape in ((width, width), width)]
    return Job(function, state, [random.normal(size=(13, width))], 1, 7), random_steps(
        random, 13, 7
    )


def with_one_nan(xp, x):
    """Libraries differ in which of several NaNs they take for the largest."""
    return xp.where(x == xp.min(x, axis=1, keepdims=True), xp.nan, x)


def floats(xp, mask, like):
    return xp.astype(mask, like.dtype)


def in_place(xp, x, w, v):
    y = x + 1.0
    y *= v
    return y


def iterated(value):
    """Each result is used twice, so a compiler that forgets results would take 2 ** 40 steps."""
    for _ in range(40):
        value = 0.5 * (value + 2.0 / value)
    return value


STANDARD = {
    "slices": [
        lambda xp, x, w, v: x[:, x.shape[1] // 2 :],
        lambda xp, x, w, v: x[..., :3][:, -1:] * x,
        lambda xp, x, w, v: x[:, -1, None] + x[:, 0][:, None],
        lambda xp, x, w, v: floats(xp, (x > 0.0)[:, -1:], x),
        lambda xp, x, w, v: x[:, :1] * v[None, v.shape[0] // 3 :] + v[-1] + w[0, -1],
        lambda xp, x, w, v: x + w[-1, :],
        lambda xp, x, w, v: x @ w[:, w.shape[1] // 3 :],
        lambda xp, x, w, v: x @ w[w.shape[0] // 3 :, :].T,
    ],
    "joins": [
        lambda xp, x, w, v: xp.concat([x, x[:, :1], 2.0 * x], axis=-1),
        lambda xp, x, w, v: floats(xp, xp.concat([x > 0.0, x < 0.0], axis=1), x),
        lambda xp, x, w, v: xp.stack([x[:, 0], xp.sum(x, axis=1)], axis=1),
        lambda xp, x, w, v: xp.stack([x[:, 0], x[:, -1]]).T,
        lambda xp, x, w, v: x[:, :1] * xp.concat([v, xp.stack([v[0], xp.sum(v)])]),
        lambda xp, x, w, v: xp.concat([x, x], axis=1) @ xp.concat([w, 2.0 * w]),
    ],
    "row reductions": [
        lambda xp, x, w, v: xp.mean(x, axis=1, keepdims=True) + xp.var(x, axis=-1)[:, None],
        lambda xp, x, w, v: xp.std(xp.concat([x, -x], axis=1), axis=1, correction=1)[:, None],
        lambda xp, x, w, v: xp.reshape(xp.min(x, axis=1) * xp.max(x, axis=1), (-1, 1)),
        lambda xp, x, w, v: xp.expand_dims(xp.squeeze(x[:, :1], axis=1), axis=1),
        lambda xp, x, w, v: xp.reshape(xp.sum(x, axis=(1,)), (x.shape[0], -1)),
        lambda xp, x, w, v: floats(xp, xp.argmin(x, axis=1)[:, None], x),
        lambda xp, x, w, v: floats(xp, xp.argmax(with_one_nan(xp, x), axis=1)[:, None], x),
        lambda xp, x, w, v: floats(xp, xp.any(x > 1.0, axis=1, keepdims=True), x),
        lambda xp, x, w, v: floats(xp, xp.all(x < 1.0, axis=1)[:, None], x),
    ],
    "batch reductions": [
        lambda xp, x, w, v: (x - xp.mean(x, axis=0)) / xp.std(x, axis=0, keepdims=True),
        lambda xp, x, w, v: x * xp.mean(x) + xp.var(x, correction=0.5) + xp.mean(x[:, 0]),
        lambda xp, x, w, v: x / x.shape[0] + x.size + xp.mean(w),
        lambda xp, x, w, v: xp.where(xp.any(x > 2.0), x, -x),
        lambda xp, x, w, v: x @ (x.T @ x),
    ],
    "masks": [
        lambda xp, x, w, v: floats(xp, ((x > 0.0) & (v < 0.5)) | ~(x > -1.0) ^ (v > 0.0), x),
        lambda xp, x, w, v: floats(xp, xp.logical_and(x > 0.0, xp.logical_not(v > 0.0)), x),
        lambda xp, x, w, v: floats(xp, xp.logical_or(x > 1.0, xp.logical_xor(x > 0, v > 0)), x),
        lambda xp, x, w, v: floats(xp, xp.where(x > 0.0, v > 0.0, x < -1.0) == (v < 1.0), x),
        lambda xp, x, w, v: floats(xp, xp.astype(xp.floor(x), xp.bool), x),
    ],
    "constants and products": [
        lambda xp, x, w, v: xp.zeros_like(x) + xp.ones_like(v) * xp.full_like(x, xp.pi),
        lambda xp, x, w, v: xp.ones_like(x) @ w + xp.sum(xp.ones_like(x), axis=0),
        lambda xp, x, w, v: xp.ones((x.shape[0], 2), dtype=x.dtype, device=x.device),
        lambda xp, x, w, v: xp.broadcast_to(v, x.shape) * xp.e,
        lambda xp, x, w, v: +abs(x) * xp.asarray(0.5, dtype=x.dtype, device=x.device),
        lambda xp, x, w, v: xp.clip(x, min=-0.5) + xp.clip(x, max=v) + xp.clip(x, -0.1, 0.2),
        lambda xp, x, w, v: xp.matmul(x, xp.matrix_transpose(w * 2.0)) + (x @ v)[:, xp.newaxis],
        in_place,
    ],
}
NUMPY_ONLY = [
    lambda xp, x, w, v: (x > 0.0) * x + 0.1 * (x <= 0.0) - (1 - (v > 0.0)),
    lambda xp, x, w, v: ((x > 0.0) + (x > 1.0)) * x + ((x > 0.0) * (v > 0.0)),
    lambda xp, x, w, v: xp.sum(x > 0.0, 1)[:, None] + xp.mean(x > 0.0, 1, keepdims=True),
    lambda xp, x, w, v: np.float32(2.0) * x + x / np.sqrt(2.0) + np.int64(3) ** x,
    lambda xp, x, w, v: xp.where(np.float32(0.5) < x, x, np.array(2.0)),
    lambda xp, x, w, v: xp.where(xp.floor(x), x, xp.astype(xp.sum(x) > 0.0, x.dtype)),
    lambda xp, x, w, v: x * xp.arange(x.shape[1])[-1] + xp.exp(1.0),
]


@pytest.mark.parametrize(("width", "dtype"), [(1, "f"), (3, "d"), (37, "f"), (75, "d"), (131, "f")])
@pytest.mark.parametrize("group", [*STANDARD, "NumPy's own"])
def test_compiled_functions_match_eager_ones(backend, group, width, dtype):
    compare(backend, *case(STANDARD.get(group, NUMPY_ONLY), width, dtype))


def test_long_formulas_that_read_no_array(backend):
    def formula(xp, x, w, v):
        return x * iterated(x.shape[0]) + iterated(xp.arange(3) + 1.0)

    compare(backend, *case([formula], 3))


@pytest.mark.parametrize("group", STANDARD)
def test_the_standard_functions_run_on_every_library(library, group):
    load = partial(eager.load, library, None)
    assert_matches_eager(load, *case(STANDARD[group], 5), library.download)


UNARY = "sinh cosh log2 log10 sin cos square reciprocal sign floor ceil round trunc"
UNARY += " isnan isinf isfinite"
EXPONENTS = [0, 1, 2, 3.0, 8, 9, -1, -2, -3, 0.5, -0.5, 1.5, -0.375]
ELEMENTWISE = {
    **{name: lambda xp, a, b, f=name: getattr(xp, f)(a) for name in UNARY.split()},
    **{f: lambda xp, a, b, f=f: getattr(xp, f)(a, b) for f in ("hypot", "logaddexp", "pow")},
    **{f"** {n}": lambda xp, a, b, n=n: a**n for n in EXPONENTS},
    "clip": lambda xp, a, b: xp.clip(a, b, 1.0),
}


@pytest.mark.parametrize("dtype", "fd")
def test_accuracy_and_special_values(backend, dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    edge = np.log(info.max)
    special = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, edge + 0.6, 2.0**info.nmant - 0.5, info.max, np.inf]
    special = [*special, *(-x for x in special), np.nan]
    sizes = 2.0 ** random.uniform(info.minexp + 2, info.maxexp - 1, (200, 2))
    spans = [random.uniform(-bound, bound, (100, 2)) for bound in (1e-3, 1, 25, edge + 2)]
    pairs = [[a, b] for a in special for b in special]
    X = np.concatenate([pairs, sizes * random.choice([-1, 1], sizes.shape), *spans]).astype(dtype)

    def outputs(xp, X):
        return xp.stack([f(xp, X[:, 0], X[:, 1]) for f in ELEMENTWISE.values()], axis=1)

    job = Job(lambda xp, s, d, _: (s, outputs(xp, d[0])), [np.zeros(1, dtype)], [X], 0, len(X))
    steps = Steps(None, np.array([0]), np.array([len(X)]), np.empty((1, 0)))
    actual, _ = results(backend.loader(True)(job), steps, backend.library.download)
    with np.errstate(all="ignore"):
        expected = outputs(np, X.astype(np.longdouble)).astype(dtype)
    for name, ours, theirs in zip(ELEMENTWISE, actual.T, expected.T, strict=True):
        # The terms of logaddexp may cancel, in NumPy as here. Subnormal results may be zero.
        floor = 2 * info.eps if name == "logaddexp" else 3 * info.smallest_normal
        np.testing.assert_allclose(ours, theirs, 5 * info.eps, floor, err_msg=name)


@pytest.mark.parametrize(
    ("features", "units", "batch", "dtype"),
    [(1, 1, 3, "d"), (5, 7, 9, "f"), (12, 32, 30, "f"), (3, 67, 5, "d")],
)
def test_an_lstm_with_fused_gates(backend, features, units, batch, dtype):
    compare(backend, *lstm_case(features, units, batch, dtype))


def test_a_scan_with_sliced_state_and_a_late_reader(backend):
    def function(xp, state, data, scalars):
        (weights, bias), (X, y) = state, data

        def step(carried, inputs):
            z = inputs[0] @ weights[:3, 5:10] + carried[0] @ weights[3:, 5:10] + bias[5:10]
            return [xp.tanh(z) + xp.zeros((z.shape[0], 5), dtype=z.dtype)], []

        (last,), _ = xp.scan(step, [y], [[X]])
        return state, last * xp.mean(X)

    job, steps = lstm_case(3, 5, 60, "d")
    compare(backend, job._replace(function=function), steps)


def test_float32_stays_float32_where_numpy_would_widen_it():
    def function(xp, state, data, scalars):
        return [array * np.float64(2.0) for array in state], (data[0] > 0.0) * 0.5

    job, steps = case([], 3, "f")
    job = job._replace(function=function)
    arrays = [*results(eager.load(eager.NUMPY, None, job), steps), eager.call(job)]
    assert {array.dtype.name for array in arrays} == {"float32"}


def test_the_compiled_lstm_gradient_matches_finite_differences(backend):
    job, _ = lstm_case(3, 5, 4, "d")
    steps = Steps(None, np.array([0]), np.array([4]), np.ones((1, 1)))
    _, *new = results(backend.loader(True)(job), steps, backend.library.download)
    gradient = [old - array for old, array in zip(job.state, new, strict=True)]

    def cost(distance):
        state = [array + distance * g for array, g in zip(job.state, gradient, strict=True)]
        return results(eager.load(eager.NUMPY, None, job._replace(state=state)), steps)[0][0]

    slope = (cost(1e-6) - cost(-1e-6)) / 2e-6
    assert slope == pytest.approx(sum((g * g).sum() for g in gradient), rel=1e-7)


def assigns(xp, x, w, v):
    x[:, 0] = 0.0


def changes_a_view(xp, x, w, v):
    y = x + 1.0
    column = y[:, :1]
    column *= 2.0
    return y


def scanning(body):
    return lambda xp, x, w, v: xp.scan(lambda c, i: ([body(xp, *i)], []), [3], [[x]])[0][0]


REFUSED = [
    (lambda xp, x, w, v: xp.tan(x), "xp.tan"),
    (lambda xp, x, w, v: xp.linalg.vector_norm(x), "xp.linalg"),
    (lambda xp, x, w, v: x % 2.0, "%"),
    (lambda xp, x, w, v: x // 2.0, "//"),
    (lambda xp, x, w, v: x & x, "bitwise_and"),
    (lambda xp, x, w, v: xp.exp(x > 0.0), "masks alone in xp.exp"),
    (lambda xp, x, w, v: x if xp.sum(x) > 0 else -x, "Branching"),
    (lambda xp, x, w, v: x if x.shape[0] < 0 else -x, "number of rows"),
    (lambda xp, x, w, v: x / math.sqrt(x.shape[0]), "Converting to a number"),
    (lambda xp, x, w, v: x * float(xp.sum(x)), "float"),
    (lambda xp, x, w, v: x / len(x), "len"),
    (lambda xp, x, w, v: sum(x), "Iterating"),
    (lambda xp, x, w, v: x.sum(), "'sum'"),
    (lambda xp, x, w, v: np.exp(x), "np.exp"),
    (lambda xp, x, w, v: np.mean(x), "np.mean"),
    (lambda xp, x, w, v: scipy.special.erf(x), "erf"),
    (lambda xp, x, w, v: np.asarray(x), "NumPy array"),
    (lambda xp, x, w, v: x * np.ones(3), "constant of type ndarray"),
    (lambda xp, x, w, v: np.ones(3) * x, "constant of type ndarray"),
    (lambda xp, x, w, v: x @ np.eye(3), "constant of type ndarray"),
    (lambda xp, x, w, v: xp.asarray([1.0, 2.0, 3.0]) * x, "constant of type list"),
    (lambda xp, x, w, v: xp.exp(x, out=x), "'out'.* in xp.exp"),
    (lambda xp, x, w, v: xp.exp(x, x), "2 arguments in xp.exp"),
    (lambda xp, x, w, v: xp.var(x, ddof=1), "'ddof'.* in xp.var"),
    (lambda xp, x, w, v: xp.sum(x, where=x > 0), r"sum\(\).*'where'"),
    (lambda xp, x, w, v: xp.astype(x, xp.float32), "float64 to float32"),
    (lambda xp, x, w, v: x[:1], "batch's rows"),
    (lambda xp, x, w, v: x[:, ::2], "has a step"),
    (lambda xp, x, w, v: x[:, [0, 2]], "a list"),
    (lambda xp, x, w, v: x[x > 0.0], "a mask"),
    (lambda xp, x, w, v: x[:, :, None], "two dimensions"),
    (assigns, "item assignment"),
    (changes_a_view, "in-place multiply"),
    (lambda xp, x, w, v: xp.reshape(x, (-1, 1)), "xp.reshape"),
    (lambda xp, x, w, v: xp.concat([x, x]), "xp.concat"),
    (lambda xp, x, w, v: x - xp.max(x), "xp.max"),
    (lambda xp, x, w, v: x - xp.min(x, axis=0), "xp.min"),
    (lambda xp, x, w, v: x + xp.sum(w, axis=0), "xp.sum"),
    (lambda xp, x, w, v: x @ (w @ w), "matmul"),
    (lambda xp, x, w, v: (x > 0.0) @ (w > 0.0), "two masks"),
    (lambda xp, x, w, v: xp.log(xp.maximum(x, 1e-310)), "subnormal in float64"),
    (lambda xp, x, w, v: x @ x.T, "matmul"),
    (lambda xp, x, w, v: x @ (w + w.T), "transpose"),
    # These run in NumPy when the batch happens to have three rows, and not row by row.
    (lambda xp, x, w, v: x - xp.mean(x, axis=1), "keepdims"),
    (lambda xp, x, w, v: x[:, :1] - x[:, 0], "keepdims"),
    (lambda xp, x, w, v: (v * x[:, 0])[:, None], "keepdims"),
    (lambda xp, x, w, v: x + w, "Broadcasting"),
    # Eager execution gives these the rows of one time step alone.
    (scanning(lambda xp, x: x / x.shape[0]), "within xp.scan"),
    (scanning(lambda xp, x: x - xp.mean(x, axis=0)), "within xp.scan"),
]


@pytest.mark.parametrize(("formula", "named"), REFUSED, ids=[named for _, named in REFUSED])
@pytest.mark.parametrize("jit", [True, "auto"])
def test_the_rest_is_refused_by_name_on_loading(backend, formula, named, jit):
    job, _ = case([formula], 3)
    if "scan" in named:
        job = job._replace(sequences=SequenceLayout(np.arange(14), (True,)))
    with pytest.raises(UnsupportedError, match=named), backend._replace(jit=jit).loader(True)(job):
        pass
