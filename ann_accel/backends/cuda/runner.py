"""Runs a job as compiled CUDA code, with many steps in one graph and no wait between them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import checked_steps, heights_of
from ann_accel.backends.cuda import transfers
from ann_accel.backends.cuda.gpu import GPU
from ann_accel.backends.cuda.graphs import Graphs, ModelRun
from ann_accel.backends.cuda.program import Program
from ann_accel.backends.interface import Job, Steps
from ann_accel.backends.launch_batcher import LaunchBatcher
from ann_accel.backends.sequences import pack_sequences
from ann_accel.plan.graph import STEPS


def _addresses(array: Any) -> list[int]:
    if hasattr(array, "indptr"):
        return [part.data.ptr for part in (array.data, array.indptr, array.indices)]
    return [array.data.ptr, *array.strides]


class _Uploaded(NamedTuple):
    """A table of steps that has been uploaded to the GPU."""

    steps: Steps
    arrays: list[Any]  # the first five members of a `Call`, each of which may be None
    rows: list[tuple[int, int]]  # as in `ModelRun`
    output_shape: tuple[int, ...]


class GraphRunner:
    """Runs a job whose data is on the GPU. In a `batcher`, one launch serves several runners."""

    def __init__(self, gpu: GPU, program: Program, job: Job, batcher: LaunchBatcher | None) -> None:
        self._gpu, self._program, self._job, self._batcher = gpu, program, job, batcher
        self._layout = layout = program.layout
        self._graphs = gpu.once(program, partial(Graphs, gpu, program))
        self._heights = heights_of(job)
        self._bounds = gpu.share(job.sequences.bounds) if job.sequences else None
        self._data = [number for array in job.data for number in _addresses(array)]
        self._done = 0
        self._uploaded: _Uploaded | None = None

        itemsize = layout.dtype.itemsize
        self._sizes = tuple(buffer.nbytes(self._heights, itemsize) for buffer in layout.buffers)
        spare, self._graphs.spare = self._graphs.spare.pop(self._sizes, None), {}
        self._memory = spare or [cupy.cuda.alloc(size) for size in self._sizes]
        self._buffers = tuple(memory.ptr for memory in self._memory)
        self._state = []
        for node, like in zip(layout.plan.state, job.state, strict=True):
            buffer = layout.buffer(node)
            strides = (buffer.stride * itemsize, itemsize)[-like.ndim :]
            memory = self._memory[buffer.number]
            self._state.append(cupy.ndarray(like.shape, layout.dtype, memory, strides))
        self._is_stale = False  # whether the state has changed since its copies were made
        self.write(job.state)

    def close(self) -> None:
        """Free the GPU's memory, even if something still holds this runner."""
        if self._layout.calls and not self._batcher:  # Only such graphs are tied to their buffers.
            self._graphs.spare = {self._sizes: self._memory}
        self.__dict__.clear()

    def _upload(self, given: Steps) -> _Uploaded:
        job, node = self._job, self._layout.plan.output
        steps = checked_steps(job, given)
        steps, packed = pack_sequences(job.sequences, steps, self._heights[STEPS], node.timed)
        order, starts, counts, scalars = steps
        fields = {"start": starts, "position": counts.cumsum() - counts, "count": counts}
        if job.sequences:
            fields |= {"mark": packed.marks, "total": packed.totals}
        records = self._program.table.filled(scalars, **fields).view(np.uint8)
        table, order, offsets, places = (
            None if array is None else transfers.upload(array)
            for array in (records, order, packed.offsets, packed.places)
        )
        height = int((packed.totals if node.timed else counts).sum())
        shape = (height, node.shape[1]) if node.by_row else (len(starts),)
        rows = [(len(counts), job.max_rows)]
        if self._layout.calls:  # Only the library's products have their rows fixed by the capture.
            lasts = np.flatnonzero(np.diff(counts, append=0))
            rows = [*zip((lasts + 1).tolist(), counts[lasts].tolist(), strict=True)]
        return _Uploaded(given, [table, order, self._bounds, offsets, places], rows, shape)

    def run(self, steps: Steps) -> Any:
        """Steps that are run again and again, as a validation's are, are uploaded once."""
        if not (self._uploaded and self._uploaded.steps is steps):
            self._uploaded = self._upload(steps)
        _, arrays, rows, shape = self._uploaded
        output = cupy.empty(shape, self._layout.dtype)
        addresses = [0 if array is None else array.data.ptr for array in (*arrays, output)]
        model = ModelRun(self._buffers, [*addresses, 0, *self._data], rows, self._count_steps)
        if self._is_stale:
            self._graphs.refresh(model)
            self._is_stale = False
        if self._batcher:
            self._batcher.join((self._program, len(steps.counts)), model, self._graphs.replay)
        else:
            self._graphs.replay([model])
        return output

    def steps_done(self) -> int:
        return self._done

    def _count_steps(self, steps: int) -> None:
        self._done += steps

    def peek(self, part: slice) -> Sequence[Any]:
        return self._state[part]

    def read(self, part: slice, last: bool = False) -> list[NDArray[Any]]:
        return self._gpu.fetch(self._state[part])

    def write(self, state: Sequence[Any], first: int = 0) -> None:
        for array, target in zip(state, self._state[first : first + len(state)], strict=True):
            size = transfers.span(target)
            if isinstance(array, np.ndarray):
                if not any(array.strides) and not array.flat[0]:  # Zeros need not travel.
                    target.data.memset_async(0, size)
                    continue
                image = np.zeros(size, np.uint8)
                np.ndarray(target.shape, target.dtype, image, 0, target.strides)[...] = array
                array = cupy.ndarray(
                    target.shape, target.dtype, transfers.upload(image).data, target.strides
                )
            if array.strides == target.strides:
                target.data.copy_from_device_async(array.data, size)
            else:
                target[...] = array
        self._is_stale = bool(self._program.copied_state)
