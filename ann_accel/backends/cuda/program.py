"""Turns a plan into CUDA C. The source needs no header and uses no warp instruction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from ann_accel.backends.compiled import CACHED_PROGRAMS, Signature, Source, ceil_divide, plan_for
from ann_accel.backends.cuda.blocks import Block, Tile, Writer
from ann_accel.backends.cuda.layout import BLOCK_ROWS, ROW_TILE, THREADS, Layout, Piece
from ann_accel.backends.cuda.loops import Loop
from ann_accel.backends.cuda.products import emit_product
from ann_accel.backends.cuda.sources import c_type, emit_gather, emit_sparse_product
from ann_accel.plan.graph import Node
from ann_accel.plan.schedule import Kernel, sweeps

REFRESH_BLOCKS = 128

INFINITE = "#define INFINITE __longlong_as_double(0x7ff0000000000000LL)"
_PRELUDE = """\
struct Step { long long start, count, position, mark, total; double scalars[SCALARS]; };
struct Call {
  const Step* steps;
  const long long *order, *bounds, *offsets, *places;
  real* output;
  char* arena;
  long long done, data[DATA];
};
__device__ inline int lesser(int a, int b) { return a < b ? a : b; }
__device__ inline unsigned short bfloat16(float x) {  // rounds to nearest, ties to even
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}"""


class Program(NamedTuple):
    """Kernel `launch_i` is `layout.launches[i]`. All kernels take the same 64-bit arguments:

    an address, the arena's rows and time steps, and a number of steps. The address is that of a
    `Call` for each model, and a block works for model blockIdx.y. `advance` counts that many steps
    as done, and the others work on the step that is that far ahead. `refresh` takes the address of
    an arena instead, and derives the state's copies from the state.
    """

    layout: Layout
    source: str


@lru_cache(CACHED_PROGRAMS)
def generate(signature: Signature, large: frozenset[int], narrow: bool) -> Program:
    layout = Layout(plan_for(signature), signature.dtype, large, narrow)
    emit = Writer()
    emit.line(f"typedef {c_type(signature.dtype)} real;")
    emit.line(INFINITE)
    prelude = _PRELUDE.replace("DATA", str(3 * len(signature.sources)))
    emit.line(prelude.replace("SCALARS", str(signature.n_scalars + 1)))  # C has no empty array.
    with _kernel(emit, "advance"):
        emit.line("((Call*)address)[blockIdx.y].done += ahead;")
    with _kernel(emit, "refresh"):
        emit.line("char* const arena = (char*)address;")
        _emit_refresh(Block(emit, layout, Tile("0", "0", "1", 1)))
    for i, launch in enumerate(layout.launches):
        if not isinstance(launch, Node):
            with _kernel(emit, f"launch_{i}"):
                _emit_launch(emit, layout, launch, signature.sources)
    return Program(layout, "\n".join(emit.lines) + "\n")


@contextmanager
def _kernel(emit: Writer, name: str) -> Iterator[None]:
    names = ["address", "capacity", "step_capacity", "ahead"]
    bounds = f"__launch_bounds__({THREADS}, 2)"  # Aiming for more blocks spills registers.
    parameters = ", ".join(f"long long {name}" for name in names)
    with emit.scope(f'extern "C" __global__ {bounds} void {name}({parameters})'):
        emit.line("const int thread = threadIdx.x;")
        yield


def _emit_refresh(block: Block) -> None:
    emit, layout = block.emit, block.layout
    copied = [node for node in layout.plan.state if len(layout.buffers[node]) > 1]
    for node in copied:
        with (
            emit.loop("blockIdx.x", node.shape[0], REFRESH_BLOCKS) as row,
            emit.loop("thread", node.shape[1], THREADS) as column,
        ):
            block.store(node, row, column, emit.let("real", block.load(node, row, column)))


def _emit_launch(
    emit: Writer, layout: Layout, pieces: Sequence[Piece], sources: Sequence[Source]
) -> None:
    shared = max(layout.shared_bytes.get(piece, 0) for piece in pieces) // layout.dtype.itemsize
    emit.line(f"__shared__ real shared[{shared + 1}], scratch[{THREADS * BLOCK_ROWS}];")
    emit.line("const Call& call = ((const Call*)address)[blockIdx.y];")
    emit.line("char* const arena = call.arena;")
    emit.line("const long long number = call.done + ahead;")
    emit.line("const Step& step = call.steps[number];")
    emit.line("real* const output = call.output;")
    emit.line("const int rows = step.count;")
    first = 0
    for piece in sorted(pieces, key=lambda piece: piece.shape is None):  # Row tiles vary in number.
        number = f"((int)blockIdx.x - {first})"
        limit = f"{number} < {piece.tiles(0)}" if piece.shape else f"{number} * {ROW_TILE} < rows"
        with emit.when(f"{number} >= 0 && {limit}"):
            tile = _tile(emit, piece, number)
            for direction, kernels in sweeps(piece.kernels):
                for part in _moments(emit, tile, direction) if direction else [tile]:
                    _emit_tile(Block(emit, layout, part), kernels, sources)
        first += piece.tiles(0)


def _emit_tile(block: Block, kernels: Sequence[Kernel], sources: Sequence[Source]) -> None:
    for kernel in kernels:
        node = kernel.nodes[0]
        if kernel.is_loop:
            Loop(block, kernel).emit()
        elif node.op == "data":
            emit_gather(block, node, sources[node.detail])
        elif node.is_sparse_product:
            emit_sparse_product(block, node, sources[0])
        else:
            emit_product(block, node)
        block.emit.synchronize()


def _moments(emit: Writer, tile: Tile, direction: int) -> Iterator[Tile]:
    """Yield inside a loop over the time steps of a tile of sequences. The first is the longest."""
    bounds = f"(call.bounds + call.order[step.start + {tile.first_row}])"
    length = emit.let("int", f"{bounds}[1] - {bounds}[0]")
    with emit.loop(0, length) as count:
        time = emit.let("int", count if direction > 0 else f"{length} - 1 - {count}")
        offsets = f"(call.offsets + step.mark + {time})"
        first = emit.let("int", f"{offsets}[0] + {tile.first_row}")
        rows = emit.let("int", f"lesser({offsets}[1] - {first}, {tile.height})")
        yield tile._replace(first_row=first, height=rows, time=time, first_sequence=tile.first_row)


def _tile(emit: Writer, piece: Piece, number: str) -> Tile:
    height, width = piece.tile
    across = ceil_divide(piece.shape[1], width) if piece.shape else 1
    first_row = emit.let("int", f"{number} / {across} * {height}")
    all_rows = piece.shape[0] if piece.shape else "rows"
    rows = emit.let("int", f"lesser({height}, {all_rows} - {first_row})")
    first_column = emit.let("int", f"{number} % {across} * {width}")
    return Tile(number, first_row, rows, height, first_column, width)
