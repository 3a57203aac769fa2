"""A table's readings as a compact matrix, and the fixed layer that expands it for the network.

The matrix has a column for each number, and for each categorical column its code among the
commonest categories. Columns with many repeated values also get the mean target of each value,
which stands in for a one-hot matrix.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.core.inputs import Expansion, expanded
from ann_accel.data import statistics
from ann_accel.forking import cached_property
from ann_accel.tabular.categories import UNSEEN
from ann_accel.tabular.folds import assign_folds
from ann_accel.tabular.recipe import FEW_CATEGORIES, Recipe, fewest_kept
from ann_accel.tabular.schema import ParsedTable, Schema, Stored

Floats = NDArray[np.float64]

MEAN_FOLDS = 10  # A training row's target means come from the other folds, or they would leak.
PRIOR_ROWS = 10.0  # of the overall mean, that a value's own mean is shrunk with
REPEATS = 4  # Numbers may be codes if the average value occurs so often.
# A mean is kept if it explains the targets beyond chance, and for numbers, this share of them.
SIGMAS, LEAST_SHARE = 3.0, 0.003
MEAN_BINS = 4
# A number gets a known value's means if it is within this share of it, which covers float32 and
# seven printed digits, or within this share of the usual distance between values.
ROUNDING, SPACING = 6e-7, 0.01
WHOLE_ROUNDING = 2.0**-24  # Whole numbers print exactly, and only float32 changes them.
NOISE = 1e-14  # Training values that differ by this share are one value, and get no ramp between.
LINE_SPREAD, RAMPS_HEIGHT = 0.5, 1.4  # of a column's straight line, and of all its ramps together
TAILS = 0.002  # at each end, where the line goes flat
LARGEST, NARROWEST = 1e15, 1e-15  # of a scaled value and of a ramp, so that float32 cannot overflow
SAMPLED_ROWS = 4096  # that the units are centred on


class Unit(NamedTuple):
    """See `Expansion`."""

    column: int
    slope: float
    offset: float
    is_peak: bool
    gain: float


@dataclass
class Features(Stored):
    lowest: Floats  # These four have an entry for each column of numbers.
    highest: Floats
    middle: Floats
    spread: Floats
    gappy: NDArray[np.int64]  # the columns of numbers that get a mark where they are missing
    # Each code's place among the commonest. The last two codes are the unseen and the missing.
    ranks: list[NDArray[Any]]
    averaged: list[int]  # the columns of `_keys` that get target means
    values: list[NDArray[Any]]  # that each of those has, sorted
    means: list[Floats]  # for each value, with a last row for any other
    expansion: Any = ()
    # For each of `averaged`, the (relative, absolute) error of a match. Without it, there is none.
    tolerances: list[tuple[float, float]] = field(default_factory=list)

    def matrix(
        self, readings: ParsedTable, dtype: Any, means: list[Floats] | None = None
    ) -> NDArray[Any]:
        numbers = readings.numbers
        gaps = np.isnan(numbers)
        scaled = np.maximum(numbers, self.lowest)
        np.minimum(scaled, self.highest, out=scaled)
        with np.errstate(over="ignore"):
            scaled -= self.middle
            scaled /= self.spread
        np.maximum(np.minimum(scaled, LARGEST, out=scaled), -LARGEST, out=scaled)
        scaled[gaps] = 0.0
        ranks = [rank[codes] for rank, codes in zip(self.ranks, readings.codes.T, strict=True)]
        if means is None:
            means = list(self._looked_up(readings))
        coded = np.reshape(ranks, (len(ranks), len(numbers))).T
        matrix = np.concatenate([scaled, gaps[:, self.gappy], coded, *means], axis=1, dtype=dtype)
        return matrix if matrix.shape[1] else np.zeros((len(matrix), 1), dtype)

    def _looked_up(self, readings: ParsedTable) -> Iterator[Floats]:
        for column, (edges, rows), table in zip(
            self.averaged, self._spans, self.means, strict=True
        ):
            yield table[rows[edges.searchsorted(_keys(readings, column), "right")]]

    @cached_property
    def _spans(self) -> list[tuple[Floats, NDArray[Any]]]:
        tolerances = self.tolerances or [(0.0, 0.0)] * len(self.values)
        return [_spans(values, *own) for values, own in zip(self.values, tolerances, strict=True)]


def _spans(values: NDArray[Any], relative: float, absolute: float) -> tuple[Floats, NDArray[Any]]:
    """Cut the number line into spans, and return their edges and each one's row of the means.

    Each value has a span around it. The spans between them, and NaN, have the last row.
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


