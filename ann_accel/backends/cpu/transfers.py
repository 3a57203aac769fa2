"""Kernels that only move numbers: rows in from the data, and rows out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ann_accel.backends.compiled import DataFormat
from ann_accel.backends.cpu import copies
from ann_accel.backends.cpu.emit import Function
from ann_accel.backends.cpu.frame import Frame, Tile
from ann_accel.backends.cpu.layout import LINE_BYTES, Columns
from ann_accel.backends.cpu.values import BYTE, INT, Index, Type, Value, type_of
from ann_accel.plan.graph import Node

PREFETCHED_BYTES = 512  # of each row of the next tile; the processor follows longer rows itself
_CSR_PARTS = ("data", "indptr", "indices")


def source_slots(index: int, array: Any) -> dict[tuple[str, int], int]:
    """Return the table entries through which `emit_gather` reads a data array."""
    if scipy.sparse.issparse(array):
        return {(part, index): getattr(array, part).ctypes.data for part in _CSR_PARTS}
    entries = {"data": array.ctypes.data, "row": array.strides[0], "column": array.strides[1]}
    return {(name, index): value for name, value in entries.items()}


def converted(value: Value, dtype: np.dtype[Any], real: Type) -> Value:
    if dtype.kind == "f":
        return value.convert("fpext" if dtype.itemsize == 4 else "fptrunc", real)
    return value.convert("sitofp" if dtype.kind == "i" else "uitofp", real)


def _pieces(emit: Function, columns: Columns) -> Iterator[tuple[Index, int]]:
    """Yield (first column, count) inside a loop over a row's whole vectors, then for the rest."""
    rest = columns.width % columns.lanes
    if columns.width >= columns.lanes:
        with emit.loop(0, columns.width - rest, columns.lanes) as column:
            yield column, columns.lanes
    if rest:
        yield columns.width - rest, rest


def emit_gather(frame: Frame, node: Node, source: DataFormat, tile: Tile) -> None:
    """Emit the copy of a tile's rows from a data array, in the job's dtype."""
    if source.index_dtypes:
        return _emit_sparse_gather(frame, node, source, tile)
    emit, buffer, element = frame.emit, frame.layout.buffers[node], type_of(source.dtype)
    view, columns = frame.view(buffer, tile.first_row), buffer.columns
    data = frame.array(("data", node.detail), BYTE)
    row_stride, column_stride = (frame.integer((name, node.detail)) for name in ("row", "column"))
    done = 0 if source.adjacent else _emit_squares(frame, node, source, tile)
    with emit.loop(0, tile.height) as row:
        index = frame.data_row(tile.position + row)
        if tile.time is None:
            coming = frame.data_row(tile.position + row + tile.ahead)
        else:
            index = (frame.array("bounds", INT) + index).load() + tile.time
            coming = index + tile.ahead
        start = data + index * row_stride
        if source.adjacent:
            size = min(source.width * source.dtype.itemsize, PREFETCHED_BYTES)
            for offset in sorted({*range(0, size, LINE_BYTES), size - 1}):
                (data + coming * row_stride + offset).prefetch()
            for column, count in _pieces(emit, columns):
                numbers = (start.to(element) + column).load(count)
                numbers = numbers.shuffle([min(i, count) for i in range(columns.lanes)])
                place = view.cell(columns, row, column)
                place.store(converted(numbers, source.dtype, frame.real))
        else:
            with emit.loop(done, columns.width) as column:
                number = (start + column * column_stride).to(element).load()
                place = view.cell(columns, row, column)
                place.store(converted(number, source.dtype, frame.real))
    return None


def _emit_squares(frame: Frame, node: Node, source: DataFormat, tile: Tile) -> Index:
    """Emit the copy of consecutive rows of a column-major array. Return the columns done."""
    emit, layout, buffer = frame.emit, frame.layout, frame.layout.buffers[node]
    lanes, size = layout.lanes, layout.dtype.itemsize
    height = emit.value(tile.height)
    whole = source.width - source.width % lanes
    if not whole or source.dtype != layout.dtype or layout.plan.timed:
        return 0
    row_stride, column_stride = (frame.integer((name, node.detail)) for name in ("row", "column"))
    fits = frame.integer("order").equal(0) & (height >= lanes)
    fits &= row_stride.equal(size) & (column_stride & (size - 1)).equal(0)
    with emit.when(fits):
        first = frame.array(("data", node.detail), frame.real) + frame.data_row(tile.first_row)
        view = frame.view(buffer, tile.first_row)
        stride = column_stride >> (size.bit_length() - 1)
        transpose = emit.module.routine(copies.transpose, layout.dtype, False)
        with emit.loop(0, whole, lanes) as column, emit.loop(0, height, lanes) as start:
            row = (height - lanes).at_most(start)  # The last square overlaps the one before.
            square = first + column * stride + row
            with emit.loop(0, lanes) as i:
                (square + i * stride + (layout.row_tile + lanes)).prefetch()
            place = view.cell(buffer.columns, row, column)
            emit.call(transpose, [square, place, stride, view.row_stride, lanes])
    return emit.value(whole).where(fits, 0)


class Entries:
    """Reads a CSR data array."""

    def __init__(self, frame: Frame, node: Node, source: DataFormat) -> None:
        self._frame, self._dtype = frame, source.dtype
        parts = zip(_CSR_PARTS, (source.dtype, *source.index_dtypes), strict=True)
        self._data, self._indptr, self._indices = (
            frame.array((part, node.detail), type_of(dtype)) for part, dtype in parts
        )

    def span(self, row: Index) -> tuple[Value, Value]:
        """Return the first entry of one of the batch's rows, and one past its last."""
        start = self._indptr + self._frame.data_row(row)
        return start.load().convert("sext", INT), (start + 1).load().convert("sext", INT)

    def column(self, entry: Value) -> Value:
        return (self._indices + entry).load().convert("sext", INT)

    def value(self, entry: Value) -> Value:
        return converted((self._data + entry).load(), self._dtype, self._frame.real)


def _emit_sparse_gather(frame: Frame, node: Node, source: DataFormat, tile: Tile) -> None:
    emit, buffer = frame.emit, frame.layout.buffers[node]
    entries = Entries(frame, node, source)
    view, columns = frame.view(buffer, tile.first_row), buffer.columns
    with emit.loop(0, tile.height) as row:
        with emit.loop(0, columns.width, columns.lanes) as column:
            view.cell(columns, row, column).store(emit.value(0.0, frame.vector))
        with emit.loop(*entries.span(tile.first_row + row)) as entry:
            place = view.cell(columns, row, entries.column(entry))
            place.store(place.load() + entries.value(entry))


def emit_output(frame: Frame, node: Node, tile: Tile) -> None:
    """Emit the copy of a tile of the output into the caller's array, which has no padding."""
    emit, buffer = frame.emit, frame.layout.buffers[node]
    view, columns = frame.view(buffer), buffer.columns
    first = frame.of_step("positions") + tile.position if node.by_row else frame.step
    output = frame.array("output", frame.real)
    with emit.loop(0, tile.height) as row:
        index = first + row
        if node.by_row and frame.layout.plan.timed:
            index = (frame.array("places", INT) + index).load() + (tile.time or 0)
        for column, count in _pieces(emit, columns):
            place = output + index * columns.width + column
            place.store(view.cell(columns, row, column).load(count))
