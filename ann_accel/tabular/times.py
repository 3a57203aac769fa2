"""Parses a column as times, and infers the order of day, month and year, and the century.

A column's notation is a dict with an "order", a "first_year" for two-digit years, "utc" if its text
names that zone, and "months" if it is like "09/19", each only if training showed it.
"""

import datetime
from collections.abc import Container
from typing import Any

import numpy as np

from ann_accel.data import time_text
from ann_accel.data.statistics import Floats
from ann_accel.data.tables import Factorized, as_seconds, as_time
from ann_accel.data.time_text import ANY_ORDER, DAY_FIRST, MONTH_FIRST, ORDERS, YEAR_FIRST
from ann_accel.tabular.invalid_values import FEW_WORDS, Parsed, looks_parsable

FIRST_YEAR = 1969  # Years of two digits count from here in POSIX.
EARLIEST_FIRST_YEAR, YEARS_BEFORE = 1901, 10
SPREAD_RATIO = 3  # An order wins if the others spread the dates over this many times as many years.
CALENDAR_DAYS, CALENDAR_MONTHS = 20, 10  # Versions and codes seldom show this many of either.

_REMEDY = "Convert the column to dates first, as with pandas.to_datetime(column, format=...)"

Times = dict[int, datetime.datetime]
DateTexts = dict[int, time_text.ParsedTime]


def learn(column: Factorized) -> Parsed | None:
    """Parse a training column, or return None if it does not hold times."""
    if not looks_parsable(column, as_time, time_text.parse_time):
        return None
    parsed, times, texts = _scan(column, ())
    if not _fills_calendar(texts, len(parsed.invalid)):
        _drop_code_like(parsed, texts, ("day", "month"))
    elif any(each.code_like == "month" for each in texts.values()):
        parsed.notation["months"] = True
    if orders := _best_orders(texts):
        parsed.notation["order"] = _infer_order(parsed, orders, texts, column)
    order = parsed.notation.get("order", ANY_ORDER)
    if years := _short_years(texts, order):
        parsed.notation["first_year"] = _first_year(years)
    _resolve(parsed, times, texts, order, parsed.notation.get("first_year", FIRST_YEAR))
    _fill(parsed, times, column, None)
    if parsed.has_zone and _is_utc_text(column, times):
        parsed.notation["utc"] = True
    return parsed


def read(
    column: Factorized,
    notation: dict[str, Any],
    na_values: Container[str] | None,
    had_zone: bool,
    limits: Floats,
) -> Parsed:
    """Parse a column after training, whose first and last times in seconds were `limits`.

    `na_values` are the invalid texts that training treated as missing, or None if it met none.
    """
    parsed, times, texts = _scan(column, na_values or ())
    if "months" not in notation and any(each.code_like == "month" for each in texts.values()):
        ends = np.array(limits).astype("M8[s]")
        if (ends != ends.astype("M8[M]")).any():  # Among days, "09/19" may be one without a year.
            _drop_code_like(parsed, texts, ("month",))
    if texts:
        year = int(1970 + limits[0] / (365.25 * 86_400)) - YEARS_BEFORE
        first_year = notation.get("first_year") or min(max(year, EARLIEST_FIRST_YEAR), 2000)
        order = _later_order(texts, column, notation.get("order"), first_year, limits)
        _resolve(parsed, times, texts, order, first_year)
    _fill(parsed, times, column, had_zone)
    if parsed.has_zone and not had_zone and _is_utc_text(column, times):
        parsed.notation["utc"] = True
    return parsed


def _fills_calendar(texts: DateTexts, n_invalid: int) -> bool:
    """Return whether texts such as "14.9.19" or "09/19" vary as dates do, and not as codes do."""
    forms = {each.code_like for each in texts.values()} - {""}
    if len(forms) != 1 or n_invalid > max(len(texts) / 10, FEW_WORDS):
        return False
    dates = [date for each in texts.values() if each.code_like for date in each.dates.values()]
    if forms == {"day"}:
        return len({date.day for date in dates}) >= CALENDAR_DAYS
    years = {date.year % 100 for date in dates}
    may_be_days = max(years) <= 12 or (max(years) <= 31 and len(years) >= CALENDAR_DAYS)
    return len({date.month for date in dates}) >= CALENDAR_MONTHS and not may_be_days


def _drop_code_like(parsed: Parsed, texts: DateTexts, forms: tuple[str, ...]) -> None:
    for i in [i for i, each in texts.items() if each.code_like in forms]:
        del texts[i]
        parsed.invalid.append(i)


def _is_utc_text(column: Factorized, times: Times) -> bool:
    return all(isinstance(column.items[i], str) and not t.utcoffset() for i, t in times.items())


def _scan(column: Factorized, na_values: Container[str]) -> tuple[Parsed, Times, DateTexts]:
    """Return a result to fill in, the values that are times or ISO text, and the other dates."""
    parsed = Parsed(np.full(len(column.items), np.nan))
    times, texts = {}, {}
    for i, item in enumerate(column.items):
        try:
            if item not in na_values and (time := as_time(item)):
                times[i] = time
        except ValueError:
            if isinstance(item, str) and (found := time_text.parse_time(item)):
                texts[i] = found
            else:
                parsed.invalid.append(i)
    return parsed, times, texts


