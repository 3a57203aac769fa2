"""Fixed functions of a batch's inputs. They run within each step, so the data is never copied."""

from typing import NamedTuple

from ann_accel.core import Array, Namespace


class Standardize(NamedTuple):
    """(X - center) * factor, with `fill` for NaN. Each vector has an entry for every feature."""

    fill: Array
    center: Array
    factor: Array

    def apply(self, xp: Namespace, X: Array) -> Array:
        """Transform a batch. If it is sparse, it must hold no NaN."""
        if hasattr(X, "nnz"):
            return _StandardizedSparse(xp, X, self)
        return (xp.where(X != X, self.fill, X) - self.center) * self.factor


class _StandardizedSparse(NamedTuple):
    """Stands for (X - center) * factor in products, which leave X sparse."""

    xp: Namespace
    X: Array
    transform: Standardize
    transposed: bool = False

    @property
    def T(self) -> "_StandardizedSparse":
        return self._replace(transposed=not self.transposed)

    def __matmul__(self, other: Array) -> Array:
        _, center, factor = self.transform
        if self.transposed:
            shift = center[:, None] * self.xp.sum(other, axis=0)
            return (self.X.T @ other - shift) * factor[:, None]
        scaled = other * factor[:, None]
        return self.X @ scaled - center @ scaled


class PiecewiseEncoding(NamedTuple):
    """The piecewise-linear encoding of numbers, and the one-hot encoding of category codes.

    Each unit reads one column, and each vector has an entry for every unit. A number's unit rises
    from 0 to 1 as the column crosses one bin. A category's is 1 at its code, and 0 at the others.
    """

    slopes: Array  # (columns, units), with one nonzero entry for each unit
    offsets: Array
    is_one_hot: Array
    center: Array
    gain: Array

    def apply(self, xp: Namespace, X: Array) -> Array:
        u = X @ self.slopes + self.offsets
        u = xp.where(self.is_one_hot > 0.0, 1.0 - xp.abs(u), u)
        return (xp.minimum(xp.maximum(u, 0.0), 1.0) - self.center) * self.gain


Transform = Standardize | PiecewiseEncoding
