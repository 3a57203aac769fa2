"""Handles the cells of a numeric or date column that cannot be parsed, such as "unknown"."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.statistics import Floats
from ann_accel.data.tables import Factorized, Name, as_number

PROBED_ROWS, PROBED_SHARE = 64, 0.2  # A column is parsed if this share of a sample can be.
INVALID_SHARE, FEW_WORDS = 0.05, 5  # Either amount of invalid text is tolerated.
MAX_WORD_LENGTH = 40  # Longer invalid text may be a private note, so a model does not keep it.
MANY_VALUES, MIN_VALUES = 20, 5
UNREPEATED_SHARE = 0.7  # With this share of rows nearly unique, categories would be useless.
COMMON_ROWS = 5  # A text is common in this many rows, or in two if those are INVALID_SHARE of all.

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
    """A column's unique values, parsed as numbers or as seconds since 1970."""

    values: Floats  # NaN for blank and invalid values
    invalid: list[int] = field(default_factory=list)  # the indices of values that failed to parse
    # The invalid values that have the right format but do not exist, such as the 30th of February.
    impossible: set[int] = field(default_factory=set)
    notation: dict[str, Any] = field(default_factory=dict)  # how the column is written
    warnings: list[str] = field(default_factory=list)  # Each text follows "Column 'name' ".
    has_zone: bool | None = None  # None unless there are times

    def unexpected(self, column: Factorized, header: Name | None) -> list[int]:
        """Return the indices of the invalid values that are not placeholders."""
        return [i for i in self.invalid if not is_placeholder(column.items[i], header)]


def is_placeholder(value: object, header: Name | None = None) -> bool:
    """Return whether a value is a common word for "missing", or a repeat of the column name."""
    text = str(value).strip().lower()
    is_header = header is not None and text == str(header).strip().lower()
    return is_header or bool(_PLACEHOLDER.fullmatch(text))


def looks_parsable(
    column: Factorized, convert: Callable[[object], object], parse: Callable[[str], object]
) -> bool:
    """Return whether enough of a sample of rows can be parsed to justify parsing them all.

    `convert` takes plain values or raises ValueError, and `parse` takes other text or gives None.
    """

    def can_read(item: object) -> bool:
        try:
            convert(item)
        except ValueError:
            return isinstance(item, str) and parse(item) is not None
        return True

    codes = column.codes[column.codes >= 0]
    tried = codes[np.linspace(0, len(codes) - 1, min(len(codes), PROBED_ROWS)).astype(int)]
    sampled, counts = np.unique(tried, return_counts=True)
    items = (column.items[i] for i in sampled)
    readable = [can_read(item) or is_placeholder(item) for item in items]
    return bool(counts[np.array(readable, bool)].sum() >= PROBED_SHARE * len(tried))


def are_tolerable(parsed: Parsed, column: Factorized, header: Name | None) -> bool:
    """Return whether the invalid values are few enough for the column not to be categorical."""
    counts = column.counts()
    read = counts[~np.isnan(parsed.values)]
    unexpected = parsed.unexpected(column, header)
    if counts[unexpected].sum() >= read.sum() or _merges_labels(parsed, column, header):
        return False
    words = [i for i in unexpected if i not in parsed.impossible]
    if not words:
        return True
    return are_many(read) and bool(
        len(words) <= FEW_WORDS
        or counts[words].sum() <= INVALID_SHARE * len(column.codes)
        or read[read <= 2].sum() >= UNREPEATED_SHARE * read.sum()
    )


def _merges_labels(parsed: Parsed, column: Factorized, header: Name | None) -> bool:
    """Return whether parsing gives one value to common texts that may mean different things.

    Among a few numbers, "pending" and "error" are statuses, and "1,2" and "1,20" are choices.
    """
    counts = column.counts()
    fewest = min(COMMON_ROWS, max(INVALID_SHARE * len(column.codes), 2))
    is_read, is_common = ~np.isnan(parsed.values), counts >= fewest
    common = np.flatnonzero(is_common).tolist()
    if are_many(counts[is_read]):
        if counts[is_common].sum() < (1 - INVALID_SHARE) * counts.sum():
            return False
        texts = {i: str(column.items[i]).strip() for i in common if is_read[i]}
        choices = {text: i for i, text in texts.items() if _CHOICES.fullmatch(text)}
        return len(set(parsed.values[list(choices.values())])) < len(choices)
    labels: dict[float | None, set[str]] = {}
    if (column.codes < 0).sum() >= fewest:
        labels[None] = {_label("")}
    for i in common:
        label = _label(column.items[i])
        is_header = header is not None and label == _label(str(header))
        is_time = is_read[i] and parsed.has_zone is not None
        if not (is_header or is_time or i in parsed.impossible):
            labels.setdefault(parsed.values[i] if is_read[i] else None, set()).add(label)
    return any(len(each) > 1 for each in labels.values())


def _label(value: object) -> str:
    """Return a name that is the same for all blanks, and for all plain spellings of a number."""
    try:
        return str(as_number(value) + 0.0)
    except ValueError:
        return str(value).strip().lower()


def are_many(counts: NDArray[Any]) -> bool:
    """Return whether values with these counts are too many to be a set of category labels."""
    return bool(len(counts) >= min(MANY_VALUES, max(counts.sum() / 2, MIN_VALUES)))
