"""Fused loops: elementwise operations and the reductions that share their loop."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

from ann_accel.backends.cpu import elementary
from ann_accel.backends.cpu.frame import Frame, Tile
from ann_accel.backends.cpu.values import DOUBLE, INT32, Index, Pointer, Value
from ann_accel.plan.graph import COPIES, COUNTERS, MASKS, ROW_REDUCTIONS, STEPS, Node
from ann_accel.plan.schedule import Kernel

# A body of up to this many operations is unrolled, since looping would cost more than the body.
UNROLLED_OPERATIONS = 6


class Reduction(NamedTuple):
    combine: Callable[[Value, Value], Value]
    neutral: float


SUM = Reduction(operator.add, 0.0)
_REDUCTIONS = {
    "row_sum": SUM,
    "tile_sums": SUM,
    "row_max": Reduction(elementary.maximum, -math.inf),
}


class Position(NamedTuple):
    row: Index  # within the tile
    panel: Index
    offset: Index  # within the panel


def across_lanes(vector: Value, reduction: Reduction, width: int) -> Value:
    """Reduce the first `width` lanes into each of them. The others must be neutral."""
    lanes = vector.type.lanes
    for level in range((min(width, lanes) - 1).bit_length()):
        vector = reduction.combine(vector, vector.shuffle([i ^ (1 << level) for i in range(lanes)]))
    return vector


class Loop:
    """Emits one kernel over one tile."""

    def __init__(self, frame: Frame, kernel: Kernel, tile: Tile, n_scalars: int) -> None:
        self._frame, self._emit, self._nodes, self._tile = frame, frame.emit, kernel.nodes, tile
        self._lanes, self._n_scalars = frame.layout.lanes, n_scalars
        self._extent = kernel.nodes[0].extent
        self._columns = frame.layout.columns(self._extent[1])
        self._views = {}
        self._invariants: dict[Node, Value] = {}
        buffers = frame.layout.buffers
        scalars: dict[Node, Value] = {}
        for node in (*self._nodes, *self._inputs()):
            if node.free and node.shape == (1, 1):
                self._invariants[node] = self._spread(self._scalar(node, scalars))
            elif node in buffers:
                follows_tile = node.shape[0] != 1 and node.op != "tile_sums"
                self._views[node] = frame.view(buffers[node], tile.first_row if follows_tile else 0)

    def _inputs(self) -> list[Node]:
        inputs = [arg for node in self._nodes for arg in node.args if arg not in self._nodes]
        for node in inputs:
            if node.free and node.shape != (1, 1):
                inputs += [arg for arg in dict.fromkeys(node.args) if arg not in inputs]
        return inputs

    def _scalar(self, node: Node, known: dict[Node, Value]) -> Value:
        """Compute a function of the step's scalars in double precision, as Python would."""
        if node.op == "scalar":
            row = self._frame.array("scalars", DOUBLE) + self._frame.step * self._n_scalars
            return (row + node.detail).load()
        if node.op == "height":
            rows = self._frame.of_step("totals" if node.detail == STEPS else "counts")
            return rows.convert("sitofp", DOUBLE)
        if not node.args:
            number = 0 if node.detail is None else node.detail
            return self._emit.value(number, INT32 if node.op in COUNTERS else DOUBLE)
        if node not in known:
            args = [self._scalar(arg, known) for arg in node.args]
            known[node] = elementary.OPERATIONS[node.op](*args)
        return known[node]

    def _spread(self, scalar: Value) -> Value:
        if scalar.number is not None:
            element = self._frame.real if scalar.is_float else scalar.type
            return self._emit.value(scalar.number, element.times(self._lanes))
        scalar = scalar.convert("fptrunc", self._frame.real) if scalar.is_float else scalar
        return scalar.splat(self._lanes)

    def emit(self) -> None:
        tile_sums = self._accumulators({"tile_sums"})
        with self._emit.loop(0, self._tile.height) as row:
            row_totals = self._accumulators(ROW_REDUCTIONS)
            for position in self._positions(row):
                self._body(position, tile_sums | row_totals)
            for node, total in row_totals.items():
                reduced = across_lanes(total.load(), _REDUCTIONS[node.op], self._extent[1])
                self._views[node].at(row).store(reduced)
        for node, total in tile_sums.items():
            self._views[node].at(self._tile.number).store(total.load())

    def _accumulators(self, ops: set[str] | frozenset[str]) -> dict[Node, Pointer]:
        emit, vector = self._emit, self._frame.vector
        return {
            node: emit.variable(emit.value(_REDUCTIONS[node.op].neutral, vector))
            for node in self._nodes
            if node.op in ops
        }

    def _positions(self, row: Index) -> Iterator[Position]:
        """Emit the loops over a row's vectors, and yield at each place for the loop body."""
        emit, columns, only = self._emit, self._columns, self._tile.panel
        light = not any(node.op in elementary.COSTLY for node in self._nodes)
        with emit.loop(0, columns.panels if only is None else 1) as number:
            panel = number if only is None else only
            if columns.per_panel == 1 or (light and len(self._nodes) <= UNROLLED_OPERATIONS):
                for offset in range(0, columns.panel_width, self._lanes):
                    yield Position(row, panel, offset)
            else:
                remaining = emit.value(columns.width - panel * columns.panel_width)
                with emit.loop(0, remaining.at_most(columns.panel_width), self._lanes) as offset:
                    yield Position(row, panel, offset)

    def _body(self, at: Position, accumulators: dict[Node, Pointer]) -> None:
        known = dict(self._invariants)
        for node in self._nodes:
            if node.op == "total":
                known[node] = self._total(node.args[0])
            elif node.op == "shard_total":
                known[node] = self._shard_total(node.args[0], at)
            elif node.op == "window":
                known[node] = self._window(node, at)
            elif node.op in _REDUCTIONS:
                reduction, total = _REDUCTIONS[node.op], accumulators[node]
                term = self._without_padding(self._value(node.args[0], at, known), at, reduction)
                total.store(reduction.combine(total.load(), term))
            elif node.op in COPIES:
                known[node] = self._value(node.args[0], at, known)
            else:
                args = [self._value(arg, at, known) for arg in node.args]
                known[node] = elementary.OPERATIONS[node.op](*args)
        for node in self._nodes:  # Last of all, since a result may overwrite an input.
            if node in self._views and node.op not in _REDUCTIONS:
                result = known[node]
                if not result.is_float:
                    result = result.convert("uitofp", self._frame.real)
                self._views[node].at(*at).store(result)

    def _value(self, node: Node, at: Position, known: dict[Node, Value]) -> Value:
        if node in known:
            return known[node]
        if node.op == "iota":
            value = self._column_numbers(at).convert("sitofp", self._frame.real)
        elif node.op == "column_number":
            value = self._column_numbers(at)
        elif node.op == "row_number":
            number = self._emit.value(self._tile.first_row + at.row)
            value = number.convert("trunc", INT32).splat(self._lanes)
        elif node.free:
            args = [self._value(arg, at, known) for arg in node.args]
            value = elementary.OPERATIONS[node.op](*args)
        else:
            view = self._views[node]
            row = 0 if node.shape[0] == 1 else at.row
            if node.shape[1] < self._extent[1]:
                value = view.at(row).load().splat(self._lanes)
            else:
                value = view.at(row, at.panel, at.offset).load(self._lanes)
            value = value.not_equal(0.0) if node.op in MASKS else value
        return known.setdefault(node, value)

    def _window(self, node: Node, at: Position) -> Value:
        """Load the two vectors that the wanted one straddles, or the nearest that exist."""
        (source,), (down, across) = node.args, node.detail
        value, view, row = self._emit.value, self._views[source], at.row
        if not node.by_row and source.shape[0] > 1:
            top = self._tile.first_row
            row = value(top + row + down).at_least(0).at_most(source.shape[0] - 1) - top
        columns, lanes = self._frame.layout.buffers[source].columns, self._lanes
        shift = across % lanes

        def load(distance: int) -> Value:
            column = value(at.panel * self._columns.panel_width + at.offset + distance)
            column = column.at_least(0) if distance < 0 else column
            return view.cell(columns, row, column.at_most((columns.vectors - 1) * lanes)).load(
                lanes
            )

        first = load(across - shift)
        if not shift:
            return first
        return first.shuffle(range(shift, shift + lanes), load(across - shift + lanes))

    def _column_numbers(self, at: Position) -> Value:
        return self._frame.column_numbers(at.panel * self._columns.panel_width + at.offset)

    def _without_padding(self, term: Value, at: Position, reduction: Reduction) -> Value:
        if self._columns.width == self._columns.panels * self._columns.panel_width:
            return term
        return term.where(self._column_numbers(at) < self._columns.width, reduction.neutral)

    def _shard_total(self, partial_sums: Node, at: Position) -> Value:
        layout = self._frame.layout
        first = self._views[partial_sums].at(*at)
        stride = layout.buffers[partial_sums].shard_stride
        terms = [(first + shard * stride).load(self._lanes) for shard in range(layout.shards)]
        return reduce(operator.add, terms)

    def _total(self, partial_sums: Node) -> Value:
        total = self._emit.variable(self._emit.value(0.0, self._frame.vector))
        with self._emit.loop(0, self._frame.layout.buffers[partial_sums].height) as tile:
            total.store(total.load() + self._views[partial_sums].at(tile).load(self._lanes))
        return across_lanes(total.load(), SUM, partial_sums.shape[1])
