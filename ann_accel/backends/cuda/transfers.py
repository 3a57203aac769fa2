"""Copies to, from and within a GPU. All are queued on CuPy's current stream."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np
from numpy.typing import NDArray

# Only a copy from or to pinned host memory lets the host run ahead. CuPy keeps such memory for
# good, so larger arrays go in pieces, or straight from where they are.
PINNED_BYTES, PIECE_BYTES, STAGED_BYTES = 8 << 20, 64 << 20, 4 << 20


@contextmanager
def using(stream: Any) -> Iterator[None]:
    """Make a stream current. CuPy's own context forgets one that `Stream.use` had chosen."""
    before = cupy.cuda.get_current_stream()
    try:
        with stream:
            yield
    finally:
        before.use()


def upload(array: NDArray[Any]) -> Any:
    """Return a row-major copy of a host array. A small one costs no wait."""
    if array.nbytes <= PINNED_BYTES:
        return cupy.asarray(array, order="C")
    resident = cupy.empty(array.shape, array.dtype)
    rows = max(1, PIECE_BYTES // array[:1].nbytes)
    for start in range(0, len(array), rows):
        piece = np.ascontiguousarray(array[start : start + rows])
        resident[start : start + rows].set(piece)
        cupy.cuda.get_current_stream().synchronize()  # `set` does not keep the piece alive.
    return resident


@cache
def _side_stream(gpu_number: int) -> Any:
    """Return the stream for uploads. It is kept, as CuPy reuses memory only within a stream."""
    return cupy.cuda.Stream(non_blocking=True)


def stage(array: NDArray[Any]) -> Any:
    """Upload while the GPU computes: one pinned buffer is filled while the other is sent."""
    rows = max(1, STAGED_BYTES // array[:1].nbytes)
    stream = _side_stream(cupy.cuda.Device().id)
    with using(stream):
        resident = cupy.empty(array.shape, array.dtype)
        pinned = [cupyx.empty_pinned(array[:rows].shape, array.dtype) for _ in range(2)]
        for turn, start in enumerate(range(0, len(array), rows)):
            part = pinned[turn % 2][: len(array) - start]
            part[...] = array[start : start + rows]
            stream.synchronize()
            resident[start : start + rows].set(part, stream)
        stream.synchronize()
    return resident


def span(array: Any) -> int:
    """Count the bytes from an array's first element to its last. No stride may be negative."""
    if array.flags.c_contiguous:
        return array.nbytes
    steps = zip(array.shape, array.strides, strict=True)
    return array.itemsize + sum([(length - 1) * stride for length, stride in steps])


def download(arrays: Sequence[Any]) -> list[NDArray[Any]]:
    """Return host copies after one wait. Gaps between rows travel too, which saves a kernel."""
    images = []
    for array in arrays:
        size = span(array)
        is_small = size <= PINNED_BYTES
        memory: Any = cupy.cuda.alloc_pinned_memory(size) if is_small else np.empty(size, np.uint8)
        array.data.copy_to_host_async(memory.ptr if is_small else memory.ctypes.data, size)
        images.append((np.ndarray(array.shape, array.dtype, memory, 0, array.strides), is_small))
    cupy.cuda.get_current_stream().synchronize()
    return [np.array(image, order="C", copy=is_small or None) for image, is_small in images]


def duplicate(array: Any) -> Any:
    """Copy an array on its GPU with its strides, which needs no kernel."""
    size = span(array)
    memory = cupy.cuda.alloc(size)
    memory.copy_from_device_async(array.data, size)
    return cupy.ndarray(array.shape, array.dtype, memory, array.strides)
