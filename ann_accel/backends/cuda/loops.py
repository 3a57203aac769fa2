"""Fused loops in CUDA C: elementwise operations and the reductions that share their loop.

A thread loads a pack of every input, computes on the packs, and only then stores. All its loads
are therefore in flight together, and a result may overwrite an input.
"""

import math

from ann_accel.backends.compiled import ceil_divide
from ann_accel.backends.cuda.blocks import ThreadBlock
from ann_accel.backends.cuda.launches import THREADS
from ann_accel.backends.cuda.layout import ROW_ALIGNMENT, Buffer, storage_of
from ann_accel.backends.cuda.scalars import StepTable
from ann_accel.plan.graph import BITS, COPIES, COUNTERS, MASKS, ROW_REDUCTIONS, UNARY, Node

FEWEST_PACKED_COLUMNS = 32  # A narrower loop is done sooner with a thread for each element.

_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/"},
    **{"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="},
    **{"greater": ">", "greater_equal": ">="},
    **{"bits_add": "+", "bits_multiply": "*", "bits_xor": "^", "bits_shift": ">>"},
    **{"bits_at_least": ">=", "logical_and": "&&", "logical_or": "||", "logical_xor": "!="},
}
OPERATIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"{name}({{0}})" for name in UNARY},  # Most have the same name in C.
    "pow": "pow({0}, {1})",
    "to_bits": "(unsigned){0}",
    "negative": "-{0}",
    "positive": "{0}",
    "logical_not": "!{0}",
    "abs": "fabs({0})",
    "where": "{0} ? {1} : {2}",
    # fmax and fmin would drop a NaN, and so hide divergence.
    "maximum": "{0} < {1} || {1} != {1} ? {1} : {0}",
    "minimum": "{0} > {1} || {1} != {1} ? {1} : {0}",
}
_SUM = (OPERATIONS["add"], 0.0)
_REDUCTIONS = {"row_sum": _SUM, "tile_sums": _SUM, "row_max": (OPERATIONS["maximum"], -math.inf)}


def c_kind(node: Node, real: str = "real") -> str:
    if node.op in MASKS:
        return "bool"
    return "unsigned" if node.op in BITS | COUNTERS else real


def literal(number: float) -> str:
    if math.isfinite(number):
        return repr(number)
    bits = "0x7fc00000" if math.isnan(number) else "0x7f800000"
    return f"{'-' * (number < 0)}__uint_as_float({bits})"


def _clamped(index: str, last: int) -> str:
    return f"((int)({index}) < 0 ? 0 : lesser({index}, {last}))"


