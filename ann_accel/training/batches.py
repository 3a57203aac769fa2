"""Cuts an epoch into batches, and tabulates what each step needs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.interface import Steps
from ann_accel.training.passes import consecutive

# An epoch is tabulated a block at a time, so that the tables stay small.
BLOCK_BATCHES, BLOCK_ROWS = 4096, 1 << 18


class Block(NamedTuple):
    """Consecutive batches, less those whose weight is zero in the precision of training."""

    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    weights: NDArray[Any]


def blocks(
    order: NDArray[np.int64], size: int, weight: NDArray[Any] | None, dtype: np.dtype[Any]
) -> Iterator[Block]:
    block_rows = size * min(BLOCK_BATCHES, max(1, BLOCK_ROWS // size))
    for first in range(0, len(order), block_rows):
        rows = order[first : first + block_rows]
        starts, counts = consecutive(len(rows), size)
        if weight is None:
            yield Block(rows, starts, counts, counts)
        else:
            sums = np.add.reduceat(weight[rows, 0], starts, dtype=np.float64)
            if (kept := sums > np.finfo(dtype).smallest_normal).any():
                yield Block(rows, starts[kept], counts[kept], sums[kept])


def tabulate(
    block: Block, alpha: float, settings: Sequence[Any], part_rows: int | None
) -> tuple[Steps, NDArray[np.int64]]:
    """Return the steps for `Train`, or for `TrainInParts` if given a part's size.

    With them comes the number of the batch that each step belongs to.
    """
    scalars = np.empty((len(block.starts), 2 + len(settings)))
    for i, column in enumerate((1 / block.weights, alpha / block.weights, *settings)):
        scalars[:, i] = column
    batch = np.arange(len(scalars))
    if part_rows is None:
        return Steps(block.rows, block.starts, block.counts, scalars), batch
    offsets = np.arange(0, block.counts.max(), part_rows)
    batch, part = np.nonzero(offsets < block.counts[:, None])
    remaining = block.counts[batch] - offsets[part]
    scalars = np.column_stack([scalars[batch], remaining <= part_rows])
    scalars[:, 1] *= scalars[:, -1]  # The L2 term counts once, in the last part.
    starts = block.starts[batch] + offsets[part]
    return Steps(block.rows, starts, np.minimum(remaining, part_rows), scalars), batch
