"""Products that a block computes for itself, because they are too small for a library call.

They are bound by the latency of successive round trips to global memory, so each trip carries
as many 128-bit loads as the registers hold. A thread sums four rows by one pack of columns over
a slice of the depth, and the slices are then added in a fixed order.
"""

from typing import NamedTuple

from ann_accel.backends.compiled import ceil_divide
from ann_accel.backends.cuda.blocks import ThreadBlock
from ann_accel.backends.cuda.launches import PRODUCT_COLUMNS, ROW_TILE, THREADS
from ann_accel.backends.cuda.layout import STAGING_BYTES, VECTOR_BYTES, SharedTile
from ann_accel.plan.graph import Node

FEWEST_LANES, MOST_LANES = 8, 64  # threads that lie side by side across the columns
LOADS_IN_FLIGHT = 12  # for each thread; more would spill registers
MOST_STAGED_ROWS = 256
SUMMED_ROWS = 8  # that a thread loads in one trip, which covers a batch of 256


class ThreadMap(NamedTuple):
    """How a block's threads divide a tile of the result, with C expressions for this thread."""

    lanes: int
    slices: int
    rows: int  # that one thread sums
    lane: str
    slice: str
    first_row: str = "0"


def emit_product(block: ThreadBlock, node: Node) -> None:
    if node.by_row:
        _emit_rows_by_weights(block, node)
    elif node.detail == "1b":
        _emit_column_sums(block, node)
    else:
        _emit_sum_over_batch(block, node)


def _emit_rows_by_weights(block: ThreadBlock, node: Node) -> None:
    """Emit a @ b or a @ b.T. A block uses each weight once, so those go straight to registers."""
    emit, tile, size = block.emit, block.tile, block.layout.vector
    width, depth = node.shape[1], node.args[0].shape[1]
    lanes = 1 << (ceil_divide(width, size) - 1).bit_length()
    lanes = min(max(lanes, FEWEST_LANES), MOST_LANES)
    slices = THREADS // lanes
    # Neighbouring threads read neighbouring weights, whichever way the matrix lies.
    if node.detail == "abT":
        threads = ThreadMap(lanes, slices, ROW_TILE, f"(thread / {slices})", f"(thread % {slices})")
    else:
        threads = ThreadMap(lanes, slices, ROW_TILE, f"(thread % {lanes})", f"(thread / {lanes})")
    rounds = ceil_divide(depth, size * slices)
    is_near = isinstance(block.layout.source(node.args[0], block.kernel), SharedTile)
    most_rounds = LOADS_IN_FLIGHT // (size if is_near else size + ROW_TILE)
    rounds_a_trip = ceil_divide(rounds, ceil_divide(rounds, most_rounds))
    trip = rounds_a_trip * slices * size  # of the depth

    with emit.loop(0, width, lanes * size, once=width <= lanes * size) as start:
        column = emit.let("int", f"{start} + {threads.lane} * {size}")
        sums = emit.packs(size, tile.most_rows)
        with (
            emit.when(f"{column} < {width}"),
            emit.loop(f"{threads.slice} * {size}", depth, trip, once=depth <= trip) as first,
        ):
            _emit_trip(block, node, sums, column, first, rounds_a_trip, slices * size)
        used = min(slices, ceil_divide(depth, size))
        _add_slices(block, node, threads, sums, start, used)
        if width > lanes * size:
            emit.synchronize()


