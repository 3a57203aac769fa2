"""The array-API functions that are composed of the operations in `graph`.

They need no code in any backend. Each is good to a few units in the last place, and gives what
NumPy gives for NaN and the infinities.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ann_accel.plan.graph import UnsupportedError
from ann_accel.plan.tracer import BOOL, Tracer

if TYPE_CHECKING:
    from ann_accel.plan.trace import TracingNamespace

Namespace: TypeAlias = "TracingNamespace"
Axis = int | Sequence[int] | None
MULTIPLIED_POWERS = range(-2, 9)  # Beyond these, the roundings of repeated products add up.


def sinh(xp: Namespace, x: Tracer) -> Tracer:
    """2 sinh(x / 2) cosh(x / 2), which is accurate near zero and does not overflow too early."""
    limit = 0.75 * math.log(np.finfo(xp.dtype).max)  # keeps the factors finite, but not the result
    grown = xp.expm1(xp.minimum(0.5 * abs(x), limit))
    inverse = 1.0 / (grown + 1.0)
    result = 0.5 * (grown + grown * inverse) * (grown + 1.0 + inverse)
    return xp.where(x < 0.0, -result, result)


def cosh(xp: Namespace, x: Tracer) -> Tracer:
    root = xp.exp(0.5 * abs(x))
    return 0.5 * root * root + 0.5 / (root * root)


def hypot(xp: Namespace, a: Tracer, b: Tracer) -> Tracer:
    larger, smaller = xp.maximum(abs(a), abs(b)), xp.minimum(abs(a), abs(b))
    length = xp.where(larger == 0.0, 0.0, larger * xp.sqrt(1.0 + (smaller / larger) ** 2))
    return xp.where(xp.isinf(a) | xp.isinf(b), math.inf, length)


def logaddexp(xp: Namespace, a: Tracer, b: Tracer) -> Tracer:
    gap = xp.where(a == b, 0.0, abs(a - b))  # Equal infinities have no difference.
    return xp.maximum(a, b) + xp.log1p(xp.exp(-gap))


def power(xp: Namespace, base: Tracer | float, exponent: Tracer | float) -> Tracer:
    x = xp.as_floats(base)
    if isinstance(exponent, Real):
        if exponent in MULTIPLIED_POWERS:
            factors = [x if exponent > 0 else 1.0 / x] * abs(int(float(exponent)))
            return reduce(lambda result, f: f * result, factors) if factors else xp.ones_like(x)
        if exponent == 0.5:
            return xp.sqrt(x)
        if exponent == -0.5:
            return xp.where(x == -math.inf, 0.0, abs(1.0 / xp.sqrt(x)))
    return xp.elementwise("pow", x, exponent)


def clip(
    xp: Namespace, x: Tracer, min: Tracer | float | None = None, max: Tracer | float | None = None
) -> Tracer:
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


def _count(xp: Namespace, x: Tracer, axis: Axis) -> Any:
    """Return how many numbers go into each result of a reduction."""
    return math.prod(x.shape[each] for each in xp.reduced_axes(x, axis))


def mean(xp: Namespace, x: Tracer, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    return xp.sum(x, axis, keepdims=keepdims) / _count(xp, x, axis)


def var(
    xp: Namespace, x: Tracer, axis: Axis = None, *, correction: float = 0, keepdims: bool = False
) -> Tracer:
    squares = xp.sum((x - mean(xp, x, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    count = _count(xp, x, axis)
    return squares / (xp.maximum(count - correction, 0.0) if correction else count)


def argmax(xp: Namespace, x: Tracer, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
    """Return the first largest column's number as a float. As in NumPy, NaN is the largest."""
    if x.transposed:
        raise UnsupportedError("A transposed argument")
    largest = (x == xp.max(x, axis, keepdims=True)) | xp.isnan(x)
    return xp.min(xp.where(largest, xp.arange(x.shape[1]), x.shape[1]), axis, keepdims=keepdims)


