"""What a kernel sees while it is emitted: its worker's table, the current step and its tile.

Compiled code holds no addresses. Each worker gets a table of 64-bit words, called slots, with the
addresses and sizes that are only known at run time.
"""

from collections.abc import Hashable
from itertools import product
from typing import NamedTuple

from ann_accel.backends.cpu.emit import Function
from ann_accel.backends.cpu.layout import Buffer, Columns, Layout
from ann_accel.backends.cpu.values import INT, INT32, POINTER, Index, Pointer, Type, Value, type_of
from ann_accel.backends.sequences import PackedLayout
from ann_accel.plan.graph import ROWS, STEPS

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
    *PackedLayout._fields,
)
_JOB_SLOTS = ("worker", "workers", "pool", "steps_done", "chains")
_DATA_SLOTS = ("data", "row", "column", "indptr", "indices")  # for each data array

Slots = dict[Hashable, int]


def assign_slots(layout: Layout, n_data: int) -> Slots:
    """Return the position of each slot in a worker's table."""
    groups = [group for stage in layout.plan.stages for group in stage if group.shape]
    keys = [
        *CALL_SLOTS,
        *_JOB_SLOTS,
        *product(["height"], (ROWS, STEPS)),
        *product(_DATA_SLOTS, range(n_data)),
        *product(("first_tile", "last_tile"), groups),
        *layout.all_buffers,
    ]
    return {key: position for position, key in enumerate(keys)}


class Tile(NamedTuple):
    """The rows and the panel of columns that a kernel is working on."""

    first_row: Index
    height: Index
    panel: Value | int | None  # None stands for all panels
    number: Index = 0  # the tile's index in its group, or for a tile of rows, its shard's index
    done: Index = 0  # the shard's rows before this tile
    ahead: Index = 0  # how far on in the row order this worker's next tile starts
    # In a loop over time, the rows are those of the tile's sequences that have this time step.
    time: Index | None = None
    first_sequence: Index = 0

    @property
    def position(self) -> Index:
        """Return the first row's place among the step's entries of the row order."""
        return self.first_row if self.time is None else self.first_sequence


class View(NamedTuple):
    """A pointer to a tile's first row in a buffer, with the buffer's strides."""

    origin: Pointer
    row_stride: Index
    panel_stride: Index

    def at(self, row: Index, panel: Index = 0, offset: Index = 0) -> Pointer:
        return self.origin + panel * self.panel_stride + row * self.row_stride + offset

    def cell(self, columns: Columns, row: Index, column: Index) -> Pointer:
        if columns.panels == 1 or self.panel_stride == columns.panel_width:
            return self.at(row, 0, column)
        return self.at(row, column // columns.panel_width, column % columns.panel_width)


class Frame:
    """Emits reads of the slots. The table is the first argument of the function being emitted."""

    def __init__(self, emit: Function, layout: Layout, slots: Slots, step: Index) -> None:
        self.emit, self.layout, self.step, self._slots = emit, layout, step, slots
        self.real = type_of(layout.dtype)
        self.vector = self.real.times(layout.lanes)

    def slot(self, key: Hashable) -> Pointer:
        return Pointer(self.emit.arguments[0], INT) + self._slots[key]

    def integer(self, key: Hashable) -> Value:
        return self.slot(key).load()

    def array(self, key: Hashable, element: Type) -> Pointer:
        return Pointer(self.slot(key).to(POINTER).load(), element)

    def of_step(self, key: Hashable) -> Value:
        """Return the current step's entry in an array with one integer for each step."""
        return (self.array(key, INT) + self.step).load()

    def data_row(self, position: Index) -> Value:
        """Return the data's row at a position in the batch. Prefetches may pass the batch's end."""
        position = self.of_step("starts") + position
        index = self.emit.variable(position.at_most(self.integer("last_position")))
        with self.emit.when(self.integer("order").not_equal(0)):
            index.store((self.array("order", INT) + index.load()).load())
        return index.load()

    def first_packed(self, time: Index) -> Value:
        """Return the first row of this time step in a batch of packed sequences."""
        return (self.array("offsets", INT) + self.of_step("marks") + time).load()

    def column_numbers(self, first: Index) -> Value:
        """Return the numbers of the columns in the vector that starts at this one."""
        count = self.layout.lanes
        lanes = self.emit.value(list(range(count)), INT32.times(count))
        if isinstance(first, int):
            return lanes + first
        return lanes + first.convert("trunc", INT32).splat(count)

    def view(self, buffer: Buffer, first_row: Index = 0) -> View:
        origin = self.array(buffer, self.real)
        if not buffer.private:
            origin += first_row * buffer.row_stride
        heights = {}
        if buffer.height < 0:
            heights[buffer.height] = self.integer(("height", buffer.height))
        stride = 0 if buffer.columns.panels == 1 else buffer.panel_stride(heights)
        return View(origin, buffer.row_stride, stride)
