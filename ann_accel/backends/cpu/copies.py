"""Copies of a product's operands that are transposed, rounded to bfloat16, or both."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ann_accel.backends.cpu import bfloat16
from ann_accel.backends.cpu.emit import Function, Module
from ann_accel.backends.cpu.frame import Frame, Tile, View
from ann_accel.backends.cpu.layout import Columns
from ann_accel.backends.cpu.values import INT, POINTER, Index, Pointer, type_of
from ann_accel.plan.graph import Node


def emit_copies(frame: Frame, node: Node, tile: Tile) -> None:
    """Emit the refresh of a value's copies, for a tile that has just changed."""
    if node in frame.layout.transposed:
        _emit_transposed(frame, node, tile)
    if node in frame.layout.paired:
        _emit_row_pairs(frame, node, tile)


def _vectors(emit: Function, columns: Columns, tile: Tile) -> Iterator[tuple[Index, Index, Index]]:
    """Yield (panel, offset, column) inside a loop over the vectors of one of a tile's rows."""
    with emit.loop(0, columns.panels if tile.panel is None else 1) as number:
        panel = number if tile.panel is None else tile.panel
        first = panel * columns.panel_width
        width = emit.value(columns.width - first).at_most(columns.panel_width)
        with emit.loop(0, width, columns.lanes) as offset:
            yield panel, offset, first + offset


def transpose(module: Module, name: str, dtype: np.dtype[Any], to_bfloat16: bool) -> None:
    """Emit the transpose of one square of vectors, as repeated perfect shuffles.

    Its arguments are the source, the destination, their strides, and the number of source columns
    that are not padding.
    """
    lanes = module.target.vector_bytes // dtype.itemsize
    half = lanes // 2
    with Function(module, name, [POINTER, POINTER, INT, INT, INT]) as emit:
        source, destination = (Pointer(address, type_of(dtype)) for address in emit.arguments[:2])
        source_stride, stride, width = emit.arguments[2:]
        rows = [(source + i * source_stride).load(lanes) for i in range(lanes)]
        picks = [[start + j // 2 + j % 2 * lanes for j in range(lanes)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [rows[i].shuffle(each, rows[i + half]) for i in range(half) for each in picks]
        if to_bfloat16:
            seconds = [rows[i].where(width > i, 0.0) for i in range(1, lanes, 2)]
            rows = list(map(bfloat16.pair_vectors, rows[::2], seconds))
        for i, row in enumerate(rows):
            (destination + i * stride).store(row)


def _emit_transposed(frame: Frame, state: Node, tile: Tile) -> None:
    emit, layout = frame.emit, frame.layout
    original, copy = layout.buffers[state], layout.transposed[state]
    source, destination = frame.view(original, tile.first_row), frame.view(copy)
    routine = emit.module.routine(transpose, layout.dtype, layout.uses_bfloat16)
    with emit.loop(0, tile.height, layout.lanes) as row:
        for panel, offset, column in _vectors(emit, original.columns, tile):
            new_row = column // 2 if layout.uses_bfloat16 else column
            place = destination.cell(copy.columns, new_row, tile.first_row + row)
            sizes = [source.row_stride, copy.row_stride, state.shape[1] - column]
            emit.call(routine, [source.at(row, panel, offset), place, *sizes])


def _emit_row_pairs(frame: Frame, node: Node, tile: Tile) -> None:
    """Emit the rounding of a tile into bfloat16 pairs of rows. Its first row must be even."""
    emit, original = frame.emit, frame.layout.buffers[node]
    height = emit.value(tile.height)
    source = frame.view(original, tile.first_row)
    pairs = frame.view(frame.layout.paired[node], tile.first_row // 2)
    with emit.loop(0, height, 2) as row:
        rows = row, (height - 1).at_most(row + 1)
        for panel, offset, _ in _vectors(emit, original.columns, tile):
            first, second = (source.at(i, panel, offset).load(bfloat16.LANES) for i in rows)
            pair = bfloat16.pair_vectors(first, second.where(row + 1 < height, 0.0))
            pairs.at(row // 2, panel, offset).store(pair)


def column_pairs(frame: Frame, node: Node, tile: Tile) -> View:
    """Emit the rounding of a tile of a left operand, into the worker's own scratch rows."""
    emit, original = frame.emit, frame.layout.buffers[node]
    source, pairs = frame.view(original, tile.first_row), frame.view(frame.layout.scratch)
    with emit.loop(0, tile.height) as row:
        for panel, offset, column in _vectors(emit, original.columns, tile):
            vector = source.at(row, panel, offset).load(bfloat16.LANES)
            if node.shape[1] % 2:
                vector = vector.where(frame.column_numbers(column) < node.shape[1], 0.0)
            pairs.at(row, 0, column // 2).store(bfloat16.pair_lanes(vector))
    return pairs
