"""A job's buffers: one allocation for most of them, and the state's way in and out."""

from collections import deque
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import CACHED_PROGRAMS, ceil_divide
from ann_accel.backends.cpu.layout import LINE_BYTES, Buffer
from ann_accel.backends.cpu.program import Program

PAGE_BYTES = 4096
OWN_BYTES = 16 << 20  # A larger buffer has its own allocation, which can be freed before the rest.
SPARE_BYTES = 32 << 20

# The last job's memory, if it was small. New pages would cost a short call more than its work.
_spare: deque[NDArray[np.uint8]] = deque(maxlen=1)


class _Arena(NamedTuple):
    """In bytes. The shared buffers come first, and then each worker's private ones."""

    size: int
    offsets: dict[Buffer, int]  # of the shared buffers
    slots: NDArray[np.int64]  # of all buffers, in a worker's table
    places: NDArray[np.int64]  # their offsets, for each worker
    apart: list[Buffer]


def allocate(size: int) -> NDArray[np.uint8]:
    """Return bytes that start a page. No kernel lets what they hold at first reach a result."""
    with suppress(IndexError):
        if len(spare := _spare.pop()) >= size:
            return spare
    memory = np.empty(size + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :]


@lru_cache(CACHED_PROGRAMS)
def _arena(program: Program, heights: tuple[tuple[int, int], ...], workers: int) -> _Arena:
    itemsize = program.layout.dtype.itemsize
    offsets, ends, apart = {}, {False: 0, True: 0}, []  # The ends are by `private`.
    for buffer in program.layout.all_buffers:
        size = buffer.size(dict(heights)) * itemsize
        if size > OWN_BYTES and buffer.height > 0 and not buffer.private:
            apart.append(buffer)
        else:
            offsets[buffer] = ends[buffer.private]
            ends[buffer.private] += (ceil_divide(size, LINE_BYTES) | 1) * LINE_BYTES
    shared, private = (ceil_divide(ends[kind], PAGE_BYTES) * PAGE_BYTES for kind in (False, True))
    used = [buffer for buffer in offsets if buffer in program.slots]
    bases = np.outer(shared + private * np.arange(workers), [buffer.private for buffer in used])
    slots = np.array([program.slots[buffer] for buffer in used])
    places = bases + [offsets[buffer] for buffer in used]
    return _Arena(shared + workers * private, offsets, slots, places, apart)


class Memory:
    """Allocates a program's buffers, and enters their addresses in the workers' tables."""

    def __init__(
        self, program: Program, heights: dict[int, int], tables: NDArray[np.int64]
    ) -> None:
        self._layout = layout = program.layout
        arena = _arena(program, tuple(heights.items()), len(tables))
        self._offsets, self._bytes = arena.offsets, allocate(arena.size)
        tables[:, arena.slots] = arena.places + self._bytes.ctypes.data
        self._apart = {b: allocate(b.size({}) * layout.dtype.itemsize) for b in arena.apart}
        for buffer in self._apart.keys() & program.slots.keys():
            tables[:, program.slots[buffer]] = self._apart[buffer].ctypes.data

    def parts(self, index: int, array: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Pair views of a state's buffer with the views of a plain array that they stand for."""
        node, dtype = self._layout.plan.state[index], self._layout.dtype
        buffer, (height, width) = self._layout.buffers[node], node.shape
        offset = self._offsets.get(buffer)
        memory, offset = (self._apart[buffer], 0) if offset is None else (self._bytes, offset)
        panel_width = buffer.columns.panel_width
        row = panel_width * dtype.itemsize
        strides = row, buffer.height * row, dtype.itemsize
        (full, rest), matrix, parts = divmod(width, panel_width), array.reshape(node.shape), []
        if full:
            stored = np.ndarray((height, full, panel_width), dtype, memory, offset, strides)
            parts.append((stored, matrix[:, : width - rest].reshape(stored.shape)))
        if rest:
            start = offset + full * strides[1]
            stored = np.ndarray((height, rest), dtype, memory, start, strides[::2])
            parts.append((stored, matrix[:, width - rest :]))
        return parts

    def release(self) -> None:
        """Give up the buffers, which no thread may use any more."""
        if len(self._bytes) <= SPARE_BYTES:
            _spare.append(self._bytes)
        del self._bytes, self._apart

    def free(self, index: int) -> None:
        if self._apart:
            self._apart.pop(self._layout.buffers[self._layout.plan.state[index]], None)
