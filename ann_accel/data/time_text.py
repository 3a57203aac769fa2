"""Parses one date or time as people write it.

Patterns decide whether a text is a date at all, since a lenient parser finds one in "1-2" or "May".
The standard library then reads numeric dates, and dateutil reads month names and 12-hour clocks.
`tabular.times` decides from the whole column whether the day or the month comes first.
"""

import datetime
import re
import unicodedata
import zoneinfo
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from dateutil import parser

MAX_LENGTH = 80  # Longer text is never parsed as a number or a date.
# The orders of a numeric date's fields. `ANY_ORDER` is for a text that needs no such choice.
MONTH_FIRST, DAY_FIRST, YEAR_FIRST, ANY_ORDER = "month-first", "day-first", "year-first", ""
ORDERS = {MONTH_FIRST: "%m %d %Y", DAY_FIRST: "%d %m %Y", YEAR_FIRST: "%Y %m %d"}

_ZONE_HOURS = {
    **dict.fromkeys(["Z", "UT", "UTC", "GMT", "WET"], 0.0),
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"AKST": -9, "AKDT": -8, "HST": -10, "BRT": -3, "BST": 1, "WEST": 1, "CET": 1, "CEST": 2},
    **{"EET": 2, "EEST": 3, "MSK": 3, "SAST": 2, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9},
    **{"AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
_HALF_DAY = r"\s?[AaPp]\.?[Mm]\b\.?"
_CLOCK = (
    rf"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:{_HALF_DAY}| Uhr)?|\d\d?{_HALF_DAY}|\d\d?h\d\d"
    rf"|\d\d?\.\d\d(?:\.\d\d(?:\.\d+)?)?{_HALF_DAY}"
)
_OFFSET = r"(?:UTC|GMT)?\s?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?"
_ZONE_NAME = r"Z|utc|gmt|[A-Z]{2,5}|[A-Za-z]+/[\w/]+"
_ZONE = rf"{_OFFSET}(?:\s?[(\[]?[A-Z][\w/ ]+[)\]]?)?|[(\[]?(?P<name>{_ZONE_NAME})[)\]]?"
_DATE_FIRST = re.compile(
    rf"(?P<date>.+?)(?:T|:|,?\s(?:at\s|-\s)?)(?P<clock>{_CLOCK})\s?(?:{_ZONE})?(?P<year>\s\d{{4}})?"
)
_CLOCK_FIRST = re.compile(rf"(?P<clock>{_CLOCK})(?:\s?(?:{_ZONE}))?,?\s(?P<date>.+)(?P<year>)")
_ZONED_DATE = re.compile(
    rf"(?P<date>.+\d)\s?(?:(?P<name>{'|'.join(_ZONE_HOURS)}|utc|gmt)"
    r"|(?P<sign>[+-])(?P<hours>0\d|1[0-4]):(?P<minutes>00|30|45))"
)
_COMPACT = re.compile(r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)")
_WEEKDAY_FIRST = re.compile(r"([A-Za-z]+)\.?,? (.+)")
_TIME_OF_DAY = re.compile(rf"(?P<clock>{_CLOCK})\s?(?:{_ZONE})?")
_STOPWATCH = re.compile(r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")

_FIELDS = re.compile(r"(\d{1,4})(/|-|\. ?)(\d\d?)\2(\d{1,4})\.?")
_IDEOGRAPHS = re.compile(r"(\d{4})[年년] ?(\d\d?)[月월](?: ?(\d\d?)[日일])?")
_YEAR_MONTH = re.compile(r"(?P<year>\d{4})[-/M](?P<month>\d\d?)")
_MONTH_YEAR = re.compile(r"(?P<month>\d\d?(?=[-/])|\d\d)[-/.](?P<year>\d{4})")
_YEAR_QUARTER = re.compile(r"(?P<year>\d{4})[-/ ]?Q(?P<quarter>[1-4])")
_QUARTER_YEAR = re.compile(r"Q(?P<quarter>[1-4])[-/ ]?(?P<year>\d{4})")
_WEEK = re.compile(r"\d{4}-W\d\d(-\d)?")
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th)\b(\sof)?")
_SHORT_MONTH_YEAR = re.compile(r"[A-Za-z]+(-|\s?')\d\d")
_LOOSE_MONTH = re.compile(r"(?:(\d\d)/|([^\W\d_]+) )(\d\d)")
_FIRST_DAY = datetime.datetime(2000, 1, 1)  # supplies the fields that a text leaves out

Dates = dict[str, datetime.date]


class _Names(parser.parserinfo):
    """Adds month names in English, German, French, Spanish, Italian, Portuguese and Dutch."""

    MONTHS = [  # noqa: RUF012
        tuple(names.split())
        for names in (
            "jan january januar jänner janv janvier ene enero gen gennaio janeiro januari",
            "feb february februar févr février febrero febbraio fev fevereiro februari",
            "mar march mär mrz märz mars marzo março mrt maart",
            "apr april avr avril abr abril aprile",
            "may mai mayo mag maggio maio mei",
            "jun june juni juin junio giu giugno junho",
            "jul july juli juil juillet julio lug luglio julho",
            "aug august août ago agosto augustus",
            "sep sept september septembre septiembre set settembre setembro",
            "oct october okt oktober octobre octubre ott ottobre out outubro",
            "nov november novembre noviembre novembro",
            "dec december dez dezember déc décembre dic diciembre dicembre dezembro",
        )
    ]


_NAMES = _Names()
_PARSER = parser.parser(_NAMES)


class ParsedTime(NamedTuple):
    dates: Dates  # for each order in which the text is a date; empty if it is an impossible one
    has_century: bool = True  # If not, the dates are in the years from 2000 to 2099.
    clock: datetime.time = datetime.time()
    zone: datetime.tzinfo | None = None
    unknown_zone: str = ""  # a name that does not say which offset it has, and is read as UTC
    # "day" for a form like "14.9.19" and "month" for one like "09/19", which could also be a code.
    code_like: str = ""

    def at(self, order: str, first_year: int) -> datetime.datetime | None:
        """Return the time in this field order, or None. Two-digit years start at `first_year`."""
        date = self.dates.get(ANY_ORDER) or self.dates.get(order)
        if date is None:
            return None
        if not self.has_century:
            date = date.replace(year=first_year + (date.year - first_year) % 100)
        return datetime.datetime.combine(date, self.clock, self.zone)


def parse_time(text: str) -> ParsedTime | None:
    """Parse a text, or return None if it does not have the form of a date."""
    if len(text) > MAX_LENGTH:
        return None
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    text = _COMPACT.sub(r"\1-\2-\3T\4:\5:\6", text)
    for pattern in (_DATE_FIRST, _CLOCK_FIRST):
        if (parts := pattern.fullmatch(text)) and (found := _timed_day(parts)):
            return found
    if (parts := _ZONED_DATE.fullmatch(text)) and (day := _day(parts["date"])):
        return day._replace(zone=_zone(parts)[0])
    return _day(text) or _code_like_month(text)


def _code_like_month(text: str) -> ParsedTime | None:
    if not (found := _LOOSE_MONTH.fullmatch(text)):
        return None
    month = int(found[1]) if found[1] else _NAMES.month(found[2]) or 0
    if not 1 <= month <= 12:
        return None
    date = datetime.date(2000 + int(found[3]), month, 1)
    return ParsedTime({ANY_ORDER: date}, has_century=False, code_like="month")


def _timed_day(parts: re.Match[str]) -> ParsedTime | None:
    day = _day(parts["date"] + (parts["year"] or ""))
    if day is None:
        return None
    try:
        return ParsedTime(day.dates, day.has_century, _clock(parts["clock"]), *_zone(parts))
    except ValueError:
        return ParsedTime({})


def clock_seconds(text: str) -> float | None:
    """Return the seconds in a time of day such as "2:30 PM", or a duration such as "31:20:05"."""
    if parts := _STOPWATCH.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in parts.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if parts := _TIME_OF_DAY.fullmatch(text):
        with suppress(ValueError):
            clock = _clock(parts["clock"])
            return clock.hour * 3600.0 + clock.minute * 60 + clock.second
    return None


@lru_cache(maxsize=2048)
def _clock(text: str) -> datetime.time:
    text = text.removesuffix(" Uhr").replace("h", ":")
    if ":" not in text:
        text = re.sub(r"\.(?=\d)", ":", text, count=2)
    if text[-1].isdigit():
        return datetime.time.fromisoformat(text if text[2] == ":" else "0" + text)
    return _PARSER.parse(text, default=_FIRST_DAY).time()


def _zone(parts: re.Match[str]) -> tuple[datetime.tzinfo | None, str]:
    """Return a time's zone, and the zone's name if its offset is unknown."""
    if parts["sign"]:
        offset = datetime.timedelta(hours=int(parts["hours"]), minutes=int(parts["minutes"] or 0))
        return datetime.timezone(-offset if parts["sign"] == "-" else offset), ""
    name = parts["name"]
    if name and name.upper() in _ZONE_HOURS:
        return datetime.timezone(datetime.timedelta(hours=_ZONE_HOURS[name.upper()])), ""
    if name and "/" in name:
        with suppress(zoneinfo.ZoneInfoNotFoundError, OSError):
            return zoneinfo.ZoneInfo(name), ""
    return (datetime.UTC, name) if name else (None, "")


@lru_cache(maxsize=8192)  # Many times fall on one day.
def _day(text: str) -> ParsedTime | None:
    named = _WEEKDAY_FIRST.fullmatch(text)
    if named and _NAMES.weekday(named[1]) is not None:
        text = named[2]
    if fields := _FIELDS.fullmatch(text):
        return _numeric_day(*fields.groups())
    if fields := _IDEOGRAPHS.fullmatch(text):
        return ParsedTime(_dates(" ".join(fields.groups("1")), ANY_ORDER))
    try:
        return _period(text) or _named_day(text)
    except (ValueError, OverflowError):
        return None


def _numeric_day(first: str, separator: str, middle: str, last: str) -> ParsedTime | None:
    widths = len(first), len(middle), len(last)
    if widths[0] == 4 and widths[2] <= 2:
        dates = _dates(f"{first} {middle} {last}", ANY_ORDER)
        if separator == "." and widths != (4, 2, 2):  # "2021.1.3" may be a version.
            return ParsedTime(dates, code_like="day") if dates else None
        return ParsedTime(dates)
    if widths[0] <= 2 and widths[2] == 4:
        return ParsedTime(_dates(f"{first} {middle} {last}", MONTH_FIRST, DAY_FIRST))
    if widths == (2, 2, 2) or (separator == "/" and widths[0] <= 2 and widths[2] == 2):
        dates = _dates(f"{first} {middle} 20{last}", MONTH_FIRST, DAY_FIRST)
        dates |= _dates(f"20{first} {middle} {last}", YEAR_FIRST)
        return ParsedTime(dates, has_century=False) if dates or separator == "/" else None
    if widths[0] <= 2 and widths[2] == 2:
        dates = _dates(f"{first} {middle} 20{last}", MONTH_FIRST, DAY_FIRST)
        return ParsedTime(dates, has_century=False, code_like="day") if dates else None
    return None


def _dates(text: str, *orders: str) -> Dates:
    """Parse three numbers in each field order, and return the dates that exist."""
    dates = {}
    for order in orders:
        with suppress(ValueError):
            date = datetime.datetime.strptime(text, ORDERS[order or YEAR_FIRST]).date()
            if _is_year(date.year):
                dates[order] = date
    return dates


def _is_year(year: int) -> bool:
    """Return whether a year is plausible. Databases write 1 and 9999 for "always" and "never"."""
    return 1500 <= year < 2300 or year in (1, 9999)


def _period(text: str) -> ParsedTime | None:
    """Return the first day of a month, a quarter or a week."""
    if _WEEK.fullmatch(text):
        return ParsedTime({ANY_ORDER: datetime.date.fromisoformat(text)})
    for pattern in (_YEAR_MONTH, _MONTH_YEAR, _YEAR_QUARTER, _QUARTER_YEAR):
        if (found := pattern.fullmatch(text)) and _is_year(year := int(found["year"])):
            is_month = "month" in pattern.groupindex
            month = int(found["month"]) if is_month else 3 * int(found["quarter"]) - 2
            return ParsedTime({ANY_ORDER: datetime.date(year, month, 1)})
    return None


def _named_day(text: str) -> ParsedTime | None:
    """Read a date that has a month's name and a year."""
    tokens = re.findall(r"\d+|[^\W\d_]+", _ORDINAL.sub("", text))
    tokens = [token for token in tokens if token != "de" and _NAMES.weekday(token) is None]
    numbers = [token for token in tokens if token.isdigit()]
    words = [token for token in tokens if not token.isdigit()]
    if len(words) != 1 or not _NAMES.month(words[0]) or not 1 <= len(numbers) <= 2:
        return None
    *day, year = sorted(numbers, key=lambda number: len(number) > 2)
    has_century = len(year) == 4
    if not has_century and not (len(year) == 2 and (day or _SHORT_MONTH_YEAR.fullmatch(text))):
        return None
    year = year if has_century else "20" + year
    if not _is_year(int(year)) or any(len(number) > 2 for number in day):
        return None
    try:
        time = _PARSER.parse(" ".join([*words, *day, year]), default=_FIRST_DAY)
    except ValueError:
        return ParsedTime({})
    return ParsedTime({ANY_ORDER: time.date()} if time.year == int(year) else {}, has_century)
