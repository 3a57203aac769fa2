"""Products that a block computes for itself, because they are too small for a library call."""

from ann_accel.backends.cuda.blocks import Block
from ann_accel.backends.cuda.layout import THREADS
from ann_accel.plan.graph import Node

FEWEST_LANES, MOST_LANES = 8, 128
UNROLL = 4  # loads in flight for each thread


def _factors(
    block: Block, node: Node, rows: list[str], k: str, column: str
) -> tuple[list[str], str]:
    """Return the left factor for each of the rows, and the right factor that they share."""
    a, b = node.args[0], node.args[-1]
    if node.detail == "1b":
        return ["1"], block.load(b, k, column)
    if node.detail == "aTb":
        return [block.load(a, k, row) for row in rows], block.load(b, k, column)
    right = (column, k, "transposed") if node.detail == "abT" else (k, column)
    return [block.load(a, row, k) for row in rows], block.load(b, *right)


def emit_product(block: Block, node: Node) -> None:
    """Give each thread one column of all the tile's rows, and one slice of the depth."""
    emit, tile = block.emit, block.tile
    width = tile.most_columns or node.shape[1]
    lanes = min(max(1 << (width - 1).bit_length(), FEWEST_LANES), MOST_LANES)
    slices = THREADS // lanes
    lane, own_slice = f"thread % {lanes}", f"thread / {lanes}"
    batch = "step.total" if node.args[0].timed else "rows"
    depth = node.args[0].shape[1] if node.by_row else batch
    first, end = block.columns(node.shape[1])
    # A short tile repeats its last row, so that the inner loop has no branch.
    rows = [
        emit.let("int", block.at(f"lesser({i}, {tile.height} - 1)")) for i in range(tile.most_rows)
    ]

    with emit.loop(first, end, lanes) as start:
        column = emit.let("int", f"{start} + {lane}")
        sums = [emit.let("real", 0) for _ in rows]
        with emit.when(f"{column} < {end}"):
            emit.line(f"#pragma unroll {UNROLL}")
            with emit.loop(own_slice, depth, slices) as k:
                lefts, right = _factors(block, node, rows, k, column)
                right = emit.let("real", right)
                for total, left in zip(sums, lefts, strict=True):
                    emit.line(f"{total} += {left} * {right};")
        for i, total in enumerate(sums):
            emit.line(f"scratch[{i * THREADS} + thread] = {total};")
        emit.synchronize()
        with emit.when(f"{column} < {end}"), emit.loop(own_slice, tile.height, slices) as row:
            total = emit.let("real", 0)
            with emit.loop(lane, THREADS, lanes) as thread:
                emit.line(f"{total} += scratch[{row} * {THREADS} + {thread}];")
            block.store(node, block.at(row), column, total)
        emit.synchronize()
