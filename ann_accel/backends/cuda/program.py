"""Turns a plan into CUDA C. The source needs no header, so it compiles quickly."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from ann_accel.backends.compiled import CACHED_PROGRAMS, Signature, ceil_divide, plan_for
from ann_accel.backends.cuda.blocks import PACKS, ThreadBlock, Tile, Writer
from ann_accel.backends.cuda.launches import (
    ROW_TILE,
    THREADS,
    LibraryCall,
    Segment,
    large_products,
)
from ann_accel.backends.cuda.layout import Buffer, Layout, Place
from ann_accel.backends.cuda.loops import Loop
from ann_accel.backends.cuda.products import emit_product
from ann_accel.backends.cuda.scalars import StepTable
from ann_accel.backends.cuda.sources import c_type, emit_gather, emit_sparse_product, pack_size
from ann_accel.backends.interface import Job
from ann_accel.plan.schedule import Kernel, phases

REFRESH_BLOCKS = 128

# All that one model's kernels need for a run of steps. `done` counts the steps that are over, and
# each data array has three entries: its address and strides, or the three arrays of a CSR matrix.
_CALL = """\
struct Call {{
  const Step* steps;
  const long long *order, *bounds, *offsets, *places;
  real* output;
  long long done, data[{data}];
  void* buffers[{buffers}];
}};"""


class Variant(NamedTuple):
    """Everything that a program depends on. `Layout` explains `large` and `fuses`."""

    signature: Signature
    large: frozenset[int]
    precision: str  # of the library's products
    pack_sizes: tuple[int, ...]  # for each data array
    fuses: bool

    @classmethod
    def of(cls, job: Job, precision: str | None) -> "Variant":
        """Describe a job whose data is on the GPU."""
        signature = Signature.of(job)
        large = large_products(plan_for(signature), job.max_rows)
        if not (large and precision and signature.dtype.itemsize == 4):
            precision = signature.dtype.name
        return cls(signature, large, precision, tuple(map(pack_size, job.data)), bool(large))


class Program:
    """The kernels of one variant. Kernel `launch_<i>` is `layout.launches[i]`.

    Each takes the address of a `Call` for every model and a number of steps, and a block works for
    model blockIdx.y. `advance` counts that many steps as done, and a launch works on the step that
    is that far ahead. `refresh` derives the bfloat16 copies of the state from the state.
    """

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        signature, large, precision, _, fuses = variant
        plan = plan_for(signature)
        self.layout = Layout(plan, signature.dtype, large, precision == "bfloat16", fuses)
        self.table = StepTable(plan, signature.dtype)
        self.copied_state = [n for n in plan.state if len(self.layout.destinations(n)) > 1]
        self._emit = emit = Writer()
        emit.line(f"typedef {c_type(signature.dtype)} real;")
        emit.line(PACKS)
        emit.line(self.table.declaration)
        emit.line(_CALL.format(data=3 * len(signature.sources), buffers=len(self.layout.buffers)))
        with emit.scope('extern "C" __global__ void advance(Call* calls, int steps)'):
            emit.line("calls[blockIdx.y].done += steps;")
        if self.copied_state:
            self._emit_refresh()
        for i, launch in enumerate(self.layout.launches):
            if not isinstance(launch, LibraryCall):
                self._emit_launch(f"launch_{i}", launch)
        self.source = "\n".join(emit.lines) + "\n"

    @contextmanager
    def _kernel(self, name: str) -> Iterator[None]:
        bounds = f"__launch_bounds__({THREADS}, 2)"  # Aiming for more blocks spills registers.
        parameters = "const Call* __restrict__ calls, int ahead"
        with self._emit.scope(f'extern "C" __global__ {bounds} void {name}({parameters})'):
            self._emit.line("const Call* const call = calls + blockIdx.y;")
            self._emit.line("const unsigned thread = threadIdx.x;")
            yield

    def _declare(self, buffer: Buffer, is_written: bool, is_private: bool) -> None:
        kind = "const " * (not is_written) + ("bfloat16" if buffer.is_bfloat16 else "real")
        address = f"({kind}*)call->buffers[{buffer.number}]"
        self._emit.line(f"{kind}* {'__restrict__ ' * is_private}b{buffer.number} = {address};")

    def _emit_refresh(self) -> None:
        emit, size = self._emit, self.layout.vector
        with self._kernel("refresh"):
            for node in self.copied_state:
                exact, copy = self.layout.buffer(node), self.layout.buffer(node, True)
                self._declare(exact, False, True)
                self._declare(copy, True, True)
                packs = exact.height * exact.stride // size
                with emit.loop(
                    f"blockIdx.x * {THREADS} + thread", packs, REFRESH_BLOCKS * THREADS
                ) as i:
                    offset = f"(long long){i} * {size}"
                    pack = f"load<{size}>(b{exact.number} + {offset})"
                    emit.line(f"store(b{copy.number} + {offset}, {pack});")

    def _emit_launch(self, name: str, segments: Sequence[Segment]) -> None:
        emit, layout = self._emit, self.layout
        shared = max(layout.shared_bytes[segment] for segment in segments) // layout.dtype.itemsize
        with self._kernel(name):
            emit.line(f"__shared__ Pack<{layout.vector}> memory[{shared // layout.vector}];")
            emit.line("real* const shared = (real*)memory;")
            first = 0
            for segment in sorted(
                segments, key=lambda p: p.shape is None
            ):  # Row tiles vary in number.
                number = f"((int)blockIdx.x - {first})"
                first += segment.tiles(0)
                conditions = [f"{number} >= 0"] + [f"blockIdx.x < {first}"] * bool(segment.shape)
                is_deferred = segment in layout.deferred  # It finishes the step before this one.
                with emit.when(" && ".join(conditions + ["ahead > 0"] * is_deferred)):
                    emit.line(f"const long long number = call->done + ahead - {int(is_deferred)};")
                    self._emit_segment(segment, number)

    def _emit_segment(self, segment: Segment, number: str) -> None:
        emit = self._emit
        emit.line("const Step step = call->steps[number];")
        for name in ("order", "bounds", "offsets", "places"):
            emit.line(f"const long long* __restrict__ {name} = call->{name};")
        emit.line("real* __restrict__ output = call->output;")
        accesses = [self._accesses(kernel) for kernel in segment.kernels]
        written = {place for _, writes in accesses for place in writes}
        # A CSR batch is first cleared and then filled, by different threads.
        sources = self.variant.signature.sources
        gathers = (n for n in segment.nodes if n.op == "data" and sources[n.detail].index_dtypes)
        accesses += [(set(), set(self.layout.destinations(node))) for node in gathers]
        for buffer in self.layout.buffers:
            if users := sum(buffer in reads | writes for reads, writes in accesses):
                # The compiler may move restricted accesses across a barrier, so a buffer through
                # which threads pass values to one another is left unrestricted.
                self._declare(buffer, buffer in written, users == 1 or buffer not in written)
        if segment.shape is None:
            emit.line(f"if ({number} * {ROW_TILE} >= step.count) return;")
        tile = _tile(emit, segment, number)
        for i, (direction, kernels) in enumerate(phases(segment.kernels)):
            if i:
                emit.synchronize()
            for part in _time_steps(emit, tile, direction) if direction else [tile]:
                self._emit_kernels(part, kernels)

    def _accesses(self, kernel: Kernel) -> tuple[set[Any], set[Any]]:
        """Return the places that a kernel reads, and those that it writes."""
        layout = self.layout
        reads: set[Place | str] = {layout.source(node, kernel) for node in layout.inputs(kernel)}
        writes: set[Place | str] = {p for node in kernel.nodes for p in layout.destinations(node)}
        if any(
            node.op in ("product", "row_sum", "row_max", "tile_sums", "total")
            for node in kernel.nodes
        ):
            writes.add("scratch")
        return reads, writes

    def _emit_kernels(self, tile: Tile, kernels: Sequence[Kernel]) -> None:
        """Emit kernels with a barrier before each one that depends on those since the last."""
        read: set[Any] = set()
        written: set[Any] = set()
        for kernel in kernels:
            reads, writes = self._accesses(kernel)
            if written & (reads | writes) or read & writes:
                self._emit.synchronize()
                read, written = set(), set()
            read, written = read | reads, written | writes
            block, node = ThreadBlock(self._emit, self.layout, tile, kernel), kernel.nodes[0]
            sources = self.variant.signature.sources
            if kernel.is_loop:
                Loop(block, self.table).emit()
            elif node.op == "data":
                emit_gather(block, node, sources[node.detail], self.variant.pack_sizes[node.detail])
            elif node.is_sparse_product:
                emit_sparse_product(block, node, sources[0])
            else:
                emit_product(block, node)


generate = lru_cache(CACHED_PROGRAMS)(Program)


def _time_steps(emit: Writer, tile: Tile, direction: int) -> Iterator[Tile]:
    """Yield inside a loop over the time steps of a tile of sequences. The first is the longest."""
    bounds = f"(bounds + order[step.start + {tile.first_row}])"
    length = emit.let("int", f"{bounds}[1] - {bounds}[0]")
    with emit.loop(0, length) as count:
        time = emit.let("int", count if direction > 0 else f"{length} - 1 - {count}")
        offsets = f"(offsets + step.mark + {time})"
        first = emit.let("int", f"{offsets}[0] + {tile.first_row}")
        rows = emit.let("int", f"lesser({offsets}[1] - {first}, {tile.height})")
        yield tile._replace(first_row=first, height=rows, time=time, first_sequence=tile.first_row)
        emit.synchronize()


def _tile(emit: Writer, segment: Segment, number: str) -> Tile:
    height, width = segment.tile
    across = ceil_divide(segment.shape[1], width) if segment.shape else 1
    first_row = emit.let("int", f"{number} / {across} * {height}")
    all_rows = segment.shape[0] if segment.shape else "step.count"
    rows = emit.let("int", f"lesser({height}, {all_rows} - {first_row})")
    first_column = emit.let("int", f"{number} % {across} * {width}")
    return Tile(number, first_row, rows, height, first_column, width)