def _emit_trip(
    block: ThreadBlock, node: Node, sums: str, column: str, first: str, rounds: int, gap: int
) -> None:
    """Load several squares of weights, `gap` apart along the depth, and then multiply by them.

    A branch would hold the loads back, so what lies past an end is read from that end instead.
    """
    emit, tile, size = block.emit, block.tile, block.layout.vector
    a, b = node.args
    width, depth, is_transposed = node.shape[1], a.shape[1], node.detail == "abT"
    last_pack = (depth - 1) // size * size
    squares = emit.packs(size, rounds, size)
    with emit.unrolled(rounds) as turn, emit.unrolled(size) as i:
        k = f"{first} + {turn} * {gap}"
        if is_transposed:
            place = f"lesser({column} + {i}, {width - 1})", f"lesser({k}, {last_pack})"
        else:
            place = f"lesser({k} + {i}, {depth - 1})", column
        emit.line(f"{squares}[{turn}][{i}] = {block.load(b, *place, size)};")
    with emit.unrolled(rounds) as turn, emit.unrolled(tile.most_rows) as row:
        k = emit.let("int", f"{first} + {turn} * {gap}")
        place = block.at(f"lesser({row}, {tile.height} - 1)"), f"lesser({k}, {last_pack})"
        left = emit.let(f"const Pack<{size}>", block.load(a, *place, size))
        with emit.unrolled(size) as i, emit.unrolled(size) as j:
            right = f"{squares}[{turn}]" + (f"[{j}].at[{i}]" if is_transposed else f"[{i}].at[{j}]")
            factors = [f"{left}.at[{i}]", right]
            within = f"{k} + {i} < {depth}" if depth % size else f"{k} < {depth}"
            if depth % (rounds * gap):
                factors[0] = f"({within} ? {factors[0]} : (real)0)"
            if depth % size and is_transposed:  # Padding may hold a NaN.
                factors[1] = f"({within} ? {factors[1]} : (real)0)"
            emit.line(f"{sums}[{row}].at[{j}] += {' * '.join(factors)};")


def _depth(node: Node) -> str:
    return "step.total" if node.args[0].timed else "step.count"


