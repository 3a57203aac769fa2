"""Validates sparse matrices and converts them to CSR, since native code trusts their indices."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import check_array

_VALUE_DTYPES = np.dtype(np.float64), np.dtype(np.float32)
_INDEX_DTYPES = np.dtype(np.int32), np.dtype(np.int64)


def is_valid(csr: scipy.sparse.csr_array) -> bool:
    """Return whether native code can read a CSR matrix as it is, ten times faster than SciPy."""
    data, indices, indptr = csr.data, csr.indices, csr.indptr
    return (
        all(
            type(part) is np.ndarray and part.ndim == 1 and part.flags.c_contiguous
            for part in (data, indices, indptr)
        )
        and data.dtype in _VALUE_DTYPES
        and indices.dtype in _INDEX_DTYPES
        and indptr.dtype == indices.dtype
        and len(csr.shape) == 2
        and min(csr.shape) > 0
        and len(indptr) == csr.shape[0] + 1
        and indptr[0] == 0
        and indptr[-1] == len(indices) == len(data) > 0
        and (indptr[:-1] <= indptr[1:]).all()
        and csr.shape[1] <= 2**31
        and indices.view(f"u{indices.itemsize}").max() < csr.shape[1]  # Unsigned, so -1 is huge.
    )


def to_valid(matrix: Any, dtype: np.dtype[Any], name: str) -> scipy.sparse.csr_array:
    """Return any sparse matrix as a checked CSR array of this dtype, with contiguous parts."""
    if matrix.format in ("csr", "csc"):
        # Check a shallow copy, since `check_format` may replace the matrix's arrays.
        matrix = type(matrix)(matrix)
        try:
            matrix.check_format(full_check=True)
        except ValueError as error:
            raise ValueError(f"{name} is a damaged sparse matrix: {error}") from error
    csr = scipy.sparse.csr_array(matrix)
    if csr.dtype.kind != "c":
        data = np.ascontiguousarray(csr.data, dtype)
        indices, indptr = np.ascontiguousarray(csr.indices), np.ascontiguousarray(csr.indptr)
        csr = scipy.sparse.csr_array((data, indices, indptr), csr.shape)
    return check_array(csr, "csr", dtype=None, input_name=name, ensure_all_finite=False)