def smallest(xp: Namespace, x: Tracer, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
    return xp.astype(-xp.max(-xp.as_floats(x), axis, keepdims=keepdims), x.dtype)


def reshape(xp: Namespace, x: Tracer, shape: Any) -> Tracer:
    shape = shape if isinstance(shape, Sequence) else [shape]
    sizes = [None if isinstance(n, int) and n == -1 else xp.size_of(n) for n in shape]
    left = [size for size in x.sizes if size != 1]
    for size in sizes:
        if size in left:
            left.remove(size)
    return x.with_sizes([size or (*left, 1)[0] for size in sizes])


def expand_dims(xp: Namespace, x: Tracer, axis: int = 0) -> Tracer:
    return x[(*[slice(None)] * range(x.ndim + 1)[axis], None)]


def squeeze(xp: Namespace, x: Tracer, axis: int | Sequence[int]) -> Tracer:
    if axis is None:
        raise UnsupportedError("Squeezing without an axis")
    dropped = xp.reduced_axes(x, axis)
    return x.with_sizes([size for i, size in enumerate(x.sizes) if i not in dropped])


def stack(xp: Namespace, arrays: Sequence[Tracer], axis: int = 0) -> Tracer:
    return xp.concat([expand_dims(xp, xp.asarray(x), axis) for x in arrays], axis)


def _on_floats(function: Callable[..., Tracer]) -> Callable[..., Tracer]:
    """Make an elementwise function take numbers and masks too."""
    return lambda xp, *values: function(xp, *map(xp.as_floats, values))


_ELEMENTWISE: dict[str, Callable[..., Tracer]] = {
    "square": lambda xp, x: x * x,
    "reciprocal": lambda xp, x: 1.0 / x,
    "sign": lambda xp, x: xp.where(x > 0.0, 1.0, xp.where(x < 0.0, -1.0, abs(x))),
    "log2": lambda xp, x: xp.log(x) / math.log(2),
    "log10": lambda xp, x: xp.log(x) / math.log(10),
    "round": lambda xp, x: xp.rint(x),
    "floor": lambda xp, x: xp.rint(x) - (xp.rint(x) > x),
    "ceil": lambda xp, x: -xp.floor(-x),
    "trunc": lambda xp, x: xp.where(x < 0.0, xp.ceil(x), xp.floor(x)),
    "isnan": lambda xp, x: x != x,
    "isinf": lambda xp, x: abs(x) == math.inf,
    "isfinite": lambda xp, x: abs(x) < math.inf,
    **{f.__name__: f for f in (sinh, cosh, hypot, logaddexp)},
}
FUNCTIONS: dict[str, Callable[..., Tracer]] = {
    **{name: _on_floats(function) for name, function in _ELEMENTWISE.items()},
    **{f.__name__: f for f in (clip, mean, var, argmax, reshape, expand_dims, squeeze, stack)},
    "pow": power,
    "min": smallest,
    "argmin": lambda xp, x, *axis, **options: xp.argmax(-x, *axis, **options),
    "std": lambda xp, x, *axis, **options: xp.sqrt(xp.var(x, *axis, **options)),
    "any": lambda xp, x, *axis, **options: xp.sum(xp.astype(x, BOOL), *axis, **options) > 0.0,
    "all": lambda xp, x, *axis, **options: ~xp.any(xp.logical_not(x), *axis, **options),
    "zeros_like": lambda xp, x, **options: xp.full_like(x, 0.0, **options),
    "ones_like": lambda xp, x, **options: xp.full_like(x, 1.0, **options),
    "zeros": lambda xp, shape, **options: xp.full(shape, 0.0, **options),
    "ones": lambda xp, shape, **options: xp.full(shape, 1.0, **options),
    "broadcast_to": lambda xp, x, shape: xp.full(shape, x),
    "matrix_transpose": lambda xp, x: x.mT,
}
