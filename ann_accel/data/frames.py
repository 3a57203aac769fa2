"""Selects a data frame's features, targets and sample weights, and drops a stored index."""

from collections.abc import Callable, Collection, Hashable, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from ann_accel.data.arrow_index import is_generated_index_name, pandas_index_columns
from ann_accel.data.containers import FRAMES, Container, container_of

LISTED_COLUMNS = 30  # An error message lists at most this many columns.


class ColumnNames(tuple[str, ...]):
    """The names of the columns of X that hold y or the sample weights."""


def names_of(table: Any) -> list[Any]:
    """Return the names of the columns of a frame, a dataset or a `BatchStream`."""
    container = container_of(table)
    if container is Container.PANDAS:
        return table.columns.tolist()
    return table.columns if container is Container.POLARS else table.schema.names


def selected(frame: Any, names: Sequence[Hashable]) -> Any:
    """Return these columns of a frame, in this order."""
    names = list(names)
    return frame.select(names) if container_of(frame) is Container.ARROW else frame[names]


def require_columns(wanted: Sequence[Hashable], columns: Sequence[Hashable]) -> None:
    """Raise an error if a wanted column is absent, or if two columns have the same name."""
    present = set(columns)
    if len(present) < len(columns):
        repeated = next(name for name in columns if columns.count(name) > 1)
        raise ValueError(f"Some of X's columns share a name: {repeated!r}. Rename or drop them.")
    for name in wanted:
        if name not in present:
            close = get_close_matches(str(name), [str(column) for column in columns], n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            rest = len(columns) - LISTED_COLUMNS
            listed = f"{columns[:LISTED_COLUMNS]}" + (f" and {rest} more" if rest > 0 else "")
            raise ValueError(f"X has no column {name!r}.{hint} It has {listed}.")


def as_column_names(value: Any, table: Any, is_label: Callable[[str], bool]) -> Any:
    """Return y or the sample weights as `ColumnNames` if they name columns, or else unchanged.

    A list with one string for each row is ambiguous. It counts as labels, unless every string is a
    column name and `is_label` is false for all of them.
    """
    if isinstance(value, str):
        return ColumnNames([value])
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], str)):
        return value
    fits_rows = container_of(table) in FRAMES and len(value) == table.shape[0]
    if fits_rows and is_label(value[0]):
        return value
    columns = names_of(table)
    if len(value) > len(columns) or not all(isinstance(name, str) for name in value):
        return value
    found = set(value).intersection(columns)
    if fits_rows:
        are_names = len(found) == len(value) and not any(map(is_label, value))
    else:
        are_names = bool(found) or len(value) == 1
    return ColumnNames(value) if are_names else value


def named_in(*values: object) -> list[str]:
    """Return the columns that y and the sample weights name."""
    return [name for value in values if isinstance(value, ColumnNames) for name in value]


def split(frame: Any, y: Any, weight: Any, features: Sequence[str] | None) -> tuple[Any, Any, Any]:
    """Take the named columns out of a pandas or polars frame. The others are the features."""
    named, columns = named_in(y, weight), names_of(frame)
    if features is None:
        features = [c for c in columns if c not in named and not is_generated_index_name(c)]
    frame = with_index_levels(frame, [*named, *features])
    require_columns([*named, *features], names_of(frame))
    if not len(features):
        raise ValueError("X has no column to use as a feature.")

    def values(given: Any) -> Any:
        if not isinstance(given, ColumnNames):
            return given
        return frame[given[0]] if len(given) == 1 else frame[list(given)]

    return selected(frame, features), values(y), values(weight)


def with_index_levels(frame: Any, names: Collection[Hashable]) -> Any:
    """Turn the named levels of a pandas index into columns, as a Parquet file would have them."""
    if container_of(frame) is not Container.PANDAS:
        return frame
    wanted = set(names).difference(names_of(frame))
    levels = [name for name in frame.index.names if name in wanted]
    return frame.reset_index(levels) if levels else frame


def without_index(frame: Any, features: Collection[str] = ()) -> Any:
    """Drop the columns that hold a stored pandas index, unless they are among `features`."""
    if container_of(frame) is Container.ARROW:
        index = pandas_index_columns(frame.schema)
    else:
        index = [name for name in names_of(frame) if is_generated_index_name(name)]
    if not (dropped := [name for name in index if name not in features]):
        return frame
    return selected(frame, [name for name in names_of(frame) if name not in dropped])


def as_table(frame: Any) -> Any:
    """Return a record batch as a table, since scikit-learn reads only a table's column names."""
    is_batch = container_of(frame) is Container.ARROW and not hasattr(frame, "to_batches")
    return import_module("pyarrow").Table.from_batches([frame]) if is_batch else frame
