"""Turns a plan into one native function, which each worker calls to run many steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

from ann_accel.backends.compiled import CACHED_PROGRAMS, Signature, plan_for
from ann_accel.backends.cpu import copies, sparse, transfers, worker_pool
from ann_accel.backends.cpu.build import build
from ann_accel.backends.cpu.emit import Function, Module
from ann_accel.backends.cpu.frame import Frame, Tile, assign_slots
from ann_accel.backends.cpu.layout import Layout
from ann_accel.backends.cpu.loops import Loop
from ann_accel.backends.cpu.products import emit_product
from ann_accel.backends.cpu.target import LOCK, MachineCode, Target
from ann_accel.backends.cpu.values import INT, INT32, POINTER, Index
from ann_accel.plan.graph import describe
from ann_accel.plan.schedule import Group, Kernel, phases

_X86_FLUSH_BITS, _AARCH64_FLUSH_BIT = 0x8040, 1 << 24


class Variant(NamedTuple):
    """Everything that the machine code depends on."""

    signature: Signature
    target: Target
    shards: int = 0  # the parts of a batch that are summed separately, or 0 for no sharding
    allows_bfloat16: bool = False  # for the operands of products


class Program:
    """A variant's layout, and its native functions `run(table)` and `refresh(table)`.

    `refresh` remakes the transposed and bfloat16 copies of the state.
    """

    def __init__(self, variant: Variant) -> None:
        self.variant, self.layout = variant, lay_out(variant)
        self.slots = assign_slots(self.layout, len(variant.signature.sources))
        self.needs_chains = any(
            node.is_sparse_product and not node.by_row for node in self.layout.plan.nodes
        )
        self._code: MachineCode | None = None

    def code(self, n_threads: int | None) -> MachineCode:
        """Return the machine code. The first call may compile it, on up to `n_threads` threads."""
        with LOCK:
            if not self._code:
                write = partial(emit_program, self)
                self._code = build(self.variant.target, self._description(), write, n_threads)
            return self._code

    def _description(self) -> object:
        """Return the program's part of its cache key. The graph stands in for the function."""
        layout, plan = self.layout, self.layout.plan
        tiling = layout.shards, layout.row_tile, layout.uses_bfloat16, layout.looks_ahead
        buffers = [buffer[1:] for buffer in layout.all_buffers]
        kernels = [[[len(k.nodes) for k in g.kernels] for g in stage] for stage in plan.stages]
        graph = describe([*plan.state, *plan.nodes])
        return self.variant.signature[1:], graph, kernels, tiling, buffers


_programs = lru_cache(CACHED_PROGRAMS)(Program)


def program_for(variant: Variant) -> Program:
    with LOCK:  # Threads that ask for a new program together must get the same one.
        return _programs(variant)


@lru_cache(CACHED_PROGRAMS)
def lay_out(variant: Variant) -> Layout:
    signature, target, shards, allows_bfloat16 = variant
    plan = plan_for(signature, shards > 0)
    return Layout(plan, signature.dtype, target.vector_bytes, shards, allows_bfloat16)


def emit_program(program: Program, module: Module) -> None:
    variant, layout, slots = program.variant, program.layout, program.slots
    plan, target = layout.plan, variant.target
    worker_pool.include(module)
    for s, stage in enumerate(plan.stages):
        for g, group in enumerate(stage):
            with Function(module, f"group.{s}.{g}", [POINTER, INT]) as emit:
                _emit_group(Frame(emit, layout, slots, emit.arguments[1]), variant, group)

    with Function(module, "run", [POINTER]) as emit, _subnormals_flushed(emit, target):
        frame = Frame(emit, layout, slots, 0)
        first, last = frame.integer("first_step"), frame.integer("last_step")
        with emit.loop(first, last) as step:
            for s, stage in enumerate(plan.stages):
                for g in range(len(stage)):
                    emit.call(f"group.{s}.{g}", [emit.arguments[0], step])
                if s < len(plan.stages) - 1 or not plan.steps_overlap:
                    with emit.when(frame.integer("workers") > 1):
                        worker_pool.emit_barrier(
                            emit, frame.array("pool", INT), frame.integer("worker")
                        )
        frame.slot("steps_done").store(frame.integer("steps_done") + (last - first))

    with Function(module, "refresh", [POINTER]) as emit:
        for node in plan.state:
            whole = Tile(0, node.shape[0], None)
            copies.emit_copies(Frame(emit, layout, slots, 0), node, whole)


