"""What each column of a table is, and the reading of later tables as if they were the first."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.tables import Column, Table, as_key, as_number, as_time

MISSING, UNSEEN = -1, -2  # codes that are no category's
DAY = 86_400
_CODE = re.compile(r"0\d+")  # A leading zero tells a code from a number.
# A value is far out once it is this many times the training range beyond either end.
FAR = 1.0
STRAY_SHARE, MANY_NUMBERS = 0.05, 20  # Among so many distinct numbers, so few words are gaps.
NAMED_VALUES = 3  # in a warning


class Readings(NamedTuple):
    numbers: NDArray[np.float64]  # a column for each number, then for each part of each time
    codes: NDArray[np.int32]  # a column for each categorical column

    def subset(self, rows: Any) -> "Readings":
        return Readings(self.numbers[rows], self.codes[rows])


def calendar(seconds: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    """Return times with their month, day of the month, weekday and hour."""
    days = np.nan_to_num(seconds // DAY).astype("M8[D]")
    months = days.astype("M8[M]")
    parts = (months.astype(int) % 12, (days - months).astype(int), (days.astype(int) + 3) % 7)
    return [seconds, *(part + 0 * seconds for part in parts), seconds % DAY / 3600]


CALENDAR_PARTS = len(calendar(np.zeros(0)))


@dataclass
class Schema:
    """Columns are known by their place in the first table. Constant ones are in no list."""

    names: list[Any] | None
    width: int
    numeric: list[int] = field(default_factory=list)
    temporal: list[int] = field(default_factory=list)
    categorical: list[int] = field(default_factory=list)
    zones: list[bool] = field(default_factory=list)  # for each temporal column
    categories: list[list[str]] = field(default_factory=list)  # for each categorical one, sorted
    durations: list[int] = field(default_factory=list)  # among the numeric columns
    strays: dict[int, list[str]] = field(default_factory=dict)  # words among a column's numbers
    ranges: Any = None  # the least and the greatest of each column of numbers

    @classmethod
    def of(cls, table: Table, categorical: Sequence[int], rows: Any) -> tuple["Schema", Readings]:
        """Learn from some of a table's rows, and return their readings too."""
        schema, found = (
            cls(table.names, table.shape[1]),
            dict[str, list[Any]](numbers=[], times=[], codes=[]),
        )
        for index in range(schema.width):
            with schema._about(index):
                column = (whole := table.column(index))._replace(values=whole.values[rows])
                schema._learn(
                    index, column, index in categorical or table.is_categorical(index), found
                )
        readings = _joined(found["numbers"] + found["times"], found["codes"], len(column.values))
        ends = [_range(column) for column in readings.numbers.T]
        schema.ranges = np.array(ends, np.float64).reshape(-1, 2).T
        return schema, readings

    def _learn(
        self, index: int, column: Column, is_category: bool, found: dict[str, list[Any]]
    ) -> None:
        if not is_category:
            numbers, strays = _as_numbers(column)
            if numbers is not None:
                if _varies(numbers):
                    self.numeric.append(index)
                    self.durations += [index] if column.holds_durations() else []
                    self.strays |= {index: strays} if strays else {}
                    found["numbers"].append(numbers)
                return
            with suppress(ValueError):
                seconds, zone = column.times()
                if zone is None:
                    raise ValueError("It has no times.")
                if _varies(seconds):
                    self.temporal.append(index)
                    self.zones.append(bool(zone))
                    found["times"] += calendar(seconds)
                return
        items, codes = column.distinct()
        keys = [as_key(item) for item in items]
        if len(names := sorted(set(keys) - {""})) + ((codes == MISSING).any() or "" in keys) > 1:
            self.categorical.append(index)
            self.categories.append(names)
            places = {name: code for code, name in enumerate(names)}
            found["codes"].append(
                np.array([places.get(key, MISSING) for key in [*keys, ""]])[codes]
            )

    def label(self, index: int) -> str:
        return repr(self.names[index] if self.names else index)

    @contextmanager
    def _about(self, index: int, was: str = "") -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            start = f"held {was} in training, but now" if was else "cannot be read:"
            raise kind(f"Column {self.label(index)} {start} {error}.") from None

    def _places(self, table: Table, owner: str) -> Sequence[int]:
        """Return where a table has each of the first table's columns."""
        if self.names is None or table.names is None or self.names == table.names:
            if table.shape[1] != self.width:
                raise ValueError(
                    f"X has {table.shape[1]} features, but {owner} is expecting {self.width} "
                    "features as input."
                )
            return range(self.width)
        own = {name: place for place, name in enumerate(table.names)}
        used = sorted(self.numeric + self.temporal + self.categorical)
        if absent := [self.names[index] for index in used if self.names[index] not in own]:
            raise ValueError(f"X lacks the columns {absent}, which {owner} was fitted with.")
        return [own.get(name, -1) for name in self.names]

    def read(self, table: Table, owner: str) -> tuple[Readings, list[str]]:
        """Return a table's readings, and what there is to warn of."""
        places, notes = self._places(table, owner), list[str]()
        numbers = self._numbers(table, [places[index] for index in self.numeric])
        for index, had_zone in zip(self.temporal, self.zones, strict=True):
            with self._about(index, f"times with{'' if had_zone else 'out'} a time zone"):
                seconds, zone = table.column(places[index]).times()
                if zone not in (None, had_zone):
                    raise ValueError(f"they have {'one' if zone else 'none'}")
                numbers += calendar(seconds)
        codes = [
            self._codes(i, table.column(places[index]), notes)
            for i, index in enumerate(self.categorical)
        ]
        readings = _joined(numbers, codes, table.shape[0])
        if (
            far := (
                (readings.numbers < self._limits[0]) | (readings.numbers > self._limits[1])
            ).any(axis=0)
        ).any():
            owners = [*self.numeric, *np.repeat(self.temporal, CALENDAR_PARTS).tolist()]
            labels = ", ".join(self.label(owners[i]) for i in np.flatnonzero(far))
            notes.append(
                f"Values far outside the training range count as its ends, in column {labels}."
            )
        return readings, notes

    @cached_property
    def _limits(self) -> Any:
        margin = FAR * (self.ranges[1] - self.ranges[0])
        limits = np.array([self.ranges[0] - margin, self.ranges[1] + margin])
        is_part = (
            np.arange(-len(self.numeric), len(margin) - len(self.numeric)).clip(0) % CALENDAR_PARTS
            > 0
        )
        return np.where(is_part, [[-math.inf], [math.inf]], limits)

    def _numbers(self, table: Table, places: list[int]) -> list[Any]:
        if table.cells is not None and not self.durations:
            block = table.cells[:, places]
            if block.dtype.kind in "biuf" or set(map(type, block.flat)) <= {float, int, bool}:
                return [block.astype(np.float64)]
        numbers = []
        for index, place in zip(self.numeric, places, strict=True):
            with self._about(index, "durations" if index in self.durations else "numbers"):
                numbers.append(
                    own := (column := table.column(place)).numbers(self.strays.get(index, ()))
                )
                if (
                    column.holds_durations() != (index in self.durations)
                    and not np.isnan(own).all()
                ):
                    raise ValueError("it holds the other, and the unit is unknown")
        return numbers

    @cached_property
    def _code_of(self) -> list[dict[str, int]]:
        return [
            {name: code for code, name in enumerate(names)} | {"": MISSING}
            for names in self.categories
        ]

    def _codes(self, i: int, column: Column, notes: list[str]) -> Any:
        known, index = self._code_of[i], self.categorical[i]
        if len(column.values) == 1 and type(value := column.values[0]) is str and value in known:
            return [known[value]]
        with self._about(index, "categories"):
            items, places = column.distinct()
            codes = [known.get(as_key(item), UNSEEN) for item in items]
            if UNSEEN in codes:
                by_number = _by_number(self.categories[i])
                codes = [
                    _match(v, known, by_number) if c == UNSEEN else c
                    for v, c in zip(items, codes, strict=True)
                ]
        if unseen := [item for item, code in zip(items, codes, strict=True) if code == UNSEEN]:
            notes.append(
                f"Column {self.label(index)} has categories that training did not see, such as "
                f"{unseen[:NAMED_VALUES]}. They count as a rare one."
            )
        return np.array([*codes, MISSING])[places]


