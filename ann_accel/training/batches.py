"""Cuts an epoch into batches, and tabulates what each step needs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.interface import Steps
from ann_accel.core.objective import LossScalars
from ann_accel.core.steps import UpdateScalars

# An epoch is tabulated a block at a time, so that the tables stay small.
BLOCK_BATCHES, BLOCK_ROWS = 4096, 1 << 18


class Block(NamedTuple):
    """Consecutive batches, less those whose weight is zero in the precision of training."""

    first: int  # the epoch's rows before this block
    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    weights: NDArray[Any]


def consecutive(n_rows: int, size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the starts and the counts that cut so many rows into runs of one size."""
    if 0 < n_rows <= size:
        return np.zeros(1, np.int64), np.array([n_rows])
    starts = np.arange(0, n_rows, size)
    return starts, np.minimum(size, n_rows - starts)


def consecutive_steps(
    n_rows: int, size: int, rows: NDArray[np.int64] | None = None, scalars: Sequence[float] = ()
) -> Steps:
    """Return steps with equal scalars that take these `rows` in turn, or the first `n_rows`."""
    starts, counts = consecutive(n_rows, size)
    return Steps(rows, starts, counts, np.full((len(starts), len(scalars)), scalars, float))


def scalar_table(n_steps: int, columns: Sequence[Any]) -> NDArray[np.float64]:
    """Make each step's scalars from numbers, and from vectors with an entry for each step."""
    if n_steps == 1:  # This way is quicker, which shows in a call with one row.
        return np.array([[c[0] if type(c) is np.ndarray else c for c in columns]], np.float64)
    scalars = np.empty((n_steps, len(columns)))
    scalars[:] = [0.0 if isinstance(column, np.ndarray) else column for column in columns]
    for i, column in enumerate(columns):
        if isinstance(column, np.ndarray):
            scalars[:, i] = column
    return scalars


def block_rows(batch_size: int, most_rows: int) -> int:
    return batch_size * min(BLOCK_BATCHES, max(1, min(BLOCK_ROWS, most_rows) // batch_size))


def blocks(
    order: NDArray[np.int64],
    size: int,
    weights: NDArray[Any] | None,
    dtype: np.dtype[Any],
    most_rows: int,
) -> Iterator[Block]:
    length = block_rows(size, most_rows)
    for first in range(0, len(order), length):
        rows = order[first : first + length]
        starts, counts = consecutive(len(rows), size)
        if weights is None:
            yield Block(first, rows, starts, counts, counts)
        else:
            sums = np.add.reduceat(weights.take(rows), starts, dtype=np.float64)
            kept = sums > np.finfo(dtype).smallest_normal
            if kept.any():
                yield Block(first, rows, starts[kept], counts[kept], sums[kept])


def scalar_columns(scalars: NDArray[np.float64]) -> tuple[LossScalars, UpdateScalars]:
    """Return views of a training table's columns, by name."""
    columns = iter(scalars.T)
    loss = LossScalars._make(islice(columns, len(LossScalars._fields)))
    return loss, UpdateScalars._make(islice(columns, len(UpdateScalars._fields)))


def microbatches(steps: Steps, size: int) -> tuple[Steps, NDArray[np.int64]]:
    """Cut steps for `Train` into steps for `TrainOnMicrobatch`. Also return each one's batch."""
    offsets = np.arange(0, steps.counts.max(), size)
    batch, part = np.nonzero(offsets < steps.counts[:, None])
    remaining = steps.counts[batch] - offsets[part]
    scalars = steps.scalars[batch]
    loss, update = scalar_columns(scalars)
    update.is_last[:] = remaining <= size
    loss.decay[:] *= update.is_last  # The L2 term counts once.
    loss.first_row[:] = (loss.first_row + offsets[part]) % 2**32
    starts = steps.starts[batch] + offsets[part]
    return Steps(steps.order, starts, np.minimum(remaining, size), scalars), batch
