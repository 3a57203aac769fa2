"""Symbolic arrays, and an array-API namespace that records what is done with them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ann_accel.plan.graph import COMPARISONS, ELEMENTWISE, ROWS, Node, Shape, UnsupportedError


def _operator(op: str, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return self.xp.elementwise(op, *((other, self) if reflected else (self, other)))

    return method


class Symbol:
    """Stands for an array, or for a per-step scalar."""

    device = None

    def __init__(self, xp: "Recorder", node: Node, ndim: int, transposed: bool = False) -> None:
        self.xp, self.node, self.ndim, self.transposed = xp, node, ndim, transposed
        self.shape = node.shape[::-1] if transposed else node.shape[2 - ndim :]
        self.dtype = np.dtype(bool) if node.op in COMPARISONS else xp.dtype

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> "Symbol":
        return self.xp.elementwise("negative", self)

    def __pow__(self, power: Any) -> "Symbol":
        if not isinstance(power, int) or power < 1:
            raise UnsupportedError("A power other than a positive integer")
        return self if power == 1 else self * self ** (power - 1)

    def __matmul__(self, other: "Symbol") -> "Symbol":
        return self.xp.matmul(self, other)

    def __bool__(self) -> bool:
        raise UnsupportedError("Branching on a value")

    @property
    def T(self) -> "Symbol":
        return Symbol(self.xp, self.node, self.ndim, not self.transposed)

    mT = T


class Recorder:
    """The namespace of symbols. An operation that is repeated is recorded once."""

    finfo = np.finfo

    def __init__(self, dtype: np.dtype[Any], sharded: bool) -> None:
        self.dtype, self._sharded = dtype, sharded
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if name not in ELEMENTWISE:
            raise UnsupportedError(f"xp.{name}")
        return partial(self.elementwise, name)

    def record(self, op: str, args: Sequence[Node], shape: Shape, detail: Any = None) -> Node:
        leaf = op in ("scalar", "constant", "iota")
        free = leaf or (op in ELEMENTWISE and all(arg.free for arg in args))
        key = (op, tuple(args), shape, detail)
        return self._nodes.setdefault(key, Node(*key, free=free))

    def node(self, value: Symbol | float) -> Node:
        if not isinstance(value, Symbol):
            return self.record("constant", (), (1, 1), float(value))
        if value.transposed:
            raise UnsupportedError("A transpose outside a matrix product")
        return value.node

    def elementwise(self, op: str, *values: Symbol | float) -> Symbol:
        args = [self.node(value) for value in values]
        heights, widths = ({arg.shape[axis] for arg in args} - {1} for axis in (0, 1))
        if len(heights) > 1 or len(widths) > 1:
            raise ValueError(f"Shapes {[arg.shape for arg in args]} do not broadcast in {op}.")
        node = self.record(op, args, (min(heights, default=1), min(widths, default=1)))
        return Symbol(self, node, max(getattr(value, "ndim", 0) for value in values))

    def astype(self, x: Symbol, dtype: np.dtype[Any]) -> Symbol:
        if dtype != self.dtype:
            raise UnsupportedError(f"A cast to {dtype}")
        return x if x.dtype == dtype else self.where(x, 1.0, 0.0)

    def arange(self, stop: int, *, dtype: np.dtype[Any], device: None = None) -> Symbol:
        return self.astype(Symbol(self, self.record("iota", (), (1, stop)), 1), dtype)

    def matmul(self, a: Symbol, b: Symbol) -> Symbol:
        if a.shape[1] != b.shape[0]:
            raise ValueError(f"Shapes {a.shape} and {b.shape} cannot be multiplied.")
        form = "a" + "T" * a.transposed + "b" + "T" * b.transposed
        fits = b.node.by_row if a.transposed else b.node.op == "state"
        if not (a.node.by_row and fits):
            raise UnsupportedError("A product other than rows by state, or rows.T by rows")
        return Symbol(self, self._product((a.node, b.node), (a.shape[0], b.shape[1]), form), 2)

    def _product(self, args: Sequence[Node], shape: Shape, form: str) -> Node:
        if self._sharded and shape[0] != ROWS:
            pieces = self.record("shard_products", args, shape, form)
            return self.record("shard_total", (pieces,), shape)
        return self.record("product", args, shape, form)

    def sum(self, x: Symbol, *, axis: int | None = None, keepdims: bool = False) -> Symbol:
        node = self.node(x)
        if axis is None:
            node = self.sum(x, axis=0).node if node.by_row else node
            pieces = self.record("tile_sums", (node,), node.shape)
            return Symbol(self, self.record("total", (pieces,), (1, 1)), x.ndim * keepdims)
        if axis == 0 and node.by_row:
            return Symbol(self, self._product((node,), (1, x.shape[1]), "1b"), 1 + keepdims)
        return self._reduce_rows("row_sum", x, axis, keepdims)

    def max(self, x: Symbol, *, axis: int | None = None, keepdims: bool = False) -> Symbol:
        return self._reduce_rows("row_max", x, axis, keepdims)

    def argmax(self, x: Symbol, *, axis: int | None = None, keepdims: bool = False) -> Symbol:
        """Return the first largest column's number, as a float."""
        smaller = x < self.max(x, axis=axis, keepdims=keepdims)
        columns = self.where(smaller, x.shape[1], self.arange(x.shape[1], dtype=self.dtype))
        return -self.max(-columns, axis=axis, keepdims=keepdims)

    def _reduce_rows(self, op: str, x: Symbol, axis: int | None, keepdims: bool) -> Symbol:
        if not (self.node(x).by_row and axis in (1, -1) and keepdims):
            raise UnsupportedError(f"A reduction with {axis=} and {keepdims=} of shape {x.shape}")
        return Symbol(self, self.record(op, (x.node,), (ROWS, 1)), 2)


def trace(
    function: Callable[..., tuple[Sequence[Symbol], Symbol]],
    dtype: np.dtype[Any],
    state_shapes: Sequence[tuple[int, ...]],
    data_widths: Sequence[int],
    n_scalars: int,
    sharded: bool = False,
) -> tuple[list[Node], list[Node]]:
    """Record `function(xp, state, data, scalars)`. Return its state's nodes and its stores.

    If `sharded`, sums over the batch are taken shard by shard where the rows are, so that workers
    exchange partial sums instead of rows.
    """
    xp = Recorder(dtype, sharded)

    def symbols(op: str, shapes: Sequence[tuple[int, ...]]) -> list[Symbol]:
        return [
            Symbol(xp, xp.record(op, (), ((1, 1, *shape)[-2], (1, *shape)[-1]), i), len(shape))
            for i, shape in enumerate(shapes)
        ]

    state = symbols("state", state_shapes)
    data = symbols("data", [(ROWS, width) for width in data_widths])
    new_state, output = function(xp, state, data, symbols("scalar", [()] * n_scalars))
    if not (output.node.by_row or output.ndim == 0):
        raise UnsupportedError(f"An output of shape {output.shape}")
    stores = [xp.record("store_output", (xp.node(output),), output.node.shape)]
    for i, (old, new) in enumerate(zip(state, new_state, strict=True)):
        if new.shape != old.shape:
            raise ValueError(f"State {i} has shape {old.shape}, but becomes {new.shape}.")
        if new is not old:
            stores.append(xp.record("store_state", (xp.node(new),), old.node.shape, i))
    return [symbol.node for symbol in state], stores
