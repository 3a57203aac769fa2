"""CUDA C that reads the data: a batch's rows, and products with a wide CSR matrix."""

import math
from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.compiled import DataFormat, ceil_divide
from ann_accel.backends.cuda.blocks import ThreadBlock
from ann_accel.backends.cuda.launches import BLOCK_ROWS, THREADS
from ann_accel.backends.cuda.layout import VECTOR_BYTES
from ann_accel.plan.graph import Node

GATHERED_PACKS = 8  # that a thread has in flight

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


def c_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def pack_size(array: Any) -> int:
    """Return how many of a data array's numbers one instruction can load, given how it lies."""
    if hasattr(array, "indptr") or array.strides[1] != array.itemsize:
        return 1
    aligned = math.gcd(VECTOR_BYTES, array.data.ptr, array.strides[0]) // array.itemsize
    return math.gcd(max(aligned, 1), array.shape[1], 4)


class Csr(NamedTuple):
    """A CSR matrix's arrays. The upload has sorted each row and merged its duplicates."""

    values: str
    starts: str
    columns: str

    @classmethod
    def of(cls, source: DataFormat, addresses: list[str]) -> "Csr":
        pairs = zip(map(c_type, (source.dtype, *source.index_dtypes)), addresses, strict=True)
        return cls._make(f"((const {kind}*){address})" for kind, address in pairs)


def _parts(node: Node) -> list[str]:
    return [f"call->data[{3 * node.detail + part}]" for part in range(3)]


def _data_row(block: ThreadBlock, position: str) -> str:
    position = f"step.start + {position}"
    return block.emit.let("long long", f"order ? order[{position}] : {position}")


def _own_row(block: ThreadBlock) -> str:
    """Return the data's row for this thread's row of the tile, or for the tile's last."""
    tile = block.tile
    index = _data_row(block, f"{tile.position} + lesser({block.row}, {tile.height} - 1)")
    if tile.time:
        return block.emit.let("long long", f"bounds[{index}] + {tile.time}")
    return index


def _span(block: ThreadBlock, csr: Csr, index: str) -> tuple[str, str]:
    """Return a row's first entry and its number of entries."""
    first = block.emit.let("long long", f"{csr.starts}[{index}]")
    return first, block.emit.let("int", f"{csr.starts}[{index} + 1] - {first}")


def emit_gather(block: ThreadBlock, node: Node, source: DataFormat, size: int) -> None:
    """Copy the tile's rows out of a data array, `size` numbers at a time."""
    if source.index_dtypes:
        _emit_scatter(block, node, source)
        return
    emit, (address, row_stride, column_stride) = block.emit, _parts(node)
    kind, width, gap = c_type(source.dtype), source.width, block.lanes * size
    packs = min(ceil_divide(width, gap), GATHERED_PACKS)
    start = emit.let("const char*", f"(const char*){address} + {_own_row(block)} * {row_stride}")
    trip = packs * gap
    step = emit.let("long long", source.dtype.itemsize if source.adjacent else column_stride)
    with (
        emit.when(f"{block.row} < {block.tile.height}"),
        emit.loop(f"{block.lane} * {size}", width, trip, once=width <= trip) as first,
    ):
        held = emit.packs(size, packs)
        with emit.unrolled(packs) as i:  # A branch would hold the loads back.
            column = f"lesser({first} + {i} * {gap}, {width - size})"
            emit.line(f"{held}[{i}] = load<{size}>((const {kind}*)({start} + {column} * {step}));")
        with emit.unrolled(packs) as i, emit.when(f"{first} + {i} * {gap} < {width}"):
            block.store(node, block.at(block.row), f"{first} + {i} * {gap}", f"{held}[{i}]")


def _emit_scatter(block: ThreadBlock, node: Node, source: DataFormat) -> None:
    """Spread the tile's rows of a CSR matrix out over zeros."""
    emit, csr, row = block.emit, Csr.of(source, _parts(node)), block.at(block.row)
    first, count = _span(block, csr, _own_row(block))
    with block.each_pack(source.width, block.layout.vector) as column:
        block.store(node, row, column, emit.packs(block.layout.vector))
    emit.synchronize()
    with (
        emit.when(f"{block.row} < {block.tile.height}"),
        emit.loop(block.lane, count, block.lanes) as i,
    ):
        entry = f"[{first} + {i}]"
        block.store_element(node, row, csr.columns + entry, csr.values + entry)


def emit_sparse_product(block: ThreadBlock, node: Node, source: DataFormat) -> None:
    csr = Csr.of(source, _parts(node.args[0]))
    if node.by_row:
        _emit_row_product(block, node, csr)
    else:
        _emit_transposed_product(block, node, csr)


def _emit_row_product(block: ThreadBlock, node: Node, csr: Csr) -> None:
    emit = block.emit
    first, count = _span(block, csr, _own_row(block))
    with block.each_pack(node.shape[1]) as column:
        total = emit.let("real", 0)
        with emit.loop(0, count, unroll=GATHERED_PACKS) as i:
            weight = block.element(node.args[1], f"{csr.columns}[{first} + {i}]", column)
            emit.line(f"{total} += {csr.values}[{first} + {i}] * {weight};")
        block.store_element(node, block.at(block.row), column, total)


def _emit_transposed_product(block: ThreadBlock, node: Node, csr: Csr) -> None:
    """Each thread fetches the tile's columns of one batch row, then sums one element of X.T @ b."""
    emit, tile = block.emit, block.tile
    total = emit.let("real", 0)
    with emit.loop(0, "step.count", THREADS) as start:
        with emit.unrolled(BLOCK_ROWS) as i:
            emit.line(f"shared[{i} * {THREADS} + thread] = 0;")
        with emit.when(f"{start} + thread < step.count"):
            first, count = _span(block, csr, _data_row(block, f"{start} + thread"))
            low, high = emit.let("int", 0), emit.let("int", count)
            with emit.scope(f"while ({low} < {high})"):
                middle = emit.let("int", f"({low} + {high}) / 2")
                before = f"{csr.columns}[{first} + {middle}] < {tile.first_row}"
                emit.line(f"if ({before}) {low} = {middle} + 1; else {high} = {middle};")
            with emit.loop(low, f"lesser({low} + {BLOCK_ROWS}, {count})") as i:
                own = emit.let("long long", f"{csr.columns}[{first} + {i}] - {tile.first_row}")
                with emit.when(f"{own} < {BLOCK_ROWS}"):
                    emit.line(f"shared[{own} * {THREADS} + thread] = {csr.values}[{first} + {i}];")
        emit.synchronize()
        with (
            block.each_pack(node.shape[1]) as column,
            emit.loop(0, f"lesser({THREADS}, step.count - {start})", unroll=4) as k,
        ):
            x = emit.let("real", f"shared[{block.row} * {THREADS} + {k}]")
            with emit.when(f"{x} != 0"):
                emit.line(
                    f"{total} += {x} * {block.element(node.args[1], f'{start} + {k}', column)};"
                )
        emit.synchronize()
    with block.each_pack(node.shape[1]) as column:
        block.store_element(node, block.at(block.row), column, total)
