"""Reads a column as times, and chooses the order of its dates' fields and their century.

A column's notation has an "order", a "first_year" for years of two digits, "utc" if its text names
that zone, and "months" if it is like "09/19", each only if the training table showed it.
"""

import datetime
from collections.abc import Container
from typing import Any

import numpy as np

from ann_accel.data.tables import Distinct, as_seconds, as_time
from ann_accel.data.time_text import (
    ANY_ORDER,
    DAY_FIRST,
    MONTH_FIRST,
    ORDERS,
    YEAR_FIRST,
    Stamp,
    stamp,
)
from ann_accel.tabular.invalid_values import FEW_WORDS, Parsed, is_promising

FIRST_YEAR = 1969  # Years of two digits count from here in POSIX.
EARLIEST_FIRST_YEAR, YEARS_BEFORE = 1901, 10
CLEARLY = 3  # An order wins if the others spread the dates over so many times the period.
CALENDAR_DAYS, CALENDAR_MONTHS = 20, 10  # distinct ones, which versions and codes seldom have

_REMEDY = "Convert the column to dates first, as with pandas.to_datetime(column, format=...)"

Times = dict[int, datetime.datetime]
Stamps = dict[int, Stamp]


def learn(column: Distinct) -> Parsed | None:
    """Read a training column, or return None if it holds other things than times."""
    if not is_promising(column, _can_read):
        return None
    parsed, times, stamps = _scanned(column, ())
    if not _fills_calendar(stamps, len(parsed.strays)):
        _drop_loose(parsed, stamps, ("day", "month"))
    elif any(each.loose == "month" for each in stamps.values()):
        parsed.notation["months"] = True
    if orders := _best_orders(stamps):
        parsed.notation["order"] = _chosen_order(parsed, orders, stamps, column)
    order = parsed.notation.get("order", ANY_ORDER)
    if years := _short_years(stamps, order):
        parsed.notation["first_year"] = _first_year(years)
    _resolve(parsed, times, stamps, order, parsed.notation.get("first_year", FIRST_YEAR))
    _fill(parsed, times, column, None)
    if parsed.has_zone and _is_utc_text(column, times):
        parsed.notation["utc"] = True
    return parsed


def read(
    column: Distinct,
    notation: dict[str, Any],
    gaps: Container[str] | None,
    had_zone: bool,
    limits: Any,
) -> Parsed:
    """Read a later column.

    `gaps` are words that were strays in training, or None if there were no strays. `limits` are the
    first and the last time in training.
    """
    parsed, times, stamps = _scanned(column, gaps or ())
    if "months" not in notation and any(each.loose == "month" for each in stamps.values()):
        ends = np.array(limits).astype("M8[s]")
        if (ends != ends.astype("M8[M]")).any():  # Among days, "09/19" may be one without a year.
            _drop_loose(parsed, stamps, ("month",))
    if stamps:
        year = int(1970 + limits[0] / (365.25 * 86_400)) - YEARS_BEFORE
        first_year = notation.get("first_year") or min(max(year, EARLIEST_FIRST_YEAR), 2000)
        order = _later_order(stamps, column, notation.get("order"), first_year, limits)
        _resolve(parsed, times, stamps, order, first_year)
    _fill(parsed, times, column, had_zone)
    if parsed.has_zone and not had_zone and _is_utc_text(column, times):
        parsed.notation["utc"] = True
    return parsed


def _fills_calendar(stamps: Stamps, n_strays: int) -> bool:
    """Return whether texts such as "14.9.19" or "09/19" vary as dates do, and not as codes do."""
    forms = {each.loose for each in stamps.values()} - {""}
    if len(forms) != 1 or n_strays > max(len(stamps) / 10, FEW_WORDS):
        return False
    dates = [date for each in stamps.values() if each.loose for date in each.dates.values()]
    if forms == {"day"}:
        return len({date.day for date in dates}) >= CALENDAR_DAYS
    years = {date.year % 100 for date in dates}
    may_be_days = max(years) <= 12 or (max(years) <= 31 and len(years) >= CALENDAR_DAYS)
    return len({date.month for date in dates}) >= CALENDAR_MONTHS and not may_be_days


def _drop_loose(parsed: Parsed, stamps: Stamps, forms: tuple[str, ...]) -> None:
    for place in [place for place, each in stamps.items() if each.loose in forms]:
        del stamps[place]
        parsed.strays.append(place)


def _is_utc_text(column: Distinct, times: Times) -> bool:
    return all(isinstance(column.items[at], str) and not t.utcoffset() for at, t in times.items())


def _can_read(item: Any) -> bool:
    try:
        as_time(item)
    except ValueError:
        return isinstance(item, str) and stamp(item) is not None
    return True


def _scanned(column: Distinct, gaps: Container[str]) -> tuple[Parsed, Times, Stamps]:
    """Return the values that are times already or in ISO form, and the other texts' stamps."""
    parsed = Parsed(np.full(len(column.items), np.nan))
    times, stamps = {}, {}
    for place, item in enumerate(column.items):
        try:
            if item not in gaps and (time := as_time(item)):
                times[place] = time
        except ValueError:
            if isinstance(item, str) and (found := stamp(item)):
                stamps[place] = found
            else:
                parsed.strays.append(place)
    return parsed, times, stamps


