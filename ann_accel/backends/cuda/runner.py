"""Runs a job as compiled CUDA code, with many steps in one graph and no wait between them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import Signature, checked_steps, heights_of, plan_for
from ann_accel.backends.convoy import Convoy
from ann_accel.backends.cuda import cublas, device
from ann_accel.backends.cuda.layout import THREADS, capacity, large_products
from ann_accel.backends.cuda.program import REFRESH_BLOCKS, generate
from ann_accel.backends.eager import Library
from ann_accel.backends.interface import Job, Steps
from ann_accel.backends.sequences import timetable
from ann_accel.plan.graph import ROWS, STEPS, Node

GRAPH_STEPS = (32, 1)  # the lengths of graph that a run is made of
_GENERATING = threading.Lock()


def _addresses(array: Any) -> list[int]:
    if hasattr(array, "indptr"):
        return [part.data.ptr for part in (array.data, array.indptr, array.indices)]
    return [array.data.ptr, *array.strides]


def _is_broadcast_zero(array: NDArray[Any]) -> bool:
    return not any(array.strides) and not array.flat[0]


class GraphRunner:
    """Everything that a graph touches is allocated first, and lives as long as the graph."""

    def __init__(
        self,
        library: Library,
        precision: str | None,
        convoy: Convoy | None,
        job: Job,
        cleanup: ExitStack,
    ) -> None:
        cleanup.callback(self.__dict__.clear)  # Frees the card's memory, whoever still holds us.
        self._library = library
        self._heights = heights_of(job)
        self._done = 0
        self._bounds = library.upload(job.timeline.bounds) if job.timeline else None
        upload = partial(convoy.shared, upload=library.upload) if convoy else library.upload
        self._job = job = job._replace(data=[upload(array) for array in job.data])
        self._data = [number for array in job.data for number in _addresses(array)]
        signature = Signature.of(job)
        if signature.dtype == np.float64 or precision is None:
            precision = signature.dtype.name
        with _GENERATING:  # Threads must get one cached program, to be launched together.
            large = large_products(plan_for(signature), job.max_rows)
            self._layout, source = generate(signature, large, precision == "bfloat16")
            module = device.module(source)
        names = ["advance", "refresh"]
        for i, launch in enumerate(self._layout.launches):
            if not isinstance(launch, Node):
                names.append(f"launch_{i}")
        self._kernels = {name: module.get_function(name) for name in names}
        for kernel in self._kernels.values():
            kernel.compile()  # Nothing may load during a capture.

        self._arena = cupy.empty(self._layout.end.start(self._heights), np.uint8)
        state = [self._layout.buffers[node]["plain"] for node in self._layout.plan.state]
        self._offsets = [*(buffer.offset for buffer in state), self._layout.state_bytes]
        self._convoy = None if large else convoy  # The library takes one model at a time.
        self._calls: dict[int, Any] = {}  # for each number of models
        self._graphs: dict[tuple[int, int, int], Any] = {}
        self._in_use: list[Any] = []
        # Graphs are captured here, and replayed on the caller's stream with everything else.
        self._capture = cupy.cuda.Stream(non_blocking=True)
        if large:
            self._workspace = cupy.empty(cublas.WORKSPACE_BYTES, np.uint8)
            where = (self._arena.device.id, self._workspace.data.ptr, self._capture.ptr)
            self._multiplier = cublas.Multiplier(precision, *where, cleanup)
        cleanup.callback(cupy.cuda.get_current_stream().synchronize)
        self.write(job.state)

    def _launch(self, name: str, grid: tuple[int, int], array: Any, ahead: int = 0) -> None:
        arguments = (array.data.ptr, *map(capacity, self._heights.values()), ahead)
        threads = 1 if name == "advance" else THREADS
        self._kernels[name](grid, (threads,), tuple(map(np.int64, arguments)))

    def _matrix(self, node: Node, form: str, rows: int, transposed: bool = False) -> cublas.Matrix:
        buffer = self._layout.buffers[node][form]
        address = self._arena.data.ptr + buffer.start(self._heights)
        height = rows if node.shape[0] == ROWS else node.shape[0]
        return cublas.Matrix(address, height, node.shape[1], buffer.stride, transposed)

    def _captured(self, rows: int, n_steps: int, models: int) -> Any:
        layout, form = self._layout, self._layout.operand_form
        products = {
            node: self._multiplier.prepare(
                self._matrix(node.args[0], form, rows, node.detail == "aTb"),
                self._matrix(node.args[1], form, rows, node.detail == "abT"),
                self._matrix(node, "plain", rows),
            )
            for node in layout.library
        }
        with self._capture:
            self._capture.begin_capture()
            try:
                for ahead in range(n_steps):
                    for i, launch in enumerate(layout.launches):
                        if isinstance(launch, Node):
                            self._multiplier.multiply(products[launch])
                        else:
                            grid = sum(piece.tiles(rows) for piece in launch), models
                            self._launch(f"launch_{i}", grid, self._calls[models], ahead)
                self._launch("advance", (1, models), self._calls[models], n_steps)
            finally:
                graph = self._capture.end_capture()
        return graph

    def run(self, steps: Steps) -> Any:
        node = self._layout.plan.output
        steps = checked_steps(self._job, steps)
        steps, times = timetable(self._job.timeline, steps, self._heights[STEPS], node.timed)
        order, starts, counts, scalars = steps
        blank = np.zeros_like(starts)
        timing = (blank, blank) if times.totals is None else (times.marks, times.totals)
        positions = counts.cumsum() - counts
        table = np.column_stack([starts, counts, positions, *timing, scalars.view(np.int64), blank])
        height = int((times.totals if node.timed else counts).sum())
        shape = (height, node.shape[1]) if node.by_row else (len(starts),)
        output = cupy.empty(shape, self._layout.dtype)
        arrays = (table, order, self._bounds, times.offsets, times.places, output)
        self._in_use = [None if a is None else self._library.upload(a) for a in arrays]
        addresses = [0 if array is None else array.data.ptr for array in self._in_use]
        call = [*addresses, self._arena.data.ptr, 0, *self._data]
        # Only the library's products have their row count fixed by the capture.
        sizes = counts.tolist() if self._layout.library else [self._job.max_rows] * len(counts)
        if self._convoy:
            done = self._done  # Only the runner that launches counts the steps as it goes.
            kind = (self._layout, *self._heights.values(), len(sizes))
            self._convoy.join(kind, call, partial(self._replay, sizes))
            self._done = done + len(sizes)
        else:
            self._replay(sizes, [call])
        return output

    def _replay(self, sizes: list[int], calls: list[list[int]]) -> None:
        """Take several models, or only this one, through steps of so many rows."""
        models = len(calls)
        if models not in self._calls:
            self._calls[models] = cupy.empty((models, len(calls[0])), np.int64)
        self._calls[models].set(np.array(calls, np.int64))
        for rows, run in groupby(sizes):
            remaining = len(list(run))
            for length in GRAPH_STEPS:
                replays, remaining = divmod(remaining, length)
                key = (rows, length, models)
                if replays and key not in self._graphs:
                    self._graphs[key] = self._captured(*key)
                for _ in range(replays):
                    self._done += length  # An interrupt is most likely to land in the launch.
                    self._graphs[key].launch()

    def steps_done(self) -> int:
        return self._done

    def _within(self, image: NDArray[np.uint8], origin: int, node: Node) -> NDArray[Any]:
        """View a state array in a host image of the arena that starts at byte `origin`."""
        buffer, dtype = self._layout.buffers[node]["plain"], self._layout.dtype
        strides = (buffer.stride * dtype.itemsize, dtype.itemsize)
        return np.ndarray(node.shape, dtype, image, buffer.offset - origin, strides)

    def write(self, state: Sequence[NDArray[Any]], first: int = 0) -> None:
        n = len(state)
        while n and _is_broadcast_zero(state[n - 1]):  # Trailing zeros need not travel.
            n -= 1
        start, middle, end = (self._offsets[first + count] for count in (0, n, len(state)))
        image = np.zeros(middle - start, np.uint8)
        for node, array in zip(self._layout.plan.state[first : first + n], state, strict=False):
            self._within(image, start, node)[...] = array
        self._arena[start:middle].set(image)
        self._arena[middle:end].fill(0)
        self._launch("refresh", (REFRESH_BLOCKS, 1), self._arena)

    def read(self, part: slice, last: bool = False) -> list[NDArray[Any]]:
        nodes, offsets = self._layout.plan.state, self._offsets
        first, end, _ = part.indices(len(nodes))
        image = self._arena[offsets[first] : offsets[end]].get()
        return [
            np.ascontiguousarray(self._within(image, offsets[first], node)).reshape(like.shape)
            for node, like in zip(nodes[part], self._job.state[part], strict=True)
        ]


@contextmanager
def load(
    library: Library, precision: str | None, convoy: Convoy | None, job: Job
) -> Iterator[GraphRunner]:
    with library.scope(), ExitStack() as cleanup:
        yield GraphRunner(library, precision, convoy, job, cleanup)
