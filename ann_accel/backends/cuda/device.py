"""A card, through CuPy: whether it works, its memory, and the arrays that go to and from it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import scipy.sparse

from ann_accel.backends.compiled import CACHED_PROGRAMS
from ann_accel.backends.eager import Library

OLDEST_CAPABILITY = 75
# CuPy stages each upload in pinned host memory of the same size, so large arrays go in pieces.
UPLOAD_BYTES, STAGED_BYTES = 64 << 20, 4 << 20

_INSTALL = (
    "Install the extra that matches the CUDA version shown by nvidia-smi: in a checkout of "
    'ann_accel, pip install ".[cuda13]" or pip install ".[cuda12]".'
)


def obstacle(card: int | None = None) -> str | None:
    """Say what keeps a card from being used and how to mend it. None is CuPy's current card."""
    try:
        import cupy
    except ImportError as error:
        return f"CuPy cannot be imported ({error}). {_INSTALL}"
    try:
        if not (cards := count()):
            raise RuntimeError("no device is visible")
    except RuntimeError as error:
        return (
            f"CuPy finds no usable GPU ({error}). It needs an NVIDIA card and a current NVIDIA "
            "driver: install the driver, then check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if card is not None and card >= cards:
        return f"The visible GPUs are numbered 0 to {cards - 1}, so there is no card {card}."
    try:
        with cupy.cuda.Device(card) as device:
            if (capability := int(device.compute_capability)) < OLDEST_CAPABILITY:
                return f"The GPU has compute capability {capability / 10}, and 7.5 is needed."
            probe = cupy.ones((2, 2))
            (probe @ probe).get()
    except Exception as error:  # Each missing CUDA library fails with a type of its own.
        if not _is_out_of_memory(error):  # A full card may have room by the time that it is used.
            return f"CuPy finds a GPU but cannot compute on it ({error}). {_INSTALL}"
    return None


def _is_out_of_memory(error: Exception) -> bool:
    """CuPy's pool, the runtime, the driver and cuBLAS each report it in their own way."""
    report = f"{type(error).__name__} {error}"
    marks = ("OutOfMemoryError", "cudaErrorMemoryAllocation", "OUT_OF_MEMORY", "ALLOC_FAILED")
    return any(mark in report for mark in marks)


def library(card: int | None = None) -> Library:
    import array_api_compat.cupy as xp
    import cupy

    card = cupy.cuda.Device(card).id  # Other threads have their own current card.
    return Library(
        xp,
        _upload,
        cupy.asnumpy,
        scope=partial(_scope, card),
        stage=partial(_stage, card),
        room=partial(_room, card),
    )


def count() -> int:
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def _room(card: int) -> int:
    import cupy

    with cupy.cuda.Device(card) as device:
        return device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()


@lru_cache(CACHED_PROGRAMS)
def module(source: str, *options: str) -> Any:
    import cupy

    return cupy.RawModule(code=source, options=options)


@contextmanager
def _scope(card: int | None) -> Iterator[None]:
    import cupy

    with cupy.cuda.Device(card):
        try:
            yield
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the arrays.
            cupy.get_default_memory_pool().free_all_blocks()
            raise MemoryError(
                f"The GPU ran out of memory ({error}). The data and the network must fit on it: "
                'use float32, a smaller batch or network, or backend="cpu".'
            ) from None


def _upload(array: Any) -> Any:
    import cupy

    if isinstance(array, cupy.ndarray):
        return cupy.asarray(array)  # a copy only if it is on another card
    if scipy.sparse.issparse(array):
        from cupyx.scipy.sparse import csr_matrix

        canonical = array.copy()
        canonical.sum_duplicates()
        return csr_matrix(canonical)
    resident = cupy.empty(array.shape, array.dtype)
    rows = max(1, UPLOAD_BYTES // max(array[:1].nbytes, 1))
    for start in range(0, len(array), rows):
        resident[start : start + rows].set(np.ascontiguousarray(array[start : start + rows]))
    return resident


@cache
def _side_stream(card: int) -> Any:
    """CuPy's pool reuses memory only within one stream, so this one lasts."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def _stage(card: int, array: Any) -> Any:
    """Upload while the card computes: one pinned buffer is filled while the other is sent."""
    import cupy
    import cupyx

    rows = max(1, STAGED_BYTES // array[:1].nbytes)
    with _scope(card), _side_stream(card) as stream:
        resident = cupy.empty(array.shape, array.dtype)
        pinned = [cupyx.empty_pinned(array[:rows].shape, array.dtype) for _ in range(2)]
        for turn, start in enumerate(range(0, len(array), rows)):
            part = pinned[turn % 2][: len(array) - start]
            part[...] = array[start : start + rows]
            stream.synchronize()
            resident[start : start + rows].set(part, stream)
        stream.synchronize()
    return resident
