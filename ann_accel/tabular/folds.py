"""Deals a table's rows into folds, so that nothing that is held out has been trained on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.tabular.schema import ParsedTable

Rows = NDArray[np.int64]
Marks = NDArray[np.uint64]

# Equal rows are copies if a row would find a match by chance less often than this.
COINCIDENCE = 0.01
# Below this share, the repeats in a class or the repeats with another target count as none.
HARDLY_ANY = 0.05
FEWEST_IN_CLASS = 50  # rows, for a class without repeats to show that they do not happen by chance
FEWEST_MULTIPLES = 250  # distinct rows, since fewer may be a list of products that is gone through
FEWEST_REPEATED = 20  # distinct rows, for their continuous targets to show that they are copies
TOO_FEW = 0.7  # of the distinct rows that chance gives, up to which a class has been copied
PRODUCT_ROWS = 6  # From this average, equal rows may be the sales of a product, and not a resample.
ROOM = 0.25  # of a class's rows must differ by chance, or the columns have too few values to tell
SAMPLED_ROWS, MOST_SHUFFLED = 2048, 12  # These bound the work of comparing with chance.


def duplicate_groups(readings: ParsedTable, y: Any) -> Rows:
    """Return for each row the first of which it is a copy, as from oversampling, or itself.

    Rows that are equal only because the columns have few values are separate observations.
    """
    n = len(y)
    inputs = _inputs(readings)
    _, firsts, places = np.unique(_hashed(inputs, y.T), return_index=True, return_inverse=True)
    if len(firsts) < n and _are_copies(readings, y, inputs, firsts, np.bincount(places)):
        return firsts[places]
    return np.arange(n)


def _hashed(marks: Marks, columns: Any) -> Marks:
    for column in columns:
        bits = np.nan_to_num(column.astype(np.float64), nan=-np.pi).view(np.uint64)
        marks = (marks ^ marks >> 29 ^ bits ^ bits >> 32) * np.uint64(0x9E3779B97F4A7C15)
    return marks


def distinct_rows(readings: ParsedTable) -> Rows:
    """Return the first row with each combination of features."""
    return np.unique(_inputs(readings), return_index=True)[1]


def _inputs(readings: ParsedTable) -> Marks:
    columns = (*readings.numbers.T, *readings.codes.T)
    return _hashed(np.zeros(len(readings.codes), np.uint64), columns)


def _are_copies(readings: ParsedTable, y: Any, inputs: Marks, firsts: Rows, counts: Rows) -> bool:
    """Return whether equal rows are copies.

    `inputs` has a hash of each row's features, `firsts` lists the distinct rows, and `counts` says
    how often each of those occurs.
    """
    if _are_multiples(counts):
        return True
    rows_alike = np.unique(inputs, return_counts=True)[1]
    has_classes = y.dtype.kind in "iu"
    classes = y[:, 0].astype(np.int64) if has_classes else np.zeros(len(y), np.int64)
    sizes, distinct = np.bincount(classes), np.bincount(classes[firsts])
    # Oversampling repeats some classes, and leaves another as it was.
    is_large = sizes >= FEWEST_IN_CLASS
    is_plain = is_large & (distinct >= (1 - HARDLY_ANY) * sizes)
    if is_plain.any() and (distinct < (1 - 2 * HARDLY_ANY) * sizes).any():
        return True
    # Copies share their target. Repeated observations of one shop or product often do not.
    agree = len(firsts) - len(rows_alike) <= max(HARDLY_ANY * (rows_alike > 1).sum(), 2)
    if not (agree or has_classes):
        has_names = any(_is_name(codes[firsts]) for codes in readings.codes.T)
        return not has_names and _have_own_targets(y[firsts], counts)
    if agree and _log_matches(readings, firsts) < np.log(COINCIDENCE):
        return True
    if not (is_large & (distinct <= TOO_FEW * sizes)).any():
        return False
    by_chance = _distinct_by_chance(readings, classes, firsts)
    has_room = is_large & (by_chance >= ROOM * sizes)
    is_repeated = has_room & (distinct <= TOO_FEW * by_chance)
    is_plain = has_room & (abs(distinct - by_chance) <= 2 * HARDLY_ANY * by_chance)
    is_resample = agree and len(y) < PRODUCT_ROWS * len(firsts)
    return bool(is_repeated.any() and (is_resample or is_plain.any()))


def _are_multiples(counts: Rows) -> bool:
    """Return whether the whole table was repeated, since chance gives no such even counts."""
    usual = np.bincount(counts).argmax()
    is_even = usual > 1 and (counts % usual > 0).mean() <= HARDLY_ANY
    return bool(is_even and len(counts) >= FEWEST_MULTIPLES)


def _have_own_targets(y: Any, counts: Rows) -> bool:
    """Return whether the repeated rows have targets that no other distinct row has.

    A continuous target that the features do not fix recurs only in copies.
    """
    marks = _hashed(np.zeros(len(y), np.uint64), y.T)
    _, places, sharers = np.unique(marks, return_inverse=True, return_counts=True)
    repeats = counts - 1
    is_own = repeats[sharers[places] > 1].sum() <= HARDLY_ANY * repeats.sum()
    return bool(is_own and np.count_nonzero(repeats) >= FEWEST_REPEATED)


def _log_matches(readings: ParsedTable, firsts: Rows) -> float:
    """Return the logarithm of how many matches a row would find if the columns were independent."""
    columns = [*readings.numbers.T, *(c for c in readings.codes.T if not _is_name(c[firsts]))]
    return float(np.log(len(readings.codes)) + sum(np.log(_chance(column)) for column in columns))


def _is_name(column: NDArray[Any]) -> bool:
    """Values that set the distinct rows apart may as well be the names of repeated products."""
    return 2 * len(np.unique(column)) > len(column)


def _distinct_by_chance(readings: ParsedTable, classes: Rows, firsts: Rows) -> Rows:
    """Return each class's number of distinct rows, once each column is shuffled within classes."""
    random = np.random.default_rng(0)
    columns = _free_columns(readings, firsts)
    ends = np.bincount(classes).cumsum()
    counts = []
    for rows in np.split(classes.argsort(), ends[:-1]):
        shuffled = (column[random.permutation(rows)] for column in columns)
        counts.append(len(np.unique(_hashed(np.zeros(len(rows), np.uint64), shuffled))))
    return np.array(counts)


