"""Where a plan's values live in memory, and how its work is cut into tiles.

A matrix's columns are padded to whole vectors and split into equal panels. Operands that a
product reads as vectors are stored panel after panel, so nothing is packed at run time.
What the padding holds is arbitrary: no kernel lets it reach a real column.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.compiled import ceil_divide
from ann_accel.forking import cached_property
from ann_accel.plan.graph import PRODUCTS, ROWS, STEPS, Node, Shape
from ann_accel.plan.schedule import Group, Plan

LINE_BYTES = 64
PANEL_BYTES = 256  # four of the widest vectors, which is the width of a register tile
# Tile heights are multiples of a register tile's six rows, where that is possible.
SMALL_ROW_TILE = 24  # keeps a narrow network's activations in the first-level cache
LARGE_ROW_TILE = 96  # pays for streaming weights that the second-level cache cannot hold
HUGE_ROW_TILE, HUGE_TILE_WIDTH = 264, 1024  # for weights beyond DISTANT_WEIGHT_BYTES, this wide
SHARD_ROW_TILE = 144  # pays for adding to the shard's sums
CACHED_WEIGHT_BYTES, DISTANT_WEIGHT_BYTES = 256 << 10, 4 << 20
SMALL_BLOCK, LARGE_BLOCK = 16, 48  # whole vectors, for the transposed copies
SMALL_MATRIX_HEIGHT = 256  # up to here, small blocks share the work out more evenly
SPARSE_DEPTH = 200  # an estimate of how many dense columns cost as much as one sparse row


class Columns(NamedTuple):
    """How a matrix's columns are split into vectors and panels."""

    width: int
    lanes: int  # in a vector
    vectors: int  # that hold a real column
    per_panel: int  # vectors
    panels: int

    @property
    def panel_width(self) -> int:
        return self.per_panel * self.lanes


class Buffer(NamedTuple):
    """Element (i, j) is at i * row_stride + j // panel_width * panel_stride + j % panel_width."""

    key: Hashable
    columns: Columns
    height: int  # allocated rows, or ROWS or STEPS for a whole batch
    by_panel: bool  # otherwise row after row
    private: bool = False  # each worker has its own, which holds one tile
    shards: int = 1  # how many such matrices lie one after another

    @property
    def row_stride(self) -> int:
        if self.by_panel:
            return self.columns.panel_width
        # An odd number of vectors spreads a column over all of the cache's sets.
        return (self.columns.panels * self.columns.per_panel | 1) * self.columns.lanes

    def panel_stride(self, heights: Mapping[int, Any]) -> Any:
        if not self.by_panel:
            return self.columns.panel_width
        return (heights[self.height] | 1 if self.height < 0 else self.height) * self.row_stride

    @property
    def shard_stride(self) -> int:
        return self.size({}) // self.shards

    def size(self, heights: Mapping[int, int]) -> int:
        if self.by_panel:
            return self.shards * self.columns.panels * self.panel_stride(heights)
        return heights.get(self.height, self.height) * self.row_stride


