"""Handles arrays that are resident on a GPU: CuPy's, PyTorch's, JAX's and the like.

Each argument is converted once. `as_cupy_or_host` leaves features on their GPU as a CuPy array, and
`to_host` copies everything else to the CPU. After that, any GPU array is a CuPy array.
"""

import math
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray

from ann_accel.magnitudes import magnitudes

_PLAIN_TYPES = frozenset({np.ndarray, type(None), bool, int, float, str})
# These types skip the search for GPU protocols, which would slow down a call on one row.
_HOST_TYPES = _PLAIN_TYPES | {list, tuple, scipy.sparse.csr_array, scipy.sparse.csr_matrix}
_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
# Libraries and their releases raise different errors when they cannot export an array.
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)


def is_cupy(values: object) -> bool:
    """Return whether this is a dense CuPy array, without importing CuPy."""
    return isinstance(values, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _is_cupy_sparse(values: object) -> bool:
    issparse = getattr(sys.modules.get("cupyx.scipy.sparse"), "issparse", None)
    return bool(issparse and issparse(values))


def is_resident(values: Any) -> bool:
    """Return whether this is a dense array, of any library, that is on a single GPU."""
    if not hasattr(type(values), "__dlpack_device__"):
        return hasattr(values, "__cuda_array_interface__")
    try:
        return values.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    except _EXPORT_ERRORS:  # A JAX array that is sharded over GPUs converts itself to NumPy.
        return False


def _exportable(values: Any) -> Any:
    """Detach a PyTorch tensor from its gradient, and widen float formats that NumPy lacks."""
    if not hasattr(type(values), "detach"):
        return values
    values = values.detach() if getattr(values, "requires_grad", False) is True else values
    is_narrow = str(getattr(values, "dtype", "")).startswith(("torch.bfloat", "torch.float8"))
    return values.double() if is_narrow else values


def as_cupy_or_host(values: Any) -> Any:
    """Return a CuPy view of a dense GPU array, and anything else as `to_host` does."""
    if type(values) in _HOST_TYPES or is_cupy(values):
        return values
    values = _exportable(values)
    if is_resident(values):
        with suppress(*_EXPORT_ERRORS):  # What CuPy cannot share is copied through the CPU.
            return _cupy_view(values)
    return to_host(values)


def _cupy_view(values: Any) -> Any:
    """Return a CuPy view of another library's array. CuPy's current stream waits for it."""
    import cupy

    if hasattr(values, "__dlpack__"):
        return cupy.from_dlpack(values)
    address, _ = values.__cuda_array_interface__["data"]
    gpu = cupy.cuda.runtime.pointerGetAttributes(address).device if address else None
    with cupy.cuda.Device(gpu):
        return cupy.asarray(values)


def to_host(values: Any) -> Any:
    """Return a GPU array as NumPy's, a `cupyx` matrix as SciPy's, and anything else as it is."""
    if type(values) in _HOST_TYPES:
        return values
    values = _exportable(values)
    if is_resident(values):
        array = _downloaded(values)
        # bfloat16 and the 8-bit floats are not among NumPy's own kinds.
        is_narrow = array.dtype.kind == "V" and "float" in array.dtype.name
        return array.astype(np.float64) if is_narrow else array
    if _is_cupy_sparse(values):
        with values.data.device:
            return values.get()
    return values


def _downloaded(values: Any) -> NDArray[Any]:
    """Copy to the CPU, if possible by its own library, which knows its GPU and stream."""
    if is_cupy(values):
        with values.device:  # Otherwise CuPy copies on the stream of whichever GPU is current.
            return values.get(order="A")
    if hasattr(values, "cpu"):  # PyTorch's DLPack refuses any GPU but the current one.
        return np.asarray(values.cpu())
    if hasattr(values, "__array__"):
        with suppress(*_EXPORT_ERRORS):
            return np.asarray(values)
    if hasattr(values, "__dlpack__"):
        with suppress(*_EXPORT_ERRORS):
            return np.from_dlpack(values, device="cpu")
    try:
        return _downloaded(_cupy_view(values))
    except ImportError as error:
        raise TypeError(
            f"This {type(values).__name__} is on a GPU and cannot copy itself to the host. "
            "Install CuPy, or pass a NumPy array."
        ) from error


def all_to_host(values: Any) -> Any:
    """Apply `to_host` throughout lists, tuples and dicts. A 0-d GPU array becomes a number."""
    if isinstance(values, list | tuple):
        if _PLAIN_TYPES.issuperset(map(type, values)):
            return values
        items = [all_to_host(item) for item in values]
        return items if isinstance(values, list) else tuple(items)
    if isinstance(values, dict):
        return {all_to_host(key): all_to_host(value) for key, value in values.items()}
    host = to_host(values)
    return host[()] if host is not values and isinstance(host, np.ndarray) else host


def host_array(values: Any, dtype: DTypeLike | None = None) -> Any:
    """Convert like `to_host`, but make an array of a list, whose items may be on a GPU."""
    if type(values) in _PLAIN_TYPES:
        return values
    if not isinstance(values, list | tuple):
        return to_host(values)
    try:
        return np.array(values, dtype)
    except (RuntimeError, TypeError):  # Searching every list first would slow all the others down.
        return np.array(all_to_host(values), dtype)


def own_device(array: Any) -> AbstractContextManager[object]:
    """Return a context in which a CuPy array's GPU is the current device."""
    return array.device if is_cupy(array) else nullcontext()


def synchronized(array: Any) -> Any:
    """Wait for the current stream of a CuPy array's GPU, so that any other stream may read it."""
    import cupy

    with array.device:
        cupy.cuda.get_current_stream().synchronize()
    return array


def largest_magnitude(array: Any, skip_nan: bool = False) -> float:
    """Return the largest magnitude in a CuPy array of float32 or float64, or NaN if it has one."""
    if not array.size:
        return 0.0
    with array.device:
        matrix = array if array.ndim == 2 else array.reshape(-1)
        return float(magnitudes([matrix], skip_nan).get().max())


def is_finite(array: Any, allow_nan: bool) -> bool:
    """Return whether a CuPy float array has no infinity, and no NaN unless that is allowed."""
    array = array.T if array.flags.f_contiguous else array
    if array.flags.c_contiguous and not allow_nan:
        with array.device:  # For this layout alone, CuPy's sum needs no compiling and no copy.
            if math.isfinite(array.sum()):
                return True
    return math.isfinite(largest_magnitude(array, skip_nan=allow_nan))


def concatenated(arrays: list[Any]) -> Any:
    """Join matrices on their GPU if all are on the same one, and otherwise on the host."""
    if not all(is_cupy(array) and array.device.id == arrays[0].device.id for array in arrays):
        return np.concatenate([to_host(array) for array in arrays])
    import cupy

    with arrays[0].device:
        return cupy.concatenate(arrays)


def take(array: Any, rows: Any, columns: slice = slice(None)) -> Any:
    """Copy rows of a matrix, on its own GPU if it is on one."""
    if not is_cupy(array):
        return array[rows, columns]
    import cupy

    with array.device:
        return synchronized(array[cupy.asarray(rows), columns])


def affine(values: Any, scale: NDArray[Any], shift: NDArray[Any], widen: bool) -> Any:
    """Return values * scale + shift. It works in place, unless `widen` needs a float64 copy."""
    with own_device(values):
        values = values.astype(np.float64, copy=False) if widen else values
        if is_cupy(values):
            import cupy

            scale, shift = cupy.asarray(scale), cupy.asarray(shift)
        values *= scale
        values += shift
    return values


def look_up(table: NDArray[Any], positions: Any) -> Any:
    """Return table[positions], on the positions' GPU if it can hold the table's values."""
    if not (is_cupy(positions) and table.dtype.kind in "biuf" and table.itemsize <= 8):
        return table.take(to_host(positions).astype(int))
    import cupy

    with positions.device:
        return cupy.asarray(table)[positions.astype(int)]
