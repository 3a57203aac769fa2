"""Rosenblatt's rule, for one sample. Each unit has a row, and tells one class from the rest.

The sample may be cut down to its stored entries, and the weights to those columns. The weights
are therefore kept as w = scale * v, so that an L2 penalty changes one number instead of them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ann_accel.core import Array, Arrays, Namespace, Scalar


class Units(NamedTuple):
    """What the perceptron keeps for its units besides their weights: columns with a row a unit."""

    bias: Array
    label: Array  # the number of the unit's class
    inside: Array  # the weight of that class's samples
    outside: Array  # and of the others
    cost: Array  # a running sum
    mistakes: Array  # a running count
    squares: Array  # sum(v²) and sum(|v|), over the entries that the last mistake changed
    sizes: Array


class Rates(NamedTuple):
    """The scalars of one sample's update."""

    rate: Scalar
    bias_rate: Scalar
    l2: Scalar  # the strength of each penalty
    l1: Scalar
    scale: Scalar  # before this sample
    next_scale: Scalar
    owed: Scalar  # what the L1 penalty would have taken from a weight by now, had none reached zero


def norms(xp: Namespace, v: Array) -> tuple[Array, Array]:
    return xp.sum(v * v, axis=1, keepdims=True), xp.sum(xp.abs(v), axis=1, keepdims=True)


def truncated(
    xp: Namespace, v: Array, paid: Array, owed: Scalar, scale: Scalar
) -> tuple[Array, Array]:
    """Tsuruoka, Tsujii and Ananiadou's cumulative L1 penalty, which never crosses zero."""
    down = xp.maximum(v - (owed + paid) * (1.0 / scale), 0.0)
    up = xp.minimum(v + (owed - paid) * (1.0 / scale), 0.0)
    new = xp.where(v > 0.0, down, xp.where(v < 0.0, up, v))
    return new, paid + scale * (new - v)


@dataclass(frozen=True)
class Learn:
    """Updates the units on one sample, and returns the new `wide` and `narrow`.

    `wide` holds v, and under an L1 penalty what that has taken from each weight so far. `narrow`
    holds the `Units`, `data` holds x, y and any sample weight, and the scalars are the `Rates`.
    """

    penalized: bool

    def __call__(
        self, xp: Namespace, wide: Arrays, narrow: Arrays, data: Arrays, scalars: Sequence[float]
    ) -> tuple[Arrays, Arrays]:
        v, *paid = wide
        x, y, *weight = data
        units = Units(*narrow)
        at = Rates(*scalars)
        inside = y == units.label
        target = 2.0 * xp.astype(inside, v.dtype) - 1.0
        margin = target * (at.scale * xp.sum(v * x, axis=1, keepdims=True) + units.bias)
        wrong = xp.astype(margin <= 0.0, v.dtype)
        importance = xp.where(inside, units.inside, units.outside)
        if weight:
            importance = importance * weight[0]
        step = wrong * target * at.rate * importance
        v = v + step * (1.0 / at.next_scale) * x

        cost = units.cost - wrong * margin
        squares, sizes = units.squares, units.sizes
        if self.penalized:
            cost = cost + at.scale * (0.5 * at.l2 * at.scale * squares + at.l1 * sizes)
            new_squares, new_sizes = norms(xp, v)
            squares = xp.where(step != 0.0, new_squares, squares)
            sizes = xp.where(step != 0.0, new_sizes, sizes)
        wide = truncated(xp, v, paid[0], at.owed, at.next_scale) if paid else [v]
        return wide, units._replace(
            bias=units.bias + at.bias_rate * step,
            cost=cost,
            mistakes=units.mistakes + xp.astype(step != 0.0, v.dtype),
            squares=squares,
            sizes=sizes,
        )