class Layout:
    """The buffers and tiles of one plan. They depend on shapes alone, never on the workers."""

    def __init__(
        self,
        plan: Plan,
        dtype: np.dtype[Any],
        vector_bytes: int,
        shards: int,
        allows_bfloat16: bool,
    ) -> None:
        self.plan, self.dtype, self.shards = plan, dtype, shards
        self.lanes = vector_bytes // dtype.itemsize
        self._panel_vectors = PANEL_BYTES // vector_bytes
        products = [node for node in plan.nodes if node.op in PRODUCTS]
        weights = {node.args[1] for node in products if node.shape[0] < 0}
        weight_bytes = sum(math.prod(node.shape) for node in weights) * dtype.itemsize
        cached = weight_bytes <= CACHED_WEIGHT_BYTES
        distant = weight_bytes > DISTANT_WEIGHT_BYTES
        if distant and max(max(node.shape) for node in weights) <= HUGE_TILE_WIDTH:
            self.row_tile = HUGE_ROW_TILE
        elif shards:
            self.row_tile = SHARD_ROW_TILE
        else:
            self.row_tile = SMALL_ROW_TILE if cached else LARGE_ROW_TILE
        self._by_panel = {node.args[-1] for node in products}
        self._by_panel -= {node.args[0] for node in products if node.detail == "aTb"}
        # Whether dense products take bfloat16. In a small network the rounding would cost more.
        self.uses_bfloat16 = allows_bfloat16 and not (cached or plan.timed)
        self.looks_ahead = not (cached or shards)  # whether products prefetch their left operand
        rounded = [node for node in products if self.uses_bfloat16 and not node.is_sparse_product]
        self._shared = plan.read_later(ignoring=rounded) | weights

        self.buffers = {node: self._whole(node, node.shape) for node in plan.state}
        self._add_copies(products, rounded)
        for node in plan.nodes:
            if node.op == "store_state":
                self.buffers[node] = self.buffers[plan.state[node.detail]]
            elif node.op == "store_carry":
                self.buffers[node] = self.buffers[node.start]
            elif node in plan.stored or node is plan.output:
                self.buffers[node] = self._temporary(node)
        self._overwritten: set[Node] = set()
        for node in products:
            self._overwrite_in_place(node)

    def _add_copies(self, products: list[Node], rounded: list[Node]) -> None:
        self.transposed: dict[Node, Buffer] = {}
        for weights in (node.args[1] for node in products if node.detail == "abT"):
            height = ceil_divide(weights.shape[1], 2 if self.uses_bfloat16 else 1)
            self.transposed[weights] = self._whole(
                ("transposed", weights), (height, weights.shape[0])
            )

        self.paired: dict[Node, Buffer] = {}  # with a row of bfloat16 pairs for each two rows
        for node in rounded:
            if node.detail == "ab":
                weights = node.args[1]
                height, width = weights.shape
                self.paired[weights] = self._whole(
                    ("paired", weights), (ceil_divide(height, 2), width)
                )
            elif not node.by_row:
                for arg in node.args:
                    columns = self.columns(arg.shape[1])
                    self.paired[arg] = Buffer(("paired", arg), columns, ROWS, arg in self._by_panel)

        widest = max((node.args[0].shape[1] for node in rounded if node.by_row), default=1)
        columns = self.columns(ceil_divide(widest, 2))
        self.scratch = Buffer("scratch", columns, self.row_tile, by_panel=False, private=True)

    @cached_property
    def all_buffers(self) -> list[Buffer]:
        copies = [*self.transposed.values(), *self.paired.values(), self.scratch]
        return list(dict.fromkeys([*self.buffers.values(), *copies]))

    def columns(self, width: int) -> Columns:
        vectors = ceil_divide(width, self.lanes)
        panels = ceil_divide(vectors, self._panel_vectors)
        return Columns(width, self.lanes, vectors, ceil_divide(vectors, panels), panels)

    def block_height(self, shape: Shape) -> int:
        return min(shape[0], SMALL_BLOCK if shape[0] <= SMALL_MATRIX_HEIGHT else LARGE_BLOCK)

    def blocks(self, shape: Shape) -> int:
        return ceil_divide(shape[0], self.block_height(shape))

    def tile_costs(self, group: Group, rows: int) -> Any:
        """Estimate each tile's vector operations, for a group that does not tile by row."""
        assert group.shape is not None
        block, columns = self.block_height(group.shape), self.columns(group.shape[1])
        heights = np.diff([*range(0, group.shape[0], block), group.shape[0]])
        widths = np.diff([*range(0, columns.vectors, columns.per_panel), columns.vectors])
        each = sum(len(kernel.nodes) if kernel.is_loop else rows for kernel in group.kernels)
        # A register tile with few vectors waits on latency, and takes as long as a fuller one.
        return each * np.maximum(np.outer(widths, heights), 8).ravel()

    def step_work(self, rows: int) -> int:
        """Estimate the vector operations in a step."""
        fixed, per_row = self._work
        return fixed + per_row * rows

    @cached_property
    def _work(self) -> tuple[int, int]:
        fixed = per_row = 0
        for node in self.plan.nodes:
            if node.op in PRODUCTS:
                depth = node.args[0].shape[1] if node.shape[0] < 0 else node.shape[0]
                depth = SPARSE_DEPTH if node.is_sparse_product else depth
                per_row += depth * self.columns(node.shape[1]).vectors
            elif node.by_row:
                per_row += self.columns(node.extent[1]).vectors
            else:
                fixed += node.extent[0] * self.columns(node.extent[1]).vectors
        return fixed, per_row

    @cached_property
    def rows_per_shard(self) -> float:
        """Return how many rows take as much memory as a shard's sums. Inf rules out sharding."""
        sums = [n for n in self.plan.nodes if n.op == "product" and not n.by_row]
        rows = {arg for node in sums for arg in node.args}
        # One time step is too few rows to sum, and a sparse product's sums are mostly zeros.
        if any(row.shape[0] == STEPS or row.op == "sparse" for row in rows):
            return math.inf
        size = sum(node.shape[0] * self.columns(node.shape[1]).vectors for node in sums)
        return size / sum(self.columns(row.shape[1]).vectors for row in rows) if sums else math.inf

    def _whole(self, key: Hashable, shape: Shape) -> Buffer:
        height = ceil_divide(shape[0], self.lanes) * self.lanes  # whole squares, for transposing
        return Buffer(key, self.columns(shape[1]), height, by_panel=True)

    def _temporary(self, node: Node) -> Buffer:
        columns = self.columns(node.shape[1])
        shared = node in self._shared
        if node.op == "tile_sums":
            tiles = self.blocks(node.shape) * columns.panels
            return Buffer(node, self.columns(self.lanes), tiles, by_panel=True)
        if node.op == "shard_products":
            return self._whole(node, node.shape)._replace(shards=self.shards)
        if node.by_row:
            height = node.shape[0] if shared else self.row_tile
            return Buffer(node, columns, height, node in self._by_panel, private=not shared)
        if shared:
            return self._whole(node, node.shape)
        one_panel = columns._replace(panels=1)
        return Buffer(node, one_panel, self.block_height(node.shape), by_panel=True, private=True)

    def _overwrite_in_place(self, product: Node) -> None:
        """Put a product where its only reader's result will go, to touch less memory."""
        readers = [k for k in self.plan.kernels if any(product in n.args for n in k.nodes)]
        if product.by_row and product not in self.plan.shared and len(readers) == 1:
            results = [
                node
                for node in readers[0].nodes
                if node in self.buffers and node.shape == product.shape
                if node not in self._overwritten and node.op != "store_carry"
            ]
            if results and readers[0].is_loop:
                self.buffers[product] = self.buffers[results[-1]]
                self._overwritten.add(results[-1])
