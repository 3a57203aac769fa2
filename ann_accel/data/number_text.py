"""Parses one number as people write it: with separators, a currency, a unit, or as h:mm.

Text such as "1,234" has two possible values, and both are returned. `tabular.numbers` chooses
between them by looking at the whole column.
"""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from ann_accel.data.time_text import MAX_LENGTH, clock_seconds

CLOCK = "h:mm"  # the unit of a time of day or a stopwatch reading, whose value is in seconds
# These currencies are also the starts of codes and versions, as in "R10.9", "RM101" and "PHP 7.4".
AMBIGUOUS_UNITS = re.compile(r"R|RM|S/|S?Fr\.?|THB|MYR|IDR|PHP|VND|TWD|ILS|SAR|EGP|NGN|UAH|RON")

_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})
_PARTS = re.compile(r"(\D*?)([.,]?\d(?:[\d.,' ]*\d)?(?:[eE][+-]?\d+)?)(.*)")
_NO_CENTS = re.compile(r"(?<=\d[.,])--?(?!\d)")  # as in "12,-"
_UNIT_WORD = re.compile(r"[°/]?[^\W\d_]{1,12}[23]?(/[^\W\d_]{1,8}[23]?)?\.?|°")
_CURRENCY_WORD = re.compile(
    r"USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|CZK|HUF|RUB|TRY|ZAR|KRW"
    r"|SGD|HKD|AED|(kr|Rs|Rp|zł|Kč|Ft)\.?|円|元"
)


def _grammar(mark: str, separators: str) -> re.Pattern[str]:
    """Match digits in groups of three, or in groups of two before the last three, as in India."""
    grouped = rf"[1-9]\d{{0,2}}([{separators}])(\d{{3}}\2)*\d{{3}}|[1-9]\d?(,\d\d)+,\d{{3}}"
    if "," not in separators:
        grouped = grouped.partition("|")[0]
    return re.compile(rf"({grouped}|\d*)([{mark}]\d+)?([eE][+-]?\d+)?")


# For each decimal mark, the pattern of valid digits and the table that makes `float` read them.
_NOTATIONS = {
    ".": (_grammar(".", ",' "), str.maketrans("", "", ",' ")),
    ",": (_grammar(",", ".' "), str.maketrans(",", ".", ".' ")),
}


class Quantity(NamedTuple):
    """A parsed number, with its value if the decimal mark is a point and if it is a comma."""

    with_point: float
    with_comma: float
    mark: str  # the decimal mark that the text proves, or "" if it proves none
    unit: str


def parse_quantity(text: str) -> Quantity | None:
    """Parse a text, or return None if it is not a number."""
    if len(text) > MAX_LENGTH:
        return None
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_SIGNS)
    text = text.strip()
    if (seconds := clock_seconds(text)) is not None:
        return Quantity(seconds, seconds, "", CLOCK)
    parts = _PARTS.fullmatch(_NO_CENTS.sub("00", text))
    if not parts or not (affixes := _sign_and_unit(parts[1], parts[3])):
        return None
    sign, unit = affixes
    values = {
        mark: sign * float(parts[2].translate(plain))
        for mark, (grammar, plain) in _NOTATIONS.items()
        if grammar.fullmatch(parts[2])
    }
    if len(values) == 1:
        ((mark, value),) = values.items()
        return Quantity(value, value, mark, unit)
    return Quantity(values["."], values[","], "", unit) if values else None


def is_symbol(unit: str) -> bool:
    """Return whether a unit is a currency or a percent sign. Other letters may belong to a code."""
    return unit == "%" or is_currency(unit)


def is_currency(text: str) -> bool:
    symbol = re.sub(r"^[A-Z]{0,3}", "", text)  # as in US$ and R$
    is_sign = len(symbol) == 1 and unicodedata.category(symbol) == "Sc"
    return is_sign or bool(_CURRENCY_WORD.fullmatch(text))


@lru_cache(maxsize=256)
def _sign_and_unit(before: str, after: str) -> tuple[int, str] | None:
    before, after = before.replace(" ", ""), after.replace(" ", "")
    sign = -1
    if "(" in before and ")" in after:
        before, after = before.replace("(", "", 1), after.replace(")", "", 1)
    elif "-" in (before[:1], before[-1:]):
        before = before.replace("-", "", 1)
    elif after.endswith("-"):
        after = after[:-1]
    else:
        sign, before = 1, before.removeprefix("+")
    if before and not (is_currency(before) or before == "%" or AMBIGUOUS_UNITS.fullmatch(before)):
        return None
    if after and not (is_symbol(after) or _UNIT_WORD.fullmatch(after)):
        return None
    return sign, before + after