def _keys(readings: ParsedTable, column: int) -> NDArray[Any]:
    n = readings.numbers.shape[1]
    return readings.numbers[:, column] if column < n else readings.codes[:, column - n]


def _quantiles(values: Floats, weight: Floats, shares: Any) -> Floats:
    """`values` are sorted and distinct."""
    below = weight.cumsum()
    return values[below.searchsorted(np.multiply(shares, below[-1] * (1 - 1e-12)))]


def _histogram(column: NDArray[Any], weight: Floats) -> tuple[Any, Any]:
    known = ~np.isnan(column)
    values, places = np.unique(column[known], return_inverse=True)
    if not len(values):
        return np.zeros(1), np.ones(1)
    return values, np.bincount(places, weight[known])


def learn(
    readings: ParsedTable,
    schema: Schema,
    targets: Any,
    weight: Floats,
    sources: NDArray[np.int64],
    recipe: Recipe,
    random: np.random.RandomState,
) -> tuple[Features, NDArray[Any]]:
    """Return the features, and the training rows' matrix. The weights have a mean of one.

    `sources` has the row that each is a copy of.
    """
    n_rows, n_numbers = readings.numbers.shape
    ranges = schema.ranges
    quartiles = np.empty((3, n_numbers))
    repeated = {}  # the knots of each column of numbers that may be codes
    for j in range(n_numbers):
        values, mass = _histogram(readings.numbers[:, j].clip(*ranges[:, j]), weight)
        # Each value counts once, or a common placeholder would cost the others their digits.
        quartiles[:, j] = values[np.array([1, 2, 3]) * (len(values) - 1) // 4]
        if recipe.bins < len(values) <= n_rows / REPEATS:
            repeated[j] = _knots(values, mass, recipe.bins)
    low, middle, high = quartiles
    spread = np.where(high > low, high / 2 - low / 2, ranges[1] / 2 - ranges[0] / 2)
    spread = np.where(spread > 0, spread, 1.0)
    gappy = np.flatnonzero(np.isnan(readings.numbers).any(axis=0))
    sizes = [len(names) for names in schema.categories]
    ranks = [_ranks(readings.codes[:, j], size, weight, recipe) for j, size in enumerate(sizes)]
    features = Features(ranges[0], ranges[1], middle, spread, gappy, ranks, [], [], [])

    many = [n_numbers + j for j, size in enumerate(sizes) if size > FEW_CATEGORIES]
    own_draws = np.random.RandomState(random.randint(2**31 - 1))
    means = _Means(targets, weight, assign_folds(sources, None, MEAN_FOLDS, own_draws), sources)
    candidates = [*repeated, *many] if recipe.takes_means else []
    is_original = sources == np.arange(n_rows)
    fewest = fewest_kept(int(is_original.sum()))
    own_means = []
    for column in candidates:
        keys = _keys(readings, column)
        values, places = np.unique(keys, return_inverse=True)
        if column < n_numbers:
            kept = (np.bincount(places, is_original) >= fewest) & ~np.isnan(values)
        else:
            kept = values != UNSEEN
        if not kept.any():
            continue
        places = np.where(kept, kept.cumsum() - 1, -1)[places]
        if column < n_numbers:
            table, own = means.beyond(repeated[column].searchsorted(keys), places)
        else:
            table, own = means.with_counts(places)
        if table.shape[1]:
            features.averaged.append(column)
            features.values.append(values[kept])
            features.tolerances.append(_tolerance(values) if column < n_numbers else (0.0, 0.0))
            features.means.append(table)
            own_means.append(own.astype(recipe.dtype))
    X = features.matrix(readings, recipe.dtype, own_means)
    features.expansion = _expansion(list(_units(X, features, weight, recipe)), X, weight)
    return features, X


def _ranks(codes: NDArray[Any], size: int, weight: Floats, recipe: Recipe) -> NDArray[Any]:
    n_codes = size + 2  # The unseen and the missing are negative, and so come last.
    places = codes % n_codes
    totals = np.bincount(places, weight, n_codes)
    common = np.argsort(-totals.round(9), kind="stable")[: recipe.peaks]
    counts = np.bincount(places, None, n_codes)
    common = common[counts[common] >= recipe.fewest_rows]
    ranks = np.full(n_codes, -1, np.int16)
    ranks[common] = np.arange(len(common))
    return ranks


class _Means:
    """Each method returns a table with a row for each value and one for any other, and each
    training row's own entries, which come from the other folds. A row's place is -1 if its
    value is too rare to keep, and it then gets the entries of any other value.
    """

    def __init__(
        self, targets: Any, weight: Floats, folds: NDArray[np.int64], sources: NDArray[np.int64]
    ) -> None:
        moments = statistics.column_stats(targets, np.arange(len(weight)), weight)
        self._targets = (targets - moments.mean) / moments.scale()
        self._weight = weight[:, None]
        self._copies = np.bincount(sources)[sources, None]
        self._folds = [np.flatnonzero(folds == fold) for fold in range(MEAN_FOLDS)]

    def _of(self, places: NDArray[Any], targets: Floats) -> tuple[Floats, Floats]:
        """The first column is a value's weight on a logarithmic scale, and the rest its means."""
        terms = np.column_stack([self._weight, targets * self._weight])
        n = places.max() + 2
        terms[places < 0] = 0.0
        places = places % n

        def summed(rows: Any) -> Floats:
            return np.column_stack([np.bincount(places[rows], term, n) for term in terms[rows].T])

        def described(sums: Floats) -> Floats:
            mass, totals = sums[:, :1], sums[:, 1:]
            return np.column_stack([np.log1p(mass.clip(0)), totals / (mass + PRIOR_ROWS)])

        total = summed(slice(None))
        own = np.empty(terms.shape)
        for rows in self._folds:
            own[rows] = described((total - summed(rows))[places[rows]])
        return described(total * (1 - 1 / MEAN_FOLDS)), own

    def _telling(
        self, places: NDArray[Any], targets: Floats, least: float, counts: bool
    ) -> tuple[Floats, Floats]:
        table, own = self._of(places, targets)
        products = own[:, 1:] * targets * self._weight
        covariance = products.sum(axis=0)
        variance = (own[:, 1:] ** 2 * self._weight).sum(axis=0)
        # Copies of a row err together, so they are no further evidence.
        is_real = covariance > SIGMAS * np.sqrt((products**2 * self._copies).sum(axis=0))
        kept = np.append(counts, is_real & (covariance**2 >= least * len(own) * variance))
        return table[:, kept], own[:, kept]

    def with_counts(self, places: NDArray[Any]) -> tuple[Floats, Floats]:
        return self._telling(places, self._targets, 0.0, counts=True)

    def beyond(self, bins: NDArray[Any], places: NDArray[Any]) -> tuple[Floats, Floats]:
        """Take means of what the bins leave unexplained, since the ramps see the rest."""
        rest = self._targets - self._of(bins, self._targets)[1][:, 1:]
        return self._telling(places, rest, LEAST_SHARE, counts=False)


def _units(X: NDArray[Any], features: Features, weight: Floats, recipe: Recipe) -> Iterator[Unit]:
    n_numbers = len(features.middle)
    first_code = n_numbers + len(features.gappy)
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
            yield _ramp(j, values[0], values[1], 1.0)
        elif len(values) > 2:
            low, high = _quantiles(values, mass, (TAILS, 1 - TAILS))
            if not low < high:
                low, high = values[[0, -1]]
            spread = np.sqrt(np.cov(values.clip(low, high), aweights=mass, ddof=0))
            yield _ramp(j, low, high, LINE_SPREAD * (high - low) / spread)
            bins = recipe.bins if j < n_numbers else min(MEAN_BINS, recipe.bins)
            knots = _knots(values, mass, bins)
            for low, high in pairwise(knots):
                yield _ramp(j, low, high, RAMPS_HEIGHT / math.sqrt(len(knots) - 1))


def _knots(values: Floats, mass: Floats, bins: int) -> Floats:
    """Return the ends of bins of equal weight, except that a common value takes up only one."""
    if bins < 2:
        return values[:0]
    if len(values) <= bins + 1:
        return values
    capped = mass
    for _ in range(4):
        capped = np.minimum(mass, capped.sum() / bins)
    return np.unique(_quantiles(values, capped, np.linspace(0, 1, bins + 1)))


def _ramp(column: int, low: float, high: float, gain: float) -> Unit:
    slope = 1 / max(high - low, NARROWEST)
    return Unit(column, slope, -low * slope, False, gain)


def _expansion(units: list[Unit], X: NDArray[Any], weight: Floats) -> tuple[NDArray[Any], ...]:
    columns, slope, offsets, is_peak, gain = np.array(units, np.float64).T
    slopes = np.zeros((X.shape[1], len(units)))
    slopes[columns.astype(int), np.arange(len(units))] = slope
    rows = slice(None, None, max(len(X) // SAMPLED_ROWS, 1))
    plain = expanded(np, X[rows], Expansion(slopes, offsets, is_peak, 0.0, 1.0))
    center = np.average(plain, axis=0, weights=weight[rows])
    return tuple(np.ascontiguousarray(a, X.dtype) for a in (slopes, offsets, is_peak, center, gain))
