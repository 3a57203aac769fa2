"""Allocates a job's buffers, most of them in one arena, and copies the state in and out."""

from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import CACHED_PROGRAMS, ceil_divide
from ann_accel.backends.cpu.layout import LINE_BYTES, Buffer
from ann_accel.backends.cpu.program import Program
from ann_accel.plan.graph import Node, Shape

PAGE_BYTES = 4096
OWN_BYTES = 16 << 20  # A larger buffer has its own allocation, which can be freed before the rest.
SPARE_BYTES = 32 << 20

# The last job's memory is reused if it is small, since page faults would dominate a short call.
_spare: deque[NDArray[np.uint8]] = deque(maxlen=1)


class _Place(NamedTuple):
    """Where a state matrix lies: a block for its full panels, and one for the columns left over."""

    shape: Shape
    blocks: list[tuple[slice, tuple[int, ...], int, tuple[int, ...]]]  # columns, then as in NumPy


class _Arena(NamedTuple):
    """Byte offsets in one allocation: the shared buffers, and then each worker's private ones."""

    size: int
    state: list[_Place]
    slots: NDArray[np.int64]  # of all buffers, in a worker's table
    places: NDArray[np.int64]  # their offsets, for each worker
    apart: dict[Hashable, Buffer]  # the buffers that have an allocation of their own


def allocate(size: int) -> NDArray[np.uint8]:
    """Return uninitialised, page-aligned memory of at least this size."""
    with suppress(IndexError):
        spare = _spare.pop()
        if len(spare) >= size:
            return spare
    memory = np.empty(size + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :]


def _place(buffer: Buffer, offset: int, itemsize: int) -> _Place:
    assert isinstance(buffer.key, Node)
    height, width = buffer.key.shape
    panel_width = buffer.columns.panel_width
    full, rest = divmod(width, panel_width)
    row = panel_width * itemsize
    panel = buffer.height * row
    place = _Place((height, width), [])
    if full:
        shape = height, full, panel_width
        place.blocks.append((slice(width - rest), shape, offset, (row, panel, itemsize)))
    if rest:
        start = offset + full * panel
        place.blocks.append((slice(width - rest, None), (height, rest), start, (row, itemsize)))
    return place


@lru_cache(CACHED_PROGRAMS)
def _arena(program: Program, heights: tuple[tuple[int, int], ...], workers: int) -> _Arena:
    itemsize = program.layout.dtype.itemsize
    offsets = {}
    ends = {False: 0, True: 0}  # by `private`
    apart = []
    for buffer in program.layout.all_buffers:
        size = buffer.size(dict(heights)) * itemsize
        if size > OWN_BYTES and buffer.height > 0 and not buffer.private:
            apart.append(buffer)
        else:
            offsets[buffer] = ends[buffer.private]
            ends[buffer.private] += (ceil_divide(size, LINE_BYTES) | 1) * LINE_BYTES
    shared, private = (ceil_divide(ends[kind], PAGE_BYTES) * PAGE_BYTES for kind in (False, True))
    bases = np.outer(shared + private * np.arange(workers), [buffer.private for buffer in offsets])
    slots = np.array([program.slots[buffer] for buffer in offsets])
    places = bases + list(offsets.values())
    state = [program.layout.buffers[node] for node in program.layout.plan.state]
    return _Arena(
        shared + workers * private,
        [_place(buffer, offsets.get(buffer, 0), itemsize) for buffer in state],
        slots,
        places,
        {state.index(buffer) if buffer in state else buffer: buffer for buffer in apart},
    )


class Buffers:
    """Allocates a program's buffers, and enters their addresses in the workers' tables."""

    def __init__(
        self, program: Program, heights: dict[int, int], tables: NDArray[np.int64]
    ) -> None:
        arena = _arena(program, tuple(heights.items()), len(tables))
        self._dtype = program.layout.dtype
        self._places = arena.state
        self._bytes = allocate(arena.size)
        tables[:, arena.slots] = arena.places + self._bytes.ctypes.data
        self._apart: dict[Any, NDArray[np.uint8]] = {}  # by the state's number, if it is state
        for key, buffer in arena.apart.items():
            self._apart[key] = allocate(buffer.size({}) * self._dtype.itemsize)
            tables[:, program.slots[buffer]] = self._apart[key].ctypes.data

    def parts(self, index: int, array: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Return matching views of a state array's buffer and of `array`, to copy between."""
        memory, place = self._apart.get(index, self._bytes), self._places[index]
        matrix, dtype = array.reshape(place.shape), self._dtype
        return [
            (np.ndarray(shape, dtype, memory, offset, strides), matrix[:, columns].reshape(shape))
            for columns, shape, offset, strides in place.blocks
        ]

    def release(self) -> None:
        """Free the buffers, or keep them for the next job. No thread may still be using them."""
        if len(self._bytes) <= SPARE_BYTES:
            _spare.append(self._bytes)
        del self._bytes, self._apart

    def free(self, index: int) -> None:
        """Free one state array's buffer early, if it has an allocation of its own."""
        self._apart.pop(index, None)
