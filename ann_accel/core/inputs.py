"""Filling, standardising and expanding a batch's inputs, so that the data is never copied."""

from typing import NamedTuple

from ann_accel.core import Array, Namespace


class Statistics(NamedTuple):
    """A vector each, with an entry for every feature."""

    fill: Array
    center: Array
    factor: Array


class SparseInputs(NamedTuple):
    """Stands for (X - center) * factor in products, which leave X sparse."""

    xp: Namespace
    X: Array
    statistics: Statistics
    transposed: bool = False

    @property
    def T(self) -> "SparseInputs":
        return self._replace(transposed=not self.transposed)

    def __matmul__(self, other: Array) -> Array:
        _, center, factor = self.statistics
        if self.transposed:
            shift = center[:, None] * self.xp.sum(other, axis=0)
            return (self.X.T @ other - shift) * factor[:, None]
        scaled = other * factor[:, None]
        return self.X @ scaled - center @ scaled


def prepared(xp: Namespace, X: Array, statistics: Statistics) -> Array:
    """Return (X - center) * factor, with `fill` for NaN. A sparse X must hold no NaN."""
    if hasattr(X, "nnz"):
        return SparseInputs(xp, X, statistics)
    return (xp.where(X != X, statistics.fill, X) - statistics.center) * statistics.factor


class Expansion(NamedTuple):
    """A fixed layer whose units each watch one column. The vectors have an entry for each unit.

    A ramp rises from 0 to 1 as the column crosses one bin, and a column's ramps together are its
    piecewise-linear encoding. A peak is 1 at one category's code, and 0 at the others.
    """

    slopes: Array  # (columns, units), with one entry for each unit
    offsets: Array
    is_peak: Array
    center: Array
    gain: Array


def expanded(xp: Namespace, X: Array, units: Expansion) -> Array:
    u = X @ units.slopes + units.offsets
    u = xp.where(units.is_peak > 0.0, 1.0 - xp.abs(u), u)
    return (xp.minimum(xp.maximum(u, 0.0), 1.0) - units.center) * units.gain
