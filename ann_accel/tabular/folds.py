"""Assigns rows to folds, keeping duplicates together so that none leaks into validation."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.statistics import Rows
from ann_accel.tabular.schema import ParsedTable

Hashes = NDArray[np.uint64]

# Equal rows are copies if a row would find a match by chance less often than this.
COINCIDENCE = 0.01
# Repeats in a class, or repeats with a different target, are ignored below this fraction.
TOLERANCE = 0.05
MIN_CLASS_ROWS = 50  # A class needs this many rows to show whether repeats happen by chance.
MIN_MULTIPLES = 250  # Fewer unique rows with equal counts may be a product catalogue.
MIN_REPEATED = 20  # This many repeated rows are needed to judge by continuous targets.
TOO_FEW = 0.7  # An oversampled class has at most this fraction of the expected unique rows.
PRODUCT_ROWS = 6  # Rows repeated this often on average may be sales of one product, not copies.
MIN_UNIQUE = 0.25  # The test needs this fraction of a class's rows to be unique by chance.
SAMPLED_ROWS, MAX_SHUFFLED = 2048, 12  # These bound the work of comparing with chance.


def duplicate_groups(table: ParsedTable, y: NDArray[Any]) -> Rows:
    """Return for each row the index of the first row that it duplicates, or else its own index.

    Oversampled rows are duplicates. Rows that are equal because columns have few values are not.
    """
    hashes = _hash([*table.columns(), *y.T], len(y))
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    if len(firsts) < len(y) and _are_copies(table, y, firsts, np.bincount(inverse)):
        return firsts[inverse]
    return np.arange(len(y))


def _hash(columns: Iterable[NDArray[Any]], n_rows: int) -> Hashes:
    hashes = np.zeros(n_rows, np.uint64)
    for column in columns:
        bits = np.nan_to_num(column.astype(np.float64), nan=-np.pi).view(np.uint64)
        hashes = (hashes ^ hashes >> 29 ^ bits ^ bits >> 32) * np.uint64(0x9E3779B97F4A7C15)
    return hashes


def distinct_rows(table: ParsedTable) -> Rows:
    """Return the first row with each combination of features."""
    return np.unique(_hash(table.columns(), len(table.codes)), return_index=True)[1]


def _count_unique(columns: Iterable[NDArray[Any]], n_rows: int) -> int:
    return len(np.unique(_hash(columns, n_rows)))


def _are_copies(table: ParsedTable, y: NDArray[Any], firsts: Rows, counts: Rows) -> bool:
    """Return whether equal rows are duplicates, as opposed to being equal by chance.

    `firsts` lists the unique rows, and `counts` says how often each of them occurs.
    """
    if _are_multiples(counts):
        return True
    rows_alike = np.unique(_hash(table.columns(), len(y)), return_counts=True)[1]
    has_classes = y.dtype.kind in "iu"
    classes = y[:, 0].astype(np.int64) if has_classes else np.zeros(len(y), np.int64)
    sizes, distinct = np.bincount(classes), np.bincount(classes[firsts])
    # Oversampling repeats some classes, and leaves another as it was.
    is_large = sizes >= MIN_CLASS_ROWS
    is_plain = is_large & (distinct >= (1 - TOLERANCE) * sizes)
    if is_plain.any() and (distinct < (1 - 2 * TOLERANCE) * sizes).any():
        return True
    # Copies share their target. Repeated observations of one shop or product often do not.
    agree = len(firsts) - len(rows_alike) <= max(TOLERANCE * (rows_alike > 1).sum(), 2)
    if not (agree or has_classes):
        has_ids = any(_is_id(codes[firsts]) for codes in table.codes.T)
        return not has_ids and _have_own_targets(y[firsts], counts)
    if agree and _log_matches(table, firsts) < np.log(COINCIDENCE):
        return True
    if not (is_large & (distinct <= TOO_FEW * sizes)).any():
        return False
    by_chance = _distinct_by_chance(table, classes, firsts)
    is_testable = is_large & (by_chance >= MIN_UNIQUE * sizes)
    is_repeated = is_testable & (distinct <= TOO_FEW * by_chance)
    is_plain = is_testable & (abs(distinct - by_chance) <= 2 * TOLERANCE * by_chance)
    is_resample = agree and len(y) < PRODUCT_ROWS * len(firsts)
    return bool(is_repeated.any() and (is_resample or is_plain.any()))


def _are_multiples(counts: Rows) -> bool:
    """Return whether the whole table was repeated, so that most counts share a factor."""
    usual = np.bincount(counts).argmax()
    is_even = usual > 1 and (counts % usual > 0).mean() <= TOLERANCE
    return bool(is_even and len(counts) >= MIN_MULTIPLES)


def _have_own_targets(y: NDArray[Any], counts: Rows) -> bool:
    """Return whether the repeated rows have targets that no other unique row has.

    A noisy continuous target takes the same value twice only in duplicates.
    """
    hashes = _hash(y.T, len(y))
    _, inverse, sharers = np.unique(hashes, return_inverse=True, return_counts=True)
    repeats = counts - 1
    is_own = repeats[sharers[inverse] > 1].sum() <= TOLERANCE * repeats.sum()
    return bool(is_own and np.count_nonzero(repeats) >= MIN_REPEATED)


def _log_matches(table: ParsedTable, firsts: Rows) -> float:
    """Return the logarithm of how many matches a row would find if the columns were independent."""
    columns = [*table.numbers.T, *(c for c in table.codes.T if not _is_id(c[firsts]))]
    return float(np.log(len(table.codes)) + sum(np.log(_match_rate(column)) for column in columns))


def _is_id(column: NDArray[Any]) -> bool:
    """Return whether a column looks like an identifier, with a new value in most unique rows."""
    return 2 * len(np.unique(column)) > len(column)


def _distinct_by_chance(table: ParsedTable, classes: Rows, firsts: Rows) -> Rows:
    """Return each class's number of distinct rows, once each column is shuffled within classes."""
    random = np.random.default_rng(0)
    columns = _independent_columns(table, firsts)
    ends = np.bincount(classes).cumsum()
    counts = []
    for rows in np.split(classes.argsort(), ends[:-1]):
        shuffled = (column[random.permutation(rows)] for column in columns)
        counts.append(_count_unique(shuffled, len(rows)))
    return np.array(counts)


