"""Cuts a plan into launches, and decides where each value lives.

A stage is one launch unless it has products that are large enough for the library. The sizes
here come from the hardware's published figures: none has been tuned on a GPU.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.compiled import ceil_divide
from ann_accel.plan.graph import ROWS, STEPS, Node, Shape
from ann_accel.plan.schedule import Group, Kernel, Plan

THREADS = 256  # in a block
ROW_TILE = 4  # so few that a batch of 200 rows occupies 50 multiprocessors
BLOCK_ROWS, PRODUCT_COLUMNS, LOOP_COLUMNS = 8, 32, 512  # tiles of a weight matrix
SHARED_BYTES = 30 << 10  # for a tile's values; with the scratch, under a block's 48 KiB
ROW_ALIGNMENT, BUFFER_ALIGNMENT = 8, 256  # elements and bytes, as tensor cores want them
# Each block reads all of a product's weights, so past these the library is worth a launch.
LIBRARY_WEIGHTS, LIBRARY_MULTIPLY_ADDS, LIBRARY_DEPTH = 128 << 10, 16 << 20, 2048


def capacity(max_rows: int) -> int:
    """Round rows up so that every buffer is aligned: a row is a multiple of 16 bytes."""
    return ceil_divide(max_rows, BUFFER_ALIGNMENT // 16) * (BUFFER_ALIGNMENT // 16)


def large_products(plan: Plan, rows: int) -> frozenset[int]:
    """Return the positions in `plan.nodes` of the products that go to the library.

    With sequences none does: a graph fixes its calls, and their number and sizes would vary.
    """
    if plan.timed:
        return frozenset()

    def is_large(node: Node) -> bool:
        if node.is_sparse_product:
            return False
        weights = node.args[0].shape[1] * node.shape[1]
        too_deep = not node.by_row and rows > LIBRARY_DEPTH
        return weights > LIBRARY_WEIGHTS or rows * weights > LIBRARY_MULTIPLY_ADDS or too_deep

    products = ((i, n) for i, n in enumerate(plan.nodes) if n.op == "product" and n.detail != "1b")
    return frozenset(i for i, node in products if is_large(node))


class Piece(NamedTuple):
    """Kernels that a block runs one after another on one tile."""

    shape: Shape | None  # None for the batch's rows
    kernels: tuple[Kernel, ...]

    @property
    def nodes(self) -> list[Node]:
        return [node for kernel in self.kernels for node in kernel.nodes]

    @property
    def tile(self) -> Shape:
        if self.shape is None:
            return ROW_TILE, 0  # A row tile spans each value's whole width.
        columns = LOOP_COLUMNS if all(k.is_loop for k in self.kernels) else PRODUCT_COLUMNS
        return 1 if self.shape[0] == 1 else BLOCK_ROWS, min(columns, self.shape[1])

    def tiles(self, max_rows: int) -> int:
        if self.shape is None:
            return ceil_divide(max_rows, ROW_TILE)
        return ceil_divide(self.shape[0], self.tile[0]) * ceil_divide(self.shape[1], self.tile[1])


Launch = tuple[Piece, ...] | Node  # a generated kernel, or a product for the library


class Buffer(NamedTuple):
    """A row-major matrix in the job's one allocation, or one tile of it in shared memory."""

    offset: int  # in bytes
    offset_per_row: int  # further bytes for each row of the largest batch
    offset_per_step: int  # and for each of its time steps
    stride: int  # in elements
    form: str  # "plain", "transposed", "bfloat16" or "shared"

    def start(self, heights: Mapping[int, int]) -> int:
        rows, steps = capacity(heights[ROWS]), capacity(heights[STEPS])
        return self.offset + self.offset_per_row * rows + self.offset_per_step * steps


def _readers(plan: Plan) -> dict[Node, list[Node]]:
    """Return for each value the nodes of other kernels that read it."""
    nodes = plan.nodes
    kernel_of = {node: kernel for kernel in plan.kernels for node in kernel.nodes}
    readers: dict[Node, list[Node]] = {node: [] for node in (*plan.state, *nodes)}
    for node in nodes:
        for arg in node.args:
            if arg in readers and kernel_of.get(arg) is not kernel_of[node]:
                readers[arg].append(node)
    return readers


