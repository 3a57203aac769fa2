"""Cuts a plan into launches: generated kernels, and products that go to cuBLASLt.

A stage is one launch unless it has products that are large enough for the library. The sizes
here come from the hardware's published figures: none has been tuned on a GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ann_accel.backends.compiled import ceil_divide
from ann_accel.plan.graph import Node, Shape
from ann_accel.plan.schedule import Group, Kernel, Plan

THREADS = 256  # in a block
ROW_TILE = 4  # so few that a batch of 200 rows occupies 50 multiprocessors
BLOCK_ROWS, PRODUCT_COLUMNS, LOOP_COLUMNS = 8, 32, 512  # tiles of a weight matrix
# A gradient's taller tiles read its operands fewer times, if enough are left to fill a GPU.
TALL_BLOCK_ROWS, FEWEST_TALL_TILES = (32, 16), 96
# Each block reads all of a product's weights, so past these the library is worth a launch.
LIBRARY_WEIGHTS, LIBRARY_MULTIPLY_ADDS, LIBRARY_DEPTH = 128 << 10, 16 << 20, 2048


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


class Segment(NamedTuple):
    """The part of a group between library calls. A thread block runs it on one tile."""

    shape: Shape | None  # None for the batch's rows
    kernels: tuple[Kernel, ...]

    @property
    def nodes(self) -> list[Node]:
        return [node for kernel in self.kernels for node in kernel.nodes]

    @property
    def tile(self) -> Shape:
        if self.shape is None:
            return ROW_TILE, 0  # A row tile spans each value's whole width.
        height, width = self.shape
        products = [kernel.nodes[0] for kernel in self.kernels if not kernel.is_loop]
        columns = min(PRODUCT_COLUMNS if products else LOOP_COLUMNS, width)
        if products and not any(node.is_sparse_product for node in products):
            for rows in TALL_BLOCK_ROWS:
                if height // rows * ceil_divide(width, columns) >= FEWEST_TALL_TILES:
                    return rows, columns
        return 1 if height == 1 else BLOCK_ROWS, columns

    def tiles(self, max_rows: int) -> int:
        if self.shape is None:
            return ceil_divide(max_rows, ROW_TILE)
        rows, columns = self.tile
        return ceil_divide(self.shape[0], rows) * ceil_divide(self.shape[1], columns)


class LibraryCall(NamedTuple):
    """A product for cuBLASLt, with its epilogue: what the library does before storing it."""

    product: Node
    result: Node  # the product itself, or the last operation of the epilogue
    bias: Node | None = None  # a state vector that is added to every row
    relu: bool = False  # whether negative sums then become zero

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*self.product.args, self.bias) if self.bias else self.product.args


Launch = tuple[Segment, ...] | LibraryCall


def readers_of(plan: Plan) -> dict[Node, list[Node]]:
    """Return the nodes that read each of the plan's values."""
    nodes = plan.nodes
    readers: dict[Node, list[Node]] = {node: [] for node in (*plan.state, *nodes)}
    for node in nodes:
        for arg in node.args:
            if arg in readers:
                readers[arg].append(node)
    return readers


def with_epilogue(product: Node, plan: Plan, readers: dict[Node, list[Node]]) -> LibraryCall:
    """Let the library add a bias, and take a maximum with zero, if that replaces a whole loop."""

    def sole_reader(node: Node, op: str) -> Node | None:
        first, *others = readers[node]
        return first if not others and first.op == op and first.args[0] is node else None

    plain = LibraryCall(product, product)
    total = sole_reader(product, "add") if product.by_row else None
    if not total or total.args[1].op != "state" or total.args[1].shape != (1, product.shape[1]):
        return plain
    relu = sole_reader(total, "maximum")
    if relu and (relu.args[1].op, relu.args[1].detail) != ("constant", 0.0):
        relu = None
    nodes = (total, relu) if relu else (total,)
    if not any(kernel.nodes == nodes for kernel in plan.kernels):
        return plain
    return LibraryCall(product, nodes[-1], total.args[1], bool(relu))


def stage_launches(stage: Sequence[Group], calls: Sequence[LibraryCall]) -> list[Launch]:
    """Return a stage's launches. The groups' last parts, which are the updates, share one."""
    pending = [_parts(group, calls) for group in stage]
    launches: list[Launch] = []
    while last := [parts.pop() for parts in pending if parts]:
        if segments := tuple(part for part in last if isinstance(part, Segment)):
            launches.insert(0, segments)
        launches[:0] = [part for part in last if isinstance(part, LibraryCall)]
    return launches


def _parts(group: Group, calls: Sequence[LibraryCall]) -> list[Segment | LibraryCall]:
    """Cut a group at the products that go to the library."""
    call_of = {call.product: call for call in calls}
    epilogues = {call.result for call in calls}
    parts: list[Segment | LibraryCall] = []
    for kernel in group.kernels:
        if kernel.nodes[0] in call_of:
            parts.append(call_of[kernel.nodes[0]])
        elif kernel.nodes[-1] in epilogues:
            continue
        elif parts and isinstance(parts[-1], Segment):
            parts[-1] = Segment(group.shape, (*parts[-1].kernels, kernel))
        else:
            parts.append(Segment(group.shape, (kernel,)))
    return parts
