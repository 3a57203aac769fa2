"""Parses a column as numbers, and infers its decimal mark and its unit.

A column's notation is a dict with a "mark" and a "unit", each only if training showed one.
"""

import datetime
import math
import re
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.data import number_text
from ann_accel.data.number_text import CLOCK, Quantity, is_currency, is_symbol, parse_quantity
from ann_accel.data.statistics import Floats
from ann_accel.data.tables import FEW_ROWS, Factorized, as_number
from ann_accel.tabular import invalid_values
from ann_accel.tabular.invalid_values import INVALID_SHARE, MIN_VALUES, Parsed, are_many

PADDED_SHARE = 0.01  # Leading zeros in more than this share of rows are not typing mistakes.
CODE_WIDTH = 4  # Whole numbers that all have one width of at least this may be postcodes.
CODE_REPEATS = 4  # Values such as "12A" are codes if the average one occurs this often.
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
    """The minimum and the maximum of a column in training."""

    low: float
    high: float

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def are_whole(self) -> bool:
        return self.low % 1 == 0 and self.high % 1 == 0

    def fits(self, value: float) -> bool:
        """Return whether a value's magnitude is like those in training."""
        return max(self.low, -self.high) / SLACK <= abs(value) <= SLACK * self.largest


def learn(column: Factorized) -> Parsed | None:
    """Parse a training column, or return None if it holds codes or anything else but numbers."""
    if not invalid_values.looks_parsable(column, as_number, parse_quantity):
        return None
    if _holds_codes(column) or _holds_months(column):
        return None
    parsed = parse(column)
    long = parsed.values[(abs(parsed.values) >= 2**53) & np.isfinite(parsed.values)]
    are_identifiers = len(np.unique(long)) < len(long)  # They differ beyond a float's digits.
    return None if are_identifiers else parsed


def parse(column: Factorized) -> Parsed:
    """Parse a column, inferring the notation from its own values."""
    parsed, found = _scan(column, (), _may_have_point_groups)
    counts = column.counts()
    if unit := _commonest_unit(found, counts):
        own = counts[[i for i, each in found.items() if each.unit == unit]]
        is_usual = 2 * own.sum() > counts[list(found)].sum()
        if number_text.AMBIGUOUS_UNITS.fullmatch(unit):
            is_usual &= _are_amounts([column.items[i] for i in found])
        if is_symbol(unit) or (is_usual and (unit == CLOCK or _are_measured(unit, own))):
            parsed.notation["unit"] = unit
    elif any(isinstance(item, datetime.time) for item in column.items[:FEW_ROWS]):
        parsed.notation["unit"] = CLOCK
    unit = parsed.notation.get("unit", "")
    _drop_other_units(parsed, found, {unit} if unit == CLOCK else {unit, ""})
    mark = _infer_mark(parsed, found, column)
    _fill(parsed, found, mark)
    read = (column.items[i] for i in np.flatnonzero(~np.isnan(parsed.values)))
    if mark or any(isinstance(item, str) and "." in item for item in read):
        parsed.notation["mark"] = mark or "."
    return parsed


def read(
    column: Factorized, notation: dict[str, Any], na_values: Container[str] | None, limits: Limits
) -> Parsed:
    """Parse a column after training. Each cell's value is independent of the other cells.

    `na_values` are the invalid texts that training treated as missing, or None if it met none.
    """
    kept = notation.get("mark", "")
    may_be_grouped = kept == "," or (not kept and SLACK * limits.largest >= 1000)
    parsed, found = _scan(column, na_values or (), _has_point_group if may_be_grouped else None)
    if not found:
        return parsed
    unit = notation.get("unit", "")
    if not unit and (new := _commonest_unit(found, column.counts())):
        if is_symbol(new):
            unit = new
        elif new != CLOCK and na_values is None and all(q.unit == new for q in found.values()):
            unit = new
            parsed.warnings.append(f"had no unit in training, so its unit {unit!r} is ignored.")
    _drop_other_units(parsed, found, {unit, ""})
    if any(each.unit for each in found.values()):
        parsed.notation["unit"] = unit
    _fill(parsed, found, ".")
    _resolve_separators(parsed, found, column, kept, limits)
    if unit == "%" and "unit" not in notation:
        _scale_percents(parsed, found, column, limits.largest)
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
    if min(len(fractions), len(np.unique(sizes[sizes >= 100]))) < MIN_VALUES:
        return False
    digits = [np.allclose(fractions, fractions.round(n), rtol=1e-7, atol=0) for n in (2, 3)]
    return bool(digits == [False, True] and fractions[0] > 1 and fractions[-1] < 100)