def _independent_columns(table: ParsedTable, firsts: Rows) -> list[NDArray[Any]]:
    """Return the columns that are neither identifiers nor determined by another column."""
    sample = firsts[:: max(len(firsts) // SAMPLED_ROWS, 1)]

    def count(*columns: NDArray[Any]) -> int:
        return _count_unique((column[sample] for column in columns), len(sample))

    free: list[NDArray[Any]] = []
    for column in sorted(table.columns(), key=count, reverse=True):
        if len(free) == MAX_SHUFFLED:
            break
        if all(count(each, column) > count(each) for each in free) and not _is_id(column[firsts]):
            free.append(column)
    return free


def _match_rate(column: NDArray[Any]) -> float:
    """Return the probability that two random rows have the same value."""
    return float(((np.unique(column, return_counts=True)[1] / len(column)) ** 2).sum())


def assign_folds(
    groups: Rows, strata: NDArray[Any] | None, count: int, random: np.random.RandomState
) -> Rows:
    """Return each row's fold out of `count`, stratified by `strata` if that is given.

    The rows of one of `groups` share a fold. The only row of a class gets -1, for no fold.
    """
    order = random.permutation(np.flatnonzero(groups == np.arange(len(groups))))
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    folds = np.empty(len(groups), np.int64)
    folds[order] = np.arange(len(order)) % count
    if strata is not None:
        folds[np.bincount(strata[order])[strata] == 1] = -1
    return folds[groups]
