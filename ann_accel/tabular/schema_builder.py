"""Infers a schema from the training table: each column's type, notation and categories."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.statistics import Floats, Rows
from ann_accel.data.tables import Column, Factorized, Table, is_blank
from ann_accel.tabular import columns, invalid_values, numbers, times
from ann_accel.tabular.categories import MISSING, UNSEEN, name_of
from ann_accel.tabular.folds import distinct_rows
from ann_accel.tabular.invalid_values import Parsed
from ann_accel.tabular.recipe import FEW_CATEGORIES, TINY_ROWS, Recipe, fewest_kept
from ann_accel.tabular.schema import NAMED_VALUES, ParsedTable, Schema, margin_of, stack_columns

Mask = NDArray[np.bool_]

USELESS_SHARE = 0.8  # With this share of its rows in rare categories, a column gets a warning.

_ADDRESS = re.compile(r"[^@\s]@[^@\s]+\.\w")


class SchemaBuilder:
    """Builds `schema` and `parsed` from the selected rows. `notes` collects the warnings.

    The schema holds every category until `forget_rare_categories` is called.
    """

    def __init__(self, table: Table, categorical: Sequence[int], rows: slice | Mask) -> None:
        self.schema = schema = Schema(table.names, table.shape[1], is_tidy=True)
        self.notes: list[str] = []
        self._numbers: list[Floats] = []
        self._times: list[Floats] = []
        self._codes: list[NDArray[Any]] = []
        self._invalid_rows: dict[tuple[int, str], NDArray[Any]] = {}  # by column and common word
        for index in range(schema.width):
            with schema.naming_errors(index):
                whole = table.periods(index) or table.column(index)
                column = whole._replace(values=whole.values[rows])
                if index in categorical:
                    self._add_categories(index, column.factorize())
                elif not table.is_categorical(index):
                    self._add(index, column)
                elif _is_unrepeated_text(distinct := column.factorize()):
                    self._add_text(index, column, distinct)
                else:
                    self._add_categories(index, distinct)
        self.parsed = stack_columns(self._numbers + self._times, self._codes, len(column.values))
        self._numbers, self._times, self._codes = [], [], []
        ends = [columns.range_of(column) for column in self.parsed.numbers.T]
        schema.ranges = np.array(ends, np.float64).reshape(-1, 2).T
        pairs = zip(self.parsed.numbers.T, ends, strict=True)
        schema.margins = np.array([margin_of(column, *own) for column, own in pairs], np.float64)

    def _add(self, index: int, column: Column) -> None:
        values = column.values
        kind = values.dtype.kind
        if kind in "bfm" or (kind in "iu" and abs(values.astype(np.float64)).max() < 2**53):
            self._add_numbers(index, column.numbers(), kind == "m")
            if kind == "f" and numbers.has_lost_thousands(values):
                self.notes.append(
                    f"Column {self.schema.label(index)} has whole hundreds and small fractions, as "
                    "if 1.003 had meant 1003. If it did, read the file with thousands='.', or read "
                    "the column as text."
                )
        elif kind == "M":
            self._add_times(index, column.seconds(), column.has_zone)
        else:
            self._add_text(index, column, column.factorize())

    def _add_text(self, index: int, column: Column, distinct: Factorized) -> None:
        if len(distinct.items) == 1 and is_blank(distinct.items[0]):
            return
        for reader in (numbers, times):
            parsed = reader.learn(distinct)
            if parsed and invalid_values.are_tolerable(parsed, distinct, self.schema.header(index)):
                values = distinct.by_row(parsed.values)
                if reader is numbers:
                    self._add_numbers(index, values, column.holds_durations())
                else:
                    self._add_times(index, values, bool(parsed.has_zone))
                if columns.varies(values):
                    self._add_notation(index, parsed, distinct, reader is numbers)
                return
        self._add_categories(index, distinct)

    def _add_numbers(self, index: int, values: Floats, are_durations: bool) -> None:
        if columns.varies(values):
            self.schema.numeric.append(index)
            self._numbers.append(values)
            if are_durations:
                self.schema.durations.append(index)
            if not np.isnan(values).any():
                self.schema.complete.append(index)

    def _add_times(self, index: int, seconds: Floats, has_zone: bool) -> None:
        if columns.varies(seconds):
            self.schema.temporal.append(index)
            self.schema.zones.append(has_zone)
            self._times += columns.calendar(seconds)
            if not np.isnan(seconds).any():
                self.schema.complete.append(index)

    def _add_categories(self, index: int, column: Factorized) -> None:
        keys = [name_of(item) for item in column.items]
        names = sorted(set(keys) - {""})
        has_missing = (column.codes == MISSING).any() or "" in keys
        if len(names) > 1 or (names and has_missing):
            self._add_codes(index, column, keys, names)
            if not has_missing:
                self.schema.complete.append(index)

    def _add_codes(self, index: int, column: Factorized, keys: list[str], names: list[str]) -> None:
        self.schema.categorical.append(index)
        self.schema.categories.append(names)
        known = {name: code for code, name in enumerate(names)}
        self._codes.append(np.array([known.get(key, MISSING) for key in [*keys, ""]])[column.codes])

    def _add_notation(self, index: int, parsed: Parsed, column: Factorized, numeric: bool) -> None:
        schema, start = self.schema, f"Column {self.schema.label(index)}"
        if parsed.notation:
            schema.notations[index] = parsed.notation
        self.notes += [f"{start} {warning}" for warning in parsed.warnings]
        if not parsed.invalid:
            return
        counts = column.counts()
        words = {at: str(column.items[at]) for at in parsed.invalid}
        usual = words.keys() - parsed.unexpected(column, schema.header(index))
        common = {at for at in words.keys() - usual if counts[at] >= Recipe().fewest_rows}
        common = {at for at in common if len(words[at]) <= invalid_values.MAX_WORD_LENGTH}
        schema.strays[index] = sorted(words[at] for at in usual | common)
        by_value, ends = column.codes.argsort(), (column.codes < 0).sum() + counts.cumsum()
        for at in common:
            self._invalid_rows[index, words[at]] = by_value[ends[at] - counts[at] : ends[at]].copy()
        examples = [words[at] for at in sorted(words, key=lambda at: -counts[at])[:NAMED_VALUES]]
        self.notes.append(
            f"{start} holds {'numbers' if numeric else 'times'}, so values such as {examples} "
            f"count as missing, in {counts[parsed.invalid].sum()} of its {len(column.codes)} rows. "
            "If it holds categories, list it in categorical_features."
        )
        common -= parsed.impossible
        if len(common) > 1:  # Words such as "<1" and "90+" must stay distinct.
            keys = [name_of(item) if at in common else "" for at, item in enumerate(column.items)]
            self._add_codes(index, column, keys, sorted(set(keys) - {""}))

    def forget_rare_categories(self, groups: Rows) -> ParsedTable:
        """Drop the categories of only a few rows, which become unseen. Return the parsed table.

        Such values teach little, and may identify a person. Each of the `groups` of duplicates
        counts as one row. For e-mail addresses, so do all rows with equal features.
        """
        schema, codes = self.schema, self.parsed.codes
        is_original = groups == np.arange(len(groups))
        n_rows = int(is_original.sum())
        for (index, word), rows in self._invalid_rows.items():
            if is_original[rows].sum() < Recipe().fewest_rows:
                schema.strays[index].remove(word)
        personal = [_are_addresses(names) for names in schema.categories]
        distinct = distinct_rows(self.parsed) if any(personal) else is_original
        used = []
        for i, index in enumerate(schema.categorical):
            names, share = schema.categories[i], 0.0
            counted = distinct if personal[i] else is_original
            counts = np.bincount(codes[counted, i] + 1, minlength=len(names) + 1)[1:]
            fewest = fewest_kept(n_rows)
            if n_rows >= TINY_ROWS and (counts >= fewest).sum() <= FEW_CATEGORIES:
                fewest = Recipe().fewest_rows  # Without target encoding, it needs a one-hot unit.
            kept = counts >= fewest
            if not kept.all():
                other = MISSING if index in schema.strays else UNSEEN
                recoded = np.append(np.where(kept, kept.cumsum() - 1, other), MISSING)
                codes[:, i] = recoded[codes[:, i]]
                schema.categories[i] = [names[code] for code in np.flatnonzero(kept)]
                n_present = max(int((codes[:, i] != MISSING).sum()), 1)
                share = int((codes[:, i] == UNSEEN).sum()) / n_present
            if share >= USELESS_SHARE:
                unit = "distinct rows" if personal[i] else "rows"
                self.notes.append(
                    f"Column {schema.label(index)} is of little or no use: it is read as "
                    f"categories, and {share:.0%} of its values occur in fewer than {fewest} "
                    f"{unit}. If it holds numbers or dates, convert it to that type. Otherwise, "
                    "drop it."
                )
            if (codes[:, i] != UNSEEN).any():
                used.append(i)
                schema.rare_shares[index] = share
        schema.categorical = [schema.categorical[i] for i in used]
        schema.categories = [schema.categories[i] for i in used]
        return ParsedTable(self.parsed.numbers, codes[:, used])


def _is_unrepeated_text(column: Factorized) -> bool:
    """Return whether a categorical dtype holds mostly rare text, perhaps numbers or dates."""
    counts = column.counts()
    is_rare = 2 * counts[counts < Recipe().fewest_rows].sum() > counts.sum()
    is_text = all(isinstance(item, str) for item in column.items)
    return bool(is_rare and is_text and len(counts) >= invalid_values.MANY_VALUES)


def _are_addresses(names: list[str]) -> bool:
    return 2 * sum("@" in name and bool(_ADDRESS.search(name)) for name in names) > len(names)
