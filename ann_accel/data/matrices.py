"""Converts numeric inputs to matrices, and checks that their values are finite."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray
from sklearn.utils import check_array

from ann_accel.data import csr, not_numbers
from ann_accel.data import resident as gpu
from ann_accel.data.resident import is_cupy, to_host

# Backends read these dtypes directly. Any other is first converted to float64.
NATIVE_DTYPES = tuple(np.dtype(code) for code in "dfbhiqBHIQ?")
UNTHREADED_NUMBERS = 10_000  # For more, BLAS starts threads, which compete with ours.
CHUNK_NUMBERS = 1 << 16  # This bounds the size of temporary arrays.
CACHED_BYTES = 512 << 10  # Rows are repacked in blocks of this size, which fit the CPU cache.
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class RowError(ValueError):
    """An error about one row. Its arguments are (text before, row number, text after)."""

    def __str__(self) -> str:
        return "".join(map(str, self.args))


def refuse_masked(values: object, name: str) -> None:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries. Fill them, or leave those rows out.")


def as_matrix(values: Any, name: str = "X", resident: bool = False) -> Any:
    """Return a finite 2-D array with one of `NATIVE_DTYPES`, or a valid CSR array of floats.

    With `resident`, an array that is on a GPU stays there.
    """
    refuse_masked(values, name)
    matrix = as_numbers(values, name, resident)
    check_finite(matrix, name, given=values)
    return matrix


def as_numbers(values: Any, name: str = "X", resident: bool = False) -> Any:
    """Convert like `as_matrix`, but turn missing values into NaN and do not check the values."""
    if type(values) is np.ndarray and _is_native(values):
        return values
    values = gpu.as_cupy_or_host(values) if resident else to_host(values)
    if resident and is_cupy(values):
        if values.ndim == 2 and values.size and values.dtype.kind != "c":
            return _resident_numbers(values)
        values = to_host(values)  # The checks below raise the usual error for it.
    if scipy.sparse.issparse(values):
        return _as_csr(values, name)
    try:
        return _dense_numbers(values, name)
    except (TypeError, ValueError) as error:
        if explanation := not_numbers.explain(error, values, name):
            raise explanation from error
        raise


def _dense_numbers(values: Any, name: str) -> Any:
    if isinstance(values, list | tuple):
        return _from_list(values, name)
    if hasattr(values, "iloc") and values.ndim == 2:
        dtypes = set(values.dtypes.to_numpy())
        if _have_kinds(dtypes, "fiub") and values.size:
            return values.to_numpy(_common_dtype(dtypes))
        if not _have_kinds(dtypes, "mM"):
            return _converted(values, _common_dtype(dtypes), name)
    if np.ma.is_masked(values):
        values = values.astype(float_dtype(values.dtype)).filled(np.nan)
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if _is_native(values):
            return values
        if values.dtype.kind in "mM":
            values = np.where(np.isnat(values), np.nan, values.astype(np.int64))
    return _converted(values, NATIVE_DTYPES, name)


def _resident_numbers(matrix: Any) -> Any:
    """Prepare a GPU matrix for use on other streams. For floats, `check_finite` synchronises."""
    if matrix.dtype not in NATIVE_DTYPES:
        with matrix.device:
            return matrix.astype(NATIVE_DTYPES[0])
    return matrix if matrix.dtype.kind == "f" else gpu.synchronized(matrix)


def _is_native(array: NDArray[Any]) -> bool:
    return array.ndim == 2 and array.size > 0 and array.dtype in NATIVE_DTYPES


def _have_kinds(dtypes: Iterable[object], kinds: str) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in kinds for dtype in dtypes)


def check_finite(
    matrix: Any,
    name: str,
    *,
    given: Any = None,
    allow_nan: bool = False,
    remedy: str = "",
    bounds: NDArray[np.int64] | None = None,
) -> None:
    """Raise an error that names the row and column of the first NaN or infinity.

    `given` is the original input, with any column names. `bounds` are the offsets of sequences.
    """
    numbers = matrix.data if hasattr(matrix, "indptr") else matrix
    if numbers.dtype.kind != "f" or is_surely_finite(numbers, allow_nan):
        return
    for first, chunk in chunks(numbers):
        wrong = np.isinf(chunk) if allow_nan else ~np.isfinite(chunk)
        if not wrong.any():
            continue
        index = np.unravel_index(wrong.argmax(), wrong.shape)
        row, column = first + int(index[0]), int(index[-1])
        if numbers is not matrix:
            entry = row
            row, column = matrix.indptr.searchsorted(entry, "right") - 1, int(matrix.indices[entry])
        unit = "row"
        if bounds is not None:
            sequence = bounds.searchsorted(row, "right") - 1
            unit = f"step {row - bounds[sequence]} of sequence"
            row = int(sequence)
        if np.ma.is_masked(given):
            remedy = f"{name} has masked entries, which count as missing. {remedy}"
        what, remedy = ("NaN", remedy) if np.isnan(chunk[index]) else ("infinity", "")
        names = column_names(given)
        start = f"Input {name} contains {what}, in column {names[column] if names else column!r}"
        raise RowError(f"{start}, {unit} ", int(row), f". {remedy}".rstrip())


def is_surely_finite(numbers: Any, allow_nan: bool = False) -> bool:
    """Return True if a quick test proves the values finite. False means that it cannot tell.

    On the CPU the test is a sum, which can overflow, and which fails on NaN even if NaN is allowed.
    These two ways of summing are the fastest, and give no warning.
    """
    if not isinstance(numbers, np.ndarray):
        return gpu.is_finite(numbers, allow_nan)
    if numbers.size <= UNTHREADED_NUMBERS:
        return math.isfinite(np.vdot(numbers, numbers))
    return math.isfinite(np.einsum(numbers, range(numbers.ndim), ()))


def chunks(array: Any) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield an array in chunks of rows on the CPU, each with the index of its first row."""
    rows = max(1, CHUNK_NUMBERS // max(array[:1].size, 1))
    return ((first, to_host(array[first : first + rows])) for first in range(0, len(array), rows))


def column_names(table: Any) -> list[Any]:
    is_arrow = hasattr(type(table), "column_names")
    names = getattr(table, "column_names" if is_arrow else "columns", ())
    return names.tolist() if hasattr(names, "tolist") else list(names)  # The first is far quicker.


def is_missing(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the values that are NaN, NaT, None or pandas's NA."""
    if values.dtype != object:
        return values != values
    absent = np.frompyfunc(lambda v: v is None or type(v).__name__ == "NAType" or v != v, 1, 1)
    return absent(values).astype(bool)


def _largest(numbers: Any) -> float:
    """Return the largest absolute value, ignoring NaN."""
    if is_cupy(numbers):
        return gpu.largest_magnitude(numbers, skip_nan=True)
    largest = max(float(numbers.max()), -float(numbers.min())) if numbers.size else 0.0
    if math.isnan(largest):
        return max(float(np.fmax.reduce(abs(c), None, initial=0.0)) for _, c in chunks(numbers))
    return largest


def _from_list(values: Any, name: str) -> Any:
    """Convert a list. It is searched for GPU arrays only if NumPy cannot convert it."""
    with suppress(RuntimeError, TypeError):
        return _converted(values, NATIVE_DTYPES, name)
    return _converted(gpu.all_to_host(values), NATIVE_DTYPES, name)


def _converted(values: Any, dtype: DTypeLike | tuple[DTypeLike, ...], name: str) -> Any:
    try:
        matrix = check_array(values, "csr", dtype=dtype, input_name=name, ensure_all_finite=False)
    except TypeError as error:
        if "NAType" not in str(error) and "NaTType" not in str(error):
            raise
        objects = np.asarray(values, dtype=object)
        return _converted(np.where(is_missing(objects), np.nan, objects), dtype, name)
    return _as_csr(matrix, name) if scipy.sparse.issparse(matrix) else matrix


def _common_dtype(dtypes: set[Any]) -> np.dtype[Any]:
    """Return the dtype that can hold all of a pandas frame's columns."""
    plain = [getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in dtypes]
    if not (plain and _have_kinds(plain, "fiub")):
        return NATIVE_DTYPES[0]
    common = np.result_type(*plain)
    is_native = _have_kinds(dtypes, "fiub") and common in NATIVE_DTYPES
    return common if is_native else float_dtype(common)


def _as_csr(values: Any, name: str) -> Any:
    if not (values.format == "csr" and csr.is_valid(values)):
        return csr.to_valid(values, float_dtype(values.dtype), name)
    # A new object keeps the arrays alive for native code, even if the user's matrix is given
    # other arrays meanwhile. It also has none of that matrix's cached flags.
    return scipy.sparse.csr_array(values)


def float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the precision that data of this dtype asks for: float64, unless it is float32."""
    return _FLOAT32 if dtype.type is np.float32 else _FLOAT64


def for_precision(matrix: Any, dtype: np.dtype[Any], name: str = "X") -> Any:
    """Check that the numbers fit the dtype. Only sparse values are converted up front."""
    if matrix.dtype is dtype:
        return matrix
    sparse = scipy.sparse.issparse(matrix)
    numbers = matrix.data if sparse else matrix
    if numbers.dtype.kind == "f" and numbers.itemsize > dtype.itemsize:
        largest = _largest(numbers)
        if largest > float(np.finfo(dtype).max):
            raise ValueError(f'{name} holds {largest:.3g}, too large for {dtype}. Use "float64".')
    if sparse and matrix.dtype != dtype:
        parts = (numbers.astype(dtype), matrix.indices, matrix.indptr)
        return scipy.sparse.csr_array(parts, matrix.shape)
    return matrix
