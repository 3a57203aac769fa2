"""The elementwise operations of a plan, on vectors.

LLVM turns a vector `exp`, `log` or `tanh` into one library call a lane, so they are series here,
good to a few units in the last place. Results below about the smallest normal number are zero.
The rarer `sin`, `cos` and `pow` do call the C library.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ann_accel.backends.cpu.values import DOUBLE, INT, INT32, Value

# log(2) in two parts. The first is so short that its product with an exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 355 / 512, -2.1219444005469057e-4
_TANH_SATURATES = 20.0


def _format(x: Value) -> Any:
    return np.finfo(np.float64) if x.element == DOUBLE else np.finfo(np.float32)


def _bits(x: Value) -> Value:
    return x.convert("bitcast", INT if x.element == DOUBLE else INT32)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """Return (half, q) with exp(x) = 2 half (1 + q). Halving keeps 2**maxexp representable."""
    info = _format(x)
    x = x.at_least(info.minexp * math.log(2)).at_most((info.maxexp + 0.4) * math.log(2))
    # Adding this rounds to a whole number n, and leaves half's exponent field in the low bits.
    rounder = 1.5 * 2.0**info.nmant - info.minexp
    shifted = x.multiply_add(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.multiply_add(-_LOG2_LOW, n.multiply_add(-_LOG2_HIGH, x))
    terms = 13 if info.bits == 64 else 7  # enough for |r| <= log(2) / 2
    q = (r * r).multiply_add(
        _polynomial(r, [1 / math.factorial(k + 1) for k in range(1, terms)]), r
    )
    return (_bits(shifted) << info.nmant).convert("bitcast", x.element), q


def exp(x: Value) -> Value:
    half, q = _exp_parts(x)
    return half * q.multiply_add(2.0, 2.0)


def expm1(x: Value) -> Value:
    half, q = _exp_parts(x)
    return 2.0 * half.multiply_add(q, half - 0.5)


def tanh(x: Value) -> Value:
    grown = expm1(2.0 * x.at_most(_TANH_SATURATES))
    return grown / (grown + 2.0)


def log(x: Value) -> Value:
    """Split x into m 2**e with m near one, then sum log(m) = 2 atanh((m - 1) / (m + 1))."""
    info = _format(x)
    exponent = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> info.nmant
    m = (_bits(x) - (exponent << info.nmant)).convert("bitcast", x.element)
    e = exponent.convert("trunc", INT32).convert("sitofp", x.element)
    s = (m - 1.0) / (m + 1.0)
    terms = 11 if info.bits == 64 else 5  # enough for |s| <= 0.172
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])
    result = e.multiply_add(_LOG2_HIGH, e.multiply_add(_LOG2_LOW, series))
    undefined = x.like(-math.inf).where(x.equal(0.0), math.nan)
    return result.where(x < math.inf, x).where(x > 0.0, undefined)


def log1p(x: Value) -> Value:
    """Correct log(1 + x) by the share of x that the addition rounded away."""
    kept = (1.0 + x) - 1.0
    correction = (x / kept).where(kept.not_equal(x), 1.0)
    return x.where(kept.equal(0.0), log(1.0 + x) * correction)


def rint(x: Value) -> Value:
    """Round half to even, by adding a number so large that no fraction fits beside it."""
    size, whole = x.intrinsic("fabs"), 2.0 ** _format(x).nmant
    return ((size + whole) - whole).intrinsic("copysign", x).where(size < whole, x)


def maximum(a: Value, b: Value) -> Value:
    """Return NaN where either is NaN: dropping it would hide divergence."""
    return b.where(b.not_equal(b), a.at_least(b))


def minimum(a: Value, b: Value) -> Value:
    return b.where(b.not_equal(b), a.at_most(b))


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": lambda x: -0.0 - x,
    "positive": lambda x: x,
    "abs": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "sin": lambda x: x.intrinsic("sin"),
    "cos": lambda x: x.intrinsic("cos"),
    "pow": lambda x, y: x.intrinsic("pow", y),
    "equal": Value.equal,
    "not_equal": Value.not_equal,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": lambda mask: mask ^ 1,
    "where": lambda mask, a, b: a.where(mask, b),
    "to_bits": lambda x: x.convert("fptoui", INT32),
    "bits_add": operator.add,
    "bits_multiply": operator.mul,
    "bits_xor": operator.xor,
    "bits_shift": Value.shift_unsigned,
    "bits_at_least": Value.reaches_unsigned,
    **{f.__name__: f for f in (exp, expm1, tanh, log, log1p, rint, maximum, minimum)},
}
COSTLY = frozenset({"exp", "expm1", "tanh", "log", "log1p", "sin", "cos", "pow"})
