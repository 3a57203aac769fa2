"""Encodes a parsed table as a compact matrix, and builds the fixed layer that expands it.

The matrix has scaled numbers, missing-value indicators, category ranks, and target encodings of
high-cardinality columns. For each batch, the fixed layer turns numbers into a piecewise-linear
encoding, with a unit for each bin, and ranks into a one-hot encoding.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ann_accel.core.transforms import PiecewiseEncoding
from ann_accel.data import statistics
from ann_accel.data.statistics import Floats, Rows
from ann_accel.forking import cached_property
from ann_accel.tabular.categories import UNSEEN
from ann_accel.tabular.folds import assign_folds
from ann_accel.tabular.recipe import FEW_CATEGORIES, Recipe, fewest_kept
from ann_accel.tabular.schema import ParsedTable, PickledFields, Schema

Intervals = tuple[Floats, NDArray[Any]]
Encodings = tuple[Floats, Floats]

MEAN_FOLDS = 10  # A training row's target means come from the other folds, or they would leak.
PRIOR_ROWS = 10.0  # A value's mean is smoothed with this many rows of the overall mean.
REPEATS = 4  # Numbers may be codes if the average value occurs this often.
# An encoding is kept at this significance. For numbers, it must also explain this much variance.
SIGMAS, MIN_EXPLAINED = 3.0, 0.003
MEAN_BINS = 4
# A number matches a known value within this relative error, which covers float32 and seven
# printed digits, or within this fraction of the median distance between values.
ROUNDING, SPACING = 6e-7, 0.01
WHOLE_ROUNDING = 2.0**-24  # Whole numbers print exactly, and only float32 changes them.
NOISE = 1e-14  # Training values within this relative distance count as one value.
LINE_SPREAD, BINS_HEIGHT = 0.5, 1.4  # These scale a column's linear unit and its bins'.
TAILS = 0.002  # A column's linear unit is clipped at this quantile from each end.
LARGEST, NARROWEST = 1e15, 1e-15  # These bound values and bin widths, to fit float32.
SAMPLED_ROWS = 4096  # The units are centred on a sample of this many rows.


class Unit(NamedTuple):
    """One unit of the fixed layer. `PiecewiseEncoding` gives the formula."""

    column: int
    slope: float
    offset: float
    is_one_hot: bool
    gain: float


@dataclass
class Features(PickledFields):
    lowest: Floats  # These four have an entry for each column of numbers.
    highest: Floats
    middle: Floats
    spread: Floats
    with_missing: Rows  # the numeric columns that get a missing-value indicator
    # Each category's rank by frequency, or -1. The last two entries are for UNSEEN and MISSING.
    ranks: list[NDArray[Any]]
    averaged: list[int]  # the columns of `_keys` that are target-encoded
    values: list[NDArray[Any]]  # the sorted values of each of those columns
    means: list[Floats]  # for each value, with a last row for any other
    encoding: tuple[NDArray[Any], ...] = ()
    # For each of `averaged`, the (relative, absolute) tolerance of a match. Empty means exact.
    tolerances: list[tuple[float, float]] = field(default_factory=list)

    def matrix(
        self, parsed: ParsedTable, dtype: DTypeLike, means: list[Floats] | None = None
    ) -> NDArray[Any]:
        numbers = parsed.numbers
        missing = np.isnan(numbers)
        scaled = np.maximum(numbers, self.lowest)
        np.minimum(scaled, self.highest, out=scaled)
        with np.errstate(over="ignore"):
            scaled -= self.middle
            scaled /= self.spread
        np.maximum(np.minimum(scaled, LARGEST, out=scaled), -LARGEST, out=scaled)
        scaled[missing] = 0.0
        ranks = [rank[codes] for rank, codes in zip(self.ranks, parsed.codes.T, strict=True)]
        if means is None:
            means = list(self._target_encodings(parsed))
        coded = np.reshape(ranks, (len(ranks), len(numbers))).T
        parts = [scaled, missing[:, self.with_missing], coded, *means]
        matrix = np.concatenate(parts, axis=1, dtype=dtype)
        return matrix if matrix.shape[1] else np.zeros((len(matrix), 1), dtype)

    def _target_encodings(self, parsed: ParsedTable) -> Iterator[Floats]:
        columns = zip(self.averaged, self._intervals, self.means, strict=True)
        for column, (edges, rows), table in columns:
            yield table[rows[edges.searchsorted(_keys(parsed, column), "right")]]

    @cached_property
    def _intervals(self) -> list[Intervals]:
        tolerances = self.tolerances or [(0.0, 0.0)] * len(self.values)
        return [_intervals(keys, *own) for keys, own in zip(self.values, tolerances, strict=True)]


def _intervals(values: NDArray[Any], relative: float, absolute: float) -> Intervals:
    """Return the edges of intervals around the values, and each interval's row of the means.

    The intervals between those, and NaN, get the last row, which is for unknown values.
    """
    values = values[~np.isnan(values)].astype(np.float64)
    reach = np.maximum(relative * abs(np.nan_to_num(values)), absolute)
    with np.errstate(over="ignore", invalid="ignore"):
        starts, ends = values - reach, np.nextafter(values + reach, np.inf)
        halfway = np.fmax(values[:-1] / 2 + values[1:] / 2, np.nextafter(values[:-1], np.inf))
    starts[1:], ends[:-1] = np.maximum(starts[1:], halfway), np.minimum(ends[:-1], halfway)
    ends[values == np.inf] = np.nan  # NaN sorts after infinity.
    rows = np.full(2 * len(values) + 1, -1, np.int32)
    rows[1::2] = np.arange(len(values))
    return np.column_stack([starts, ends]).ravel(), rows


def _tolerance(values: Floats) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    spacing = float(np.median(np.diff(finite))) if len(finite) > 1 else 0.0
    if (finite == finite.round()).all():
        return WHOLE_ROUNDING, SPACING * min(spacing, 1.0)
    return ROUNDING, SPACING * spacing


def _keys(parsed: ParsedTable, column: int) -> NDArray[Any]:
    n = parsed.numbers.shape[1]
    return parsed.numbers[:, column] if column < n else parsed.codes[:, column - n]


def _quantiles(values: Floats, weight: Floats, shares: ArrayLike) -> Floats:
    """Return weighted quantiles of values that are sorted and unique."""
    below = weight.cumsum()
    return values[below.searchsorted(np.multiply(shares, below[-1] * (1 - 1e-12)))]


def _histogram(column: NDArray[Any], weight: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
    known = ~np.isnan(column)
    values, indices = np.unique(column[known], return_inverse=True)
    if not len(values):
        return np.zeros(1), np.ones(1)
    return values, np.bincount(indices, weight[known])


def learn(
    parsed: ParsedTable,
    schema: Schema,
    targets: NDArray[Any],
    weight: Floats,
    groups: Rows,
    recipe: Recipe,
    random: np.random.RandomState,
) -> tuple[Features, NDArray[Any]]:
    """Fit the encodings, and return them with the matrix of the training rows.

    The weights must have a mean of one. `groups` is the result of `folds.duplicate_groups`.
    """
    n_rows, n_numbers = parsed.numbers.shape
    ranges = schema.ranges
    quartiles = np.empty((3, n_numbers))
    repeated = {}  # the bin edges of each column of numbers that may be codes
    for j in range(n_numbers):
        values, mass = _histogram(parsed.numbers[:, j].clip(*ranges[:, j]), weight)
        # Each value counts once, or a common placeholder would cost the others their precision.
        quartiles[:, j] = values[np.array([1, 2, 3]) * (len(values) - 1) // 4]
        if recipe.bins < len(values) <= n_rows / REPEATS:
            repeated[j] = _knots(values, mass, recipe.bins)
    low, middle, high = quartiles
    spread = np.where(high > low, high / 2 - low / 2, ranges[1] / 2 - ranges[0] / 2)
    spread = np.where(spread > 0, spread, 1.0)
    has_missing = np.flatnonzero(np.isnan(parsed.numbers).any(axis=0))
    sizes = [len(names) for names in schema.categories]
    ranks = [_ranks(parsed.codes[:, j], size, weight, recipe) for j, size in enumerate(sizes)]
    features = Features(ranges[0], ranges[1], middle, spread, has_missing, ranks, [], [], [])

    many = [n_numbers + j for j, size in enumerate(sizes) if size > FEW_CATEGORIES]
    fold_random = np.random.RandomState(random.randint(2**31 - 1))
    folds = assign_folds(groups, None, MEAN_FOLDS, fold_random)
    encoder = _TargetEncoder(targets, weight, folds, groups)
    candidates = [*repeated, *many] if recipe.takes_means else []
    is_original = groups == np.arange(n_rows)
    fewest = fewest_kept(int(is_original.sum()))
    own_means = []
    for column in candidates:
        keys = _keys(parsed, column)
        values, indices = np.unique(keys, return_inverse=True)
        if column < n_numbers:
            kept = (np.bincount(indices, is_original) >= fewest) & ~np.isnan(values)
        else:
            kept = values != UNSEEN
        if not kept.any():
            continue
        indices = np.where(kept, kept.cumsum() - 1, -1)[indices]
        if column < n_numbers:
            table, own = encoder.encode_residuals(repeated[column].searchsorted(keys), indices)
        else:
            table, own = encoder.encode_with_counts(indices)
        if table.shape[1]:
            features.averaged.append(column)
            features.values.append(values[kept])
            features.tolerances.append(_tolerance(values) if column < n_numbers else (0.0, 0.0))
            features.means.append(table)
            own_means.append(own.astype(recipe.dtype))
    X = features.matrix(parsed, recipe.dtype, own_means)
    features.encoding = _encoding(list(_units(X, features, weight, recipe)), X, weight)
    return features, X


def _ranks(codes: NDArray[Any], size: int, weight: Floats, recipe: Recipe) -> NDArray[Any]:
    n_codes = size + 2  # The unseen and the missing are negative, and so come last.
    indices = codes % n_codes
    totals = np.bincount(indices, weight, n_codes)
    common = np.argsort(-totals.round(9), kind="stable")[: recipe.categories]
    counts = np.bincount(indices, None, n_codes)
    common = common[counts[common] >= recipe.fewest_rows]
    ranks = np.full(n_codes, -1, np.int16)
    ranks[common] = np.arange(len(common))
    return ranks


class _TargetEncoder:
    """Computes out-of-fold target encodings.

    Each method returns a table, with a row for each value and a last one for unknown values, and
    the training rows' encodings. A value that is too rare to keep has the index -1.
    """

    def __init__(self, targets: NDArray[Any], weight: Floats, folds: Rows, groups: Rows) -> None:
        stats = statistics.column_stats(targets, np.arange(len(weight)), weight)
        self._targets = (targets - stats.mean) / stats.scale()
        self._weight = weight[:, None]
        self._copies = np.bincount(groups)[groups, None]
        self._folds = [np.flatnonzero(folds == fold) for fold in range(MEAN_FOLDS)]

    def _encode(self, indices: Rows, targets: Floats) -> Encodings:
        """Encode each value as the logarithm of its total weight, then its smoothed means."""
        terms = np.column_stack([self._weight, targets * self._weight])
        n = indices.max() + 2
        terms[indices < 0] = 0.0
        indices = indices % n

        def summed(rows: Rows | slice) -> Floats:
            return np.column_stack([np.bincount(indices[rows], term, n) for term in terms[rows].T])

        def smoothed(sums: Floats) -> Floats:
            mass, totals = sums[:, :1], sums[:, 1:]
            return np.column_stack([np.log1p(mass.clip(0)), totals / (mass + PRIOR_ROWS)])

        total = summed(slice(None))
        own = np.empty(terms.shape)
        for rows in self._folds:
            own[rows] = smoothed((total - summed(rows))[indices[rows]])
        return smoothed(total * (1 - 1 / MEAN_FOLDS)), own

    def _significant(self, indices: Rows, targets: Floats, least: float, counts: bool) -> Encodings:
        """Encode the values, and keep only the means that predict the targets beyond chance."""
        table, own = self._encode(indices, targets)
        products = own[:, 1:] * targets * self._weight
        covariance = products.sum(axis=0)
        variance = (own[:, 1:] ** 2 * self._weight).sum(axis=0)
        # Duplicate rows have the same error, so they add no evidence.
        is_significant = covariance > SIGMAS * np.sqrt((products**2 * self._copies).sum(axis=0))
        kept = np.append(counts, is_significant & (covariance**2 >= least * len(own) * variance))
        return table[:, kept], own[:, kept]

    def encode_with_counts(self, indices: Rows) -> Encodings:
        return self._significant(indices, self._targets, 0.0, counts=True)

    def encode_residuals(self, bins: Rows, indices: Rows) -> Encodings:
        """Encode the residuals of the bins' means, since the bins' own units capture those."""
        rest = self._targets - self._encode(bins, self._targets)[1][:, 1:]
        return self._significant(indices, rest, MIN_EXPLAINED, counts=False)


def _units(X: NDArray[Any], features: Features, weight: Floats, recipe: Recipe) -> Iterator[Unit]:
    n_numbers = len(features.middle)
    first_code = n_numbers + len(features.with_missing)
    yield Unit(0, 0.0, 0.0, False, 0.0)  # A network needs an input, even if no column varies.
    for j in range(X.shape[1]):
        if first_code <= j < first_code + len(features.ranks):
            ranks = range(features.ranks[j - first_code].max() + 1)
            yield from (Unit(j, 1.0, -rank, True, 1.0) for rank in ranks)
            continue
        values, mass = _histogram(X[:, j].astype(np.float64), weight)
        if j < n_numbers:
            noise = NOISE * abs(features.middle[j]) / features.spread[j]
            firsts = np.flatnonzero(np.diff(values, prepend=-np.inf) > noise)
            values, mass = values[firsts], np.add.reduceat(mass, firsts)
        if len(values) == 2:
            yield _bin_unit(j, values[0], values[1], 1.0)
        elif len(values) > 2:
            low, high = _quantiles(values, mass, (TAILS, 1 - TAILS))
            if not low < high:
                low, high = values[[0, -1]]
            spread = np.sqrt(np.cov(values.clip(low, high), aweights=mass, ddof=0))
            yield _bin_unit(j, low, high, LINE_SPREAD * (high - low) / spread)
            bins = recipe.bins if j < n_numbers else min(MEAN_BINS, recipe.bins)
            knots = _knots(values, mass, bins)
            for low, high in pairwise(knots):
                yield _bin_unit(j, low, high, BINS_HEIGHT / math.sqrt(len(knots) - 1))


def _knots(values: Floats, mass: Floats, bins: int) -> Floats:
    """Return the edges of bins of equal weight. A very common value fills only one bin."""
    if bins < 2:
        return values[:0]
    if len(values) <= bins + 1:
        return values
    capped = mass
    for _ in range(4):
        capped = np.minimum(mass, capped.sum() / bins)
    return np.unique(_quantiles(values, capped, np.linspace(0, 1, bins + 1)))


def _bin_unit(column: int, low: float, high: float, gain: float) -> Unit:
    slope = 1 / max(high - low, NARROWEST)
    return Unit(column, slope, -low * slope, False, gain)


def _encoding(units: list[Unit], X: NDArray[Any], weight: Floats) -> tuple[NDArray[Any], ...]:
    columns, slope, offsets, is_one_hot, gain = np.array(units, np.float64).T
    slopes = np.zeros((X.shape[1], len(units)))
    slopes[columns.astype(int), np.arange(len(units))] = slope
    rows = slice(None, None, max(len(X) // SAMPLED_ROWS, 1))
    plain = PiecewiseEncoding(slopes, offsets, is_one_hot, 0.0, 1.0).apply(np, X[rows])
    center = np.average(plain, axis=0, weights=weight[rows])
    return tuple(
        np.ascontiguousarray(a, X.dtype) for a in (slopes, offsets, is_one_hot, center, gain)
    )
