"""Captures a program's steps as CUDA graphs, and replays them for one model or for several."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import cupy
import numpy as np

from ann_accel.backends.cuda import cublas, device, transfers
from ann_accel.backends.cuda.checks import CaptureError
from ann_accel.backends.cuda.gpu import GPU
from ann_accel.backends.cuda.launches import THREADS, LibraryCall
from ann_accel.backends.cuda.program import REFRESH_BLOCKS, Program
from ann_accel.forking import cached_property
from ann_accel.plan.graph import ROWS, Node

# A longer graph saves the host little more, and takes longer to capture.
MOST_STEPS, MOST_LAUNCHES = 32, 512
KEPT_GRAPHS, KEPT_CALLS = 64, 8


class ModelRun(NamedTuple):
    """One model's arguments for a run of steps."""

    buffers: tuple[int, ...]  # the address of each of the layout's buffers
    call: list[int]  # the words of its `Call` that come before those addresses
    rows: list[tuple[int, int]]  # for each run of steps of one size: its end, and its rows
    count_steps: Callable[[int], None]  # is called with the number of steps, as they are queued


def _upload_words(words: tuple[tuple[int, ...], ...]) -> Any:
    return transfers.upload(np.array(words, np.int64))


class Graphs:
    """One program's graphs on a GPU. They are replayed only on the buffers of a live runner."""

    def __init__(self, gpu: GPU, program: Program) -> None:
        self._gpu, self._program, self._layout = gpu, program, program.layout
        self._calls: dict[int, Any] = {}  # for each number of models
        # CuPy's pool hands out the same addresses again, so most epochs repeat earlier calls.
        self._uploaded_calls = lru_cache(KEPT_CALLS)(_upload_words)
        self._graphs: dict[Any, Any] = {}
        self._workspace: Any = None  # the library's, which has to last as long as the graphs
        # The buffers of a runner that has closed. The next can take over their graphs with them.
        self.spare: dict[tuple[int, ...], list[Any]] = {}
        # Graphs are captured here, and replayed on the caller's stream with everything else.
        self._capture = cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def _kernels(self) -> dict[str, Any]:
        launches = enumerate(self._layout.launches)
        names = [f"launch_{i}" for i, launch in launches if not isinstance(launch, LibraryCall)]
        names += ["advance"] + ["refresh"] * bool(self._program.copied_state)
        module = device.module(self._program.source)
        kernels = {name: module.get_function(name) for name in names}
        for kernel in kernels.values():
            kernel.compile()  # Nothing may load during a capture.
        return kernels

    def _send(self, models: Sequence[ModelRun]) -> Any:
        """Copy the models' `Call` structs to the address that their graphs read."""
        words = tuple((*model.call, *model.buffers) for model in models)
        calls = self._uploaded_calls(words)
        if len(models) not in self._calls:
            self._calls[len(models)] = cupy.empty_like(calls)
        fixed = self._calls[len(models)]
        fixed.data.copy_from_device_async(calls.data, calls.nbytes)
        return fixed

    def refresh(self, model: ModelRun) -> None:
        """Bring a model's bfloat16 copies up to date with its state."""
        call = self._uploaded_calls(((*model.call, *model.buffers),))
        self._kernels["refresh"]((REFRESH_BLOCKS,), (THREADS,), (call, np.int32(0)))

    def replay(self, models: list[ModelRun]) -> list[None]:
        """Queue the steps of several models, which all have the same number of steps."""
        with self._gpu.scope():
            models = sorted(models, key=lambda model: model.buffers)  # Threads come in any order.
            calls = self._send(models)
            runs = [
                (self._graph(models, calls, rows, steps), steps, repeats)
                for rows, steps, repeats in self._runs(models)
            ]
            for graph, steps, repeats in runs:
                for _ in range(repeats):
                    for model in models:  # An interrupt is most likely to land in the launch.
                        model.count_steps(steps)
                    graph.launch()
        return [None] * len(models)

    def _runs(self, models: Sequence[ModelRun]) -> list[tuple[tuple[int, ...], int, int]]:
        """Cut the steps into graphs. Return each one's rows, its length and its replays."""
        rows = [model.rows for model in models]
        launches = len(self._layout.launches) + len(self._layout.calls) * (len(models) - 1)
        longest = min(max(MOST_LAUNCHES // launches, 1), MOST_STEPS)
        ends = sorted({end for own in rows for end, _ in own})
        runs = []
        for first, end in pairwise([0, *ends]):
            sizes = tuple(next(size for last, size in own if last >= end) for own in rows)
            whole, rest = divmod(end - first, longest)
            runs += [(sizes, longest, whole)] * (whole > 0) + [(sizes, rest, 1)] * (rest > 0)
        return runs

    def _graph(
        self, models: Sequence[ModelRun], calls: Any, rows: tuple[int, ...], steps: int
    ) -> Any:
        # Kernels find their buffers through the calls, but the library's addresses are captured.
        key = rows, steps, tuple(model.buffers for model in models if self._layout.calls)
        if key not in self._graphs:
            if len(self._graphs) == KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            with ExitStack() as cleanup:
                products = self._warmed_products(models, rows, cleanup)
                launches = self._launches(calls, max(rows), products)
                self._graphs[key] = self._captured(launches, calls, steps)
        return self._graphs[key]

    def _warmed_products(
        self, models: Sequence[ModelRun], rows: tuple[int, ...], cleanup: ExitStack
    ) -> dict[LibraryCall, list[Callable[[int], None]]]:
        """Return the functions that queue each model's products, after one warm-up call each."""
        if not self._layout.calls:
            return {}
        gpu, precision = self._gpu, self._program.variant.precision
        self._workspace = self._workspace or gpu.once(
            "workspace", partial(cupy.cuda.alloc, cublas.WORKSPACE_BYTES)
        )
        multiplier = cublas.Multiplier(precision, gpu.number, self._workspace.ptr, cleanup)
        products: dict[LibraryCall, list[Callable[[int], None]]] = {}
        for call in self._layout.calls:
            for model, height in zip(models, rows, strict=True):
                prepared = multiplier.prepare(self._product(call, model, height))
                products.setdefault(call, []).append(partial(multiplier.multiply, prepared))
                # The library loads its kernels on their first use, which must not be captured.
                # Every step computes this result again before it reads it.
                multiplier.multiply(prepared, cupy.cuda.get_current_stream().ptr)
        return products

    def _launches(
        self, calls: Any, rows: int, products: dict[LibraryCall, list[Callable[[int], None]]]
    ) -> list[Callable[[int], None]]:
        """Return a step's launches, each as a function of the step's place in its graph."""

        def multiply(call: LibraryCall, ahead: int) -> None:
            for queue in products[call]:
                queue(self._capture.ptr)

        return [
            partial(multiply, launch)
            if isinstance(launch, LibraryCall)
            else self._kernel(f"launch_{i}", sum(segment.tiles(rows) for segment in launch), calls)
            for i, launch in enumerate(self._layout.launches)
        ]

    def _kernel(self, name: str, blocks: int, calls: Any) -> Callable[[int], None]:
        kernel, threads = self._kernels[name], 1 if name == "advance" else THREADS
        return lambda ahead: kernel((blocks, len(calls)), (threads,), (calls, np.int32(ahead)))

    def _captured(self, launches: list[Callable[[int], None]], calls: Any, steps: int) -> Any:
        endings = [self._kernel("advance", 1, calls)]
        if (
            deferred := self._layout.deferred
        ):  # Those segments have the first launch's first blocks.
            endings.insert(0, self._kernel("launch_0", sum(p.tiles(0) for p in deferred), calls))
        try:
            with transfers.using(self._capture):
                self._capture.begin_capture()
                try:
                    for ahead in range(steps):
                        for launch in launches:
                            launch(ahead)
                    for launch in endings:
                        launch(steps)
                finally:
                    graph = self._capture.end_capture()
        except Exception as error:
            if device.is_passing(error):
                raise
            raise CaptureError(f"Capturing a CUDA graph failed: {error}") from error
        return graph

    def _product(self, call: LibraryCall, model: ModelRun, rows: int) -> cublas.Product:
        layout = self._layout

        def matrix(node: Node, is_bfloat16: bool, transposed: bool = False) -> cublas.Matrix:
            buffer, (height, width) = layout.buffer(node, is_bfloat16), node.shape
            sizes = (rows if height == ROWS else height, width, buffer.stride)
            return cublas.Matrix(model.buffers[buffer.number], *sizes, is_bfloat16, transposed)

        (a, b), form = call.product.args, call.product.detail
        return cublas.Product(
            matrix(a, layout.uses_bfloat16, form == "aTb"),
            matrix(b, layout.uses_bfloat16, form == "abT"),
            matrix(call.result, layout.is_rounded(call.result)),
            matrix(call.bias, layout.uses_bfloat16).address if call.bias else None,
            call.relu,
        )
