"""Describes each column of the training table. A model keeps this to parse later tables."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.resident import all_to_host
from ann_accel.data.statistics import Floats
from ann_accel.data.tables import Name, Table, as_name
from ann_accel.forking import cached_property
from ann_accel.io import v1
from ann_accel.tabular.categories import Vocabulary
from ann_accel.tabular.columns import CALENDAR_PARTS

# A value gets a warning if it is beyond the training range by this share of that range.
FAR = 0.25
NAMED_VALUES = 3  # A warning shows at most this many examples.
# An end of the range is a sentinel, such as 999999, if it is this many ranges from the rest.
SENTINEL_WIDTHS = 10.0


class ParsedTable(NamedTuple):
    numbers: Floats  # a column for each number, then for each part of each time
    codes: NDArray[np.int32]  # a column for each categorical column

    def columns(self) -> list[NDArray[Any]]:
        return [*self.numbers.T, *self.codes.T]


def stack_columns(numbers: list[Floats], codes: list[Any], n_rows: int) -> ParsedTable:
    return ParsedTable(
        numbers=np.column_stack([np.empty((n_rows, 0)), *numbers]),
        codes=np.array(codes, np.int32).reshape(len(codes), n_rows).T,
    )


def margin_of(column: Floats, low: float, high: float) -> float:
    """Return how far beyond its range a column's values get a warning. Sentinels are ignored."""
    values = np.unique(column[np.isfinite(column)])
    if ends := min(len(values) // 5, 2):
        first, last = float(values[ends]), float(values[-1 - ends])
        reach = SENTINEL_WIDTHS * (last - first)
        usual = values[(values >= first - reach) & (values <= last + reach)]
        if len(usual) < len(values):
            low, high = usual[0], usual[-1]
    return FAR * high - FAR * low


class PickledFields:
    """Makes a dataclass pickle only its fields. Fields that an old pickle lacks get defaults."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = v1.upgrade_table_record(state)
        names = {each.name for each in fields(self)}  # type: ignore[arg-type]
        type(self).__init__(self, **{name: state[name] for name in names & state.keys()})


def listed_categories(table: Table, categorical_features: Any) -> list[int]:
    """Return the positions of the columns that are listed by name, by position, or as a mask."""
    listed = [] if categorical_features is None else list(all_to_host(categorical_features))
    names, width = table.names or [], table.shape[1]
    if listed and all(isinstance(item, bool | np.bool_) for item in listed):
        if len(listed) != width:
            raise ValueError(
                f"categorical_features marks {len(listed)} columns, but X has {width}."
            )
        return np.flatnonzero(listed).tolist()
    positions = []
    for item in map(as_name, listed):
        if item in names:
            positions.append(names.index(item))
        elif isinstance(item, int) and 0 <= item < width:
            positions.append(item)
        else:
            raise ValueError(
                f"categorical_features has {item!r}, which is not a feature column of X. Use one "
                f"of {names or f'the positions below {width}'}."
            )
    return positions


@dataclass
class Schema(PickledFields):
    """The type and format of each column, by its position. Constant columns are in no list.

    A column of numbers or times is also categorical if several words are common among its values.
    Model files store these fields by name, so they cannot be renamed.
    """

    names: list[Name] | None
    width: int
    numeric: list[int] = field(default_factory=list)
    temporal: list[int] = field(default_factory=list)
    categorical: list[int] = field(default_factory=list)
    zones: list[bool] = field(default_factory=list)  # whether each temporal column has a zone
    categories: list[list[str]] = field(default_factory=list)  # for each categorical one, sorted
    durations: list[int] = field(default_factory=list)  # the numeric columns that are durations
    strays: dict[int, list[str]] = field(default_factory=dict)  # invalid texts that mean missing
    ranges: Floats = field(default_factory=lambda: np.empty((2, 0)))  # minima, then maxima
    # How a column of text writes its numbers or times: see `numbers` and `times`.
    notations: dict[int, dict[str, Any]] = field(default_factory=dict)
    complete: list[int] = field(default_factory=list)  # the columns that had no missing value
    # The share of a categorical column's values that were too rare to keep.
    rare_shares: dict[int, float] = field(default_factory=dict)
    is_tidy: bool = False  # whether the categories' names come from `categories.name_of`
    margins: Floats | None = None  # how far beyond `ranges` values get a warning

    def kinds(self) -> dict[Name, str]:
        """Return the type that each column is read as, keyed by its name or else its position."""
        names: Sequence[Name] = self.names or range(self.width)
        kinds = dict.fromkeys(names, "ignored")
        lists = {"category": self.categorical, "number": self.numeric, "time": self.temporal}
        for kind, indices in lists.items():
            kinds.update((names[index], kind) for index in indices)
        return kinds

    def header(self, index: int) -> Name | None:
        return self.names[index] if self.names else None

    def label(self, index: int) -> str:
        return repr(self.names[index] if self.names else index)

    @contextmanager
    def naming_errors(self, index: int, was: str = "") -> Iterator[None]:
        """Add the column's name to an error, and the type that it `was` in training."""
        try:
            yield
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            start = f"held {was} in training, but now" if was else "cannot be read:"
            raise kind(f"Column {self.label(index)} {start} {error}.") from None

    @cached_property
    def source_columns(self) -> list[int]:
        """For each column of `ParsedTable.numbers`, the position of the column it comes from."""
        return [*self.numeric, *(index for index in self.temporal for _ in range(CALENDAR_PARTS))]

    @cached_property
    def usual_ranges(self) -> tuple[Floats, ...]:
        """The limits beyond which values get a warning. A time's calendar parts have none."""
        margin = self.margins
        if margin is None:
            margin = FAR * self.ranges[1] - FAR * self.ranges[0]
        limits = np.array([self.ranges[0] - margin, self.ranges[1] + margin])
        among_times = np.arange(len(margin)) - len(self.numeric)
        is_part = (among_times > 0) & (among_times % CALENDAR_PARTS > 0)
        return tuple(np.where(is_part, [[-math.inf], [math.inf]], limits))

    @cached_property
    def na_values(self) -> dict[int, frozenset[str]]:
        return {index: frozenset(words) for index, words in self.strays.items()}

    @cached_property
    def vocabularies(self) -> list[Vocabulary]:
        pairs = zip(self.categorical, self.categories, strict=True)
        return [
            Vocabulary(names, self.is_tidy, not self.rare_shares.get(at)) for at, names in pairs
        ]
