"""CuPy as an eager array library. This is the only module that imports it."""

from typing import Any

import numpy as np
import scipy.sparse

from ann_accel.backends.eager import Library

# CuPy stages each upload in pinned host memory of the same size, so large arrays go in pieces.
UPLOAD_BYTES = 64 << 20

_INSTALL = (
    "Install the extra that matches the CUDA version shown by nvidia-smi: in a checkout of "
    'ann_accel, pip install ".[cuda13]" or pip install ".[cuda12]".'
)


def obstacle() -> str | None:
    """Say what keeps CUDA from being used and how to get it, or return None."""
    try:
        import cupy
    except ImportError as error:
        return f"CuPy cannot be imported ({error}). {_INSTALL}"
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("no device is visible")
    except RuntimeError as error:
        return (
            f"CuPy finds no usable GPU ({error}). It needs an NVIDIA card and a current NVIDIA "
            "driver: install the driver, then check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    try:
        probe = cupy.ones((2, 2))
        (probe @ probe).get()
    except Exception as error:  # Each missing CUDA library fails with a type of its own.
        return f"CuPy finds a GPU but cannot compute on it ({error}). {_INSTALL}"
    return None


def library() -> Library:
    import array_api_compat.cupy as xp
    import cupy

    return Library(xp, _upload, cupy.asnumpy)


def _upload(array: Any) -> Any:
    import cupy

    if scipy.sparse.issparse(array):
        from cupyx.scipy.sparse import csr_matrix

        canonical = array.copy()
        canonical.sum_duplicates()
        return csr_matrix(canonical)
    resident = cupy.empty(array.shape, array.dtype)
    rows = max(1, UPLOAD_BYTES // array[:1].nbytes)
    for start in range(0, len(array), rows):
        resident[start : start + rows].set(np.ascontiguousarray(array[start : start + rows]))
    return resident