class Layout:
    def __init__(self, plan: Plan, dtype: np.dtype[Any], large: frozenset[int], narrow: bool):
        """With `narrow`, the library reads bfloat16 copies of its operands."""
        self.plan, self.dtype = plan, dtype
        self.library = {plan.nodes[i] for i in large}
        self.operand_form = "bfloat16" if narrow else "plain"
        self.launches = [launch for stage in plan.stages for launch in self._launches(stage)]
        self.buffers: dict[Node, dict[str, Buffer]] = {}
        self.end = Buffer(0, 0, 0, 0, "plain")  # where the next buffer would start
        self.shared_bytes: dict[Piece, int] = {}
        for node in plan.state:  # These come first, so that they move as one block.
            self.buffers[node] = {"plain": self._allocate(node.shape, "plain")}
        self.state_bytes = self.end.offset
        self._place_values()

    def _place_values(self) -> None:
        """Give each value a buffer in every form that it is read in."""
        plan = self.plan
        piece_of = {node: piece for piece in self.pieces for node in piece.nodes}
        for node, reading in _readers(plan).items():
            piece = piece_of.get(node)
            if node.op == "store_carry":
                self.buffers[node] = self.buffers[node.start]
                continue
            self.buffers.setdefault(node, {})
            local = node not in plan.shared and all(piece_of.get(r) is piece for r in reading)
            if piece and reading and local:
                self._share(node, piece)
            shape = (piece.tiles(0), 1) if piece and node.op == "tile_sums" else node.shape
            for form in sorted({self._form(node, reader) for reader in reading}):
                if not self.buffers[node].keys() & {form, "shared"}:
                    self.buffers[node][form] = self._allocate(shape, form)

    @property
    def pieces(self) -> list[Piece]:
        return [p for launch in self.launches if not isinstance(launch, Node) for p in launch]

    def _launches(self, stage: Sequence[Group]) -> list[Launch]:
        """Line the groups up at their ends, so that all of a stage's updates are one launch."""
        pending = [self._parts(group) for group in stage]
        launches: list[Launch] = []
        while last := [parts.pop() for parts in pending if parts]:
            if pieces := tuple(part for part in last if isinstance(part, Piece)):
                launches.insert(0, pieces)
            launches[:0] = [part for part in last if isinstance(part, Node)]
        return launches

    def _parts(self, group: Group) -> list[Piece | Node]:
        """Cut a group at the products that go to the library."""
        parts: list[Piece | Node] = []
        for large, kernels in groupby(group.kernels, lambda k: k.nodes[0] in self.library):
            if large:
                parts += [kernel.nodes[0] for kernel in kernels]
            else:
                parts.append(Piece(group.shape, tuple(kernels)))
        return parts

    def _form(self, node: Node, reader: Node) -> str:
        if reader in self.library:
            return self.operand_form
        return "transposed" if reader.detail == "abT" and node is reader.args[1] else "plain"

    def _allocate(self, shape: Shape, form: str) -> Buffer:
        height, width = shape[::-1] if form == "transposed" else shape
        stride = ceil_divide(width, ROW_ALIGNMENT) * ROW_ALIGNMENT
        buffer = self.end._replace(stride=stride, form=form)
        row_bytes = stride * (2 if form == "bfloat16" else self.dtype.itemsize)
        if height == ROWS:
            self.end = self.end._replace(offset_per_row=buffer.offset_per_row + row_bytes)
        elif height == STEPS:
            self.end = self.end._replace(offset_per_step=buffer.offset_per_step + row_bytes)
        else:
            size = ceil_divide(height * row_bytes, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
            self.end = self.end._replace(offset=buffer.offset + size)
        return buffer

    def _share(self, node: Node, piece: Piece) -> None:
        """Keep a value that never leaves its block in shared memory, while there is room."""
        height, width = piece.tile[0], piece.tile[1] or node.shape[1]
        used = self.shared_bytes.get(piece, 0)
        needed = used + height * width * self.dtype.itemsize
        if needed <= SHARED_BYTES:
            self.buffers[node]["shared"] = Buffer(used, 0, 0, width, "shared")
            self.shared_bytes[piece] = needed
