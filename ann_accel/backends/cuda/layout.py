"""Decides where each of a plan's values lives on a GPU, and in which format.

A value that a later launch reads has a buffer in global memory. Each buffer is an allocation of
its own, so that a memory checker sees an overrun. A value that its own block reads again has a
tile in shared memory, while there is room.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.compiled import ceil_divide
from ann_accel.backends.cuda.launches import (
    THREADS,
    Launch,
    LibraryCall,
    Segment,
    readers_of,
    stage_launches,
    with_epilogue,
)
from ann_accel.plan.graph import ELEMENTWISE, Node, Shape
from ann_accel.plan.schedule import Kernel, Plan

VECTOR_BYTES = 16  # the widest access that a thread can make
ROW_ALIGNMENT = 8  # elements, so that even a bfloat16 row is whole vectors
SHARED_BYTES = 48 << 10  # the most that a block can declare
# Shared memory starts with scratch space, which each kind of kernel uses for itself.
STAGING_BYTES = 40 << 10  # the operands of a sum over the batch, for up to 256 rows at a time
PARTIAL_SUM_BYTES = 18 << 10  # four vectors for each thread of a product, and padding
WARP_SUM_BYTES = THREADS // 32 * 8  # a number for each warp of a loop


class Buffer(NamedTuple):
    """A row-major matrix in global memory. The end of each row is padding, with any content."""

    number: int
    height: int  # or ROWS or STEPS
    stride: int  # in elements
    is_bfloat16: bool

    def nbytes(self, heights: Mapping[int, int], itemsize: int) -> int:
        """`heights` has the most rows that ROWS and STEPS stand for."""
        height = heights.get(self.height, self.height)
        return height * self.stride * (2 if self.is_bfloat16 else itemsize)


class SharedTile(NamedTuple):
    """One tile of a value in shared memory. Both numbers count elements."""

    offset: int
    stride: int


Place = Buffer | SharedTile


def padded(width: int) -> int:
    return ceil_divide(width, ROW_ALIGNMENT) * ROW_ALIGNMENT


def _scratch_bytes(segment: Segment) -> int:
    products = [node for node in segment.nodes if node.op == "product"]
    if any(node.detail == "aTb" and not node.is_sparse_product for node in products):
        return STAGING_BYTES
    return PARTIAL_SUM_BYTES if products else WARP_SUM_BYTES


def _near_output(plan: Plan) -> set[Node]:
    """Return the values that reach the output with no matrix product on the way."""
    found, pending = set(), [plan.output]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.args if node.op != "product" or node.detail == "1b" else ()
    return found


class Layout:
    """The launches of one step, and the places of its values.

    Parameters
    ----------
    plan, dtype
        The step, and the type that it computes in.
    large : frozenset of int
        The positions in `plan.nodes` of the products that go to cuBLASLt.
    uses_bfloat16 : bool
        Whether those products take their operands in bfloat16.
    fuses : bool
        Whether to ask the library for epilogues, and for bfloat16 results if bfloat16 is used.
    """

    def __init__(
        self,
        plan: Plan,
        dtype: np.dtype[Any],
        large: frozenset[int],
        uses_bfloat16: bool,
        fuses: bool,
    ) -> None:
        self.plan, self.dtype, self.uses_bfloat16 = plan, dtype, uses_bfloat16
        self.vector = VECTOR_BYTES // dtype.itemsize
        self._exact = _near_output(plan)  # The last layer and the loss are never rounded.
        nodes, readers = plan.nodes, readers_of(plan)
        self.calls = [self._call(nodes[i], readers, fuses) for i in sorted(large)]
        stages = [stage_launches(stage, self.calls) for stage in plan.stages]
        self.launches: list[Launch] = [launch for stage in stages for launch in stage]
        self.segments = [
            p for each in self.launches if not isinstance(each, LibraryCall) for p in each
        ]
        self._segment_of = {node: segment for segment in self.segments for node in segment.nodes}
        self._kernel_of = {node: kernel for kernel in plan.kernels for node in kernel.nodes}
        self.deferred = self._defer(stages[-1]) if len(stages) > 1 else ()

        self.buffers: list[Buffer] = []
        self.shared_bytes = {segment: _scratch_bytes(segment) for segment in self.segments}
        self._buffers_of: dict[Node, dict[bool, Buffer]] = defaultdict(dict)  # by `is_bfloat16`
        self._shared: dict[Node, SharedTile] = {}
        self._rounded = self._rounded_values() if uses_bfloat16 and fuses else set()
        self._place_values()

    def _call(self, product: Node, readers: dict[Node, list[Node]], fuses: bool) -> LibraryCall:
        if fuses and not (self.uses_bfloat16 and product in self._exact):
            return with_epilogue(product, self.plan, readers)
        return LibraryCall(product, product)

    def _defer(self, last_stage: list[Launch]) -> tuple[Segment, ...]:
        """Move a last stage that only adds up the loss into the next step's first launch."""
        first, last = self.launches[0], last_stage[-1]
        if isinstance(first, LibraryCall) or isinstance(last, LibraryCall):
            return ()
        if not (self.plan.steps_overlap and len(last_stage) == 1 and all(p.shape for p in last)):
            return ()
        self.launches = [last + first, *self.launches[1:-1]]
        return last

    def _rounded_values(self) -> set[Node]:
        """Return the activations and deltas that are stored only in bfloat16."""
        rounded = {node for call in self.calls for node in (call.result, *call.operands)}
        rounded = {node for node in rounded if node.by_row and node not in self._exact}
        for node in self.plan.nodes:
            follows = node.op in ELEMENTWISE and not rounded.isdisjoint(node.args)
            if follows and node not in self._exact:
                rounded.add(node)
        return rounded

    def _place_values(self) -> None:
        for node in self.plan.state:
            self._allocate(node, False)
        for call in self.calls:
            self._allocate(call.result, call.result in self._rounded)
            for operand in call.operands:
                self._allocate(operand, self.uses_bfloat16)
        reads = [
            (arg, kernel)
            for segment in self.segments
            for kernel in segment.kernels
            for arg in self.inputs(kernel)
        ]
        for node, kernel in reads:
            if self._is_local(node, kernel) and node not in self._shared:
                self._share(node)
        for node, kernel in reads:
            if not (node in self._shared and self._is_local(node, kernel)):
                self._allocate(node, node in self._rounded)

    def _is_local(self, node: Node, reader: Kernel) -> bool:
        """Return whether the block that made a tile of this value still has it for `reader`."""
        same_segment = self._segment_of.get(node) is self._segment_of[reader.nodes[0]]
        return same_segment and not (node.timed and self._kernel_of[node].phase != reader.phase)

    def _share(self, node: Node) -> None:
        segment, itemsize = self._segment_of[node], self.dtype.itemsize
        height, width = segment.tile
        tile = SharedTile(self.shared_bytes[segment] // itemsize, padded(width or node.shape[1]))
        end = (tile.offset + height * tile.stride) * itemsize
        if end <= SHARED_BYTES:
            self._shared[node], self.shared_bytes[segment] = tile, end

    def _allocate(self, node: Node, is_bfloat16: bool) -> None:
        if is_bfloat16 not in self._buffers_of[node]:
            height, width = self.stored_shape(node)
            self.buffers.append(Buffer(len(self.buffers), height, padded(width), is_bfloat16))
            self._buffers_of[node][is_bfloat16] = self.buffers[-1]

    def stored_shape(self, node: Node) -> Shape:
        """Return a value's shape in memory, where partial sums have a row for each tile."""
        return (self._segment_of[node].tiles(0), 1) if node.op == "tile_sums" else node.shape

    def inputs(self, kernel: Kernel) -> list[Node]:
        """Return the values that a kernel has to load."""
        args = (arg for node in kernel.nodes for arg in node.args[: _operands(node)])
        return [*dict.fromkeys(storage_of(a) for a in args if not a.free and a not in kernel.nodes)]

    def is_rounded(self, node: Node) -> bool:
        return node in self._rounded

    def buffer(self, node: Node, is_bfloat16: bool = False) -> Buffer:
        return self._buffers_of[node][is_bfloat16]

    def source(self, node: Node, reader: Kernel) -> Place:
        """Return the copy of a value that a kernel loads."""
        node = storage_of(node)
        if node in self._shared and self._is_local(node, reader):
            return self._shared[node]
        return self.buffer(node, node in self._rounded)

    def destinations(self, node: Node) -> list[Place]:
        """Return every copy that computing a value has to write."""
        node = self.plan.state[node.detail] if node.op == "store_state" else storage_of(node)
        shared: list[Place] = [self._shared[node]] if node in self._shared else []
        return [*shared, *self._buffers_of.get(node, {}).values()]


def storage_of(node: Node) -> Node:
    """Return the value whose memory this one uses. A scan's carry overwrites its start."""
    return node.start if node.op == "store_carry" else node


def _operands(node: Node) -> int | None:
    """The second argument of a `store_carry` only says what it overwrites."""
    return 1 if node.op == "store_carry" else None
