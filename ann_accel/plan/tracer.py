"""The tracer: what a function gets in place of an array while it is traced."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ann_accel.plan.graph import BITS, COUNTERS, MASKS, ROWS, STEPS, Node, UnsupportedError

if TYPE_CHECKING:
    from ann_accel.plan.trace import TracingNamespace

BOOL, UINT32 = np.dtype(np.bool), np.dtype(np.uint32)
Method = Callable[..., "Tracer"]


def _operator(name: str) -> Method:
    return lambda self, *other: getattr(self.xp, name)(self, *other)


def _operators(name: str) -> tuple[Method, Method, Method]:
    """Return the methods behind `x + y`, `y + x` and `x += y`, for an operator such as "add"."""

    def in_place(self: "Tracer", other: object) -> "Tracer":
        result = getattr(self.xp, name)(self, other)
        if self.ndim:  # Eager execution would change this array and its views, so retire them.
            self._overwritten_by.append(name)
        return result

    return _operator(name), lambda self, other: getattr(self.xp, name)(other, self), in_place


def _refusal(what: str) -> Callable[..., NoReturn]:
    def method(*args: object, **options: object) -> NoReturn:
        raise UnsupportedError(what)

    return method


class Tracer:
    """An array of up to two dimensions, as a view of a node's matrix.

    The array's last axis runs along the matrix's columns, or down its rows if it is `transposed`.
    A vector with an entry for each row of the batch is therefore a transposed view.
    `sizes` is the shape, with ROWS or STEPS for a size that is known only at run time.
    """

    device = None

    def __init__(
        self, xp: "TracingNamespace", node: Node, ndim: int, transposed: bool = False
    ) -> None:
        self.xp, self._node, self.ndim = xp, node, ndim
        self.transposed = transposed and node.shape != (1, 1)
        self.sizes = (node.shape[::-1] if transposed else node.shape)[2 - ndim :]
        self.dtype: np.dtype[Any] = BOOL if node.op in MASKS else xp.dtype
        if node.op in BITS or node.op in COUNTERS:
            self.dtype = UINT32
        self._overwritten_by: list[str] = []  # shared with every view

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")

    __bool__ = _refusal("Branching on a value, or on the number of rows,")
    __float__ = __index__ = _refusal("Converting to a number, as float, int and math do,")
    __iter__ = _refusal("Iterating over an array")
    __array__ = _refusal("Converting to a NumPy array")

    def __repr__(self) -> str:
        names = {ROWS: "rows", STEPS: "time steps"}
        return f"{self.dtype}[{', '.join(names.get(size, str(size)) for size in self.sizes)}]"

    def __array_namespace__(self, *, api_version: str | None = None) -> "TracingNamespace":
        return self.xp

    def __array_function__(self, function: Callable[..., object], *rest: object) -> NoReturn:
        raise UnsupportedError(f"np.{function.__name__}, which is not called through xp,")

    def __array_ufunc__(self, ufunc: np.ufunc, how: str, *args: object, **options: object) -> Any:
        """NumPy calls this for its own functions, and for an operator after one of its scalars."""
        if how != "__call__" or options or not isinstance(args[0], np.generic | np.ndarray):
            self.__array_function__(ufunc)
        return getattr(self.xp, "pow" if ufunc is np.power else ufunc.__name__)(*args)

    @property
    def node(self) -> Node:
        if self._overwritten_by:
            raise UnsupportedError(f"An in-place {self._overwritten_by[0]} on an array in use")
        return self._node

    @property
    def shape(self) -> tuple[Any, ...]:
        """The number of the batch's rows is itself a tracer, so arithmetic on it is compiled."""
        return tuple(self.xp.heights.get(size, size) for size in self.sizes)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tracer":
        return self._view(self.node, 2, not self.transposed) if self.ndim == 2 else self

    mT = T

    def matrix_axis(self, axis: int) -> int:
        """Return the axis of the node's matrix that one of the array's axes runs along."""
        return range(2 - self.ndim, 2)[axis] ^ self.transposed

    def _view(self, node: Node, ndim: int, transposed: bool) -> "Tracer":
        view = Tracer(self.xp, node, ndim, transposed)
        view._overwritten_by = self._overwritten_by
        return view

    def with_sizes(self, sizes: Sequence[int]) -> "Tracer":
        """Return a view that differs only in its axes of size one."""
        if len(sizes) > 2:
            raise UnsupportedError("An array of more than two dimensions")
        if [n for n in sizes if n != 1] != [n for n in self.sizes if n != 1]:
            raise UnsupportedError("A reshape that does more than add or drop axes of size one")
        if tuple(sizes) == self.sizes:
            return self
        return self._view(self.node, len(sizes), (1, 1, *sizes)[-2:] != self.node.shape)

    def __getitem__(self, key: Any) -> "Tracer":
        """Take whole numbers, slices with a step of one, None and an ellipsis."""
        items = [*key] if isinstance(key, tuple) else [key]
        rest = next((i for i, item in enumerate(items) if item is ...), len(items))
        indexed = sum(item is not None and item is not ... for item in items)
        items[rest : rest + 1] = [slice(None)] * (self.ndim - indexed)
        part, sizes, axis = self, [], 0
        for item in items:
            if item is not None:
                part = part._sliced(axis, item)
                axis += 1
            if not isinstance(item, Integral):
                sizes.append(1 if item is None else part.sizes[axis - 1])
        return part.with_sizes(sizes)

    def _sliced(self, axis: int, item: Any) -> "Tracer":
        if isinstance(item, bool) or not isinstance(item, slice | Integral):
            raise UnsupportedError("Indexing with an array, a list or a mask")
        if isinstance(item, slice) and item.start is item.stop is item.step is None:
            return self
        if self.sizes[axis] < 0:
            raise UnsupportedError("Indexing the batch's rows")
        taken = range(self.sizes[axis])[item]
        taken = range(taken, taken + 1) if isinstance(taken, int) else taken
        if not taken or taken.step != 1:
            raise UnsupportedError("Indexing with a slice that is empty or has a step")
        node = self.xp.window(self, self.matrix_axis(axis), taken.start, len(taken))
        part = self.xp.astype(Tracer(self.xp, node, self.ndim, self.transposed), self.dtype)
        return self._view(part.node, self.ndim, self.transposed)
