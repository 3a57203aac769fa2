"""Runs a job as compiled code: owns its buffers, deals out its tiles and makes the native calls."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.cpu.frame import CALL_SLOTS
from ann_accel.backends.cpu.layout import LINE_BYTES, Buffer, ceil_divide
from ann_accel.backends.cpu.program import Signature, compile_program
from ann_accel.backends.cpu.target import host
from ann_accel.backends.cpu.team import Team, usable_threads
from ann_accel.backends.cpu.transfers import Source, source_slots
from ann_accel.backends.interface import Job, Steps

# Work is counted in vector operations, of which a core does a few billion a second.
WORK_PER_THREAD = 20_000  # in a step; with less, a thread costs more in barriers than it saves
WORK_PER_CALL = 30_000_000  # for each thread; Ctrl-C is answered between native calls
STEP_OVERHEAD = 2_000
PAGE_BYTES = 4096


class CompiledRunner:
    def __init__(self, job: Job, n_threads: int | None) -> None:
        dtype, shapes = job.state[0].dtype, tuple(array.shape for array in job.state)
        sources = tuple(Source.of(array) for array in job.data)
        signature = Signature(host(), job.function, dtype, shapes, sources, job.n_scalars)
        self._job, self._program = job, compile_program(signature)
        self._layout = self._program.layout

        work = self._layout.step_work(job.max_rows)
        workers = max(1, work // WORK_PER_THREAD)
        workers = min(workers, usable_threads(n_threads)) if workers > 1 else 1
        self._steps_per_call = max(1, WORK_PER_CALL // (work // workers + STEP_OVERHEAD))
        # Each table ends in padding, so that no two share a cache line.
        self._tables = np.zeros((workers, len(self._program.slots) + 16), np.int64)
        self.team = Team(self._program.entry, self._tables)
        self._set({"workers": workers, "worker": np.arange(workers)})
        self._set({"team": self.team.address, "max_rows": job.max_rows})
        for index, array in enumerate(job.data):
            self._set(source_slots(index, array))
        self._deal_tiles(workers)
        self._memory = self._allocate(workers)
        self.write(job.state)

    def _set(self, entries: dict[Any, Any]) -> None:
        for key, value in entries.items():
            if key in self._program.slots:
                self._tables[:, self._program.slots[key]] = value

    def _deal_tiles(self, workers: int) -> None:
        """Give each worker an unbroken run of each stage's tiles, which then stay in its cache."""
        for stage in self._layout.plan.stages:
            groups = [group for group in stage if group.shape]
            costs = [self._layout.tile_costs(group, self._job.max_rows) for group in groups]
            total, before = sum(cost.sum() for cost in costs), 0
            for group, cost in zip(groups, costs, strict=True):
                owners = (before + cost.cumsum() - cost / 2) * workers // total
                bounds = owners.searchsorted(np.arange(workers + 1))
                self._set({("first_tile", group): bounds[:-1], ("last_tile", group): bounds[1:]})
                before += cost.sum()

    def _allocate(self, workers: int) -> dict[Hashable, NDArray[Any]]:
        """Cut all buffers from one allocation. Return the shared ones."""
        layout, itemsize = self._layout, self._layout.dtype.itemsize
        buffers = dict.fromkeys([*layout.buffers.values(), *layout.transposed.values()])
        line, page = LINE_BYTES // itemsize, PAGE_BYTES // itemsize
        offsets, ends = {}, {False: 0, True: 0}  # by `private`
        for buffer in buffers:
            offsets[buffer] = ends[buffer.private]
            ends[buffer.private] += (ceil_divide(buffer.size(self._job.max_rows), line) | 1) * line
        shared, private = (ceil_divide(ends[kind], page) * page for kind in (False, True))
        memory = np.zeros(page + shared + workers * private, layout.dtype)
        memory = memory[-memory.ctypes.data % PAGE_BYTES // itemsize :]
        bases = {False: memory.ctypes.data, True: memory[shared:].ctypes.data}
        bases[True] += np.arange(workers) * private * itemsize
        self._set(
            {buffer: bases[buffer.private] + offsets[buffer] * itemsize for buffer in buffers}
        )
        return {buffer: memory[offsets[buffer] :] for buffer in buffers if not buffer.private}

    def _panels(self, buffer: Buffer, matrix: NDArray[Any]) -> Iterator[tuple[Any, Any]]:
        """Pair each panel of a buffer with the columns of a plain matrix that it stands for."""
        width = buffer.columns.panel_width
        stored = self._memory[buffer][: buffer.size(0)].reshape(-1, buffer.height, width)
        for panel, start in zip(stored, range(0, matrix.shape[1], width), strict=True):
            columns = matrix[:, start : start + width]
            yield panel[: len(matrix), : columns.shape[1]], columns

    def write(self, state: Sequence[NDArray[Any]]) -> None:
        for node, array in zip(self._layout.plan.state, state, strict=True):
            matrix = array.reshape(node.shape)
            for panel, columns in self._panels(self._layout.buffers[node], matrix):
                panel[...] = columns
            if node in self._layout.transposed:
                for panel, columns in self._panels(self._layout.transposed[node], matrix.T):
                    panel[...] = columns

    def read(self, part: slice) -> list[NDArray[Any]]:
        arrays = [np.empty(array.shape, array.dtype) for array in self._job.state[part]]
        for node, array in zip(self._layout.plan.state[part], arrays, strict=True):
            for panel, columns in self._panels(
                self._layout.buffers[node], array.reshape(node.shape)
            ):
                columns[...] = panel
        return arrays

    def steps_done(self) -> int:
        return int(self._tables[0, self._program.slots["steps_done"]])

    def run(self, steps: Steps) -> NDArray[Any]:
        order, starts, counts, scalars = self._checked(steps)
        node, n_steps, positions = self._layout.plan.output, len(starts), counts.cumsum() - counts
        shape = (int(counts.sum()), node.shape[1]) if node.by_row else (n_steps,)
        output = np.empty(shape, self._layout.dtype)
        arrays = (order, starts, counts, positions, scalars, output)
        addresses = [0 if array is None else array.ctypes.data for array in arrays]
        for first in range(0, n_steps, self._steps_per_call):
            last = min(first + self._steps_per_call, n_steps)
            self._tables[:, : len(CALL_SLOTS)] = (first, last, *addresses)
            self.team.run()
        return output

    def _checked(self, steps: Steps) -> Steps:
        """Native code trusts every index, so none reaches it unseen."""
        order = None if steps.order is None else np.ascontiguousarray(steps.order, np.int64)
        starts, counts = (np.ascontiguousarray(array, np.int64) for array in steps[1:3])
        n_rows = min(array.shape[0] for array in self._job.data)
        if (
            (order is not None and order.view(np.uint64).max() >= n_rows)
            or steps.scalars.shape != (len(starts), self._job.n_scalars)
            or starts.shape != counts.shape
            or starts.min() < 0
            or not 0 < counts.min() <= counts.max() <= self._job.max_rows
            or (starts + counts).max() > (n_rows if order is None else len(order))
        ):
            raise IndexError("The steps do not fit the job's data.")
        return Steps(order, starts, counts, np.ascontiguousarray(steps.scalars, np.float64))


@contextmanager
def load(n_threads: int | None, job: Job) -> Iterator[CompiledRunner]:
    runner = CompiledRunner(job, n_threads)
    try:
        runner.team.start()
        yield runner
    finally:
        runner.team.disband()
