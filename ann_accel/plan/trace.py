"""Tracing: an array-API namespace that records a function's operations as a graph."""

import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ann_accel.plan.functions import FUNCTIONS, Axis
from ann_accel.plan.graph import (
    COMPARISONS,
    COUNTERS,
    ELEMENTWISE,
    LOGICAL,
    OPERATIONS,
    ROWS,
    STEPS,
    UNARY,
    Node,
    Scan,
    Shape,
    UnsupportedError,
)
from ann_accel.plan.tracer import BOOL, UINT32, Tracer

Operand = Tracer | float

_FREE_LEAVES = COUNTERS | {"scalar", "height", "constant", "iota", "sparse"}
# What an operation means when all of its operands are uint32, or when all are masks.
_ON_BITS = {
    **{"add": "bits_add", "multiply": "bits_multiply", "greater_equal": "bits_at_least"},
    **{"bitwise_xor": "bits_xor", "bitwise_right_shift": "bits_shift"},
}
_ON_MASKS = {
    **dict.fromkeys(("bitwise_and", "multiply", "minimum"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), "logical_or"),
    **{"bitwise_xor": "logical_xor", "bitwise_invert": "logical_not"},
    **{op: op for op in (*COMPARISONS, "divide")},
}
_ELEMENTWISE_NAMES = ELEMENTWISE | _ON_BITS.keys() | _ON_MASKS.keys()
_CONSTANTS = {
    **{name: np.dtype(name) for name in ("bool", "uint32", "float32", "float64")},
    **{name: getattr(np, name) for name in ("e", "inf", "nan", "newaxis", "pi", "finfo")},
}


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (shape[0], size) if axis else (size, shape[1])


def _are_transposed(arrays: Sequence[Tracer]) -> bool:
    """Return whether the arrays are transposed views. No kernel can combine the two kinds."""
    kinds = {x.transposed for x in arrays if x.node.shape != (1, 1)}
    if len(kinds) > 1:
        raise UnsupportedError(
            "Combining columns with a transpose, or with a vector that has an entry for each row "
            "(give that one keepdims=True or [:, None])"
        )
    return any(kinds)


