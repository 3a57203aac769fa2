"""Arrays that are already on a GPU: CuPy's, PyTorch's and JAX's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np


def is_resident(values: Any) -> bool:
    return hasattr(values, "__cuda_array_interface__")


def is_cupy(values: Any) -> bool:
    return type(values).__module__.partition(".")[0] == "cupy"


def _detached(values: Any) -> Any:
    return values.detach() if getattr(values, "requires_grad", False) is True else values


def adopted(values: Any) -> Any:
    """Return a GPU array as CuPy's, without a copy, and anything else as it is."""
    values = _detached(values)
    if is_cupy(values) or not is_resident(values):
        return values
    import cupy

    return cupy.from_dlpack(values) if hasattr(values, "__dlpack__") else cupy.asarray(values)


def to_host(values: Any) -> Any:
    """Download a GPU array through its own library, so that CuPy is not needed."""
    values = _detached(values)
    if not is_resident(values):
        return values
    return values.get() if is_cupy(values) else np.from_dlpack(values, device="cpu")


def own_device(array: Any) -> AbstractContextManager[Any]:
    """Make an adopted array's card the current one."""
    return array.device if is_resident(array) else nullcontext()


def take(array: Any, rows: Any, columns: slice = slice(None)) -> Any:
    """Copy rows of a matrix, on its own card if it is on one."""
    if not is_resident(array):
        return array[rows, columns]
    import cupy

    with array.device:
        return array[cupy.asarray(rows), columns]


def affine(values: Any, scale: Any, shift: Any, widen: bool) -> Any:
    """Scale and shift a matrix's columns by vectors on the host: in place, or in float64."""
    with own_device(values):
        values = values.astype(np.float64, copy=False) if widen else values
        if is_resident(values):
            import cupy

            scale, shift = cupy.asarray(scale), cupy.asarray(shift)
        values *= scale
        values += shift
    return values


def look_up(table: Any, positions: Any) -> Any:
    """Return table[positions], on the positions' card if it can hold the table's values."""
    if not (is_resident(positions) and table.dtype.kind in "biuf"):
        return table.take(to_host(positions).astype(int))
    import cupy

    with positions.device:
        return cupy.asarray(table)[positions.astype(int)]
