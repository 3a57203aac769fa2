"""Matrix products: register tiles, which are compiled once, and the calls that a plan makes."""

from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.compiled import ceil_divide
from ann_accel.backends.cpu import bfloat16, copies
from ann_accel.backends.cpu.emit import Function, Module
from ann_accel.backends.cpu.frame import Frame, Tile, View
from ann_accel.backends.cpu.layout import Columns
from ann_accel.backends.cpu.values import INT, POINTER, Index, Pointer, Value, type_of
from ann_accel.plan.graph import Node

# Rows of the right operand in one pass: a panel this deep stays in the second-level cache.
DEPTH_BLOCK = 1024
AHEAD_BYTES = 96  # along a row of a transposed left operand: what the next tiles will read
# For each count of vectors. Eight sums hide the latency of two multiply-add units, so a lower tile
# would be no faster, and each height takes milliseconds to compile.
TILE_HEIGHTS = {1: (8,), 2: (6, 4), 3: (6, 2), 4: (6, 2)}


class LeftOperand(NamedTuple):
    """A product's left operand, which is read one number at a time.

    Along the summed axis (the depth), it lies in runs of `run` numbers, `run_stride` apart.
    """

    origin: Pointer
    row_stride: Index
    depth_stride: Index
    run: Index
    run_stride: Index


class Product(NamedTuple):
    """c = a @ b, or c += a @ b if `add` is not zero."""

    a: LeftOperand
    b: View
    c: View
    rows: Index
    depth: Index
    add: Index = 0
    successor: View | None = None  # what the next kernel writes from c, which is prefetched


class StripOptions(NamedTuple):
    """What the code for a strip of columns depends on, besides its width. See `Layout`."""

    dtype: np.dtype[Any]
    uses_bfloat16: bool
    prefetches: bool