class Loop:
    """Emits one kernel of elementwise operations over a block's tile."""

    def __init__(self, block: ThreadBlock, table: StepTable) -> None:
        self._block, self._emit, self._table = block, block.emit, table
        self._nodes = block.kernel.nodes
        self._width = self._nodes[0].extent[1]
        self._row = block.at(block.row)
        self._inputs = [n for n in block.layout.inputs(block.kernel) if n.op != "tile_sums"]
        self._windows = [node for node in self._nodes if node.op == "window"]
        self._size = self._pack_size()
        self._known: dict[Node, str] = {}

    def _pack_size(self) -> int:
        block, layout = self._block, self._block.layout
        if min(block.tile.most_columns or self._width, self._width) < FEWEST_PACKED_COLUMNS:
            return 1
        places = [layout.source(node, block.kernel) for node in self._inputs]
        places += [place for node in self._nodes for place in layout.destinations(node)]
        has_bfloat16 = any(isinstance(place, Buffer) and place.is_bfloat16 for place in places)
        size = ROW_ALIGNMENT if has_bfloat16 and self._nodes[0].by_row else layout.vector
        # The rows of the output have no padding.
        return math.gcd(size, self._width) if layout.plan.output in self._nodes else size

    def emit(self) -> None:
        block, emit, size = self._block, self._emit, self._size
        self._known |= {n: self._total(n.args[0]) for n in self._nodes if n.op == "total"}
        totals = {
            node: emit.let("real", literal(_REDUCTIONS[node.op][1]))
            for node in self._nodes
            if node.op in _REDUCTIONS
        }
        stored = [
            node
            for node in self._nodes
            if node not in totals and (node.op == "store_output" or block.layout.destinations(node))
        ]
        with block.each_pack(self._width, size) as first:
            sliced = {node.args[0] for node in self._windows}
            loaded = {node: self._load(node, first) for node in self._inputs if node not in sliced}
            loaded |= {node: self._load_window(node, first) for node in self._windows}
            results = {node: emit.packs(size) for node in stored}
            with emit.unrolled(size) as i:
                column = emit.let("int", f"{first} + {i}")
                for node, pack in loaded.items():
                    self._known[node] = self._let(
                        node, f"{pack}.at[{i if node.shape[1] > 1 else 0}]"
                    )
                self._compute(column, totals)
                for node, pack in results.items():
                    emit.line(f"{pack}.at[{i}] = {self._known[node]};")
            for node, pack in results.items():
                self._store(node, first, pack)
        for node, total in totals.items():
            self._finish(node, total)

    def _load(self, node: Node, column: str) -> str:
        height, width = node.shape
        size, column = (1, "0") if width == 1 else (self._size, column)
        row = "0" if height == 1 else self._row
        return self._emit.let(f"const Pack<{size}>", self._block.load(node, row, column, size))

    def _load_window(self, node: Node, column: str) -> str:
        """Load the widest parts that stay aligned. Outside the argument, load the nearest."""
        emit, (source,), (down, across) = self._emit, node.args, node.detail
        height, width = source.shape
        row = self._row if node.by_row else _clamped(f"{self._row} + {down}", height - 1)
        size, pack = math.gcd(self._size, across), emit.packs(self._size)
        with emit.unrolled(self._size // size) as i:
            first = _clamped(f"{column} + {across} + {i} * {size}", (width - 1) // size * size)
            part = emit.let(f"const Pack<{size}>", self._block.load(source, row, first, size))
            with emit.unrolled(size) as j:
                emit.line(f"{pack}.at[{i} * {size} + {j}] = {part}.at[{j}];")
        return pack

    def _compute(self, column: str, totals: dict[Node, str]) -> None:
        for node in self._nodes:
            if node in totals:
                term = self._value(node.args[0], column)
                combined = _REDUCTIONS[node.op][0].format(totals[node], term)
                unless_padding = f"if ({column} < {self._width}) " * (self._width % self._size > 0)
                self._emit.line(f"{unless_padding}{totals[node]} = {combined};")
            elif node.op not in ("total", "window"):
                self._known[node] = self._computed(node, column)

    def _finish(self, node: Node, total: str) -> None:
        """Combine the threads' shares of a reduction, and store it."""
        block, by_row = self._block, node.op in ROW_REDUCTIONS
        threads = block.lanes if by_row else THREADS
        packs = ceil_divide(block.tile.most_columns or self._width, self._size)
        block.reduce(
            total, _REDUCTIONS[node.op][0], threads, packs if threads == block.lanes else threads
        )
        with self._emit.when(f"thread % {threads} == 0 && {block.row} < {block.tile.height}"):
            block.store_element(node, self._row if by_row else block.tile.number, "0", total)

    def _total(self, partial_sums: Node) -> str:
        block = self._block
        total = self._emit.let("real", 0)
        tiles, _ = block.layout.stored_shape(partial_sums)
        in_flight = 4 if tiles > 4 * THREADS else 1
        with self._emit.loop("thread", tiles, THREADS, in_flight, tiles <= THREADS) as tile:
            self._emit.line(f"{total} += {block.element(partial_sums, tile, '0')};")
        block.reduce(total, _SUM[0], THREADS, tiles)
        return total

    def _store(self, node: Node, column: str, pack: str) -> None:
        block = self._block
        if node.op != "store_output":
            block.store(node, self._row, column, pack)
            return
        row = f"step.position + {block.tile.position} + {block.row}"
        if block.layout.plan.timed:
            row = f"places[{row}] + {block.tile.time or 0}"
        place = f"({row}) * {node.shape[1]} + {column}" if node.by_row else "number"
        self._emit.line(f"store(output + {place}, {pack});")

    def _computed(self, node: Node, column: str) -> str:
        if node.op in COPIES:
            return self._value(node.args[0], column)
        args = [self._value(arg, column) for arg in node.args]
        return self._let(node, OPERATIONS[node.op].format(*args))

    def _let(self, node: Node, expression: str) -> str:
        return self._emit.let(c_kind(node), expression)

    def _value(self, node: Node, column: str) -> str:
        if node in self._known or not node.free:
            return self._known.get(node) or self._known[storage_of(node)]
        if node in self._table.fields:
            value = self._let(node, f"step.{self._table.fields[node]}")
        elif node.args:
            value = self._computed(node, column)
        elif node.op in ("constant", "bits_constant"):
            value = self._let(node, literal(node.detail))
        elif node.op == "row_number":
            value = self._let(node, self._row)
        else:  # a counter of columns
            value = self._let(node, column if node.shape[1] > 1 else "0")
        self._known[node] = value
        return value