def _holds_codes(column: Factorized) -> bool:
    """Return whether leading zeros, beyond a few typing mistakes, show the values to be codes."""
    texts = {i: item.strip() for i, item in enumerate(column.items) if type(item) is str}
    padded = [i for i, text in texts.items() if _PADDED.fullmatch(text)]
    if not padded:
        return False
    counts = column.counts()
    if counts[padded].sum() > max(PADDED_SHARE * counts.sum(), 1):
        return True
    widths = {len(text) for text in texts.values() if text.isdigit()}
    is_whole = not any("." in text or "," in text for text in texts.values())
    repeats = 2 * len(counts) <= counts.sum() or not are_many(counts)
    return is_whole and repeats and len(widths) == 1 and min(widths) >= CODE_WIDTH


def _holds_months(column: Factorized) -> bool:
    """Return whether the numbers are all like "09.2019". Decimals have no such leading zero."""
    if not any(type(item) is str and item[:1] == "0" and item[2:3] == "." for item in column.items):
        return False
    texts = (str(item).strip() for item in column.items)
    return all(_MONTH_YEAR.fullmatch(text) for text in texts if parse_quantity(text))


def _scan(
    column: Factorized, na_values: Container[str], is_doubtful: Callable[[list[Any]], bool] | None
) -> tuple[Parsed, Quantities]:
    """Parse the plain numbers. If any text is formatted, also return all texts as quantities.

    `is_doubtful` returns whether the values that look plain may have thousands separators.
    """
    values, others = [], []
    for i, item in enumerate(column.items):
        try:
            values.append(math.nan if item in na_values else as_number(item))
        except ValueError:
            values.append(math.nan)
            others.append(i)
    parsed = Parsed(np.array(values, np.float64), others)
    texts = (column.items[i] for i in others)
    is_formatted = any(isinstance(text, str) and parse_quantity(text) for text in texts)
    plain = (item for item, value in zip(column.items, values, strict=True) if value == value)
    if not (is_formatted or (is_doubtful and is_doubtful(list(plain)))):
        return parsed, {}
    found = {
        i: each
        for i, item in enumerate(column.items)
        if isinstance(item, str) and item not in na_values and (each := parse_quantity(item))
    }
    parsed.invalid = [i for i in others if i not in found]
    return parsed, found


def _may_have_point_groups(items: list[object]) -> bool:
    """Return whether plain numbers are all like "997" and "1.003", which may be 1,003."""
    return all(isinstance(item, str) and _POINT_GROUPS.fullmatch(item) for item in items)


def _has_point_group(items: list[object]) -> bool:
    return any(isinstance(item, str) and _POINT_GROUP.fullmatch(item) for item in items)


def _commonest_unit(found: Quantities, counts: NDArray[Any]) -> str:
    rows: Counter[str] = Counter()
    for i, each in found.items():
        if each.unit:
            rows[each.unit] += counts[i]
    return max(sorted(rows), key=rows.__getitem__, default="")


def _are_measured(unit: str, counts: NDArray[Any]) -> bool:
    """Return whether values are measurements such as "12 kg", and not codes such as "12A"."""
    is_code_letter = len(unit) == 1 and unit.isupper()
    return are_many(counts) and not (is_code_letter and counts.mean() >= CODE_REPEATS)


def _are_amounts(texts: list[str]) -> bool:
    """Return whether nearly all texts have cents or thousands, unlike codes such as "R10.9"."""
    return sum(not _AMOUNT.search(text) for text in texts) <= INVALID_SHARE * len(texts)


def _drop_other_units(parsed: Parsed, found: Quantities, units: set[str]) -> None:
    for i in [i for i, each in found.items() if each.unit not in units]:
        del found[i]
        parsed.values[i] = np.nan
        parsed.invalid.append(i)


def _fill(parsed: Parsed, found: Quantities, mark: str) -> None:
    values = [each.with_comma if mark == "," else each.with_point for each in found.values()]
    parsed.values[list(found)] = values