def _free_columns(readings: ParsedTable, firsts: Rows) -> list[NDArray[Any]]:
    """Return columns that are not names, and that no other fixes as a town fixes its country."""
    sample = firsts[:: max(len(firsts) // SAMPLED_ROWS, 1)]

    def count(*columns: NDArray[Any]) -> int:
        sampled = (column[sample] for column in columns)
        return len(np.unique(_hashed(np.zeros(len(sample), np.uint64), sampled)))

    free: list[NDArray[Any]] = []
    for column in sorted([*readings.numbers.T, *readings.codes.T], key=count, reverse=True):
        if len(free) == MOST_SHUFFLED:
            break
        if all(count(each, column) > count(each) for each in free) and not _is_name(column[firsts]):
            free.append(column)
    return free


def _chance(column: NDArray[Any]) -> float:
    """Return the chance that two rows have the same value."""
    return float(((np.unique(column, return_counts=True)[1] / len(column)) ** 2).sum())


def assign_folds(sources: Rows, strata: Any, count: int, random: np.random.RandomState) -> Rows:
    """Return each row's fold, class by class. Copies follow their original, given in `sources`.

    The only row of a class is in no fold.
    """
    order = random.permutation(np.flatnonzero(sources == np.arange(len(sources))))
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    folds = np.empty(len(sources), np.int64)
    folds[order] = np.arange(len(order)) % count
    if strata is not None:
        folds[np.bincount(strata[order])[strata] == 1] = -1
    return folds[sources]
