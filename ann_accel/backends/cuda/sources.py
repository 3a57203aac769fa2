"""CUDA C that reads the data: a batch's rows, and products with a wide CSR matrix."""

from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.compiled import Source
from ann_accel.backends.cuda.blocks import Block
from ann_accel.backends.cuda.layout import BLOCK_ROWS, THREADS
from ann_accel.plan.graph import Node

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


def c_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


class Csr(NamedTuple):
    """A CSR matrix's arrays. The upload has sorted each row and merged its duplicates."""

    values: str
    starts: str
    columns: str

    @classmethod
    def of(cls, source: Source, addresses: list[str]) -> "Csr":
        pairs = zip(map(c_type, (source.dtype, *source.index_dtypes)), addresses, strict=True)
        return cls._make(f"((const {kind}*){address})" for kind, address in pairs)


def _parts(node: Node) -> list[str]:
    return [f"call.data[{3 * node.detail + part}]" for part in range(3)]


def _data_row(block: Block, position: str) -> str:
    position = f"step.start + {position}"
    return block.emit.let("long long", f"call.order ? call.order[{position}] : {position}")


def _own_row(block: Block) -> str:
    """Return the data's row for this thread's row of the tile, or for the tile's last."""
    tile = block.tile
    index = _data_row(block, f"{tile.position} + lesser({block.row}, {tile.height} - 1)")
    if tile.time:
        return block.emit.let("long long", f"call.bounds[{index}] + {tile.time}")
    return index


def _span(block: Block, csr: Csr, index: str) -> tuple[str, str]:
    """Return a row's first entry and its number of entries."""
    first = block.emit.let("long long", f"{csr.starts}[{index}]")
    return first, block.emit.let("int", f"{csr.starts}[{index} + 1] - {first}")


def emit_gather(block: Block, node: Node, source: Source) -> None:
    emit, parts = block.emit, _parts(node)
    row = block.at(block.row)
    index = _own_row(block)
    with block.each_element(source.width) as column:
        address = f"{parts[0]} + {index} * {parts[1]} + {column} * {parts[2]}"
        value = "0" if source.index_dtypes else f"*(const {c_type(source.dtype)}*)({address})"
        block.store(node, row, column, emit.let("real", value))
    if source.index_dtypes:
        csr = Csr.of(source, parts)
        first, count = _span(block, csr, index)
        emit.synchronize()
        with (
            emit.when(f"{block.row} < {block.tile.height}"),
            emit.loop(block.lane, count, block.lanes) as i,
        ):
            block.store(node, row, f"{csr.columns}[{first} + {i}]", f"{csr.values}[{first} + {i}]")


def emit_sparse_product(block: Block, node: Node, source: Source) -> None:
    csr = Csr.of(source, _parts(node.args[0]))
    if node.by_row:
        _emit_row_product(block, node, csr)
    else:
        _emit_transposed_product(block, node, csr)


def _emit_row_product(block: Block, node: Node, csr: Csr) -> None:
    emit = block.emit
    first, count = _span(block, csr, _own_row(block))
    with block.each_element(node.shape[1]) as column:
        total = emit.let("real", 0)
        with emit.loop(0, count) as i:
            weight = block.load(node.args[1], f"{csr.columns}[{first} + {i}]", column)
            emit.line(f"{total} += {csr.values}[{first} + {i}] * {weight};")
        block.store(node, block.at(block.row), column, total)


def _emit_transposed_product(block: Block, node: Node, csr: Csr) -> None:
    """Each thread fetches the tile's columns of one batch row, then sums one element of X.T @ b."""
    emit, tile = block.emit, block.tile
    total = emit.let("real", 0)
    with emit.loop(0, "rows", THREADS) as start:
        with emit.loop(0, BLOCK_ROWS) as i:
            emit.line(f"scratch[{i} * {THREADS} + thread] = 0;")
        with emit.when(f"{start} + thread < rows"):
            first, count = _span(block, csr, _data_row(block, f"{start} + thread"))
            low, high = emit.let("int", 0), emit.let("int", count)
            with emit.scope(f"while ({low} < {high})"):
                middle = emit.let("int", f"({low} + {high}) / 2")
                before = f"{csr.columns}[{first} + {middle}] < {tile.first_row}"
                emit.line(f"if ({before}) {low} = {middle} + 1; else {high} = {middle};")
            with emit.loop(low, f"lesser({low} + {BLOCK_ROWS}, {count})") as i:
                own = emit.let("long long", f"{csr.columns}[{first} + {i}] - {tile.first_row}")
                with emit.when(f"{own} < {BLOCK_ROWS}"):
                    emit.line(f"scratch[{own} * {THREADS} + thread] = {csr.values}[{first} + {i}];")
        emit.synchronize()
        with (
            block.each_element(node.shape[1]) as column,
            emit.loop(0, f"lesser({THREADS}, rows - {start})") as k,
        ):
            x = emit.let("real", f"scratch[{block.row} * {THREADS} + {k}]")
            with emit.when(f"{x} != 0"):
                emit.line(f"{total} += {x} * {block.load(node.args[1], f'{start} + {k}', column)};")
        emit.synchronize()
    with block.each_element(node.shape[1]) as column:
        block.store(node, block.at(block.row), column, total)