def _emit_group(frame: Frame, variant: Variant, group: Group) -> None:
    if group.shape:
        for kernel in group.kernels:
            if kernel.nodes[0].is_sparse_product:
                sparse.emit_chains(frame, kernel.nodes[0], variant.signature.sources[0])
    for tile in _block_tiles(frame, group) if group.shape else _row_tiles(frame):
        for direction, kernels in phases(group.kernels):
            for part in _time_steps(frame, tile, direction) if direction else [tile]:
                _emit_tile(frame, variant, kernels, part)


def _row_tiles(frame: Frame) -> Iterator[Tile]:
    """Yield inside a loop over the tiles of this worker's shards of the batch."""
    emit, layout = frame.emit, frame.layout
    rows = frame.of_step("counts")
    worker, workers = frame.integer("worker"), frame.integer("workers")
    shards = layout.shards or workers
    with emit.loop(shards * worker // workers, shards * (worker + 1) // workers) as shard:
        pairs = (rows + 1) // 2  # A single leftover row is the slowest register tile.
        first, last = ((pairs * s // shards * 2).at_most(rows) for s in (shard, shard + 1))
        # An empty shard still has one tile, which clears its sums.
        with emit.loop(first, last.at_least(first + 1), layout.row_tile) as row:
            height = (last - row).at_most(layout.row_tile)
            ahead = height.where(row + height < last, rows + first - row)
            yield Tile(row, height, None, shard, row - first, ahead)


def _time_steps(frame: Frame, tile: Tile, direction: int) -> Iterator[Tile]:
    """Yield inside a loop over the time steps of a tile of sequences. The first is the longest."""
    bounds = frame.array("bounds", INT) + frame.data_row(tile.first_row)
    height = frame.emit.value(tile.height)
    length = ((bounds + 1).load() - bounds.load()).where(height > 0, 0)
    with frame.emit.loop(0, length) as count:
        time = count if direction > 0 else length - 1 - count
        first, end = frame.first_packed(time) + tile.first_row, frame.first_packed(time + 1)
        rows = (end - first).at_most(height)
        yield Tile(first, rows, None, ahead=direction, time=time, first_sequence=tile.first_row)


def _block_tiles(frame: Frame, group: Group) -> Iterator[Tile]:
    """Yield inside a loop over the tiles that the runner has assigned to this worker."""
    layout, shape = frame.layout, group.shape
    assert shape is not None
    block, blocks = layout.block_height(shape), layout.blocks(shape)
    first, last = (frame.integer((end, group)) for end in ("first_tile", "last_tile"))
    with frame.emit.loop(first, last) as number:
        panel: Index = 0 if layout.columns(shape[1]).panels == 1 else number // blocks
        if blocks == 1:
            yield Tile(0, block, panel, number)
        else:
            row = number % blocks * block
            yield Tile(row, (shape[0] - row).at_most(block), panel, number)


def _emit_tile(frame: Frame, variant: Variant, kernels: Sequence[Kernel], tile: Tile) -> None:
    state = frame.layout.plan.state
    for kernel in kernels:
        node = kernel.nodes[0]
        if kernel.is_loop:
            Loop(frame, kernel, tile, variant.signature.n_scalars).emit()
        elif node.op == "data":
            transfers.emit_gather(frame, node, variant.signature.sources[node.detail], tile)
        elif node.is_sparse_product:
            sparse.emit_sparse_product(frame, node, variant.signature.sources[0], tile)
        else:
            emit_product(frame, node, tile)
        for node in kernel.nodes:
            if node.op == "store_output":
                transfers.emit_output(frame, node, tile)
            changed = state[node.detail] if node.op == "store_state" else node
            copies.emit_copies(frame, changed, tile)


@contextmanager
def _subnormals_flushed(emit: Function, target: Target) -> Iterator[None]:
    """Treat subnormal numbers as zero, then restore the caller's mode.

    Adam's moments for a dead unit decay into that range, where arithmetic can be far slower.
    """
    if target.family == "x86_64":
        mode = emit.variable(emit.value(0, INT32))
        emit.call("llvm.x86.sse.stmxcsr", [mode])
        emit.call("llvm.x86.sse.ldmxcsr", [emit.variable(mode.load() | _X86_FLUSH_BITS)])
        yield
        emit.call("llvm.x86.sse.ldmxcsr", [mode])
    elif target.family == "aarch64":
        saved = emit.call("llvm.aarch64.get.fpcr", [], INT)
        emit.call("llvm.aarch64.set.fpcr", [saved | _AARCH64_FLUSH_BIT])
        yield
        emit.call("llvm.aarch64.set.fpcr", [saved])
    else:
        yield