def _best_orders(texts: DateTexts) -> list[str]:
    """Return the orders in which most of the texts are dates, if any text needs an order."""
    counts = {order: sum(order in each.dates for each in texts.values()) for order in ORDERS}
    most = max(counts.values())
    if most and counts[YEAR_FIRST] >= max(counts[DAY_FIRST], counts[MONTH_FIRST]):
        # An impossible 31/02/21 is a date in 2031, which must not decide for the year first.
        most = max(counts[DAY_FIRST], counts[MONTH_FIRST]) or most
        return [order for order in ORDERS if counts[order] >= max(most, counts[YEAR_FIRST] / 2)]
    return [order for order in ORDERS if most and counts[order] == most]


def _infer_order(parsed: Parsed, orders: list[str], texts: DateTexts, column: Factorized) -> str:
    """Choose among field orders that all fit the dates. Add a warning if it is a guess."""
    dates = {o: [each.dates[o] for each in texts.values() if o in each.dates] for o in orders}
    years = {order: len({date.year for date in dates[order]}) for order in orders}
    orders = [order for order in orders if years[order] < SPREAD_RATIO * min(years.values())]
    # The first of every month is far likelier than the first twelve days of every January.
    monthly = [order for order in orders if len({date.day for date in dates[order]}) == 1]
    if len(orders) == 1 or (len(monthly) == 1 and years[monthly[0]] > 1):
        return (monthly or orders)[0]
    for i, each in texts.items():
        if len({each.dates[order] for order in orders if order in each.dates}) > 1:
            text = column.items[i]
            is_european = "." in text.split()[0] and DAY_FIRST in orders
            order = DAY_FIRST if is_european and not monthly else (monthly or orders)[0]
            parsed.warnings.append(
                f"can be read in two ways: dates such as {text!r} may be {' or '.join(orders)}. "
                f"They are read as {order}. {_REMEDY}."
            )
            return order
    return orders[0]


def _later_order(
    texts: DateTexts, column: Factorized, kept: str | None, first_year: int, limits: Floats
) -> str:
    orders = _best_orders(texts)
    if not orders or kept in orders:
        return kept or ANY_ORDER
    if kept:
        others = [i for i, each in texts.items() if orders[0] in each.dates]
        misfits = [i for i in others if kept not in texts[i].dates]
        if len(misfits) > max(len(others) / 10, 1):
            text = column.items[misfits[0]]
            raise ValueError(f"{text!r} is {orders[0]}, and they were {kept}. {_REMEDY}")
        return kept
    if YEAR_FIRST in orders and len(orders) > 1:  # The training years tell which field is the year.
        margin = (limits[1] - limits[0]) / 2 + 366 * 86_400
        middle = (limits[0] + limits[1]) / 2

        def near(order: str) -> int:
            times = filter(None, (each.at(order, first_year) for each in texts.values()))
            return sum(abs(as_seconds(time) - middle) <= margin for time in times)

        counts = {order: near(order) for order in orders}
        orders = [order for order in orders if counts[order] == max(counts.values())]
    trial = Parsed(np.empty(0))
    order = _infer_order(trial, orders, texts, column)
    if trial.warnings:
        text = next(column.items[i] for i, each in texts.items() if len(each.dates) > 1)
        raise ValueError(f"{text!r} may be {' or '.join(orders)}. {_REMEDY}")
    return order


def _short_years(texts: DateTexts, order: str) -> set[int]:
    times = (each.at(order, 2000) for each in texts.values() if not each.has_century)
    return {time.year % 100 for time in times if time}


def _first_year(years: set[int]) -> int:
    """Return the start of the hundred years in which years of two digits lie closest together."""
    ordered = np.array(sorted(years))
    gaps = (ordered - np.roll(ordered, 1) - 1) % 100 + 1  # from the year before each
    start, end = int(ordered[gaps.argmax()]), int(ordered[gaps.argmax() - 1])
    century = 1900 if start > end or end >= FIRST_YEAR % 100 else 2000
    return max(century + start - int(gaps.max()) // 2, EARLIEST_FIRST_YEAR)


def _resolve(parsed: Parsed, times: Times, texts: DateTexts, order: str, first_year: int) -> None:
    for i, each in texts.items():
        if time := each.at(order, first_year):
            times[i] = time
        else:
            parsed.invalid.append(i)
            parsed.impossible.add(i)
    if names := sorted({each.unknown_zone for each in texts.values()} - {""}):
        parsed.warnings.append(
            f"has the time zone {names[0]!r}, whose offset is not known, so it is read as UTC. "
            "Write an offset such as +05:30 in its place."
        )


def _fill(parsed: Parsed, times: Times, column: Factorized, had_zone: bool | None) -> None:
    """Store the times as seconds. If only some have a time zone, the minority are invalid."""
    zoned = [i for i, time in times.items() if time.tzinfo]
    if times:
        parsed.has_zone = bool(zoned)
    if 0 < len(zoned) < len(times):
        counts = column.counts()
        is_usual = bool(2 * counts[zoned].sum() > counts[list(times)].sum())
        parsed.has_zone = is_usual if had_zone is None else had_zone
        for i in [i for i, time in times.items() if bool(time.tzinfo) != parsed.has_zone]:
            del times[i]
            parsed.invalid.append(i)
    for i, time in times.items():
        parsed.values[i] = as_seconds(time)
