"""Computes weighted statistics of a matrix's columns over selected rows, ignoring NaN."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ann_accel.data.matrices import CHUNK_NUMBERS, chunks
from ann_accel.data.resident import take, to_host

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]

MEDIAN_NUMBERS = 1 << 22  # Columns are read in blocks of this many values.
ROUNDING = 1e-13  # A standard deviation below this fraction of the mean is rounding error.


class ColumnStats(NamedTuple):
    weight: Floats  # the total weight of the values that are not NaN
    mean: Floats
    squares: Floats  # the weighted sum of squared deviations

    def merged(self, other: "ColumnStats") -> "ColumnStats":
        """Return the statistics of both sets of rows together, by Chan's parallel formula."""
        weight, delta = self.weight + other.weight, other.mean - self.mean
        share = _ratio(other.weight, weight)
        squares = self.squares + other.squares + delta * (delta * self.weight * share)
        return ColumnStats(weight, self.mean + delta * share, squares)

    def filled(self, values: Floats, total_weight: float) -> "ColumnStats":
        """Return the statistics after missing entries have been imputed with `values`."""
        missing = np.maximum(total_weight - self.weight, 0)
        return self.merged(ColumnStats(missing, values, 0 * values))

    def scale(self) -> Floats:
        """Return the standard deviation, or one for a constant column."""
        return np.where(self.varies(), np.sqrt(_ratio(self.squares, self.weight)), 1.0)

    def varies(self) -> NDArray[np.bool_]:
        return ~(np.sqrt(_ratio(self.squares, self.weight)) <= ROUNDING * abs(self.mean))


def _ratio(a: Floats, b: Floats) -> Floats:
    return a / np.where(b > 0, b, np.inf)


def column_stats(X: Any, rows: Rows, weight: Floats) -> ColumnStats:
    """Return each column's statistics over `rows`. `weight` has an entry for each such row."""
    if scipy.sparse.issparse(X):
        return _sparse_stats(X[rows], weight)
    size = max(CHUNK_NUMBERS // X.shape[1], 16)
    parts = (slice(first, first + size) for first in range(0, len(rows), size))
    return reduce(ColumnStats.merged, (_dense_stats(take(X, rows[p]), weight[p]) for p in parts))


def _dense_stats(block: Any, weight: Floats) -> ColumnStats:
    values = to_host(block).astype(np.float64)
    missing = np.isnan(values)
    total = np.full(values.shape[1], weight.sum())
    if missing.any():
        total = np.einsum("i,ij", weight, ~missing)
        values[missing] = 0.0
    mean = _ratio(np.einsum("i,ij", weight, values), total)  # BLAS would leave threads spinning.
    values -= mean
    values[missing] = 0.0
    return ColumnStats(total, mean, np.einsum("i,ij", weight, values * values))


def _sparse_stats(X: scipy.sparse.csr_array, weight: Floats) -> ColumnStats:
    X.sum_duplicates()
    each = weight.repeat(np.diff(X.indptr))
    known = ~np.isnan(X.data)

    def by_column(terms: Floats) -> Floats:
        return np.bincount(X.indices, np.where(known, terms, 0.0), X.shape[1]).astype(np.float64)

    stored = by_column(each)
    mean = _ratio(by_column(each * X.data), stored)
    entries = ColumnStats(stored, mean, by_column(each * (X.data - mean[X.indices]) ** 2))
    full = np.bincount(X.indices, minlength=X.shape[1]) == X.shape[0]
    zeros = np.where(full, 0.0, weight.sum() - np.bincount(X.indices, each, X.shape[1]))
    return entries.merged(ColumnStats(zeros, 0 * mean, 0 * mean))


def medians(X: Any, rows: Rows, weight: Floats) -> Floats:
    """Return each column's weighted median over `rows`, or NaN if it has no value there."""
    result = np.zeros(X.shape[1])
    if scipy.sparse.issparse(X):
        X = X[rows].tocsc()
        X.sum_duplicates()
        columns = np.arange(X.shape[1]).repeat(np.diff(X.indptr))
        # Where zeros outweigh the other values, the median is zero. NaN counts for neither.
        against_zero = weight[X.indices] * (2 - np.isnan(X.data))
        for j in np.flatnonzero(np.bincount(columns, against_zero, len(result)) >= weight.sum()):
            result[j] = _median(X[:, [j]].toarray()[:, 0], weight)
        return result
    width = max(MEDIAN_NUMBERS // len(rows), 1)
    for first in range(0, X.shape[1], width):
        block = to_host(take(X, rows, slice(first, first + width)))
        result[first : first + width] = [_median(column, weight) for column in block.T]
    return result


def _median(values: NDArray[Any], weight: Floats) -> float:
    known = ~np.isnan(values)
    values, weight = values[known].astype(np.float64), weight[known]
    if not len(values):
        return np.nan
    if weight.min() == weight.max():
        return float(np.median(values))
    lower, upper = (
        sign * np.quantile(sign * values, 0.5, weights=weight, method="inverted_cdf")
        for sign in (1, -1)
    )
    return float(lower + upper) / 2


def incomplete_rows(X: Any) -> NDArray[np.bool_]:
    """Return a mask of the rows that contain NaN."""
    if not scipy.sparse.issparse(X):
        return np.concatenate([np.isnan(chunk).any(axis=1) for _, chunk in chunks(X)])
    mask = np.zeros(X.shape[0], bool)
    mask[X.indptr.searchsorted(np.flatnonzero(np.isnan(X.data)), "right") - 1] = True
    return mask
