"""Parses a table by the schema of the training table, and warns of what has changed since."""

import datetime
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.number_text import CLOCK
from ann_accel.data.statistics import Floats
from ann_accel.data.tables import FEW_ROWS, Column, Factorized, Table, as_seconds
from ann_accel.tabular import numbers, times
from ann_accel.tabular.categories import MISSING, UNSEEN
from ann_accel.tabular.columns import CALENDAR_PARTS, calendar
from ann_accel.tabular.invalid_values import Parsed
from ann_accel.tabular.schema import NAMED_VALUES, ParsedTable, Schema, stack_columns

SIGMAS = 3.0  # Warn if unknown categories exceed their expected count by this many deviations.


class TableParser:
    """Parses one table for the estimator named `owner`. `notes` collects the warnings to give."""

    def __init__(self, schema: Schema, table: Table, owner: str) -> None:
        self._schema, self._table, self._owner = schema, table, owner
        self.notes: list[str] = []

    def read(self) -> ParsedTable:
        schema, positions = self._schema, self._positions()
        values = self._all_numbers([positions[index] for index in schema.numeric])
        for i, index in enumerate(schema.temporal):
            values += calendar(self._seconds(i, positions[index]))
        codes = [self._codes(i, positions[index]) for i, index in enumerate(schema.categorical)]
        parsed = stack_columns(values, codes, self._table.shape[0])
        self._note_far_values(parsed.numbers)
        self._note_empty_columns(parsed, codes)
        return parsed

    def _positions(self) -> Sequence[int]:
        """Return the position in this table of each of the training table's columns."""
        schema, table = self._schema, self._table
        if schema.names is not None and schema.names == table.names:
            return range(schema.width)
        if schema.names is None or table.names is None:
            positions: Sequence[int] = range(table.shape[1])
            if table.names and len(positions) != schema.width:
                stored = table.index_names()
                positions = [at for at in positions if table.names[at] not in stored]
            if len(positions) != schema.width:
                raise ValueError(
                    f"X has {len(positions)} features, but {self._owner} is expecting "
                    f"{schema.width} features as input."
                )
            return positions
        own = {name: at for at, name in enumerate(table.names)}
        absent = []
        for index in sorted({*schema.numeric, *schema.temporal, *schema.categorical}):
            if (name := schema.names[index]) not in own:
                similar = table.name_like(name)
                if similar is None or similar in schema.names:
                    absent.append(name)
                else:
                    own[name] = own[similar]
        if absent:
            raise ValueError(f"X lacks the columns {absent}, which {self._owner} was fitted with.")
        return [own.get(name, -1) for name in schema.names]

    def _note(self, index: int, text: str) -> None:
        self.notes.append(f"Column {self._schema.label(index)} {text}")

    def _all_numbers(self, positions: list[int]) -> list[Floats]:
        cells = self._table.cells
        if cells is not None and not self._schema.durations:
            block = cells[:, positions]
            if block.dtype.kind in "biuf" or set(map(type, block.flat)) <= {float, int, bool}:
                return [block.astype(np.float64)]
        return [self._numbers(i, self._table.column(at)) for i, at in enumerate(positions)]

    def _numbers(self, i: int, column: Column) -> Floats:
        schema, index = self._schema, self._schema.numeric[i]
        had_durations = index in schema.durations
        if len(column.values) == 1 and not had_durations:
            cell = column.values[0]
            if cell is None or type(cell) is float:
                return column.values.astype(np.float64)
        with schema.naming_errors(index, "durations" if had_durations else "numbers"):
            notation = {"unit": CLOCK} if had_durations else schema.notations.get(index, {})
            has_seconds = has_durations = column.holds_durations()
            if column.values.dtype.kind in "biufm":
                values = column.numbers()
            else:
                unique = column.factorize()
                if not schema.is_tidy:  # Models of release 0.1 accept only a decimal point.
                    notation = {"mark": ".", **notation}
                limits = numbers.Limits(*schema.ranges[:, i].tolist())
                parsed = numbers.read(unique, notation, schema.na_values.get(index), limits)
                values = self._by_row(index, parsed, unique, "number")
                has_seconds |= parsed.notation.get("unit") == CLOCK
            has_gained = has_durations and notation.get("unit") != CLOCK
            if (has_gained or (had_durations and not has_seconds)) and not np.isnan(values).all():
                held, wanted = ("durations", "numbers")[:: 1 if has_gained else -1]
                raise ValueError(f"it holds {held}, and the unit is not known. Give it as {wanted}")
        if notation.get("unit") == "%" and len(values) > FEW_ROWS:
            top = np.fmax.reduce(abs(values))
            if 0 < top <= 1 and 50 * top < abs(schema.ranges[:, i]).max():
                text = "held percentages in training. If it now has fractions, multiply it by 100."
                self._note(index, text)
        return values

    def _seconds(self, i: int, at: int) -> Floats:
        schema, table = self._schema, self._table
        index, had_zone = schema.temporal[i], schema.zones[i]
        notation, column = schema.notations.get(index, {}), table.column(at)
        if len(column.values) == 1:
            cell = column.values[0]
            is_time = isinstance(cell, datetime.datetime) and cell == cell  # This excludes NaT.
            if is_time and (cell.tzinfo is not None) == had_zone:
                return np.array([as_seconds(cell)])
        with schema.naming_errors(index, f"times with{'' if had_zone else 'out'} a time zone"):
            if column.values.dtype.kind != "M" and not isinstance(column.values[0], str):
                column = table.periods(at) or column
            is_utc = "utc" in notation
            if column.values.dtype.kind == "M":
                seconds = column.seconds()
                has_zone = None if np.isnan(seconds).all() else column.has_zone
            else:
                unique = column.factorize()
                limits = schema.ranges[:, len(schema.numeric) + i * CALENDAR_PARTS]
                parsed = times.read(unique, notation, schema.na_values.get(index), had_zone, limits)
                seconds = self._by_row(index, parsed, unique, "date")
                has_zone, is_utc = parsed.has_zone, is_utc or "utc" in parsed.notation
            if has_zone not in (None, had_zone):
                if not is_utc:
                    raise ValueError(
                        f"they have {'one' if has_zone else 'none'}. Convert them to the zone of "
                        f"the training times, and {'remove' if has_zone else 'set'} it, as with "
                        "pandas' dt.tz_convert and dt.tz_localize"
                    )
                when = "in training" if has_zone else "now"
                self._note(index, f"has no time zone {when}, and those times are taken as UTC.")
        return seconds

    def _by_row(self, index: int, parsed: Parsed, column: Factorized, kind: str) -> Floats:
        """Return each row's value. Invalid ones count as missing, unless they are the majority."""
        for warning in parsed.warnings:
            self._note(index, warning)
        if parsed.invalid:
            items, counts = column.items, column.counts()
            unexpected = parsed.unexpected(column, self._schema.header(index))
            # In a few rows, a majority means little, so accept what training also met.
            are_usual = counts[unexpected].sum() <= FEW_ROWS and all(
                at in parsed.impossible or index in self._schema.strays for at in unexpected
            )
            if 2 * counts[unexpected].sum() > counts.sum() and not are_usual:
                unit = self._schema.notations.get(index, {}).get("unit")
                wanted = f"a {kind} in {unit}" if unit else f"a {kind}"
                raise ValueError(
                    f"it has {items[unexpected[0]]!r}, which is not {wanted}. Replace such values "
                    f"with {kind}s, or with None if they are missing"
                )
            examples = [items[at] for at in parsed.invalid[:NAMED_VALUES]]
            text = f"has values that are not {kind}s, such as {examples}. They count as missing."
            self._note(index, text)
        return column.by_row(parsed.values)

    def _codes(self, i: int, at: int) -> list[int] | NDArray[Any]:
        schema, column = self._schema, self._table.column(at)
        vocabulary, index = schema.vocabularies[i], schema.categorical[i]
        if len(column.values) == 1:
            value = column.values[0]
            if type(value) is str and value in vocabulary.codes:
                return [vocabulary.codes[value]]
        with schema.naming_errors(index, "categories"):
            if schema.is_tidy and not isinstance(column.values[0], str):
                column = self._table.periods(at) or column
            items, positions = column.factorize()
            if index in schema.strays:  # These are the words among a column's numbers or times.
                codes = [vocabulary.code(item) if type(item) is str else MISSING for item in items]
                return np.array([*codes, MISSING]).clip(MISSING)[positions]
            codes = [vocabulary.code(item) for item in items]
        by_row = np.array([*codes, MISSING])[positions]
        if UNSEEN in codes:
            # Rare training values were not kept, so they too are unknown, and are to be expected.
            share = schema.rare_shares.get(index, 0.0)
            expected = share * np.count_nonzero(by_row != MISSING)
            margin = SIGMAS * math.sqrt(expected * (1 - share))
            if np.count_nonzero(by_row == UNSEEN) > expected + margin:
                unseen = [item for item, code in zip(items, codes, strict=True) if code == UNSEEN]
                self._note(
                    index,
                    f"has categories that training did not see{' or saw rarely' if share else ''}, "
                    f"such as {unseen[:NAMED_VALUES]}. They are treated as a rare category.",
                )
        return by_row

    def _note_far_values(self, values: Floats) -> None:
        schema = self._schema
        lowest, highest = schema.usual_ranges
        far = ((values < lowest) | (values > highest)).any(axis=0)
        if far.any():
            labels = ", ".join(schema.label(schema.source_columns[j]) for j in np.flatnonzero(far))
            self.notes.append(
                f"Values far outside the training range count as its ends, in column {labels}."
            )

    def _note_empty_columns(self, parsed: ParsedTable, codes: list[Any]) -> None:
        """Warn of columns that were complete in training and are now entirely missing."""
        schema, values = self._schema, parsed.numbers
        missing = np.isnan(values[0]).nonzero()[0].tolist()
        empty = [
            schema.source_columns[j]
            for j in missing
            if schema.source_columns[j] in schema.complete and np.isnan(values[:, j]).all()
        ]
        for index, own in zip(schema.categorical, codes, strict=True):
            could_be = own[0] == MISSING and index in schema.complete
            if could_be and np.all(np.equal(own, MISSING)):
                empty.append(index)
        for index in sorted(set(empty)):
            self._note(
                index,
                "had no missing values in training, and is now entirely missing. The model has "
                "not learned what that means, so fill it in or fit on rows where it is missing.",
            )
