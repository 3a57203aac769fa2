"""Matrix products: register tiles, which are compiled once, and the calls that a plan makes."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ann_accel.backends.cpu.emit import INT, POINTER, Function, Index, Pointer, Value, type_of
from ann_accel.backends.cpu.frame import Frame, Tile, View
from ann_accel.backends.cpu.layout import Columns
from ann_accel.backends.cpu.target import MachineCode, Target
from ann_accel.plan.graph import Node

# Rows of the right operand in one pass: a panel this deep stays in the second-level cache.
DEPTH_BLOCK = 1024


class Left(NamedTuple):
    """The operand that is read number by number. Its depth comes in runs of equal length."""

    origin: Pointer
    row_stride: Index
    depth_stride: Index
    run: Index
    run_stride: Index


def _register_tile(
    emit: Function,
    shape: tuple[int, int],
    lanes: int,
    depth: Value,
    a: Left,
    b: View,
    c: View,
    add: Value,
) -> None:
    """Emit c = a @ b, or c += a @ b, for so many rows by so many vectors."""
    height, vectors = shape
    zero = emit.value(0.0, ir.VectorType(c.origin.element, lanes))
    rows = [c.origin + i * c.row_stride for i in range(height)]
    cells = [[(row + j * lanes, emit.variable(zero)) for j in range(vectors)] for row in rows]
    with emit.when(add.not_equal(0)):
        for place, total in (cell for row in cells for cell in row):
            total.store(place.load(lanes))
    # The clamp hides that the rows are evenly spaced. LLVM would otherwise reach each one by
    # adding to the last, in a chain that takes longer than the arithmetic.
    offsets = [emit.value(i * a.row_stride).at_least(0) for i in range(height)]
    run_origin = emit.variable(a.origin.address)
    with emit.loop(0, depth, a.run) as start:
        column = emit.variable(run_origin.load())
        with emit.loop(start, (start + a.run).at_most(depth)) as k:
            a_column, b_row = Pointer(column.load(), a.origin.element), b.origin + k * b.row_stride
            right = [(b_row + j * lanes).load(lanes) for j in range(vectors)]
            for i, row in enumerate(cells):
                left = (a_column + offsets[i]).load().splat(lanes)
                for vector, (_, total) in zip(right, row, strict=True):
                    total.store(left.multiply_add(vector, total.load()))
            column.store((a_column + a.depth_stride).address)
        run_origin.store((Pointer(run_origin.load(), a.origin.element) + a.run_stride).address)
    for place, total in (cell for row in cells for cell in row):
        place.store(total.load())


def strip_module(target: Target, dtype: np.dtype[Any], vectors: int) -> ir.Module:
    """Emit the product for any number of rows and one strip of columns."""
    module, real, lanes = ir.Module(), type_of(dtype), target.vector_bytes // dtype.itemsize
    with Function(module, "strip", [POINTER] * 3 + [INT] * 9) as emit:
        a, b, c = (Pointer(address, real) for address in emit.arguments[:3])
        rows, depth, add, b_stride, c_stride, *a_strides = emit.arguments[3:]
        done = emit.variable(emit.value(0))
        # Eight sums are needed to hide the latency of two multiply-add units.
        for height in (8, 4, 1) if vectors == 1 else (6, 4, 2, 1):
            with emit.loop(done.load(), rows - (height - 1), height) as row:
                left = Left(a + row * a_strides[0], *a_strides)
                right, result = View(b, b_stride, 0), View(c + row * c_stride, c_stride, 0)
                _register_tile(emit, (height, vectors), lanes, depth, left, right, result, add)
                done.store(row + height)
    return module


@cache
def _strip(target: Target, dtype: np.dtype[Any], vectors: int) -> MachineCode:
    return MachineCode(target, strip_module(target, dtype, vectors))


def _panel_product(
    frame: Frame, target: Target, size: tuple[Index, Index, int], a: Left, b: View, c: View
) -> None:
    """Emit c = a @ b for (rows, depth, vectors) within one panel."""
    emit, layout, (rows, depth, vectors) = frame.emit, frame.layout, size
    widest = target.vector_registers // 8  # leaves room for six rows of sums, b and a
    block = DEPTH_BLOCK // a.run * a.run if isinstance(a.run, int) else DEPTH_BLOCK
    with emit.loop(0, depth, block) as start:
        part = emit.value(depth - start).at_most(block)
        a_part = a.origin + start // a.run * a.run_stride
        for first in range(0, vectors, widest):
            strip = _strip(target, layout.dtype, min(widest, vectors - first)).address("strip")
            operands = [
                a_part,
                b.at(start, 0, first * layout.lanes),
                c.at(0, 0, first * layout.lanes),
            ]
            emit.call(strip, [*operands, rows, part, start, b.row_stride, c.row_stride, *a[1:]])


def _operands(frame: Frame, node: Node, tile: Tile) -> tuple[Left, View, Index]:
    buffers = frame.layout.buffers
    if node.by_row:
        a, b = node.args
        view = frame.view(buffers[a], tile.first_row)
        run = buffers[a].columns.panel_width if buffers[a].by_panel else DEPTH_BLOCK
        left = Left(
            view.origin, view.row_stride, 1, run, view.panel_stride if buffers[a].by_panel else run
        )
        right = frame.layout.transposed[b] if node.detail == "abT" else buffers[b]
        return left, frame.view(right), a.shape[1]
    if node.op == "column_sum":
        left = Left(frame.emit.variable(frame.emit.value(1.0, frame.real)), 0, 0, DEPTH_BLOCK, 0)
    else:
        view = frame.view(buffers[node.args[0]])
        stride = view.row_stride
        left = Left(view.origin + tile.first_row, 1, stride, DEPTH_BLOCK, DEPTH_BLOCK * stride)
    return left, frame.view(buffers[node.args[-1]]), frame.of_step("counts")


def emit_product(frame: Frame, target: Target, node: Node, tile: Tile) -> None:
    """Emit one tile of a product. A column sum is the product with a row of ones."""
    emit, columns = frame.emit, frame.layout.columns(node.shape[1])
    a, b, depth = _operands(frame, node, tile)
    c = frame.view(frame.layout.buffers[node], tile.first_row)

    def multiply(panel: Index, vectors: int) -> None:
        b_panel, c_panel = (view._replace(origin=view.at(0, panel)) for view in (b, c))
        _panel_product(frame, target, (tile.height, depth, vectors), a, b_panel, c_panel)

    for first, last, vectors in _panel_ranges(columns):
        if tile.panel is None:
            with emit.loop(first, last) as panel:
                multiply(panel, vectors)
        else:
            panel = emit.value(tile.panel)
            with emit.when((panel >= first) & (panel < last)):
                multiply(panel, vectors)


def _panel_ranges(columns: Columns) -> list[tuple[int, int, int]]:
    """Return (first, last, vectors) for the full panels and for a narrower last one."""
    full, rest = divmod(columns.vectors, columns.per_panel)
    return [(0, full, columns.per_panel)] + [(full, full + 1, rest)] * (rest > 0)
