"""Converts and checks targets and sample weights."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils import column_or_1d

from ann_accel.data.containers import FRAMES, container_of
from ann_accel.data.frames import without_index
from ann_accel.data.matrices import RowError, as_matrix, refuse_masked
from ann_accel.data.resident import host_array, to_host


def as_target_array(y: Any, warn: bool = True) -> NDArray[Any]:
    """Return y as a dense array, with a single column flattened."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    given = without_index(y) if container_of(y) in FRAMES else to_host(y)
    refuse_masked(given, "y")
    y = _dense(given) if scipy.sparse.issparse(given) else np.asarray(host_array(given))
    if isinstance(given, list | tuple) and _may_have_lost_values(y):
        y = host_array(given, object)
    elif y.dtype.kind == "f" and not isinstance(given, np.ndarray) and np.isnan(y).any():
        # A column of whole numbers or categories with missing values has been turned into floats.
        for name in ("to_pylist", "to_list", "tolist"):
            if listing := getattr(given, name, None):
                y = np.array(listing(), dtype=object)
                break
    if y.ndim not in (1, 2):
        raise ValueError(f"y should be a 1d array or a matrix, but it has shape {y.shape}.")
    return column_or_1d(y, warn=warn) if y.shape[1:] == (1,) else y


def _dense(y: scipy.sparse.sparray) -> NDArray[Any]:
    """Expand a sparse target, to one byte an entry if it only marks labels."""
    y = scipy.sparse.csr_array(y, copy=True)
    y.sum_duplicates()
    return (y.astype(np.int8) if np.isin(y.data, (0, 1)).all() else y).toarray()


def _may_have_lost_values(y: NDArray[Any]) -> bool:
    """Return whether NumPy may have turned a NaN into the text "nan", or integers into floats."""
    if y.dtype.kind == "U":
        return bool((y == "nan").any())
    return y.dtype.kind == "f" and bool((y >= 2.0**53).any())


def as_targets(y: Any) -> NDArray[Any]:
    """Return regression targets as a matrix, with a column for each output."""
    y = as_target_array(y)
    return as_matrix(y[:, None] if y.ndim == 1 else y, "y")


def as_weights(sample_weight: Any, n_rows: int) -> NDArray[Any] | None:
    """Return sample weights as one column."""
    if sample_weight is None:
        return None
    refuse_masked(sample_weight, "sample_weight")
    weight = np.asarray(host_array(sample_weight))
    if weight.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {n_rows} rows.")
    weight = as_matrix(np.broadcast_to(weight, (n_rows,))[:, None], "sample_weight")
    if weight.min() < 0:
        raise RowError("sample_weight must not be negative, but row ", int(weight.argmin()), " is.")
    return weight


def check_weights(weight: NDArray[Any] | None, dtype: type | np.dtype[Any] = np.float64) -> None:
    """Raise an error if the weights of a data set are all zero, or too small for `dtype`."""
    largest = 1.0 if weight is None else float(weight.max())
    if not largest:
        raise ValueError("sample_weight is zero for every row, so there is nothing to learn from.")
    if largest < float(np.finfo(np.dtype(dtype)).smallest_normal):
        raise ValueError(
            f"sample_weight is at most {largest:.3g}, too small for {np.dtype(dtype)}. Scale it."
        )