class TracingNamespace:
    """The `xp` of a function that is being traced. A repeated operation is recorded once.

    Its methods are the functions that record nodes, and `functions.FUNCTIONS` has those that are
    composed of them. The other parameters are those of `trace`.
    """

    def __init__(self, dtype: np.dtype[Any], sharded: bool) -> None:
        self.dtype, self._sharded = dtype, sharded
        self._nodes: dict[tuple[object, ...], Node] = {}
        self._scans, self._is_scanning = 0, False
        self._carry_stores: list[Node] = []
        self.heights = {
            size: Tracer(self, self.record("height", (), (1, 1), size), 0) for size in (ROWS, STEPS)
        }

    def __getattr__(self, name: str) -> Any:
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name not in FUNCTIONS and name not in _ELEMENTWISE_NAMES:
            raise UnsupportedError(f"xp.{name}")

        def function(*args: Any, **options: Any) -> Tracer:
            try:
                if name in FUNCTIONS:
                    return FUNCTIONS[name](self, *args, **options)
                return self.elementwise(name, *args, **options)
            except UnsupportedError as error:
                raise UnsupportedError(error.args[0], f"xp.{name}") from None
            except TypeError as error:
                raise UnsupportedError(f"This call ({error})", f"xp.{name}") from error

        return function

    def record(self, op: str, args: Sequence[Node], shape: Shape, detail: object = None) -> Node:
        free = op in _FREE_LEAVES or (op in OPERATIONS and all(arg.free for arg in args))
        key = (op, *args, shape, repr(detail))  # The text tells 0.0 from -0.0.
        return self._nodes.setdefault(key, Node(op, tuple(args), shape, detail, free))

    def inputs(self, op: str, shapes: Sequence[tuple[int, ...]]) -> list[Tracer]:
        tracers = []
        for i, shape in enumerate(shapes):
            height, width = (1,) * (2 - len(shape)) + shape
            tracers.append(Tracer(self, self.record(op, (), (height, width), i), len(shape)))
        return tracers

    def _check_outside_scan(self, what: str) -> None:
        """Eager execution gives a scan's step the rows of one time, but tracing gives it all."""
        if self._is_scanning:
            raise UnsupportedError(f"{what} within xp.scan")

    def asarray(self, value: Any, dtype: DTypeLike | None = None, *, device: None = None) -> Tracer:
        if isinstance(value, np.ndarray | np.generic) and not value.ndim:
            value = value.item()
        if isinstance(value, Real):
            limits = np.finfo(self.dtype)  # Compiled code would read a subnormal number as zero.
            if float(limits.smallest_subnormal) / 2 < abs(float(value)) < float(limits.tiny):
                raise UnsupportedError(f"The constant {value}, which is subnormal in {self.dtype},")
            constant = Tracer(self, self.record("constant", (), (1, 1), float(value)), 0)
            value = constant != 0.0 if isinstance(value, bool) else constant
        elif not isinstance(value, Tracer):
            raise UnsupportedError(f"A constant of type {type(value).__name__}")
        elif value.node.op == "sparse":
            raise UnsupportedError("Sparse data outside a matrix product")
        elif value.node.op == "height":
            self._check_outside_scan("Arithmetic on the number of rows")
        return value if dtype is None else self.astype(value, dtype)

    def astype(self, x: Operand, dtype: DTypeLike, *, copy: object = True) -> Tracer:
        x, dtype = self.asarray(x), np.dtype(dtype)
        if x.dtype == dtype:
            return x
        if x.dtype == UINT32 or dtype not in (BOOL, self.dtype):
            raise UnsupportedError(f"A cast from {x.dtype} to {dtype}, by xp.astype or dtype=,")
        return x != 0.0 if dtype == BOOL else self.where(x, 1.0, 0.0)

    def as_floats(self, x: Operand) -> Tracer:
        return self.astype(x, self.dtype)

    def _in_memory(self, x: Tracer) -> Node:
        """Return a node that has a buffer, as the operands of products and windows need."""
        node = self.as_floats(x).node
        return self.record("copy", (node,), node.shape) if node.free else node

    def elementwise(self, op: str, *values: Any) -> Tracer:
        """Record an operation, with NumPy's rules for mixing numbers, masks and floats."""
        arity = 1 if op in UNARY or op == "bitwise_invert" else 3 if op == "where" else 2
        if len(values) != arity:
            raise UnsupportedError(f"A call with {len(values)} arguments")
        operands = [self.asarray(value) for value in values]
        dtypes = {x.dtype for x in operands}
        if UINT32 in dtypes:
            if op not in _ON_BITS:
                raise UnsupportedError("A uint32 operand")
            return self._broadcast(_ON_BITS[op], [*map(self._as_bits, values)])
        if op == "where":
            mask, a, b = operands
            result = self._broadcast(op, [self.astype(mask, BOOL), *map(self.as_floats, (a, b))])
            return result != 0.0 if a.dtype == b.dtype == BOOL else result
        if dtypes == {BOOL} and op not in LOGICAL:
            # Comparisons of the scalars give Python's bools, whose + and ~ differ from NumPy's.
            are_plain = all(x.node.free and not x.ndim for x in operands)
            if op not in _ON_MASKS or (are_plain and op in ("add", "bitwise_invert")):
                raise UnsupportedError("Arithmetic on masks alone")
            op = _ON_MASKS[op]
        if op not in ELEMENTWISE:
            raise UnsupportedError("A floating-point operand")
        dtype = BOOL if op in LOGICAL else self.dtype
        return self._broadcast(op, [self.astype(x, dtype) for x in operands])

    def _as_bits(self, value: Any) -> Tracer:
        if isinstance(value, Integral):
            return Tracer(self, self.record("bits_constant", (), (1, 1), int(value)), 0)
        return self.astype(value, UINT32)

    def _broadcast(self, op: str, operands: Sequence[Tracer], *also: Tracer) -> Tracer:
        """Record an operation whose shape is that of its operands, and `also` of these arrays."""
        arrays = [*operands, *also]
        transposed = _are_transposed(arrays)
        heights, widths = ({x.node.shape[axis] for x in arrays} - {1} for axis in (0, 1))
        if len(heights) > 1 or len(widths) > 1:
            raise UnsupportedError(f"Broadcasting {' with '.join(map(repr, arrays))}")
        shape = min(heights, default=1), min(widths, default=1)
        node = self.record(op, [x.node for x in operands], shape)
        return Tracer(self, node, max(x.ndim for x in arrays), transposed)

    def size_of(self, entry: Any) -> int:
        """Return the size that an entry of a shape stands for, which may be ROWS or STEPS."""
        if isinstance(entry, Tracer) and entry.node.op == "height":
            return entry.node.detail
        if operator.index(entry) < 1:
            raise UnsupportedError(f"An axis of size {entry}")
        return operator.index(entry)

    def arange(self, stop: Any, *, dtype: DTypeLike | None = None, device: None = None) -> Tracer:
        size = self.size_of(stop)
        if size > 0:
            op = "column_number" if dtype == UINT32 else "iota"
            return self.asarray(Tracer(self, self.record(op, (), (1, size)), 1), dtype)
        self._check_outside_scan("xp.arange over the rows")
        if dtype != UINT32:
            raise UnsupportedError("xp.arange over the rows, other than in uint32,")
        return Tracer(self, self.record("row_number", (), (size, 1)), 1, transposed=True)

    def full(
        self, shape: Any, fill_value: Operand, dtype: DTypeLike | None = None, device: None = None
    ) -> Tracer:
        sizes = [*map(self.size_of, shape if isinstance(shape, Sequence) else [shape])]
        value = self.asarray(fill_value)
        if dtype == UINT32 and sizes == [1] and value.node.free and not value.ndim:
            return Tracer(self, self.record("to_bits", (self.as_floats(value).node,), (1, 1)), 1)
        height, width = (1, 1, *sizes)[-2:]
        if len(sizes) > 2 or max(height, width) < 0:
            raise UnsupportedError("This shape for xp.full")
        node = Node("constant", (), (width, height) if width < 0 else (height, width))
        like = Tracer(self, node, len(sizes), width < 0)
        return self.full_like(like, value, value.dtype if dtype is None else dtype)

    def full_like(
        self, x: Tracer, fill_value: Operand, dtype: DTypeLike | None = None, device: None = None
    ) -> Tracer:
        filled = self._broadcast("positive", [self.as_floats(fill_value)], x)
        if filled.sizes != x.sizes:
            raise UnsupportedError(f"Filling {x} with {fill_value}")
        return self.astype(filled, x.dtype if dtype is None else dtype)

    def window(self, x: Tracer, axis: int, start: int, size: int) -> Node:
        """Return `size` rows or columns of x's matrix, from `start` on."""
        if size == x.node.shape[axis]:
            return x.node
        shape, corner = _resized(x.node.shape, axis, size), _resized((0, 0), axis, start)
        return self.record("window", (self._in_memory(x),), shape, corner)

    def concat(self, arrays: Sequence[Tracer], axis: int = 0) -> Tracer:
        """Widen each array to the result's shape, and then choose among them by position."""
        parts = [self.as_floats(x) for x in arrays]
        transposed, ndim = _are_transposed(parts), parts[0].ndim
        along = range(2 - ndim, 2)[axis] ^ transposed if axis is not None else 0
        sizes = [x.node.shape[along] for x in parts]
        shapes = {(x.ndim, _resized(x.node.shape, along, sum(sizes))) for x in parts}
        if axis is None or min(sizes) < 0 or len(shapes) > 1:
            raise UnsupportedError(f"xp.concat of {parts} along {axis=}")
        (_, shape), line = shapes.pop(), _resized((1, 1), along, sum(sizes))
        position = self.record("column_number" if along else "row_number", (), line)
        for i, x in enumerate(parts):
            start = sum(sizes[:i])
            widened = x.node if sizes[i] == 1 else self.window(x, along, -start, sum(sizes))
            if not i:
                joined = widened
                continue
            reached = self.record("bits_at_least", (position, self._as_bits(start).node), line)
            joined = self.record("where", (reached, widened, joined), shape)
        result = Tracer(self, joined, ndim, transposed)
        return result != 0.0 if all(self.asarray(x).dtype == BOOL for x in arrays) else result

    def scan(
        self,
        step: Callable[..., Any],
        start: Sequence[Tracer | int],
        inputs: Sequence[Sequence[Tracer]],
        reverse: bool = False,
    ) -> tuple[list[Tracer], Any]:
        """Record one time step, whose values stand for those of all steps. See `Packed.scan`."""
        self._check_outside_scan("Another scan")
        scan = Scan(self._scans, reverse)
        self._scans += 1
        carries = []
        for i, value in enumerate(start):
            width = value if isinstance(value, int) else value.sizes[-1]
            first = self.asarray(0.0) if isinstance(value, int) else value
            node = first.node if isinstance(value, int) else self._carried(first, (ROWS, width))
            home = self.record("start", (node,), (ROWS, width), (scan, i))
            carries.append(self.record("carry", (home,), (STEPS, width), (scan, i)))
        self._is_scanning = True
        following, outputs = step([Tracer(self, node, 2) for node in carries], *inputs)
        self._is_scanning = False
        if any(x.sizes[:1] != (STEPS,) for group in outputs for x in group):
            raise UnsupportedError("An output of xp.scan that lacks a row for each sequence")
        stores = [
            self.record("store_carry", (self._carried(new, old.shape), old), old.shape)
            for new, old in zip(following, carries, strict=True)
        ]
        self._carry_stores += stores
        finals = [self.record("final", (store,), store.start.shape) for store in stores]
        return [Tracer(self, node, 2) for node in finals], outputs

    def _carried(self, value: Tracer, shape: Shape) -> Node:
        if (x := self.asarray(value)).sizes != shape or x.dtype != self.dtype:
            raise UnsupportedError(f"Carrying {x} through xp.scan")
        return x.node

    def matmul(self, a: Tracer, b: Tracer) -> Tracer:
        if all(isinstance(x, Tracer) and x.dtype == BOOL for x in (a, b)):
            raise UnsupportedError("The matrix product (xp.matmul) of two masks")
        is_sparse = isinstance(a, Tracer) and a.node.op == "sparse"
        a, b = a if is_sparse else self.as_floats(a), self.as_floats(b)
        form = ("aT" if a.transposed else "a") + ("bT" if b.transposed else "b")
        if a.ndim == 2 and b.ndim and a.sizes[1] == b.sizes[0] and a.node.by_row:
            if b.ndim == 1:
                return self.sum(a * b, axis=1)
            if form != "aTbT" and not (is_sparse and form == "abT"):
                args = a.node if is_sparse else self._in_memory(a), self._in_memory(b)
                if b.node.by_row == a.transposed:
                    return Tracer(self, self._product(args, (a.sizes[0], b.sizes[1]), form), 2)
        raise UnsupportedError(f"The matrix product (xp.matmul) of {a} and {b}")

    def _product(self, args: Sequence[Node], shape: Shape, form: str) -> Node:
        if shape[0] > 0:
            self._check_outside_scan("A sum over the batch")
        if self._sharded and shape[0] > 0:
            partial_sums = self.record("shard_products", args, shape, form)
            return self.record("shard_total", (partial_sums,), shape)
        return self.record("product", args, shape, form)

    def reduced_axes(self, x: Tracer, axis: Axis) -> set[int]:
        axes = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        return {range(x.ndim)[each] for each in axes}

    def sum(self, x: Tracer, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
        return self._reduce("sum", self.as_floats(x), axis, keepdims)

    def max(self, x: Tracer, axis: Axis = None, *, keepdims: bool = False) -> Tracer:
        return self.astype(self._reduce("max", self.as_floats(x), axis, keepdims), x.dtype)

    def _reduce(self, name: str, x: Tracer, axis: Axis, keepdims: bool) -> Tracer:
        node, axes = x.node, self.reduced_axes(x, axis)
        along = {x.matrix_axis(each) for each in axes}
        whole = len(axes) == x.ndim
        if node.by_row and along == {1}:
            node = self.record(f"row_{name}", (node,), (node.shape[0], 1))
        elif name == "sum" and (whole or (node.by_row and along)):
            if node.by_row:
                node = self._product((self._in_memory(x),), (1, node.shape[1]), "1b")
            if whole:
                node = self.record(
                    "total", (self.record("tile_sums", (node,), node.shape),), (1, 1)
                )
        else:
            raise UnsupportedError(f"xp.{name} of {x} along {axis=}")
        result = Tracer(self, node, x.ndim, x.transposed)
        return result if keepdims else self.squeeze(result, [*axes])

    def updates(self, state: Sequence[Node], new_state: Sequence[Tracer]) -> list[Node]:
        """Return the stores that overwrite the state, and those of every scan."""
        stores = []
        for i, (old, new) in enumerate(zip(state, map(self.as_floats, new_state), strict=True)):
            if new.node.shape != old.shape or new.transposed:
                raise UnsupportedError(f"Replacing state {i} by a transpose or a new shape, {new},")
            if new.node is not old:
                stores.append(self.record("store_state", (new.node,), old.shape, i))
        return stores + self._carry_stores


def trace(
    function: Callable[..., tuple[Sequence[Tracer], Tracer]],
    dtype: np.dtype[Any],
    state_shapes: Sequence[tuple[int, ...]],
    data_shapes: Sequence[Shape],
    n_scalars: int,
    sharded: bool = False,
    sparse: bool = False,
) -> tuple[list[Node], list[Node]]:
    """Record `function(xp, state, data, scalars)`. Return its state's nodes and its stores.

    If `sharded`, sums over the batch are taken shard by shard where the rows are, so that workers
    exchange partial sums instead of rows. If `sparse`, the first data array is a CSR matrix.

    Every failure is an UnsupportedError. If the function itself is at fault, eager execution
    raises the original error.
    """
    xp = TracingNamespace(dtype, sharded)
    try:
        state, data = xp.inputs("state", state_shapes), xp.inputs("data", data_shapes)
        if sparse:
            data[:1] = xp.inputs("sparse", data_shapes[:1])
        nodes = [x.node for x in state]
        new_state, output = function(xp, state, data, xp.inputs("scalar", [()] * n_scalars))
        output = xp.as_floats(output)
        if output.ndim and (output.transposed or not output.node.by_row):
            raise UnsupportedError(f"An output that is {output}")
        store = xp.record("store_output", (output.node,), output.node.shape)
        return nodes, [store, *xp.updates(nodes, new_state)]
    except (UnsupportedError, MemoryError):
        raise
    except Exception as error:  # Python names the operator, method or keyword that a tracer lacks.
        raise UnsupportedError(f"A function whose tracing raises {error!r}") from error
