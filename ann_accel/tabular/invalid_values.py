"""Stray cells: the placeholders, repeated headers and mistakes among numbers or dates."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.tables import Distinct, Floats, as_number

PROBED_ROWS, PROBED_SHARE = 64, 0.2  # A column is parsed if this share of so many rows can be.
STRAY_SHARE, FEW_WORDS = 0.05, 5  # Either is few enough among many distinct values.
LONGEST_WORD = 40  # Longer strays are notes, which a model does not keep.
MANY_VALUES, FEWEST_VALUES = 20, 5
UNREPEATED_SHARE = 0.7  # of rows whose values hardly repeat, so that categories would be useless
COMMON_ROWS = 5  # A text is common with so many rows, or with two and the share of strays.

_CHOICES = re.compile(r"\d+,\d+")
_PLACEHOLDER = re.compile(
    r"unknown|unk|missing|undefined|unspecified|nil|blank|empty|error|invalid|tb[acd]|pending"
    r"|no (data|value|date)|not (available|applicable|known|set|given|recorded|reported|provided)"
    r"|n[./]? ?[ad]\.?|\\n|[(<\[](na|null|none|blank|missing|empty)[)>\]]"
    r"|#(div/0!|value!|ref!|num!|null!|name\?|error!)|[-?*.#_/\u2013\u2014 ]+"
    r"|0+[-/.]0+[-/.]0+([ t][0:.]+)?|9+[-/.]99[-/.]9+"
)


@dataclass
class Parsed:
    """A column's distinct values as numbers, or as seconds since 1970."""

    values: Floats  # NaN for blanks and strays
    strays: list[int] = field(default_factory=list)  # the places of the values that were not read
    # Those strays that have the column's form but no meaning, such as the 30th of February.
    impossible: set[int] = field(default_factory=set)
    notation: dict[str, Any] = field(default_factory=dict)  # how the column is written
    doubts: list[str] = field(default_factory=list)  # Each continues "Column 'name' ...".
    has_zone: bool | None = None  # None unless there are times


def is_placeholder(value: Any, header: Any = None) -> bool:
    """Return whether a value is a usual word for a missing one, or the column's name."""
    text = str(value).strip().lower()
    is_header = header is not None and text == str(header).strip().lower()
    return is_header or bool(_PLACEHOLDER.fullmatch(text))


def is_promising(column: Distinct, can_read: Callable[[Any], bool]) -> bool:
    """Try a few rows, so that a column of names or notes is not parsed from end to end."""
    codes = column.codes[column.codes >= 0]
    tried = codes[np.linspace(0, len(codes) - 1, min(len(codes), PROBED_ROWS)).astype(int)]
    places, counts = np.unique(tried, return_counts=True)
    items = (column.items[place] for place in places)
    readable = [can_read(item) or is_placeholder(item) for item in items]
    return bool(counts[np.array(readable, bool)].sum() >= PROBED_SHARE * len(tried))


def are_tolerable(parsed: Parsed, column: Distinct, header: Any) -> bool:
    """Return whether a column holds numbers or times with a few strays, and not categories."""
    counts = column.counts()
    read = counts[~np.isnan(parsed.values)]
    odd = [place for place in parsed.strays if not is_placeholder(column.items[place], header)]
    if counts[odd].sum() >= read.sum() or _merges_labels(parsed, column, header):
        return False
    words = [place for place in odd if place not in parsed.impossible]
    if not words:
        return True
    return are_many(read) and bool(
        len(words) <= FEW_WORDS
        or counts[words].sum() <= STRAY_SHARE * len(column.codes)
        or read[read <= 2].sum() >= UNREPEATED_SHARE * read.sum()
    )


def _merges_labels(parsed: Parsed, column: Distinct, header: Any) -> bool:
    """Return whether a reading gives one value to common texts that may mean different things.

    Among a few numbers, "pending" and "error" are statuses, and "1,2" and "1,20" are choices.
    """
    counts = column.counts()
    fewest = min(COMMON_ROWS, max(STRAY_SHARE * len(column.codes), 2))
    is_read, is_common = ~np.isnan(parsed.values), counts >= fewest
    common = np.flatnonzero(is_common).tolist()
    if are_many(counts[is_read]):
        if counts[is_common].sum() < (1 - STRAY_SHARE) * counts.sum():
            return False
        texts = {at: str(column.items[at]).strip() for at in common if is_read[at]}
        choices = {text: at for at, text in texts.items() if _CHOICES.fullmatch(text)}
        return len(set(parsed.values[list(choices.values())])) < len(choices)
    labels: dict[float | None, set[str]] = {}
    if (column.codes < 0).sum() >= fewest:
        labels[None] = {_label("")}
    for at in common:
        label = _label(column.items[at])
        is_header = header is not None and label == _label(str(header))
        is_time = is_read[at] and parsed.has_zone is not None
        if not (is_header or is_time or at in parsed.impossible):
            labels.setdefault(parsed.values[at] if is_read[at] else None, set()).add(label)
    return any(len(each) > 1 for each in labels.values())


def _label(value: Any) -> str:
    """Return a name that is the same for all blanks, and for all plain spellings of a number."""
    try:
        return str(as_number(value) + 0.0)
    except ValueError:
        return str(value).strip().lower()


def are_many(counts: NDArray[Any]) -> bool:
    """Return whether values that occur so often are too many to be a set of labels."""
    return bool(len(counts) >= min(MANY_VALUES, max(counts.sum() / 2, FEWEST_VALUES)))