def _ambiguous(found: Quantities) -> Quantities:
    return {i: each for i, each in found.items() if each.with_point != each.with_comma}


def _infer_mark(parsed: Parsed, found: Quantities, column: Factorized) -> str:
    """Return the column's decimal mark, or "" if it shows none. Warn if it is a guess."""
    proofs = Counter(each.mark for each in found.values() if each.mark)
    proven, n_proofs = max(sorted(proofs.items()), key=lambda pair: pair[1], default=("", 0))
    ambiguous = _ambiguous(found)
    if n_proofs >= INVALID_SHARE * len(ambiguous):
        return proven
    i, example = next(iter(ambiguous.items()))
    has_comma = abs(example.with_point) > abs(example.with_comma)
    whole = (each for i, each in found.items() if i not in ambiguous and not each.mark)
    # Whole numbers in the hundreds, beside numbers that all have three digits after the separator,
    # are the lower end of a column of thousands.
    has_hundreds = any(100 <= abs(each.with_point) < 1000 for each in whole)
    unit = parsed.notation.get("unit", "")
    is_money = is_currency(unit)  # It seldom has three decimals.
    mark = "." if has_comma else ","
    if has_hundreds:
        # A program that writes "997" drops trailing zeros, so "1.230" must mean thousands.
        if has_comma or is_money or any(each.with_comma % 10 == 0 for each in ambiguous.values()):
            return mark
    elif proven or not (has_comma or is_money):
        return proven
    elif unit.upper() in DECIMAL_POINT_CURRENCIES:
        mark = "."
    value = example.with_comma if mark == "," else example.with_point
    parsed.warnings.append(_separator_warning(column.items[i], value))
    return mark


def _separator_warning(text: str, value: float) -> str:
    return (
        f"can be read in two ways: the separator in {text!r} may mark thousands or decimals. It is "
        f"read as {value:g}. To choose, convert the column to numbers."
    )


def _resolve_separators(
    parsed: Parsed, found: Quantities, column: Factorized, kept: str, limits: Limits
) -> None:
    """Resolve each ambiguous cell such as "1.250". Other cells only decide whether to warn."""
    proofs = {each.mark for each in found.values()} - {""}
    doubtful = []
    for i, each in _ambiguous(found).items():
        mark, is_settled = _later_mark(each, kept, limits)
        parsed.values[i] = each.with_comma if mark == "," else each.with_point
        if proofs != {mark} and (proofs or not is_settled):
            doubtful.append(i)
    for i in doubtful[:1]:
        parsed.warnings.append(_separator_warning(column.items[i], parsed.values[i]))


def _later_mark(cell: Quantity, kept: str, limits: Limits) -> tuple[str, bool]:
    """Return the decimal mark for an ambiguous cell, and whether training makes it certain."""
    sizes = {".": abs(cell.with_point), ",": abs(cell.with_comma)}
    as_decimals, as_thousands = sorted(sizes, key=sizes.__getitem__)
    if kept:  # The column may have been cleaned since, and saved as plain text.
        is_absurd = sizes[as_decimals] <= SLACK * limits.largest < sizes[kept] * SLACK / ABSURD
        return as_decimals if is_absurd else kept, True
    admitted = [mark for mark, size in sizes.items() if limits.fits(size)]
    if len(admitted) == 1:
        return admitted[0], True
    if admitted and (limits.are_whole or is_currency(cell.unit)):
        return as_thousands, as_thousands == "."
    return ".", False


def _scale_percents(parsed: Parsed, found: Quantities, column: Factorized, largest: float) -> None:
    """Read "12.5%" as 0.125 if the plain numbers in training were small enough for fractions."""
    marked = [i for i, each in found.items() if each.unit]
    if largest <= SLACK:
        is_doubtful = abs(parsed.values[marked]).max() <= SLACK * largest
        parsed.values[marked] /= 100
    else:
        is_doubtful = largest < PERCENT_POINTS
    if is_doubtful:
        parsed.warnings.append(
            f"had no percent signs in training, and {column.items[marked[0]]!r} is read as "
            f"{parsed.values[marked[0]]:g}. To choose another scale, convert the column to numbers."
        )