def _register_tile(
    rows: list[Value], offsets: range, product: Product, options: StripOptions
) -> None:
    """Emit the tile of c at these rows and column offsets, with its sums in registers."""
    a, b, c, _, depth, add, successor = product
    emit, lanes = rows[0].emit, offsets.step
    multiply_add = bfloat16.multiply_add if options.uses_bfloat16 else Value.multiply_add
    zero = emit.value(0.0, c.origin.element.times(lanes))
    cells = [[(c.at(i, 0, offset), emit.variable(zero)) for offset in offsets] for i in rows]
    # Another core may hold the result's cache lines, so fetch them during the arithmetic.
    with emit.loop(rows[0], rows[-1] + 1) as i:
        for offset in offsets:
            (successor or c).at(i, 0, offset).prefetch(write=True)
    with emit.when(emit.value(add).not_equal(0)):
        for place, total in (cell for row in cells for cell in row):
            total.store(place.load(lanes))
    distances = [emit.value(0), *((i - rows[0]) * a.row_stride for i in rows[1:])]
    run_origin = emit.variable((a.origin + rows[0] * a.row_stride).address)
    with emit.loop(0, depth, a.run) as start:
        column = emit.variable(run_origin.load())
        with emit.loop(start, (start + a.run).at_most(depth)) as k:
            a_column, b_row = Pointer(column.load(), a.origin.element), b.origin + k * b.row_stride
            right = [(b_row + offset).load(lanes) for offset in offsets]
            if options.prefetches:  # The hardware's prefetcher cannot follow a stride this large.
                (a_column + AHEAD_BYTES // options.dtype.itemsize).prefetch(cache_level=2)
            for distance, row in zip(distances, cells, strict=True):
                left = (a_column + distance).load().splat(lanes)
                for vector, (_, total) in zip(right, row, strict=True):
                    total.store(multiply_add(left, vector, total.load()))
            column.store((a_column + a.depth_stride).address)
        run_origin.store((Pointer(run_origin.load(), a.origin.element) + a.run_stride).address)
    for place, total in (cell for row in cells for cell in row):
        place.store(total.load())


def _strip(module: Module, name: str, vectors: int, options: StripOptions) -> None:
    """Emit the product for any number of rows and one strip of columns."""
    lanes, real = module.target.vector_bytes // options.dtype.itemsize, type_of(options.dtype)
    with Function(module, name, [POINTER] * 4 + [INT] * 9) as emit:
        a, b, c, successor = (Pointer(address, real) for address in emit.arguments[:4])
        count, depth, add, b_stride, c_stride, *a_strides = emit.arguments[4:]
        operands = LeftOperand(a, *a_strides), View(b, b_stride, 0), View(c, c_stride, 0)
        product = Product(*operands, count, depth, add, View(successor, c_stride, 0))
        done = emit.variable(emit.value(0))
        heights = TILE_HEIGHTS[vectors]
        for height in heights:
            spare = 0 if height == heights[-1] else height - 2  # rows left to the lower tile
            with emit.loop(done.load(), count - spare, height) as row:
                # The last row fills up a short tile. The clamp also hides that the rows are evenly
                # spaced, or LLVM would reach each by adding to the last, in a chain that is slow.
                rows = [row, *((row + i).at_most(count - 1) for i in range(1, height))]
                _register_tile(rows, range(0, vectors * lanes, lanes), product, options)
                done.store(row + height)


def _rows_by_weights(frame: Frame, node: Node, tile: Tile) -> Product:
    layout = frame.layout
    rows, weights = node.args
    if node.detail == "abT":
        right = layout.transposed[weights]
    else:
        right = layout.paired.get(weights, layout.buffers[weights])
    buffer, depth = layout.buffers[rows], rows.shape[1]
    runs: tuple[Index, Index] = DEPTH_BLOCK, DEPTH_BLOCK
    if layout.uses_bfloat16:
        view = copies.column_pairs(frame, rows, tile)
        depth = ceil_divide(depth, 2)
    else:
        view = frame.view(buffer, tile.first_row)
        if buffer.by_panel:
            runs = buffer.columns.panel_width, view.panel_stride
    left = LeftOperand(view.origin, view.row_stride, 1, *runs)
    result = frame.view(layout.buffers[node], tile.first_row)
    return Product(left, frame.view(right), result, tile.height, depth)


def _sum_over_rows(frame: Frame, node: Node, tile: Tile) -> Product:
    emit, layout, c = frame.emit, frame.layout, frame.layout.buffers[node]
    operands = layout.paired if layout.uses_bfloat16 else layout.buffers
    first_row = tile.first_row if node.by_row else 0  # of the operands; a shard sums its own
    a, b = operands[node.args[0]], frame.view(operands[node.args[-1]], first_row)
    if node.detail == "1b":
        one = emit.value(bfloat16.PAIR_OF_ONES if layout.uses_bfloat16 else 1.0, frame.real)
        left = LeftOperand(emit.variable(one), 0, 0, DEPTH_BLOCK, 0)
    else:
        origin = frame.view(a, first_row).origin + (0 if node.by_row else tile.first_row)
        left = LeftOperand(origin, 1, a.row_stride, DEPTH_BLOCK, DEPTH_BLOCK * a.row_stride)
    if node.by_row:
        sums = frame.view(c)
        sums = sums._replace(origin=sums.origin + tile.number * c.shard_stride)
        return Product(left, b, sums, node.shape[0], tile.height, tile.done)
    reader = next(k for k in layout.plan.kernels if any(node in n.args for n in k.nodes))
    stores = [layout.buffers[n] for n in reader.nodes if n.op == "store_state"]
    successor = frame.view(stores[0], tile.first_row) if stores else None
    depth = frame.of_step("totals" if node.args[0].timed else "counts")
    depth = ceil_divide(depth, 2) if layout.uses_bfloat16 else depth
    return Product(left, b, frame.view(c, tile.first_row), tile.height, depth, 0, successor)


def _emit_panel(frame: Frame, product: Product, panel: Index, vectors: int) -> None:
    emit, lanes = frame.emit, frame.layout.lanes
    a, b, c, rows, depth, add, successor = product
    widest = emit.module.target.vector_registers // 8  # leaves room for six rows of sums, b and a
    options = StripOptions(frame.layout.dtype, frame.layout.uses_bfloat16, frame.layout.looks_ahead)
    assert isinstance(a.run, int)
    block = DEPTH_BLOCK // a.run * a.run
    with emit.loop(0, emit.value(depth).at_least(1), block) as start:
        part = emit.value(depth - start).at_most(block)
        left = a.origin + start // a.run * a.run_stride
        for first in range(0, vectors, widest):
            count = min(widest, vectors - first)
            strip = emit.module.routine(_strip, count, options)
            right = b.at(start, panel, first * lanes)
            results = [view.at(0, panel, first * lanes) for view in (c, successor or c)]
            sizes = [rows, part, start + add, b.row_stride, c.row_stride, *a[1:]]
            emit.call(strip, [left, right, *results, *sizes])


def emit_product(frame: Frame, node: Node, tile: Tile) -> None:
    """Emit one tile's share of a product."""
    emit = frame.emit
    operands = _rows_by_weights if node.detail in ("ab", "abT") else _sum_over_rows
    product = operands(frame, node, tile)
    ranges = _panel_ranges(frame.layout.columns(node.shape[1]))
    for first, last, vectors in ranges:
        if tile.panel is None:
            with emit.loop(first, last) as panel:
                _emit_panel(frame, product, panel, vectors)
        elif len(ranges) == 1:
            _emit_panel(frame, product, tile.panel, vectors)
        else:
            panel = emit.value(tile.panel)
            with emit.when((panel >= first) & (panel < last)):
                _emit_panel(frame, product, panel, vectors)


def _panel_ranges(columns: Columns) -> list[tuple[int, int, int]]:
    """Return (first, last, vectors) for the full panels and for a narrower last one."""
    full, rest = divmod(columns.vectors, columns.per_panel)
    ranges = [(0, full, columns.per_panel)]
    if rest:
        ranges.append((full, full + 1, rest))
    return ranges
