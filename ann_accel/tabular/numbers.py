"""Reads a column as numbers, and chooses its decimal mark and its unit.

A column's notation has a "mark" and a "unit", each only if the training table showed one.
"""

import datetime
import math
import re
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.number_text import (
    CLOCK,
    LOOSE_CURRENCIES,
    Quantity,
    is_currency,
    is_symbol,
    quantity,
)
from ann_accel.data.tables import FEW_ROWS, Distinct, Floats, as_number
from ann_accel.tabular.invalid_values import (
    FEWEST_VALUES,
    STRAY_SHARE,
    Parsed,
    are_many,
    is_promising,
)

PADDED_SHARE = 0.01  # of rows with a leading zero, beyond which they are not typing mistakes
CODE_WIDTH = 4  # Whole numbers that all have one width of at least this may be postcodes.
CODE_REPEATS = 4  # rows for the average value, from which a letter after it makes it a code
SLACK = 1.5  # A value fits the training range up to this multiple of its largest magnitude.
ABSURD = 30.0  # At this multiple, a value cannot be in the notation of the training table.
PERCENT_POINTS = 10.0  # A column that reaches this does not hold percentages as fractions.
DECIMAL_POINT_CURRENCIES = frozenset({"$", "£", "USD", "GBP"})  # "$3.499" is a price of fuel.

_PADDED = re.compile(r"0\d+")
_POINT_GROUPS = re.compile(r"\s*[+-]?(\d{1,3}|[1-9]\d{0,2}\.\d{3})\s*")
_MONTH_YEAR = re.compile(r"(0[1-9]|1[0-2])\.(19|20)\d\d")
_AMOUNT = re.compile(r"\d[.,' ]\d\d")
_POINT_GROUP = re.compile(r"\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*")

Quantities = dict[int, Quantity]


class Limits(NamedTuple):
    """The least and the greatest value in training."""

    low: float
    high: float

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def are_whole(self) -> bool:
        return self.low % 1 == 0 and self.high % 1 == 0

    def admit(self, value: float) -> bool:
        """Return whether a value's magnitude is like those in training."""
        return max(self.low, -self.high) / SLACK <= abs(value) <= SLACK * self.largest


def learn(column: Distinct) -> Parsed | None:
    """Read a training column, or return None if it holds codes or other things than numbers."""
    if not is_promising(column, _can_read) or _holds_codes(column) or _holds_months(column):
        return None
    parsed = parse(column)
    long = parsed.values[(abs(parsed.values) >= 2**53) & np.isfinite(parsed.values)]
    are_identifiers = len(np.unique(long)) < len(long)  # They differ beyond a float's digits.
    return None if are_identifiers else parsed


def parse(column: Distinct) -> Parsed:
    """Read a column in the notation that it shows itself."""
    parsed, found = _scanned(column, (), _may_have_point_groups)
    counts = column.counts()
    if unit := _commonest_unit(found, counts):
        own = counts[[place for place, each in found.items() if each.unit == unit]]
        is_usual = 2 * own.sum() > counts[list(found)].sum()
        if LOOSE_CURRENCIES.fullmatch(unit):
            is_usual &= _are_amounts([column.items[place] for place in found])
        if is_symbol(unit) or (is_usual and (unit == CLOCK or _are_measured(unit, own))):
            parsed.notation["unit"] = unit
    elif any(isinstance(item, datetime.time) for item in column.items[:FEW_ROWS]):
        parsed.notation["unit"] = CLOCK
    unit = parsed.notation.get("unit", "")
    _drop_other_units(parsed, found, {unit} if unit == CLOCK else {unit, ""})
    mark = _chosen_mark(parsed, found, column)
    _fill(parsed, found, mark)
    read = (column.items[place] for place in np.flatnonzero(~np.isnan(parsed.values)))
    if mark or any(isinstance(item, str) and "." in item for item in read):
        parsed.notation["mark"] = mark or "."
    return parsed


def read(
    column: Distinct, notation: dict[str, Any], gaps: Container[str] | None, limits: Limits
) -> Parsed:
    """Read a later column. The other cells have no say in which number a cell is.

    `gaps` are words that were strays in training, or None if there were no strays.
    """
    kept = notation.get("mark", "")
    may_be_grouped = kept == "," or (not kept and SLACK * limits.largest >= 1000)
    parsed, found = _scanned(column, gaps or (), _has_point_group if may_be_grouped else None)
    if not found:
        return parsed
    unit = notation.get("unit", "")
    if not unit and (new := _commonest_unit(found, column.counts())):
        if is_symbol(new):
            unit = new
        elif new != CLOCK and gaps is None and all(each.unit == new for each in found.values()):
            unit = new
            parsed.doubts.append(f"had no unit in training, so its unit {unit!r} is ignored.")
    _drop_other_units(parsed, found, {unit, ""})
    if any(each.unit for each in found.values()):
        parsed.notation["unit"] = unit
    _fill(parsed, found, ".")
    _settle_separators(parsed, found, column, kept, limits)
    if unit == "%" and "unit" not in notation:
        _scale_percentages(parsed, found, column, limits.largest)
    return parsed