def _best_orders(stamps: Stamps) -> list[str]:
    """Return the orders in which most of the texts are dates, if any text needs an order."""
    counts = {order: sum(order in each.dates for each in stamps.values()) for order in ORDERS}
    most = max(counts.values())
    if most and counts[YEAR_FIRST] >= max(counts[DAY_FIRST], counts[MONTH_FIRST]):
        # An impossible 31/02/21 is a date in 2031, which must not decide for the year first.
        most = max(counts[DAY_FIRST], counts[MONTH_FIRST]) or most
        return [order for order in ORDERS if counts[order] >= max(most, counts[YEAR_FIRST] / 2)]
    return [order for order in ORDERS if most and counts[order] == most]


def _chosen_order(parsed: Parsed, orders: list[str], stamps: Stamps, column: Distinct) -> str:
    """Choose among orders that all fit. Note any doubt."""
    dates = {o: [each.dates[o] for each in stamps.values() if o in each.dates] for o in orders}
    years = {order: len({date.year for date in dates[order]}) for order in orders}
    orders = [order for order in orders if years[order] < CLEARLY * min(years.values())]
    # The first of every month is far likelier than the first twelve days of every January.
    monthly = [order for order in orders if len({date.day for date in dates[order]}) == 1]
    if len(orders) == 1 or (len(monthly) == 1 and years[monthly[0]] > 1):
        return (monthly or orders)[0]
    for place, each in stamps.items():
        if len({each.dates[order] for order in orders if order in each.dates}) > 1:
            text = column.items[place]
            is_european = "." in text.split()[0] and DAY_FIRST in orders
            order = DAY_FIRST if is_european and not monthly else (monthly or orders)[0]
            parsed.doubts.append(
                f"can be read in two ways: dates such as {text!r} may be {' or '.join(orders)}. "
                f"They are read as {order}. {_REMEDY}."
            )
            return order
    return orders[0]


def _later_order(
    stamps: Stamps, column: Distinct, kept: str | None, first_year: int, limits: Any
) -> str:
    orders = _best_orders(stamps)
    if not orders or kept in orders:
        return kept or ANY_ORDER
    if kept:
        others = [at for at, each in stamps.items() if orders[0] in each.dates]
        misfits = [at for at in others if kept not in stamps[at].dates]
        if len(misfits) > max(len(others) / 10, 1):
            text = column.items[misfits[0]]
            raise ValueError(f"{text!r} is {orders[0]}, and they were {kept}. {_REMEDY}")
        return kept
    if YEAR_FIRST in orders and len(orders) > 1:  # The training years tell which field is the year.
        margin = (limits[1] - limits[0]) / 2 + 366 * 86_400
        middle = (limits[0] + limits[1]) / 2

        def near(order: str) -> int:
            times = filter(None, (each.at(order, first_year) for each in stamps.values()))
            return sum(abs(as_seconds(time) - middle) <= margin for time in times)

        counts = {order: near(order) for order in orders}
        orders = [order for order in orders if counts[order] == max(counts.values())]
    trial = Parsed(np.empty(0))
    order = _chosen_order(trial, orders, stamps, column)
    if trial.doubts:
        text = next(column.items[at] for at, each in stamps.items() if len(each.dates) > 1)
        raise ValueError(f"{text!r} may be {' or '.join(orders)}. {_REMEDY}")
    return order


def _short_years(stamps: Stamps, order: str) -> set[int]:
    times = (each.at(order, 2000) for each in stamps.values() if not each.has_century)
    return {time.year % 100 for time in times if time}


def _first_year(years: set[int]) -> int:
    """Return the start of the hundred years in which years of two digits lie closest together."""
    ordered = np.array(sorted(years))
    gaps = (ordered - np.roll(ordered, 1) - 1) % 100 + 1  # from the year before each
    start, end = int(ordered[gaps.argmax()]), int(ordered[gaps.argmax() - 1])
    century = 1900 if start > end or end >= FIRST_YEAR % 100 else 2000
    return max(century + start - int(gaps.max()) // 2, EARLIEST_FIRST_YEAR)


def _resolve(parsed: Parsed, times: Times, stamps: Stamps, order: str, first_year: int) -> None:
    for place, each in stamps.items():
        if time := each.at(order, first_year):
            times[place] = time
        else:
            parsed.strays.append(place)
            parsed.impossible.add(place)
    if names := sorted({each.unknown_zone for each in stamps.values()} - {""}):
        parsed.doubts.append(
            f"has the time zone {names[0]!r}, whose offset is not known, so it is read as UTC. "
            "Write an offset such as +05:30 in its place."
        )


def _fill(parsed: Parsed, times: Times, column: Distinct, had_zone: bool | None) -> None:
    """Times with a zone and without one cannot be compared, so the fewer are strays."""
    zoned = [place for place, time in times.items() if time.tzinfo]
    if times:
        parsed.has_zone = bool(zoned)
    if 0 < len(zoned) < len(times):
        counts = column.counts()
        is_usual = bool(2 * counts[zoned].sum() > counts[list(times)].sum())
        parsed.has_zone = is_usual if had_zone is None else had_zone
        for place in [at for at, time in times.items() if bool(time.tzinfo) != parsed.has_zone]:
            del times[place]
            parsed.strays.append(place)
    for place, time in times.items():
        parsed.values[place] = as_seconds(time)
