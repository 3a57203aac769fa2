"""Separates a table's features from its targets, its weights and its stored index."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data import frames
from ann_accel.data.containers import Container, container_of
from ann_accel.data.matrices import is_missing
from ann_accel.data.tables import Column, Factorized, Table
from ann_accel.data.targets import as_target_array, as_weights
from ann_accel.data.zarr_chunks import warn_of_absent_chunks
from ann_accel.tabular import numbers
from ann_accel.tabular.invalid_values import INVALID_SHARE, Parsed

Notation = dict[str, Any]

_PLAIN: Notation = {"mark": ".", "limits": (-math.inf, math.inf)}  # for a model without notations


def check_chunks(y: Any, weight: Any) -> None:
    """Warn if the targets or the weights are a Zarr array with absent chunks."""
    for role, values in (("y", y), ("sample_weight", weight)):
        if container_of(values) is Container.ZARR:
            warn_of_absent_chunks(values, role)


def _named_columns(table: Table, value: Any, role: str) -> list[Any]:
    """Return the columns that y or the weights name, or an empty list if they are values."""
    wanted = [value] if isinstance(value, str) else frames.named_in(value)
    if wanted and table.names is None:
        raise ValueError(
            f"{role} is the name {value!r}, but X has no column names. Pass a data frame as X, or "
            f"the values as {role}."
        )
    found = [table.name_like(name) for name in wanted]
    if None in found:
        absent = wanted[found.index(None)]
        raise ValueError(f"{role} is {absent!r}, but X has no such column. It has {table.names}.")
    return found


def split_table(
    X: Any, y: Any, weight: Any, is_label: Callable[[str], bool], name: str = "X"
) -> tuple[Table, Any, Any, list[Any]]:
    """Return the table, the values of y and of the weights, and the columns that held those.

    Empty rows and repeated headers get a weight of zero, and the target of a valid row. `is_label`
    is as for `frames.as_column_names`.
    """
    table = Table(X, name)
    check_chunks(y, weight)
    if table.names is not None:
        y = frames.as_column_names(y, X, is_label)
        weight = frames.as_column_names(weight, X, lambda _: False)
        if (whole := frames.with_index_levels(X, frames.named_in(y, weight))) is not X:
            table = Table(whole, name)
    y_names = _named_columns(table, y, "y")
    weight_names = _named_columns(table, weight, "sample_weight")
    if len(weight_names) > 1:
        raise ValueError(f"sample_weight must name one column, not {weight_names}.")
    if len(y_names) > 1:
        y = np.column_stack([table.native(name).to_numpy() for name in y_names])
    elif y_names:
        y = table.native(y_names[0]).to_native()
    if weight_names:
        weight = table.native(weight_names[0]).to_native()
    if table.names is not None and y is not None:
        y_name = y_names[0] if y_names else getattr(y, "name", None)
        values = as_target_array(y, warn=False)
        kept = _data_rows(table, values, y_name) if len(values) == table.shape[0] else None
        if kept is not None:
            stand_ins = np.where(kept, np.arange(len(kept)), kept.argmax())
            if np.shape(weight) == kept.shape:
                weight = np.asarray(weight)[stand_ins]
            own = as_weights(weight, len(kept))
            y, weight = values[stand_ins], kept * (1.0 if own is None else own[:, 0])
    return table, y, weight, y_names + weight_names


def _data_rows(table: Table, y: NDArray[Any], y_name: object) -> NDArray[np.bool_] | None:
    """Return a mask of the rows that are neither empty nor a repeated header, or None for all.

    Exports and joined files have such rows, and their targets would be an error or a false class.
    """
    if y.ndim != 1 or y.dtype.kind not in "OUf":
        return None
    stored_index = table.index_names()
    is_empty = _are_empty(y)
    is_header = np.zeros(len(y), bool)
    if y.dtype.kind != "f" and isinstance(y_name, str):
        is_header[~is_empty] = y[~is_empty] == y_name
    elif y.dtype.kind != "f" and y_name is None:
        is_header = _are_rare_labels(y, ~is_empty)
    for index, name in enumerate(table.names or ()):
        if not (is_empty.any() or is_header.any()):
            return None
        if name not in stored_index:
            cells = table.column(index).values
            is_empty[is_empty] = _are_empty(cells[is_empty])
            is_header[is_header] = [
                str(cell).strip() == str(name).strip() for cell in cells[is_header]
            ]
    kept = ~(is_empty | is_header)
    return kept if kept.any() and not kept.all() else None


def _are_rare_labels(y: NDArray[Any], is_given: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the labels that are rare enough to be the header of an unnamed y."""
    _, codes, counts = np.unique(y.astype(str), return_inverse=True, return_counts=True)
    return is_given & (counts[codes] <= max(INVALID_SHARE * len(y), 1))


def _are_empty(cells: NDArray[Any]) -> NDArray[np.bool_]:
    is_empty = is_missing(cells)
    if cells.dtype.kind in "OU":
        is_empty[~is_empty] = cells[~is_empty] == ""
    return is_empty


def learn_numbers(y: NDArray[Any]) -> tuple[NDArray[Any], list[Notation], list[str]]:
    """Parse the training targets. Return them, each column's notation, and any warnings."""
    return _as_numbers(y, lambda _, column: numbers.parse(column))


def read_numbers(y: NDArray[Any], notations: Sequence[Notation]) -> tuple[NDArray[Any], list[str]]:
    """Parse later targets in the notations of training. Return them, and any warnings.

    Each notation also has the "limits" of its target, which are its minimum and maximum.
    """

    def read(index: int, column: Factorized) -> Parsed:
        notation = notations[index] if index < len(notations) else _PLAIN
        return numbers.read(column, notation, None, numbers.Limits(*notation["limits"]))

    values, _, notes = _as_numbers(y, read)
    return values, notes


def _as_numbers(
    y: NDArray[Any], read: Callable[[int, Factorized], Parsed]
) -> tuple[NDArray[Any], list[Notation], list[str]]:
    """Parse regression targets that are text with `read`. An invalid value is an error."""
    columns = np.atleast_2d(y.T)
    if y.dtype.kind not in "OU" or not any(isinstance(value, str) for value in y.flat):
        return y, [{} for _ in columns], []
    values, notations, notes = [], [], []
    for index, cells in enumerate(columns):
        column = Column(cells).factorize()
        parsed = read(index, column)
        if parsed.invalid:
            raise ValueError(
                f"y has {column.items[parsed.invalid[0]]!r}, which is not a number like its "
                "others. Convert y to numbers and drop the rows that have none, or use "
                "TabularClassifier if y holds classes."
            )
        values.append(column.by_row(parsed.values))
        notations.append(parsed.notation)
        notes += [f"y {warning}" for warning in parsed.warnings]
    return np.column_stack(values).reshape(y.shape), notations, notes
