"""Numeric inputs: features, regression targets and sample weights."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils import check_array, column_or_1d

from ann_accel.data.resident import adopted, is_resident, own_device, to_host

# Backends convert these a batch at a time. Anything else becomes the first, once.
READABLE = tuple(np.dtype(code) for code in "dfbhiqBHIQ?")


def refuse_masked(values: Any, name: str) -> None:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries. Fill them, or leave those rows out.")


def as_matrix(values: Any, name: str = "X", resident: bool = False) -> Any:
    """Return a finite 2-D array of a READABLE dtype, or a sound CSR array of floats.

    With `resident`, an array that is on a GPU stays there.
    """
    values = adopted(values) if resident else values
    if resident and is_resident(values) and values.ndim == 2 and values.size:
        with own_device(values):
            readable = values.dtype in READABLE or values.dtype.kind == "c"
            values = values if readable else values.astype(READABLE[0])
        if values.dtype in READABLE and math.isfinite(_largest(values)):
            return values
    values = to_host(values)  # What is wrong with a GPU array is found as for any other.
    refuse_masked(values, name)
    if scipy.sparse.issparse(values):
        return _as_csr(values, name)
    if hasattr(values, "iloc") and values.ndim == 2:
        return _converted(values, _frame_dtype(values), name)
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if values.ndim == 2 and values.size and values.dtype in READABLE:
            with np.errstate(all="ignore"):
                if values.dtype.kind != "f" or np.isfinite(values.sum()):
                    return values
        if values.dtype.kind in "mM" and np.isnat(values).any():
            raise ValueError(f"Input {name} contains NaT, a missing time.")
    return _converted(values, READABLE, name)


def _largest(numbers: Any) -> float:
    with own_device(numbers):
        return max(float(numbers.max()), -float(numbers.min())) if numbers.size else 0.0


def _converted(values: Any, dtype: Any, name: str) -> Any:
    try:
        matrix = check_array(values, "csr", dtype=dtype, input_name=name)
    except np.exceptions.DTypePromotionError as error:
        raise ValueError(f"{name} mixes numbers with columns of another kind: {error}") from error
    except TypeError as error:
        if "NAType" in str(error) or "NaTType" in str(error):
            raise ValueError(f"Input {name} contains missing values (NA or NaN).") from error
        raise
    return _as_csr(matrix, name) if scipy.sparse.issparse(matrix) else matrix


def _frame_dtype(frame: Any) -> np.dtype[Any]:
    """Find the dtype that holds all of a pandas frame's columns."""
    dtypes = set(frame.dtypes)
    plain = [getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in dtypes]
    if not (plain and all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in plain)):
        return READABLE[0]
    common = np.result_type(*plain)
    may_hold_nulls = not all(isinstance(dtype, np.dtype) for dtype in dtypes)
    return float_dtype(common) if may_hold_nulls or common not in READABLE else common


def _as_csr(values: Any, name: str) -> Any:
    if values.format in ("csr", "csc"):
        # A second matrix over the same arrays, since checking the format rebinds them.
        values = type(values)(values)
        try:
            values.check_format(full_check=True)
        except ValueError as error:
            raise ValueError(f"{name} is a damaged sparse matrix: {error}") from error
    csr = scipy.sparse.csr_array(values)
    if csr.dtype.kind != "c":
        data = np.ascontiguousarray(csr.data, float_dtype(csr.dtype))
        indices = (np.ascontiguousarray(array) for array in (csr.indices, csr.indptr))
        csr = scipy.sparse.csr_array((data, *indices), csr.shape)
    return check_array(csr, "csr", dtype=None, input_name=name)


def float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the precision that data of this dtype asks for: float64, unless it is float32."""
    return np.dtype(np.float32 if dtype.type is np.float32 else np.float64)


def for_precision(matrix: Any, dtype: np.dtype[Any], name: str = "X") -> Any:
    """Check that the numbers fit the dtype. Only sparse values are converted up front."""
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


def as_target_array(y: Any, warn: bool = True) -> NDArray[Any]:
    """Return y as a dense array, with a single column flattened."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    refuse_masked(y := to_host(y), "y")
    given, y = y, _dense(y) if scipy.sparse.issparse(y) else np.asarray(y)
    if isinstance(given, list | tuple) and _may_have_lost_values(y):
        y = np.array(given, dtype=object)
    if y.ndim not in (1, 2):
        raise ValueError(f"y should be a 1d array or a matrix, but it has shape {y.shape}.")
    return column_or_1d(y, warn=warn) if y.shape[1:] == (1,) else y


def _dense(y: Any) -> NDArray[Any]:
    """Expand a sparse target, to one byte an entry if it only marks labels."""
    y = scipy.sparse.csr_array(y, copy=True)
    y.sum_duplicates()
    return (y.astype(np.int8) if np.isin(y.data, (0, 1)).all() else y).toarray()


def _may_have_lost_values(y: NDArray[Any]) -> bool:
    """NumPy turns a NaN among strings into a word, and very large integers into floats."""
    if y.dtype.kind == "U":
        return bool((y == "nan").any())
    return y.dtype.kind == "f" and bool((y >= 2.0**53).any())


def as_targets(y: Any) -> NDArray[Any]:
    """Return regression targets as a matrix, with a column for each output."""
    y = as_target_array(y)
    return as_matrix(y[:, None] if y.ndim == 1 else y, "y")


def as_weights(sample_weight: Any, n_rows: int, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Return sample weights as one column."""
    if sample_weight is None:
        return None
    refuse_masked(sample_weight, "sample_weight")
    weight = np.asarray(to_host(sample_weight))
    if weight.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {n_rows} rows.")
    weight = as_matrix(np.broadcast_to(weight, (n_rows,))[:, None], "sample_weight")
    if weight.min() < 0:
        raise ValueError(f"sample_weight must not be negative, but row {weight.argmin()} is.")
    if not (largest := float(weight.max())):
        raise ValueError("sample_weight is zero for every row, so there is nothing to learn from.")
    if largest < float(np.finfo(dtype).smallest_normal):
        raise ValueError(
            f"sample_weight is at most {largest:.3g}, too small for {dtype}. Scale it."
        )
    return for_precision(weight, dtype, "sample_weight")