def has_lost_thousands(values: Floats) -> bool:
    """Return whether floats look as if a parser had taken the point in "1.003" for a decimal one.

    The hundreds are then all whole, and the fractions all have three digits and are far smaller.
    """
    sizes = abs(values)
    top = np.fmax.reduce(sizes)
    if not (100 <= top < 1000 and top.is_integer()):
        return False
    fractions = np.unique(sizes[sizes % 1 > 0])
    if min(len(fractions), len(np.unique(sizes[sizes >= 100]))) < FEWEST_VALUES:
        return False
    digits = [np.allclose(fractions, fractions.round(n), rtol=1e-7, atol=0) for n in (2, 3)]
    return bool(digits == [False, True] and fractions[0] > 1 and fractions[-1] < 100)


def _can_read(item: Any) -> bool:
    try:
        as_number(item)
    except ValueError:
        return isinstance(item, str) and quantity(item) is not None
    return True


def _holds_codes(column: Distinct) -> bool:
    """Leading zeros tell codes from numbers, unless they are a slip in a few cells."""
    texts = {place: item.strip() for place, item in enumerate(column.items) if type(item) is str}
    padded = [place for place, text in texts.items() if _PADDED.fullmatch(text)]
    if not padded:
        return False
    counts = column.counts()
    if counts[padded].sum() > max(PADDED_SHARE * counts.sum(), 1):
        return True
    widths = {len(text) for text in texts.values() if text.isdigit()}
    is_whole = not any("." in text or "," in text for text in texts.values())
    repeats = 2 * len(counts) <= counts.sum() or not are_many(counts)
    return is_whole and repeats and len(widths) == 1 and min(widths) >= CODE_WIDTH


def _holds_months(column: Distinct) -> bool:
    """Return whether the numbers are all like "09.2019". Decimals have no such leading zero."""
    if not any(type(item) is str and item[:1] == "0" and item[2:3] == "." for item in column.items):
        return False
    texts = (str(item).strip() for item in column.items)
    return all(_MONTH_YEAR.fullmatch(text) for text in texts if quantity(text))


def _scanned(
    column: Distinct, gaps: Container[str], is_doubtful: Callable[[list[Any]], bool] | None
) -> tuple[Parsed, Quantities]:
    """Read the plain numbers. If some text is not plain, return all of it as quantities too.

    `is_doubtful` tells whether the items that look like plain numbers may be something else.
    """
    values, others = [], []
    for place, item in enumerate(column.items):
        try:
            values.append(math.nan if item in gaps else as_number(item))
        except ValueError:
            values.append(math.nan)
            others.append(place)
    parsed = Parsed(np.array(values, np.float64), others)
    texts = (column.items[place] for place in others)
    is_spelled = any(isinstance(text, str) and quantity(text) for text in texts)
    plain = (item for item, value in zip(column.items, values, strict=True) if value == value)
    if not (is_spelled or (is_doubtful and is_doubtful(list(plain)))):
        return parsed, {}
    found = {
        place: each
        for place, item in enumerate(column.items)
        if isinstance(item, str) and item not in gaps and (each := quantity(item))
    }
    parsed.strays = [place for place in others if place not in found]
    return parsed, found


def _may_have_point_groups(items: list[Any]) -> bool:
    """Return whether plain numbers are all like "997" and "1.003", which may be 1,003."""
    return all(isinstance(item, str) and _POINT_GROUPS.fullmatch(item) for item in items)


def _has_point_group(items: list[Any]) -> bool:
    return any(isinstance(item, str) and _POINT_GROUP.fullmatch(item) for item in items)


def _commonest_unit(found: Quantities, counts: NDArray[Any]) -> str:
    rows: Counter[str] = Counter()
    for place, each in found.items():
        if each.unit:
            rows[each.unit] += counts[place]
    return max(sorted(rows), key=rows.__getitem__, default="")


def _are_measured(unit: str, counts: NDArray[Any]) -> bool:
    """Tell measurements such as "12 kg" from codes such as "12A", which repeat."""
    is_code_letter = len(unit) == 1 and unit.isupper()
    return are_many(counts) and not (is_code_letter and counts.mean() >= CODE_REPEATS)


