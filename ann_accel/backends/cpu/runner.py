"""Runs a job as compiled code: owns its buffers, deals out its tiles and makes the native calls."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import (
    Signature,
    ceil_divide,
    checked_steps,
    heights_of,
    most_entries,
)
from ann_accel.backends.cpu.frame import CALL_SLOTS
from ann_accel.backends.cpu.layout import LINE_BYTES, Buffer
from ann_accel.backends.cpu.program import Variant, compile_program, lay_out
from ann_accel.backends.cpu.sparse import LINK_WORDS
from ann_accel.backends.cpu.staffing import Staffing, most_threads, shards_for
from ann_accel.backends.cpu.target import host
from ann_accel.backends.cpu.team import Team
from ann_accel.backends.cpu.transfers import source_slots
from ann_accel.backends.interface import Job, Steps
from ann_accel.backends.sequences import timetable
from ann_accel.plan.graph import STEPS

# In vector operations for each thread: about 4 ms. Ctrl-C is answered between native calls.
WORK_PER_CALL, STEP_OVERHEAD = 20_000_000, 2_000
FEWEST_ROUNDED_ROWS = 32  # in a step; fewer do not repay the bfloat16 copies of the weights
PAGE_BYTES = 4096
OWN_BYTES = 16 << 20  # A larger buffer has its own allocation, which can be freed before the rest.


def _aligned(size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    memory = np.zeros(size + PAGE_BYTES // dtype.itemsize, dtype)
    return memory[-memory.ctypes.data % PAGE_BYTES // dtype.itemsize :]


def _variant(job: Job, precision: str | None) -> Variant:
    signature, target = Signature.of(job), host()
    may_round = precision == "bfloat16" and signature.dtype == np.float32 and target.has_bfloat16
    variant = Variant(signature, target, 0, may_round and job.max_rows >= FEWEST_ROUNDED_ROWS)
    layout = lay_out(variant)
    return variant if layout.rounds else variant._replace(shards=shards_for(layout, job.max_rows))


class CompiledRunner:
    def __init__(self, job: Job, n_threads: int | None, precision: str | None) -> None:
        variant = _variant(job, precision)
        self._job, self._program = job, compile_program(variant)
        self._layout = self._program.layout

        self._heights = heights_of(job)
        self._most_rows = max(self._heights.values())
        most = most_threads(self._layout, self._most_rows, n_threads)
        self._staffing = Staffing(most)
        self._team: Team | None = None
        self._step_work = self._layout.step_work(self._most_rows)
        # Each table ends in padding, so that no two share a cache line.
        self._tables = np.zeros((most, len(self._program.slots) + 16), np.int64)
        self._set({("height", kind): height for kind, height in self._heights.items()})
        self._set({"worker": np.arange(most)})
        for index, array in enumerate(job.data):
            self._set(source_slots(index, array))
        if "chains" in self._program.slots:
            self._most_entries = most_entries(job)
            words = (
                self._layout.blocks((job.data[0].shape[1], 1))
                + (self._most_entries + 1) * LINK_WORDS
            )
            self._chains = np.empty((most, words), np.int64)
            self._set({"chains": [row.ctypes.data for row in self._chains]})
        self._memory = self._allocate(most)
        self.write(job.state)

    def close(self) -> None:
        if self._team:
            self._team.disband()
            self._team = None

    def _staffed_team(self) -> Team:
        workers = self._staffing.threads
        if not self._team or self._team.size != workers:
            self.close()
            self._deal_tiles(workers)
            self._team = Team(self._program.entry, self._tables[:workers])
            self._set({"workers": workers, "team": self._team.address})
            self._team.start()
        return self._team

    def _set(self, entries: dict[Any, Any]) -> None:
        for key, value in entries.items():
            if key in self._program.slots:
                self._tables[:, self._program.slots[key]] = value

    def _deal_tiles(self, workers: int) -> None:
        """Give each worker an unbroken run of each stage's tiles, which then stay in its cache."""
        for stage in self._layout.plan.stages:
            groups = [group for group in stage if group.shape]
            costs = [self._layout.tile_costs(group, self._most_rows) for group in groups]
            total, before = sum(cost.sum() for cost in costs), 0
            for group, cost in zip(groups, costs, strict=True):
                owners = (before + cost.cumsum() - cost / 2) * workers // total
                bounds = owners.searchsorted(np.arange(len(self._tables) + 1))
                self._set({("first_tile", group): bounds[:-1], ("last_tile", group): bounds[1:]})
                before += cost.sum()

    def _allocate(self, workers: int) -> dict[Buffer, NDArray[Any]]:
        """Cut the buffers from one allocation, but for very large ones. Return the shared ones."""
        layout, itemsize = self._layout, self._layout.dtype.itemsize
        buffers = dict.fromkeys(layout.all_buffers)
        large = [b for b in buffers if b.height > 0 and b.size({}) * itemsize > OWN_BYTES]
        apart = {b: _aligned(b.size({}), layout.dtype) for b in large if not b.private}
        self._set({buffer: array.ctypes.data for buffer, array in apart.items()})
        buffers = dict.fromkeys(buffer for buffer in buffers if buffer not in apart)
        line, page = LINE_BYTES // itemsize, PAGE_BYTES // itemsize
        offsets, ends = {}, {False: 0, True: 0}  # by `private`
        for buffer in buffers:
            offsets[buffer] = ends[buffer.private]
            ends[buffer.private] += (ceil_divide(buffer.size(self._heights), line) | 1) * line
        shared, private = (ceil_divide(ends[kind], page) * page for kind in (False, True))
        self._arena = memory = _aligned(shared + workers * private, layout.dtype)
        bases = {False: memory.ctypes.data, True: memory[shared:].ctypes.data}
        bases[True] += np.arange(workers) * private * itemsize
        self._set(
            {buffer: bases[buffer.private] + offsets[buffer] * itemsize for buffer in buffers}
        )
        return {
            buffer: memory[offsets[buffer] :] for buffer in buffers if not buffer.private
        } | apart

    def _panels(self, buffer: Buffer, matrix: NDArray[Any]) -> Iterator[tuple[Any, Any]]:
        """Pair each panel of a buffer with the columns of a plain matrix that it stands for."""
        width = buffer.columns.panel_width
        stored = self._memory[buffer][: buffer.size({})].reshape(-1, buffer.height, width)
        for panel, start in zip(stored, range(0, matrix.shape[1], width), strict=True):
            columns = matrix[:, start : start + width]
            yield panel[: len(matrix), : columns.shape[1]], columns

    def write(self, state: Sequence[NDArray[Any]], first: int = 0) -> None:
        for node, array in zip(self._layout.plan.state[first:], state, strict=False):
            matrix = array.reshape(node.shape)
            for panel, columns in self._panels(self._layout.buffers[node], matrix):
                panel[...] = columns
        self._program.refresh(self._tables.ctypes.data)

    def read(self, part: slice, last: bool = False) -> list[NDArray[Any]]:
        arrays = []
        for node, like in zip(self._layout.plan.state[part], self._job.state[part], strict=True):
            arrays.append(array := np.empty(like.shape, like.dtype))
            for panel, columns in self._panels(
                self._layout.buffers[node], array.reshape(node.shape)
            ):
                columns[...] = panel
            if last:
                del self._memory[self._layout.buffers[node]]
        return arrays

    def steps_done(self) -> int:
        return int(self._tables[0, self._program.slots["steps_done"]])

    def run(self, steps: Steps) -> NDArray[Any]:
        node, steps = self._layout.plan.output, checked_steps(self._job, steps)
        steps, times = timetable(self._job.timeline, steps, self._heights[STEPS], node.timed)
        order, starts, counts, scalars = steps
        if "chains" in self._program.slots and order is not None:
            indptr = self._job.data[0].indptr  # Only a row that is repeated could bring too many.
            ends = np.append(0, (indptr[order + 1] - indptr[order]).cumsum(dtype=np.int64))
            if (ends[starts + counts] - ends[starts]).max() > self._most_entries:
                raise IndexError("The steps do not fit the job's data.")
        n_steps, sizes = len(starts), counts if times.totals is None else times.totals
        height = int((sizes if node.timed else counts).sum())
        output = np.empty((height, node.shape[1]) if node.by_row else n_steps, self._layout.dtype)
        arrays = (order, starts, counts, counts.cumsum() - counts, scalars, output, *times)
        addresses = [0 if array is None else array.ctypes.data for array in arrays]
        last, last_position = 0, int((starts + counts).max()) - 1
        while (first := last) < n_steps:
            team = self._staffed_team()
            length = WORK_PER_CALL // (self._step_work // team.size + STEP_OVERHEAD)
            last = min(first + max(1, length), n_steps)
            self._tables[:, : len(CALL_SLOTS)] = (first, last, last_position, *addresses)
            start = time.perf_counter()
            team.run()
            rows = int(sizes[first:last].sum())
            self._staffing.report(time.perf_counter() - start, rows, last - first)
        return output


def load(n_threads: int | None, job: Job, precision: str | None = None) -> closing[CompiledRunner]:
    return closing(CompiledRunner(job, n_threads, precision))
