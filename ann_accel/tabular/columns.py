"""Computes the range of a numeric column, and the calendar parts of a column of times."""

import numpy as np

from ann_accel.data.statistics import Floats

DAY = 86_400


def calendar(seconds: Floats) -> list[Floats]:
    """Return the times themselves, then their month, day of the month, weekday and hour."""
    days = np.nan_to_num(seconds // DAY).astype("M8[D]")
    months = days.astype("M8[M]")
    parts = (months.astype(int) % 12, (days - months).astype(int), (days.astype(int) + 3) % 7)
    missing = 0 * seconds  # NaN where the time is missing
    return [seconds, *(part + missing for part in parts), seconds % DAY / 3600]


CALENDAR_PARTS = len(calendar(np.zeros(0)))


def varies(numbers: Floats) -> bool:
    missing = np.isnan(numbers)
    return not missing.all() and bool(missing.any() or numbers.min() < numbers.max())


def range_of(column: Floats) -> tuple[float, float]:
    """Return a column's minimum and maximum. Infinity counts as one range beyond the rest."""
    finite = column[np.isfinite(column)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    width = min(high - low, 1e300) or max(abs(high), 1.0)
    if -np.inf in column:
        low -= width
    if np.inf in column:
        high += width
    return low, high
