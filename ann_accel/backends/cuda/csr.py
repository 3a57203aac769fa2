"""CSR matrices on a GPU, uploaded and sliced without waiting for the GPU.

CuPy waits to learn how many entries a batch has, and again to check their order. The host knows
both already.
"""

from typing import Any

import cupy
import numpy as np
from cupyx.scipy.sparse import csr_matrix
from numpy.typing import NDArray

from ann_accel.backends.cuda import transfers


def _assembled(shape: tuple[int, int], data: Any, indices: Any, indptr: NDArray[Any]) -> Any:
    matrix = csr_matrix(shape, dtype=data.dtype)
    matrix.data, matrix.indices, matrix.indptr = data, indices, transfers.upload(indptr)
    matrix.has_canonical_format, matrix.host_indptr = True, indptr
    return matrix


def upload(matrix: Any) -> Any:
    """Return a SciPy CSR matrix on the GPU, with each row sorted and its duplicates merged."""
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    data, indices = (transfers.upload(part[: matrix.nnz]) for part in (matrix.data, matrix.indices))
    return _assembled(matrix.shape, data, indices, matrix.indptr)


def take(matrix: Any, rows: NDArray[np.int64] | slice) -> Any:
    """Return some rows of a matrix that `upload` made."""
    starts, ends = matrix.host_indptr[:-1][rows], matrix.host_indptr[1:][rows]
    indptr = np.append(0, (ends - starts).cumsum()).astype(starts.dtype)
    places = cupy.arange(indptr[-1], dtype=indptr.dtype)
    row_of = cupy.searchsorted(transfers.upload(indptr[1:]), places, "right")
    entries = places + transfers.upload(starts - indptr[:-1])[row_of]
    shape = len(starts), matrix.shape[1]
    return _assembled(shape, matrix.data[entries], matrix.indices[entries], indptr)
