"""Filling and standardising a batch's inputs, so that the data itself is never copied."""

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
