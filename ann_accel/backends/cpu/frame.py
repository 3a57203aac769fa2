"""What a kernel sees while it is emitted: its worker's table, the current step and its tile."""

from collections.abc import Hashable
from typing import NamedTuple

from llvmlite import ir

from ann_accel.backends.cpu.emit import INT, POINTER, Function, Index, Pointer, Value, type_of
from ann_accel.backends.cpu.layout import Buffer, Layout

# The slots that change with every native call. They come first, in this order.
CALL_SLOTS = (
    "first_step",
    "last_step",
    "last_position",
    "order",
    "starts",
    "counts",
    "positions",
    "scalars",
    "output",
)


class Slots(dict[Hashable, int]):
    """Positions in a worker's table of integers and addresses, handed out on first use."""

    def __init__(self) -> None:
        super().__init__((name, i) for i, name in enumerate(CALL_SLOTS))

    def __missing__(self, key: Hashable) -> int:
        return self.setdefault(key, len(self))


class Tile(NamedTuple):
    first_row: Index
    height: Index
    panel: Value | int | None  # None: all of them
    number: Index = 0  # among the group's tiles; for rows, that of their shard
    done: Index = 0  # the shard's rows before this tile
    ahead: Index = 0  # how far on in the row order this worker's next tile starts


class View(NamedTuple):
    """A buffer, seen from a tile's first row."""

    origin: Pointer
    row_stride: Index
    panel_stride: Index

    def at(self, row: Index, panel: Index = 0, offset: Index = 0) -> Pointer:
        return self.origin + panel * self.panel_stride + row * self.row_stride + offset


class Frame:
    def __init__(self, emit: Function, layout: Layout, slots: Slots, step: Index) -> None:
        self.emit, self.layout, self.step, self._slots = emit, layout, step, slots
        self.real = type_of(layout.dtype)
        self.vector = ir.VectorType(self.real, layout.lanes)

    def slot(self, key: Hashable) -> Pointer:
        return Pointer(self.emit.arguments[0], INT) + self._slots[key]

    def integer(self, key: Hashable) -> Value:
        return self.slot(key).load()

    def array(self, key: Hashable, element: ir.Type) -> Pointer:
        return Pointer(self.slot(key).to(POINTER).load(), element)

    def of_step(self, key: Hashable) -> Value:
        return (self.array(key, INT) + self.step).load()

    def view(self, buffer: Buffer, first_row: Index = 0) -> View:
        origin = self.array(buffer, self.real)
        if not buffer.private:
            origin += first_row * buffer.row_stride
        one_panel = buffer.columns.panels == 1
        stride = 0 if one_panel else buffer.panel_stride(self.integer("max_rows"))
        return View(origin, buffer.row_stride, stride)