def _emit_column_sums(block: ThreadBlock, node: Node) -> None:
    """Emit the sum of b's rows. Each number is used once, so none is staged."""
    emit, tile, size = block.emit, block.tile, block.layout.vector
    lanes = PRODUCT_COLUMNS // size
    threads = ThreadMap(lanes, THREADS // lanes, 1, f"(thread % {lanes})", f"(thread / {lanes})")
    depth, sums = _depth(node), emit.packs(size, 1)
    column = emit.let("int", f"{tile.first_column} + {threads.lane} * {size}")
    with (
        emit.when(f"{column} < {node.shape[1]}"),
        emit.loop(threads.slice, depth, SUMMED_ROWS * threads.slices) as first,
        emit.unrolled(SUMMED_ROWS) as turn,
    ):
        k = emit.let("int", f"{first} + {turn} * {threads.slices}")
        row = block.load(node.args[0], f"lesser({k}, {depth} - 1)", column, size)
        term = emit.let(f"const Pack<{size}>", row)
        with emit.unrolled(size) as j:
            emit.line(f"{sums}[0].at[{j}] += {k} < {depth} ? {term}.at[{j}] : (real)0;")
    _add_slices(block, node, threads, sums, tile.first_column, threads.slices)


def _emit_sum_over_batch(block: ThreadBlock, node: Node) -> None:
    """Emit a.T @ b, from operands that are staged in shared memory."""
    emit, tile, size = block.emit, block.tile, block.layout.vector
    lanes, rows = PRODUCT_COLUMNS // size, min(ROW_TILE, tile.most_rows)
    team = lanes * tile.most_rows // rows  # the threads that cover the tile once
    lane, first_row = f"(thread % {lanes})", f"(thread % {team} / {lanes} * {rows})"
    threads = ThreadMap(lanes, THREADS // team, rows, lane, f"(thread / {team})", first_row)
    a_packs, b_packs = ceil_divide(tile.most_rows, size), ceil_divide(tile.most_columns, size)
    chunk = min(STAGING_BYTES // VECTOR_BYTES // (a_packs + b_packs), MOST_STAGED_ROWS)
    a = _Staged(node.args[0], tile.first_row, a_packs, 0)
    b = _Staged(node.args[1], tile.first_column, b_packs, chunk * a_packs)

    sums = emit.packs(size, rows)
    with emit.loop(0, _depth(node), chunk) as start:
        count = emit.let("int", f"lesser({chunk}, {_depth(node)} - {start})")
        _stage(block, [a, b], start, count, chunk)
        emit.synchronize()
        with (
            emit.when(f"{lane} < {b_packs}"),
            emit.loop(threads.slice, count, threads.slices, unroll=2) as k,
        ):
            address = f"shared + {k} * {a_packs * size} + {first_row}"
            left = emit.let(f"const Pack<{rows}>", f"load<{rows}>({address})")
            address = f"shared + ({b.offset} + {k} * {b_packs} + {lane}) * {size}"
            right = emit.let(f"const Pack<{size}>", f"load<{size}>({address})")
            with emit.unrolled(rows) as row, emit.unrolled(size) as j:
                emit.line(f"{sums}[{row}].at[{j}] += {left}.at[{row}] * {right}.at[{j}];")
        emit.synchronize()
    _add_slices(block, node, threads, sums, tile.first_column, threads.slices)


class _Staged(NamedTuple):
    """The columns of an operand that a tile needs, and their place in shared memory."""

    node: Node
    first_column: str
    packs: int  # in a row
    offset: int  # in packs


def _stage(block: ThreadBlock, operands: list[_Staged], start: str, count: str, most: int) -> None:
    """Copy `count` rows of each operand into shared memory, in one trip."""
    emit, size = block.emit, block.layout.vector
    registers = [emit.packs(size, ceil_divide(most * each.packs, THREADS)) for each in operands]
    for is_loading in (True, False):
        for (node, first_column, packs, offset), held in zip(operands, registers, strict=True):
            with emit.unrolled(ceil_divide(most * packs, THREADS)) as turn:
                index = emit.let("unsigned", f"{turn} * {THREADS} + thread")
                if is_loading:
                    row = f"{start} + lesser({index} / {packs}, {count} - 1)"
                    last_pack = (node.shape[1] - 1) // size * size
                    column = f"lesser({first_column} + {index} % {packs} * {size}, {last_pack})"
                    emit.line(f"{held}[{turn}] = {block.load(node, row, column, size)};")
                else:
                    copy = f"store(shared + ({offset} + {index}) * {size}, {held}[{turn}]);"
                    emit.line(
                        f"if ({index} < {most * packs}) " * (most * packs % THREADS > 0) + copy
                    )


def _add_slices(
    block: ThreadBlock, node: Node, threads: ThreadMap, sums: str, start: str, used: int
) -> None:
    """Add up the first `used` slices' sums for the columns from `start` on, and store them."""
    emit, tile, size = block.emit, block.tile, block.layout.vector
    _, end = block.columns(node.shape[1])

    def scratch(row: str, part: str, lane: str) -> str:
        """An odd number of packs between slices keeps their threads in different banks."""
        slot = f"(({row}) * {threads.slices} + {part}) * {threads.lanes + 1} + {lane}"
        return f"shared + ({slot}) * {size}"

    with emit.unrolled(threads.rows) as row:
        place = scratch(f"{threads.first_row} + {row}", threads.slice, threads.lane)
        emit.line(f"store({place}, {sums}[{row}]);")
    emit.synchronize()
    once = tile.most_rows * threads.lanes <= THREADS
    with emit.loop("thread", f"{tile.height} * {threads.lanes}", THREADS, once=once) as index:
        row, lane = f"{index} / {threads.lanes}", f"{index} % {threads.lanes}"
        column = emit.let("int", f"{start} + {lane} * {size}")
        with emit.when(f"{column} < {end}"):
            total = emit.packs(size)
            with emit.loop(0, used, unroll=4) as part:
                term = emit.let(f"const Pack<{size}>", f"load<{size}>({scratch(row, part, lane)})")
                with emit.unrolled(size) as j:
                    emit.line(f"{total}.at[{j}] += {term}.at[{j}];")
            block.store(node, block.at(row), column, total)
