"""Converts sequences to one matrix of all their time steps, and the offset of each sequence."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data import resident as gpu
from ann_accel.data.matrices import as_numbers, column_names, refuse_masked
from ann_accel.data.resident import host_array, is_cupy, own_device, to_host

Bounds = NDArray[np.int64]

_FORMS = (
    "a 3-D array of shape (sequences, steps, features), or a list of (steps, features) arrays. "
    "Give sequences of single numbers a last axis, as in X[:, :, None]"
)


def is_3d(X: Any) -> bool:
    """Return whether X is a 3-D array, as opposed to a list of sequences."""
    return len(getattr(X, "shape", ())) == 3


def _is_list(values: Any) -> bool:
    objects = getattr(values, "ndim", None) == 1 and getattr(values, "dtype", None) == "O"
    return isinstance(values, list | tuple) or objects


def as_sequences(X: Any, name: str, resident: bool) -> tuple[Any, Bounds, Any]:
    """Return the matrix of all time steps, the offsets, and the first sequence unchanged."""
    if is_3d(X):
        X = gpu.as_cupy_or_host(X) if resident else to_host(X)
        X = X if is_cupy(X) else np.asanyarray(X)
        if not X.size:
            raise ValueError(f"{name} is empty: it has shape {X.shape}.")
        with own_device(X):
            steps = as_numbers(X.reshape(-1, X.shape[2]), name, resident)
        return steps, np.arange(len(X) + 1) * X.shape[1], X[0]
    if not (_is_list(X) and len(X)):
        raise ValueError(f"{name} must be {_FORMS}. It is {_describe(X)}.")
    given = list(X)
    if _are_alike(given):
        arrays, steps = given, np.concatenate(given)
    else:
        arrays = _checked(given, name, resident)
        steps = gpu.concatenated(arrays)
    return as_numbers(steps, name, resident), np.cumsum([0, *map(len, arrays)]), given[0]


def _are_alike(given: list[Any]) -> bool:
    """Return whether all are non-empty NumPy matrices of one dtype and width. This is fast."""
    if set(map(type, given)) != {np.ndarray}:
        return False
    (dtype, widths), *others = {(array.dtype, array.shape[1:]) for array in given}
    return not others and dtype.kind in "fiub" and len(widths) == 1 and all(map(len, given))


def _checked(given: list[Any], name: str, resident: bool) -> list[Any]:
    arrays = []
    for i, sequence in enumerate(given):
        array = gpu.as_cupy_or_host(sequence) if resident else to_host(sequence)
        plain = (type(array) is np.ndarray or is_cupy(array)) and array.dtype.kind in "fiub"
        shape = array.shape if plain else np.shape(host_array(array))
        if len(shape) != 2:
            raise ValueError(f"{name} must be {_FORMS}. Its item {i} is {_describe(sequence)}.")
        if not shape[0]:
            raise ValueError(f"Sequence {i} of {name} has no steps.")
        arrays.append(array if plain else as_numbers(array, f"{name}[{i}]"))
        if hasattr(arrays[-1], "nnz"):
            raise ValueError(f"Sequence {i} of {name} is sparse. Recurrent networks need arrays.")
        if shape[1] != arrays[0].shape[1] or column_names(sequence) != column_names(given[0]):
            own, first = (column_names(given[j]) or arrays[j].shape[1] for j in (i, 0))
            raise ValueError(
                f"Sequence {i} of {name} has {own} columns, but the first has {first}."
            )
    return arrays


def _describe(values: object) -> str:
    shape = getattr(values, "shape", None)
    return f"a {type(values).__name__}" + ("" if shape is None else f" of shape {tuple(shape)}")


def _lengths(values: Any) -> list[int] | None:
    """Return the length of each item, or None if the items are single values."""
    if not _is_list(values):
        shape: Any = getattr(values, "shape", ())
        return [shape[1]] * shape[0] if len(shape) > 1 and not hasattr(values, "nnz") else None
    nested = all(
        isinstance(item, list | tuple) or len(getattr(item, "shape", ())) for item in values
    )
    return [len(item) for item in values] if nested else None


def has_steps(values: Any, bounds: Bounds) -> bool:
    """Return whether targets or weights appear to have an entry for each time step."""
    if (lengths := _lengths(values)) is None:
        return False
    fits = lengths == np.diff(bounds).tolist() and max(lengths) > 1
    return fits or len(set(lengths)) > 1 or is_3d(values) or np.ndim(host_array(values)) > 2


def is_ambiguous_target(y: Any, bounds: Bounds) -> bool:
    """Return whether y could be one target for each step, or several for each sequence."""
    steps = np.diff(bounds)
    is_matrix = steps.min() == steps.max() > 1 and _lengths(y) == steps.tolist()
    return bool(is_matrix and np.ndim(host_array(y)) == 2)


def join_steps(values: Any, bounds: Bounds, name: str) -> Any:
    """Concatenate the values of all sequences into one array, with a row for each time step."""
    values = to_host(values)
    lengths = _lengths(values)
    expected = np.diff(bounds).tolist()
    if lengths is None or len(lengths) != len(expected):
        found = _describe(values) if lengths is None else f"{len(lengths)} long"
        raise ValueError(
            f"{name} must have an entry for each step of {len(expected)} sequences, but it is "
            f"{found}."
        )
    for i, (own, steps) in enumerate(zip(lengths, expected, strict=True)):
        if own != steps:
            raise ValueError(
                f"Sequence {i} has {steps} steps, but {name} has {own} entries for it."
            )
    if not _is_list(values):
        array = np.asanyarray(values)
        return array.reshape(-1, *array.shape[2:])
    if all(isinstance(item, list | tuple) for item in values):
        return [entry for item in values for entry in item]
    for item in values:
        refuse_masked(item, name)
    return np.concatenate([np.asarray(host_array(item)) for item in values])


def split_steps(values: Any, bounds: Bounds, as_block: bool) -> Any:
    """Undo `join_steps`. The result is one array if `as_block`, or else a list of arrays."""
    if as_block:
        with own_device(values):
            return values.reshape(len(bounds) - 1, -1, *values.shape[1:])
    return [values[first:last] for first, last in pairwise(bounds.tolist())]
