"""Deals a table's rows into folds, so that nothing that is held out has been trained on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.tabular.schema import Readings

Rows = NDArray[np.int64]

# Equal rows are copies if a row would find a match by chance less often than this.
COINCIDENCE = 0.01


def originals(readings: Readings, y: Any) -> Rows:
    """Return for each row the first of which it is a copy, as from oversampling, or itself.

    Rows that are equal only because the columns have few values are separate observations.
    """
    n = len(y)
    marks = np.zeros(n, np.uint64)  # a hash of each row
    for column in (*readings.numbers.T, *readings.codes.T, *y.T):
        bits = np.nan_to_num(column.astype(np.float64), nan=-np.pi).view(np.uint64)
        marks = (marks ^ marks >> 29 ^ bits ^ bits >> 32) * np.uint64(0x9E3779B97F4A7C15)
    _, firsts, places = np.unique(marks, return_index=True, return_inverse=True)
    if len(firsts) < n:
        counts = (np.unique(column, return_counts=True)[1] for column in readings.numbers.T)
        if n * np.prod([((count / n) ** 2).sum() for count in counts]) < COINCIDENCE:
            return firsts[places]
    return np.arange(n)


def dealt(sources: Rows, strata: Any, count: int, random: np.random.RandomState) -> Rows:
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
