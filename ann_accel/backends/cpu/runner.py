"""Runs a job as compiled code: assigns its tiles to workers and makes the native calls."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import (
    CACHED_PROGRAMS,
    Signature,
    checked_steps,
    heights_of,
    most_entries,
)
from ann_accel.backends.cpu.frame import CALL_SLOTS
from ann_accel.backends.cpu.memory import Buffers
from ann_accel.backends.cpu.program import Program, Variant, lay_out, program_for
from ann_accel.backends.cpu.sparse import LINK_WORDS
from ann_accel.backends.cpu.target import host
from ann_accel.backends.cpu.thread_tuner import ThreadTuner, most_threads, shards_for
from ann_accel.backends.cpu.transfers import source_slots
from ann_accel.backends.cpu.worker_pool import WorkerPool
from ann_accel.backends.interface import Job, Steps
from ann_accel.backends.sequences import pack_sequences
from ann_accel.plan.graph import STEPS

# In vector operations for each thread: about 4 ms. Ctrl-C is answered between native calls.
WORK_PER_CALL, STEP_OVERHEAD = 20_000_000, 2_000
PARALLEL_WORK = 2_000_000  # A job with less work ends before a second thread repays its start.
FEWEST_BFLOAT16_ROWS = 32  # in a step; fewer do not repay the bfloat16 copies of the weights


def _variant(job: Job, precision: str | None) -> Variant:
    signature, target = Signature.of(job), host()
    allows_bfloat16 = precision == "bfloat16" and signature.dtype == np.float32
    if allows_bfloat16 and target.has_bfloat16 and job.max_rows >= FEWEST_BFLOAT16_ROWS:
        variant = Variant(signature, target, allows_bfloat16=True)
        if lay_out(variant).uses_bfloat16:
            return variant
    return Variant(signature, target, shards_for(lay_out(Variant(signature, target)), job.max_rows))


@lru_cache(CACHED_PROGRAMS)
def _assign_tiles(program: Program, rows: int, workers: int) -> tuple[list[int], NDArray[np.int64]]:
    """Give each worker a contiguous range of each stage's tiles, which then stay in its cache.

    Return the slots for the ranges' bounds, and each worker's values for those slots.
    """
    slots, columns = [], []
    for stage in program.layout.plan.stages:
        groups = [group for group in stage if group.shape]
        costs = [program.layout.tile_costs(group, rows) for group in groups]
        total = sum(cost.sum() for cost in costs)
        before = 0
        for group, cost in zip(groups, costs, strict=True):
            owners = (before + cost.cumsum() - cost / 2) * workers // total
            bounds = owners.searchsorted(np.arange(workers + 1))
            slots += [program.slots[end, group] for end in ("first_tile", "last_tile")]
            columns += [bounds[:-1], bounds[1:]]
            before += cost.sum()
    return slots, np.array(columns, np.int64).reshape(-1, workers).T


class CompiledRunner:
    """A `Runner` that keeps the state in native buffers, and runs steps on a worker pool."""

    def __init__(self, job: Job, n_threads: int | None, precision: str | None) -> None:
        self._job = job
        self._program = program_for(_variant(job, precision))
        self._code = self._program.code(n_threads)
        self._layout = self._program.layout

        self._heights = heights_of(job)
        self._most_rows = max(self._heights.values())
        most = most_threads(self._layout, self._most_rows, n_threads)
        self._tuner = ThreadTuner(most)
        self._pool: WorkerPool | None = None
        self._work_asked = 0
        self._step_work = self._layout.step_work(self._most_rows)
        # Each table ends in padding, so that no two share a cache line.
        self._tables = np.zeros((most, len(self._program.slots) + 16), np.int64)
        self._set({("height", kind): height for kind, height in self._heights.items()})
        self._set({"worker": np.arange(most)})
        for index, array in enumerate(job.data):
            self._set(source_slots(index, array))
        if self._program.needs_chains:
            self._most_entries = most_entries(job)
            heads = self._layout.blocks((job.data[0].shape[1], 1))
            self._chains = np.empty((most, heads + (self._most_entries + 1) * LINK_WORDS), np.int64)
            self._set({"chains": [row.ctypes.data for row in self._chains]})
        self._buffers = Buffers(self._program, self._heights, self._tables)
        self.write(job.state)

    def close(self) -> None:
        self._shut_down_pool()
        self._buffers.release()

    def _shut_down_pool(self) -> None:
        if self._pool:
            self._pool.shutdown()
            self._pool = None

    def _pool_of(self, workers: int) -> WorkerPool:
        if not self._pool or self._pool.size != workers or self._pool.has_lost_helpers():
            self._shut_down_pool()
            slots, tiles = _assign_tiles(self._program, self._most_rows, workers)
            self._tables[:workers, slots] = tiles
            self._pool = WorkerPool(self._code, self._code.address("run"), self._tables[:workers])
            self._set({"workers": workers, "pool": self._pool.address})
            self._pool.start()
        return self._pool

    def _set(self, entries: dict[Any, Any]) -> None:
        for key, value in entries.items():
            self._tables[:, self._program.slots[key]] = value

    def write(self, state: Sequence[NDArray[Any]], first: int = 0) -> None:
        for index, array in enumerate(state, first):
            for stored, plain in self._buffers.parts(index, array):
                stored[...] = plain
        self._code.function("refresh", 1)(self._tables.ctypes.data)

    def read(self, part: slice, last: bool = False) -> list[NDArray[Any]]:
        arrays = []
        for index in range(len(self._job.state))[part]:
            array = np.empty(self._job.state[index].shape, self._layout.dtype)
            arrays.append(array)
            for stored, plain in self._buffers.parts(index, array):
                plain[...] = stored
            if last:
                self._buffers.free(index)
        return arrays

    def peek(self, part: slice) -> Sequence[Any]:
        return self.read(part)

    def steps_done(self) -> int:
        return int(self._tables[0, self._program.slots["steps_done"]])

    def run(self, steps: Steps) -> NDArray[Any]:
        node = self._layout.plan.output
        steps = checked_steps(self._job, steps)
        steps, times = pack_sequences(self._job.sequences, steps, self._heights[STEPS], node.timed)
        order, starts, counts, scalars = steps
        if self._program.needs_chains and order is not None:
            indptr = self._job.data[0].indptr  # Repeated rows could overflow the chains.
            ends = np.append(0, (indptr[order + 1] - indptr[order]).cumsum(dtype=np.int64))
            if (ends[starts + counts] - ends[starts]).max() > self._most_entries:
                raise IndexError("The steps do not fit the job's data.")
        n_steps = len(starts)
        sizes = counts if times.totals is None else times.totals
        height = int((sizes if node.timed else counts).sum())
        output = np.empty((height, node.shape[1]) if node.by_row else n_steps, self._layout.dtype)
        arrays = (order, starts, counts, counts.cumsum() - counts, scalars, output, *times)
        addresses = [0 if array is None else array.ctypes.data for array in arrays]
        self._work_asked += n_steps * self._step_work
        last_position = int((starts + counts).max()) - 1
        is_long = self._work_asked >= PARALLEL_WORK
        first = 0
        while first < n_steps:
            pool = self._pool_of(self._tuner.threads if is_long else 1)
            length = WORK_PER_CALL // (self._step_work // pool.size + STEP_OVERHEAD)
            last = min(first + max(1, length), n_steps)
            self._tables[:, : len(CALL_SLOTS)] = (first, last, last_position, *addresses)
            start = time.perf_counter()
            pool.run()
            if is_long:
                rows = int(sizes[first:last].sum())
                self._tuner.report(time.perf_counter() - start, rows, last - first)
            first = last
        return output


def load(n_threads: int | None, job: Job, precision: str | None = None) -> closing[CompiledRunner]:
    return closing(CompiledRunner(job, n_threads, precision))
