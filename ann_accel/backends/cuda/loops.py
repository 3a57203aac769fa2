"""Fused loops in CUDA C: elementwise operations and the reductions that ride along with them."""

import math

from ann_accel.backends.cuda.blocks import Block
from ann_accel.backends.cuda.layout import THREADS
from ann_accel.plan.graph import BITS, COPIES, COUNTERS, MASKS, ROW_REDUCTIONS, Node
from ann_accel.plan.schedule import Kernel

_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/"},
    **{"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="},
    **{"greater": ">", "greater_equal": ">="},
    **{"bits_add": "+", "bits_multiply": "*", "bits_xor": "^", "bits_shift": ">>"},
    "bits_at_least": ">=",
}
OPERATIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"{name}({{0}})" for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh")},
    "to_bits": "(unsigned){0}",
    "negative": "-{0}",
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
    if math.isnan(number):
        return "INFINITE - INFINITE"
    return "-INFINITE" if number < 0 else "INFINITE"


class Loop:
    """Emits one kernel over a block's tile."""

    def __init__(self, block: Block, kernel: Kernel) -> None:
        self._block, self._emit, self._nodes = block, block.emit, kernel.nodes
        self._known: dict[Node, str] = {}
        self._row = block.at(block.row)

    def emit(self) -> None:
        block, emit = self._block, self._emit
        width = self._nodes[0].extent[1]
        self._known |= {n: self._total(n.args[0]) for n in self._nodes if n.op == "total"}
        totals = {
            node: emit.let("real", literal(_REDUCTIONS[node.op][1]))
            for node in self._nodes
            if node.op in _REDUCTIONS
        }
        with block.each_element(width) as column:
            for node in self._nodes:
                if node in totals:
                    term = self._value(node.args[0], column)
                    combined = _REDUCTIONS[node.op][0].format(totals[node], term)
                    emit.line(f"{totals[node]} = {combined};")
                elif node.op != "total":
                    self._known[node] = self._computed(node, column)
            for node in self._nodes:  # Last of all, since a result may overwrite an input.
                if node not in totals:
                    self._store(node, column)
        for node, total in totals.items():
            by_row = node.op in ROW_REDUCTIONS
            threads, used = (block.lanes, width) if by_row else (THREADS, THREADS)
            result = block.reduce(total, _REDUCTIONS[node.op][0], threads, used)
            with emit.when(f"thread % {threads} == 0 && {block.row} < {block.tile.height}"):
                block.store(node, self._row if by_row else block.tile.number, "0", result)

    def _total(self, pieces: Node) -> str:
        block = self._block
        total = self._emit.let("real", 0)
        tiles = next(piece for piece in block.layout.pieces if pieces in piece.nodes).tiles(0)
        with self._emit.loop("thread", tiles, THREADS) as tile:
            self._emit.line(f"{total} += {block.load(pieces, tile, '0')};")
        return block.reduce(total, _SUM[0], THREADS, tiles)

    def _store(self, node: Node, column: str) -> None:
        if node.op == "store_output":
            block = self._block
            row = f"step.position + {block.tile.position} + {block.row}"
            if block.layout.plan.timed:
                row = f"call.places[{row}] + {block.tile.time or 0}"
            place = f"({row}) * {node.shape[1]} + {column}"
            self._emit.line(f"output[{place if node.by_row else 'number'}] = {self._known[node]};")
        else:
            state = self._block.layout.plan.state
            target = state[node.detail] if node.op == "store_state" else node
            self._block.store(target, self._row, column, self._known[node])

    def _computed(self, node: Node, column: str) -> str:
        if node.op in COPIES:
            return self._value(node.args[0], column)
        args = [self._value(arg, column) for arg in node.args]
        return self._let(node, OPERATIONS[node.op].format(*args))

    def _let(self, node: Node, expression: str, kind: str = "real") -> str:
        return self._emit.let(c_kind(node, kind), expression)

    def _value(self, node: Node, column: str) -> str:
        if node in self._known:
            return self._known[node]
        if not node.free:
            height, width = node.shape
            place = ("0" if height == 1 else self._row, "0" if width == 1 else column)
            value = self._let(node, self._block.load(node, *place))
        elif node.shape == (1, 1):
            value = self._let(node, self._scalar(node))
        elif node.args:
            value = self._computed(node, column)
        else:
            value = self._let(node, self._row if node.by_row else column)
        self._known[node] = value
        return value

    def _scalar(self, node: Node) -> str:
        """Compute a function of the step's scalars in double precision, as Python would."""
        if node.op == "scalar":
            expression = f"step.scalars[{node.detail}]"
        elif node.args:
            expression = OPERATIONS[node.op].format(*map(self._scalar, node.args))
        else:
            expression = literal(node.detail or 0.0)
        return self._let(node, expression, "double")
