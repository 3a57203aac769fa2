"""Symbolic arrays, and an array-API namespace that records what is done with them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ann_accel.plan.graph import (
    BITS,
    COUNTERS,
    ELEMENTWISE,
    MASKS,
    OPERATIONS,
    ROWS,
    STEPS,
    Node,
    Scan,
    Shape,
    UnsupportedError,
)

_UINT32 = np.dtype(np.uint32)
_ON_BITS = {
    "add": "bits_add",
    "multiply": "bits_multiply",
    "bitwise_xor": "bits_xor",
    "bitwise_right_shift": "bits_shift",
    "greater_equal": "bits_at_least",
}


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
        self.dtype = np.dtype(bool) if node.op in MASKS else xp.dtype
        if node.op in BITS or node.op in COUNTERS:
            self.dtype = _UINT32

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __xor__, __rshift__ = _operator("bitwise_xor"), _operator("bitwise_right_shift")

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

    finfo, uint32 = np.finfo, _UINT32

    def __init__(self, dtype: np.dtype[Any], sharded: bool) -> None:
        self.dtype, self._sharded = dtype, sharded
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._scans = 0
        self.carry_stores: list[Node] = []

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if name not in ELEMENTWISE:
            raise UnsupportedError(f"xp.{name}")
        return partial(self.elementwise, name)

    def record(self, op: str, args: Sequence[Node], shape: Shape, detail: Any = None) -> Node:
        leaf = op in ("scalar", "constant", "iota", "sparse") or op in COUNTERS
        free = leaf or (op in OPERATIONS and all(arg.free for arg in args))
        key = (op, tuple(args), shape, detail)
        return self._nodes.setdefault(key, Node(*key, free=free))

    def inputs(self, op: str, shapes: Sequence[tuple[int, ...]]) -> list[Symbol]:
        symbols = []
        for i, shape in enumerate(shapes):
            height, width = (1, 1, *shape)[-2:]
            symbols.append(Symbol(self, self.record(op, (), (height, width), i), len(shape)))
        return symbols

    def node(self, value: Symbol | float, bits: bool = False) -> Node:
        if not isinstance(value, Symbol):
            if bits:
                return self.record("bits_constant", (), (1, 1), int(value))
            return self.record("constant", (), (1, 1), float(value))
        if value.node.op == "sparse":
            raise UnsupportedError("Sparse data outside a matrix product")
        if value.transposed:
            raise UnsupportedError("A transpose outside a matrix product")
        return value.node

    def elementwise(self, op: str, *values: Symbol | float) -> Symbol:
        integers = [value.dtype == _UINT32 for value in values if isinstance(value, Symbol)]
        bits = any(integers)
        if bits:
            if not (op in _ON_BITS and all(integers)):
                raise UnsupportedError(f"{op} on these uint32 values")
            op = _ON_BITS[op]
        if op not in OPERATIONS:
            raise UnsupportedError(f"{op} on floats")
        args = [self.node(value, bits) for value in values]
        heights, widths = ({arg.shape[axis] for arg in args} - {1} for axis in (0, 1))
        if len(heights) > 1 or len(widths) > 1:
            raise ValueError(f"Shapes {[arg.shape for arg in args]} do not broadcast in {op}.")
        node = self.record(op, args, (min(heights, default=1), min(widths, default=1)))
        return Symbol(self, node, max(getattr(value, "ndim", 0) for value in values))

    def astype(self, x: Symbol, dtype: np.dtype[Any]) -> Symbol:
        if dtype != self.dtype or x.dtype == _UINT32:
            raise UnsupportedError(f"A cast from {x.dtype} to {dtype}")
        return x if x.dtype == dtype else self.where(x, 1.0, 0.0)

    def arange(self, stop: int, *, dtype: np.dtype[Any], device: None = None) -> Symbol:
        if stop < 0 and dtype == _UINT32:  # a batch's height; only `reshape` takes the result
            return Symbol(self, self.record("row_number", (), (stop, 1)), 1, transposed=True)
        if stop < 0 or dtype not in (self.dtype, _UINT32):
            raise UnsupportedError(f"This range of {dtype}")
        op = "column_number" if dtype == _UINT32 else "iota"
        return Symbol(self, self.record(op, (), (1, stop)), 1)

    def reshape(self, x: Symbol, shape: Shape) -> Symbol:
        if (x.node.op, shape) != ("row_number", (-1, 1)):
            raise UnsupportedError(f"A reshape to {shape}")
        return Symbol(self, x.node, 2)

    def full(
        self, shape: tuple[int], value: Symbol, *, dtype: np.dtype[Any], device: None = None
    ) -> Symbol:
        if not (shape == (1,) and dtype == _UINT32 and self.node(value).free):
            raise UnsupportedError("xp.full, other than of one uint32 from the scalars")
        return Symbol(self, self.record("to_bits", (self.node(value),), (1, 1)), 1)

    def scan(
        self,
        step: Callable[..., Any],
        start: Sequence[Symbol | int],
        inputs: Sequence[Sequence[Symbol]],
        reverse: bool = False,
    ) -> tuple[list[Symbol], Any]:
        """Record one time step, whose values stand for those of all steps."""
        scan = Scan(self._scans, reverse)
        self._scans += 1
        carries = []
        for i, value in enumerate(start):
            first, width = (0.0, value) if isinstance(value, int) else (value, value.shape[1])
            home = self.record("start", (self.node(first),), (ROWS, width), (scan, i))
            carries.append(self.record("carry", (home,), (STEPS, width), (scan, i)))
        following, outputs = step([Symbol(self, node, 2) for node in carries], *inputs)
        stores = [
            self.record("store_carry", (self.node(new), old), old.shape)
            for new, old in zip(following, carries, strict=True)
        ]
        self.carry_stores += stores
        finals = [self.record("final", (store,), store.start.shape) for store in stores]
        return [Symbol(self, node, 2) for node in finals], outputs

    def matmul(self, a: Symbol, b: Symbol) -> Symbol:
        if a.shape[1] != b.shape[0]:
            raise ValueError(f"Shapes {a.shape} and {b.shape} cannot be multiplied.")
        form = ("aT" if a.transposed else "a") + ("bT" if b.transposed else "b")
        fits = b.node.by_row if a.transposed else b.node.op == "state"
        if not (a.node.by_row and fits):
            raise UnsupportedError("A product other than rows by state, or rows.T by rows")
        return Symbol(self, self._product((a.node, b.node), (a.shape[0], b.shape[1]), form), 2)

    def _product(self, args: Sequence[Node], shape: Shape, form: str) -> Node:
        if self._sharded and shape[0] > 0:
            pieces = self.record("shard_products", args, shape, form)
            return self.record("shard_total", (pieces,), shape)
        return self.record("product", args, shape, form)

    def sum(self, x: Symbol, *, axis: int | None = None, keepdims: bool = False) -> Symbol:
        node = self.node(x)
        if axis is None:
            node = self.sum(x, axis=0).node if node.by_row else node
            pieces = self.record("tile_sums", (node,), node.shape)
            return Symbol(self, self.record("total", (pieces,), (1, 1)), x.ndim if keepdims else 0)
        if axis == 0 and node.by_row:
            return Symbol(self, self._product((node,), (1, x.shape[1]), "1b"), 2 if keepdims else 1)
        return self._reduce_rows("row_sum", x, axis, keepdims)

    def max(self, x: Symbol, *, axis: int | None = None, keepdims: bool = False) -> Symbol:
        return self._reduce_rows("row_max", x, axis, keepdims)

    def argmax(self, x: Symbol, *, axis: int | None = None, keepdims: bool = False) -> Symbol:
        """Return the first largest column's number, as a float."""
        smaller = x < self.max(x, axis=axis, keepdims=keepdims)
        columns = self.where(smaller, x.shape[1], self.arange(x.shape[1], dtype=self.dtype))
        return -self.max(-columns, axis=axis, keepdims=keepdims)

    def updates(self, state: Sequence[Symbol], new_state: Sequence[Symbol]) -> list[Node]:
        """Return the stores that overwrite the state, and those of every scan."""
        stores = []
        for i, (old, new) in enumerate(zip(state, new_state, strict=True)):
            if new.shape != old.shape:
                raise ValueError(f"State {i} has shape {old.shape}, but becomes {new.shape}.")
            if new is not old:
                stores.append(self.record("store_state", (self.node(new),), old.node.shape, i))
        return stores + self.carry_stores

    def _reduce_rows(self, op: str, x: Symbol, axis: int | None, keepdims: bool) -> Symbol:
        if not (self.node(x).by_row and axis in (1, -1) and keepdims):
            raise UnsupportedError(f"A reduction with {axis=} and {keepdims=} of shape {x.shape}")
        return Symbol(self, self.record(op, (x.node,), (x.shape[0], 1)), 2)


def trace(
    function: Callable[..., tuple[Sequence[Symbol], Symbol]],
    dtype: np.dtype[Any],
    state_shapes: Sequence[tuple[int, ...]],
    data_shapes: Sequence[Shape],
    n_scalars: int,
    sharded: bool = False,
    sparse: bool = False,
) -> tuple[list[Node], list[Node]]:
    """Record `function(xp, state, data, scalars)`. Return its state's nodes and its stores.

    If `sharded`, sums over the batch are taken shard by shard where the rows are, so that workers
    exchange partial sums instead of rows. If `sparse`, the first data array is.
    """
    xp = Recorder(dtype, sharded)
    state, data = xp.inputs("state", state_shapes), xp.inputs("data", data_shapes)
    if sparse:
        data[:1] = xp.inputs("sparse", data_shapes[:1])
    new_state, output = function(xp, state, data, xp.inputs("scalar", [()] * n_scalars))
    if not (output.node.by_row or output.ndim == 0):
        raise UnsupportedError(f"An output of shape {output.shape}")
    stores = [xp.record("store_output", (xp.node(output),), output.node.shape)]
    return [symbol.node for symbol in state], stores + xp.updates(state, new_state)
