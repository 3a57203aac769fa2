"""A table's readings as a compact matrix, and the fixed layer that expands it for the network.

The matrix has a column for each number, and for each categorical column its code among the
commonest categories. Columns with many repeated values also get the mean target of each value,
which stands in for a one-hot matrix.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.core.inputs import Expansion, expanded
from ann_accel.tabular.recipe import Recipe
from ann_accel.tabular.schema import Readings

Floats = NDArray[np.float64]

MEAN_FOLDS = 10  # A training row's target means come from the other folds, or they would leak.
SAMPLED_ROWS = 4096  # that the units are centred on


class Unit(NamedTuple):
    """See `Expansion`."""

    column: int
    slope: float
    offset: float
    is_peak: bool
    gain: float


@dataclass
class Features:
    lowest: Floats  # These four have an entry for each column of numbers.
    highest: Floats
    middle: Floats
    spread: Floats
    gappy: NDArray[np.int64]  # the columns of numbers that get a mark where they are missing
    ranks: list[
        NDArray[Any]
    ]  # each code's place among the commonest; the last two: unseen, missing
    averaged: list[int]  # the columns of `_keys` that get target means
    values: list[NDArray[Any]]  # that each of those has, sorted
    means: list[Floats]  # for each value, with a last row for any other
    expansion: Any = ()

    def matrix(
        self, readings: Readings, dtype: Any, means: list[Floats] | None = None
    ) -> NDArray[Any]:
        numbers, gaps = readings.numbers, np.isnan(readings.numbers)
        scaled = (
            np.minimum(np.maximum(numbers, self.lowest), self.highest) - self.middle
        ) / self.spread
        scaled[gaps] = 0.0
        ranks = [rank[codes] for rank, codes in zip(self.ranks, readings.codes.T, strict=True)]
        if means is None:
            means = []
            for column, values, table in zip(self.averaged, self.values, self.means, strict=True):
                places = values.searchsorted(keys := _keys(readings, column))
                means.append(table[np.where(values.take(places, mode="clip") == keys, places, -1)])
        coded = np.reshape(ranks, (len(ranks), len(numbers))).T
        return np.concatenate([scaled, gaps[:, self.gappy], coded, *means], axis=1, dtype=dtype)


def _keys(readings: Readings, column: int) -> NDArray[Any]:
    n = readings.numbers.shape[1]
    return readings.numbers[:, column] if column < n else readings.codes[:, column - n]


def _quantiles(values: Floats, weight: Floats, shares: Any) -> Floats:
    """`values` are sorted and distinct."""
    below = weight.cumsum()
    return values[below.searchsorted(np.multiply(shares, below[-1] * (1 - 1e-12)))]


def _histogram(column: NDArray[Any], weight: Floats) -> tuple[Floats, Floats]:
    known = ~np.isnan(column)
    values, places = np.unique(column[known], return_inverse=True)
    return (
        (values, np.bincount(places, weight[known])) if len(values) else (np.zeros(1), np.ones(1))
    )


def learn(
    readings: Readings,
    ranges: Floats,
    sizes: list[int],
    targets: Floats,
    weight: Floats,
    recipe: Recipe,
    random: np.random.RandomState,
) -> tuple[Features, NDArray[Any]]:
    """Return the features, and the training rows' matrix. `sizes` counts each column's categories.

    `targets` are standardised, and the weights have a mean of one.
    """
    n_rows, n_numbers = readings.numbers.shape
    histograms = [
        _histogram(c.clip(*r), weight) for c, r in zip(readings.numbers.T, ranges.T, strict=True)
    ]
    low, middle, high = np.reshape(
        [_quantiles(*h, (0.25, 0.5, 0.75)) for h in histograms], (-1, 3)
    ).T
    spread = np.where(high > low, high - low, (ranges[1] - ranges[0]) / 2)
    gappy = np.flatnonzero(np.isnan(readings.numbers).any(axis=0))
    ranks = [
        _ranks(codes, size, weight, recipe)
        for codes, size in zip(readings.codes.T, sizes, strict=True)
    ]
    features = Features(
        *ranges, middle, np.where(spread > 0, spread, 1.0), gappy, ranks, [], [], []
    )

    distinct = [len(values) for values, _ in histograms]
    repeated = [
        j for j, n in enumerate(distinct) if recipe.bins < n <= n_rows * recipe.repeated_share
    ]
    many = [n_numbers + j for j, size in enumerate(sizes) if size > recipe.few_categories]
    folds, own_means = random.permutation(n_rows) % MEAN_FOLDS, []
    for column in repeated + many:
        values, places = np.unique(_keys(readings, column), return_inverse=True)
        table, own = _target_means(places, targets, weight, folds, recipe.prior_rows)
        features.averaged.append(column)
        features.values.append(values)
        features.means.append(table)
        own_means.append(own)
    X = features.matrix(readings, recipe.dtype, own_means)

    units = list(_units(X, features, weight, recipe)) or [Unit(0, 0.0, 0.0, False, 0.0)]
    features.expansion = _expansion(units, X if X.shape[1] else np.zeros((n_rows, 1)), weight)
    return features, X


def _ranks(codes: NDArray[Any], size: int, weight: Floats, recipe: Recipe) -> NDArray[Any]:
    totals = np.bincount(codes % (size + 2), weight, size + 2)
    common = np.argsort(-totals.round(9), kind="stable")[: recipe.peaks]
    counts = np.bincount(codes % (size + 2), None, size + 2)
    common = common[counts[common] >= recipe.fewest_rows]
    ranks = np.full(size + 2, -1, np.int16)
    ranks[common] = np.arange(len(common))
    return ranks


def _target_means(
    places: NDArray[Any], targets: Floats, weight: Floats, folds: NDArray[Any], prior: float
) -> tuple[Floats, Floats]:
    """Return each value's log weight and shrunken mean targets, and each row's from other folds."""
    terms, n = np.column_stack([weight, targets * weight[:, None]]), places.max() + 2

    def summed(rows: Any) -> Floats:
        return np.column_stack([np.bincount(places[rows], column, n) for column in terms[rows].T])

    def described(sums: Floats) -> Floats:
        return np.column_stack(
            [np.log1p(sums[:, :1].clip(0)) / 4, sums[:, 1:] / (sums[:, :1] + prior)]
        )

    total, own = summed(slice(None)), np.empty(terms.shape)
    for rows in (np.flatnonzero(folds == fold) for fold in range(MEAN_FOLDS)):
        own[rows] = described((total - summed(rows))[places[rows]])
    return described(total * (1 - 1 / MEAN_FOLDS)), own


def _units(X: NDArray[Any], features: Features, weight: Floats, recipe: Recipe) -> Iterator[Unit]:
    n_numbers, first_code = len(features.middle), len(features.middle) + len(features.gappy)
    for j in range(X.shape[1]):
        if first_code <= j < first_code + len(features.ranks):
            for rank in range(features.ranks[j - first_code].max() + 1):
                yield Unit(j, 1.0, -rank, True, recipe.peak_gain)
            continue
        values, mass = _histogram(X[:, j].astype(np.float64), weight)
        if len(values) == 2:
            yield _ramp(j, *values, recipe.peak_gain)
        elif len(values) > 2:
            low, high = _quantiles(values, mass, (0.002, 0.998))
            low, high = (low, high) if low < high else values[[0, -1]]
            clipped = values.clip(low, high)
            spread = np.sqrt(np.cov(clipped, aweights=mass, ddof=0))
            yield _ramp(j, low, high, recipe.line_gain * (high - low) / spread)
            bins = recipe.bins if j < n_numbers else recipe.mean_bins
            knots = _knots(values, mass, bins)
            for ends in zip(knots[:-1], knots[1:], strict=True):
                yield _ramp(j, *ends, recipe.ramp_gain / (len(knots) - 1) ** recipe.ramp_power)
            if j < n_numbers and len(values) <= recipe.few_values:
                for value, room in zip(
                    values,
                    np.minimum(np.diff(values, prepend=-np.inf), np.diff(values, append=np.inf)),
                    strict=True,
                ):
                    yield Unit(j, 1 / room, -value / room, True, recipe.peak_gain)


def _knots(values: Floats, mass: Floats, bins: int) -> Floats:
    if len(values) <= bins + 1:
        return values if bins else values[:1]
    capped = np.minimum(mass, mass.sum() / max(bins, 1))  # A value that fills many bins takes one.
    for _ in range(3):
        capped = np.minimum(mass, capped.sum() / max(bins, 1))
    return np.unique(_quantiles(values, capped, np.linspace(0, 1, bins + 1)))


def _ramp(column: int, low: float, high: float, gain: float) -> Unit:
    return Unit(column, 1 / (high - low), -low / (high - low), False, gain)


def _expansion(units: list[Unit], X: NDArray[Any], weight: Floats) -> tuple[NDArray[Any], ...]:
    columns, slope, offsets, is_peak, gain = np.array(units, np.float64).T
    slopes = np.zeros((X.shape[1], len(units)))
    slopes[columns.astype(int), np.arange(len(units))] = slope
    rows = slice(None, None, max(len(X) // SAMPLED_ROWS, 1))
    plain = expanded(np, X[rows], Expansion(slopes, offsets, is_peak, 0.0, 1.0))
    center = np.average(plain, axis=0, weights=weight[rows])
    return tuple(np.ascontiguousarray(a, X.dtype) for a in (slopes, offsets, is_peak, center, gain))