def _joined(numbers: list[Any], codes: list[Any], n_rows: int) -> Readings:
    numbers = [np.empty((n_rows, 0)), *numbers]
    return Readings(
        np.column_stack(numbers), np.array(codes, np.int32).reshape(len(codes), n_rows).T
    )


def _varies(numbers: NDArray[np.float64]) -> bool:
    gaps = np.isnan(numbers)
    return not gaps.all() and bool(gaps.any() or numbers.min() < numbers.max())


def _range(column: NDArray[np.float64]) -> tuple[float, float]:
    """An infinity counts as a value well beyond the others."""
    finite = column[np.isfinite(column)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    room = min(high - low, 1e300) or max(abs(high), 1.0)
    return low - room * (-np.inf in column), high + room * (np.inf in column)


def _as_numbers(column: Column) -> tuple[Any, list[str]]:
    """Return a column's numbers with the few words among them, or None if it holds other things."""
    kind = column.values.dtype.kind
    if kind in "bfm" or (kind in "iu" and abs(column.values.astype(np.float64)).max() < 2**53):
        return column.numbers(), []
    (items, codes), read, words = column.distinct(), {}, {}
    for place, item in enumerate(items):
        try:
            read[place] = as_number(item)
        except ValueError:
            words[place] = item
        if isinstance(item, str) and _CODE.fullmatch(item):
            return None, []
    numbers = {place: number for place, number in read.items() if number == number}
    long = [place for place, number in numbers.items() if 2**53 <= abs(number) < np.inf]
    if len({numbers[place] for place in long}) < len(long) or (len(items) > 1 and not numbers):
        return None, []  # Identifiers that differ beyond a float's digits, or only blank words.
    if words and not (
        len(numbers) >= MANY_NUMBERS
        and all(isinstance(word, str) for word in words.values())
        and np.isin(codes, list(words)).mean() <= STRAY_SHARE
    ):
        return None, []
    return np.array([numbers.get(place, np.nan) for place in range(len(items) + 1)])[codes], sorted(
        words.values()
    )


def _by_number(names: list[str]) -> dict[float, list[int]]:
    codes: dict[float, list[int]] = {}
    for code, name in enumerate(names):
        if name[0] in "0123456789+-. TtFf":  # Most other names need no trying.
            with suppress(ValueError):
                if not math.isnan(number := as_number(name)):
                    codes.setdefault(number, []).append(code)
    return codes


def _match(value: Any, known: dict[str, int], by_number: dict[float, list[int]]) -> int:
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
        raise ValueError(
            f"has {value!r}, which {'several' if codes else 'none'} of them could mean"
        )
    return codes[0] if codes else UNSEEN
