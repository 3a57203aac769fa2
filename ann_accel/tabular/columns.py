"""The rules for one column: when it holds numbers, a time's parts, and a value's category."""

import math
import re
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from ann_accel.data.tables import Column, Floats, as_key, as_number, as_time

MISSING, UNSEEN = -1, -2  # codes that are no category's
DAY = 86_400
STRAY_SHARE, MANY_NUMBERS = 0.05, 20  # Among so many distinct numbers, so few words are gaps.
_CODE = re.compile(r"0\d+")  # A leading zero tells a code from a number.


def calendar(seconds: Floats) -> list[Floats]:
    """Return times with their month, day of the month, weekday and hour."""
    days = np.nan_to_num(seconds // DAY).astype("M8[D]")
    months = days.astype("M8[M]")
    parts = (months.astype(int) % 12, (days - months).astype(int), (days.astype(int) + 3) % 7)
    gaps = 0 * seconds  # NaN where the time is missing
    return [seconds, *(part + gaps for part in parts), seconds % DAY / 3600]


CALENDAR_PARTS = len(calendar(np.zeros(0)))


def varies(numbers: Floats) -> bool:
    gaps = np.isnan(numbers)
    return not gaps.all() and bool(gaps.any() or numbers.min() < numbers.max())


def range_of(column: Floats) -> tuple[float, float]:
    """An infinity counts as a value well beyond the others."""
    finite = column[np.isfinite(column)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    room = min(high - low, 1e300) or max(abs(high), 1.0)
    if -np.inf in column:
        low -= room
    if np.inf in column:
        high += room
    return low, high


def numbers_and_strays(column: Column) -> tuple[Any, list[str]]:
    """Return a column's numbers with the few words among them, or None if it holds other things."""
    kind = column.values.dtype.kind
    if kind in "bfm" or (kind in "iu" and abs(column.values.astype(np.float64)).max() < 2**53):
        return column.numbers(), []
    items, codes = column.distinct()
    read, words = {}, {}
    for place, item in enumerate(items):
        try:
            read[place] = as_number(item)
        except ValueError:
            words[place] = item
        if isinstance(item, str) and _CODE.fullmatch(item):
            return None, []
    numbers = {place: number for place, number in read.items() if not math.isnan(number)}
    long = [place for place, number in numbers.items() if 2**53 <= abs(number) < np.inf]
    if len({numbers[place] for place in long}) < len(long) or (len(items) > 1 and not numbers):
        return None, []  # Identifiers that differ beyond a float's digits, or only blank words.
    if words and not (
        len(numbers) >= MANY_NUMBERS
        and all(isinstance(word, str) for word in words.values())
        and np.isin(codes, list(words)).mean() <= STRAY_SHARE
    ):
        return None, []
    by_code = np.array([numbers.get(place, np.nan) for place in range(len(items) + 1)])
    return by_code[codes], sorted(words.values())


def codes_by_number(names: list[str]) -> dict[float, list[int]]:
    codes: dict[float, list[int]] = {}
    for code, name in enumerate(names):
        if name[0] in "0123456789+-. TtFf":  # Most other names need no trying.
            with suppress(ValueError):
                if not math.isnan(number := as_number(name)):
                    codes.setdefault(number, []).append(code)
    return codes


def match(value: Any, known: dict[str, int], by_number: dict[float, list[int]]) -> int:
    """Find the category that a value of another type stands for, as 501 does for "00501"."""
    if isinstance(value, str):
        with suppress(ValueError):
            if time := as_time(value):
                return known.get(as_key(time), UNSEEN)
        with suppress(ValueError):
            codes = by_number.get(as_number(value), [])
            return codes[0] if len(codes) == 1 else UNSEEN
        return UNSEEN
    if not isinstance(value, Number | np.bool_) or isinstance(value, np.timedelta64):
        return UNSEEN
    codes = by_number.get(as_number(value), [])
    if len(codes) > 1 or not by_number:
        how_many = "several" if codes else "none"
        raise ValueError(f"has {value!r}, which {how_many} of them could mean")
    return codes[0] if codes else UNSEEN