def _are_amounts(texts: list[str]) -> bool:
    """Tell money from codes such as "R10.9": nearly all amounts have cents or thousands."""
    return sum(not _AMOUNT.search(text) for text in texts) <= STRAY_SHARE * len(texts)


def _drop_other_units(parsed: Parsed, found: Quantities, units: set[str]) -> None:
    for place in [place for place, each in found.items() if each.unit not in units]:
        del found[place]
        parsed.values[place] = np.nan
        parsed.strays.append(place)


def _fill(parsed: Parsed, found: Quantities, mark: str) -> None:
    values = [each.with_comma if mark == "," else each.with_point for each in found.values()]
    parsed.values[list(found)] = values


def _two_way(found: Quantities) -> Quantities:
    return {place: each for place, each in found.items() if each.with_point != each.with_comma}


def _chosen_mark(parsed: Parsed, found: Quantities, column: Distinct) -> str:
    """Return the decimal mark that a column shows, if it shows one. Note any doubt."""
    proofs = Counter(each.mark for each in found.values() if each.mark)
    proven, n_proofs = max(sorted(proofs.items()), key=lambda pair: pair[1], default=("", 0))
    two_way = _two_way(found)
    if n_proofs >= STRAY_SHARE * len(two_way):
        return proven
    place, example = next(iter(two_way.items()))
    has_comma = abs(example.with_point) > abs(example.with_comma)
    whole = (each for at, each in found.items() if at not in two_way and not each.mark)
    # Whole numbers in the hundreds, beside numbers that all have three digits after the separator,
    # are the lower end of a column of thousands.
    has_hundreds = any(100 <= abs(each.with_point) < 1000 for each in whole)
    unit = parsed.notation.get("unit", "")
    is_money = is_currency(unit)  # It seldom has three decimals.
    mark = "." if has_comma else ","
    if has_hundreds:
        # Whatever wrote "997" and not "997.000" would have written "1.23" and not "1.230".
        if has_comma or is_money or any(each.with_comma % 10 == 0 for each in two_way.values()):
            return mark
    elif proven or not (has_comma or is_money):
        return proven
    elif unit.upper() in DECIMAL_POINT_CURRENCIES:
        mark = "."
    value = example.with_comma if mark == "," else example.with_point
    parsed.doubts.append(_separator_doubt(column.items[place], value))
    return mark


def _separator_doubt(text: str, value: float) -> str:
    return (
        f"can be read in two ways: the separator in {text!r} may mark thousands or decimals. It is "
        f"read as {value:g}. To choose, convert the column to numbers."
    )


def _settle_separators(
    parsed: Parsed, found: Quantities, column: Distinct, kept: str, limits: Limits
) -> None:
    """Read each cell such as "1.250". The other cells only decide whether a doubt is named."""
    proofs = {each.mark for each in found.values()} - {""}
    doubtful = []
    for place, each in _two_way(found).items():
        mark, is_settled = _later_mark(each, kept, limits)
        parsed.values[place] = each.with_comma if mark == "," else each.with_point
        if proofs != {mark} and (proofs or not is_settled):
            doubtful.append(place)
    if doubtful:
        parsed.doubts.append(
            _separator_doubt(column.items[doubtful[0]], parsed.values[doubtful[0]])
        )


def _later_mark(cell: Quantity, kept: str, limits: Limits) -> tuple[str, bool]:
    """Return the decimal mark for a cell with two readings, and whether training settles it."""
    sizes = {".": abs(cell.with_point), ",": abs(cell.with_comma)}
    as_decimals, as_thousands = sorted(sizes, key=sizes.__getitem__)
    if kept:  # The column may have been cleaned since, and saved as plain text.
        is_absurd = sizes[as_decimals] <= SLACK * limits.largest < sizes[kept] * SLACK / ABSURD
        return as_decimals if is_absurd else kept, True
    admitted = [mark for mark, size in sizes.items() if limits.admit(size)]
    if len(admitted) == 1:
        return admitted[0], True
    if admitted and (limits.are_whole or is_currency(cell.unit)):
        return as_thousands, as_thousands == "."
    return ".", False


def _scale_percentages(parsed: Parsed, found: Quantities, column: Distinct, largest: float) -> None:
    """Read "12.5%" as 0.125 if the plain numbers in training were small enough for fractions."""
    places = [place for place, each in found.items() if each.unit]
    if largest <= SLACK:
        is_doubtful = abs(parsed.values[places]).max() <= SLACK * largest
        parsed.values[places] /= 100
    else:
        is_doubtful = largest < PERCENT_POINTS
    if is_doubtful:
        parsed.doubts.append(
            f"had no percent signs in training, and {column.items[places[0]]!r} is read as "
            f"{parsed.values[places[0]]:g}. To choose another scale, convert the column to numbers."
        )
