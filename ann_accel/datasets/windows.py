"""Epochs over more rows than memory holds, a window of them at a time.

The rows are cut into regions, and each region into one run for each window. An epoch deals every
region's runs out at random, so each window is a fair sample even of a file that is sorted.
"""

import math
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.interface import Shuffle
from ann_accel.data.packed_rows import PackedRows
from ann_accel.data.prefetch import prefetch
from ann_accel.data.sources import check_mapping, read
from ann_accel.datasets.examples import Examples, joined
from ann_accel.datasets.sampler import (
    RUN_ROWS,
    Preprocess,
    RandomSource,
    RowOrder,
    SamplerState,
    Waiting,
    WeightRuns,
)
from ann_accel.datasets.split import Rows, Split, held_out_count

# The budget holds two windows, the rows that are held out, and what is passing through.
WINDOW_SHARE, HELD_SHARE = 0.25, 0.2
WINDOW_BYTES = 64 << 20  # Larger ones are no faster, unless the storage has large chunks.
BOOKKEEPING_BYTES = 48  # for each row of a window
MOST_REGIONS, FEWEST_REGIONS, SHORTEST_RUN = 512, 64, 16


class RowsOnDisk(NamedTuple):
    """Checked rows on disk."""

    X: Any
    labels: NDArray[Any]  # a record for each row: "kept", "y" as encoded, and any "weight"
    n_kept: int
    chunk_rows: int  # the rows of X that are decoded at once
    dtype: np.dtype[Any]  # to hold X in

    @property
    def row_bytes(self) -> int:
        return self.X.shape[1] * self.dtype.itemsize + 2 * self.labels.itemsize

    def examples(self, X: Any, labels: NDArray[Any]) -> Examples:
        weight = labels["weight"].copy() if "weight" in (labels.dtype.names or ()) else None
        return Examples(X, labels["y"].copy(), weight)


def window_rows(row_bytes: int, chunk_rows: float, budget: int) -> int:
    most = int(budget * WINDOW_SHARE) // (row_bytes + BOOKKEEPING_BYTES)
    return int(min(most, max(WINDOW_BYTES // row_bytes, 2 * FEWEST_REGIONS * chunk_rows)))


class WindowSampler:
    """The `Sampler` of rows on disk. The order of its runs seeds the shuffle in each window."""

    def __init__(
        self,
        data: RowsOnDisk,
        budget: int,
        fraction: float | None,
        source: RandomSource,
    ) -> None:
        n_rows, chunk_rows = len(data.labels), data.chunk_rows
        self._data = data
        self._size = window_rows(data.row_bytes, chunk_rows, budget)
        self._regions = max(min(MOST_REGIONS, self._size // max(chunk_rows, SHORTEST_RUN)), 1)
        self._n_chunks = math.ceil(n_rows / chunk_rows)
        per_window = self._size // chunk_rows // self._regions * self._regions
        self._windows = math.ceil(self._n_chunks / per_window)
        self._runs = RowOrder(Split(self._regions * self._windows), source)
        self._is_shuffled = False
        self._buffers = [np.empty((self._size, data.X.shape[1]), data.dtype) for _ in range(2)]

        self._held = np.empty(0, np.int64)
        if fraction is not None:  # One row from each of so many equal stretches.
            most = max(int(budget * HELD_SHARE) // (2 * data.row_bytes + BOOKKEEPING_BYTES), 2)
            count = min(held_out_count(n_rows, fraction), most)
            edges = np.linspace(0, n_rows, count + 1).astype(np.int64)
            held = self._runs.first_generator().randint(edges[:-1], edges[1:], dtype=np.int64)
            self._held = held[data.labels["kept"][held]]
        self.n_rows = data.n_kept - len(self._held)

    def shuffle(self, shuffle: Shuffle = np.random.RandomState.shuffle) -> None:
        self._runs.shuffle(shuffle)
        self._is_shuffled = True

    def state(self) -> SamplerState:
        return self._runs.state()

    def prefetching(self, shuffle: Shuffle, waiting: Waiting) -> AbstractContextManager[None]:
        """The reading thread already works ahead."""
        return nullcontext()

    def weights(self, examples: Examples, preprocess: Preprocess, shuffles: bool) -> WeightRuns:
        data = self._data
        for first in range(0, len(data.labels), RUN_ROWS):
            labels = np.array(data.labels[first : first + RUN_ROWS])
            start, end = self._held.searchsorted([first, first + RUN_ROWS])
            labels["kept"][self._held[start:end] - first] = False
            if labels["kept"].any():  # X is not read: one row stands in for it.
                run = data.examples(examples.X[:1], labels[labels["kept"]])
                yield preprocess(run).weight[:, 0], None

    def training_chunks(self) -> Iterator[tuple[Examples, Rows]]:
        """Yield all rows, each window with its training rows. Each overwrites the one before."""
        buffer, n_rows = self._buffers[0], len(self._data.labels)
        for first in range(0, n_rows, self._size):
            yield self._read(np.array([first]), np.array([min(first + self._size, n_rows)]), buffer)

    def held_out(self) -> tuple[Examples, None]:
        data = self._data
        X = np.empty((len(self._held), data.X.shape[1]), data.dtype)
        for first in range(0, len(data.labels), self._size):
            start, end = self._held.searchsorted([first, first + self._size])
            rows = self._held[start:end] - first
            X[start:end] = read(data.X, slice(first, first + self._size))[rows]
        return data.examples(X, data.labels[self._held]), None

    def _read(self, starts: Rows, ends: Rows, buffer: NDArray[Any]) -> tuple[Examples, Rows]:
        data, lengths = self._data, ends - starts
        shifts = starts - (lengths.cumsum() - lengths)
        rows = np.arange(lengths.sum()) + shifts.repeat(lengths)
        is_plain = isinstance(data.X, np.ndarray) and data.X.flags.c_contiguous
        if is_plain and data.X.dtype == data.dtype:
            check_mapping(data.X, "X")  # One call, so that training never waits for the GIL.
            np.asarray(data.X).take(rows, 0, buffer[: len(rows)], "clip")
        elif isinstance(data.X, PackedRows):
            data.X.take(rows, buffer)
        else:
            for start, end, shift in np.column_stack([starts, ends, shifts]).tolist():
                buffer[start - shift : end - shift] = read(data.X, slice(start, end))
        labels = data.labels.take(rows)
        first, last = self._held.searchsorted([starts, ends])
        for i in np.flatnonzero(first < last).tolist():
            labels["kept"][self._held[first[i] : last[i]] - shifts[i]] = False
        return data.examples(buffer[: len(rows)], labels), np.flatnonzero(labels["kept"])

    def epoch(
        self, batch_size: int, preprocess: Preprocess
    ) -> Generator[tuple[Examples | None, Rows], None, None]:
        """Yield an epoch in whole batches, but for its last, reading ahead on a thread."""
        windows = self._whole_batches(batch_size)
        return prefetch((preprocess(examples), rows) for examples, rows in windows)

    def _whole_batches(self, size: int) -> Iterator[tuple[Examples, Rows]]:
        spare: list[Examples] = []
        buffers = self._buffers
        reader = (
            self._shuffled_windows
            if self._is_shuffled
            else partial(self._consecutive_windows, size)
        )
        for examples, rows in reader(lambda: buffers[0]):
            whole = len(rows) // size * size
            if whole < len(rows):
                spare.append(examples.subset(rows[whole:]))
            if whole:
                yield examples, rows[:whole]
                buffers.reverse()
            if sum(part.n_rows for part in spare) >= max(size, self._size // 8):
                examples = joined(spare)
                rows = np.arange(examples.n_rows // size * size)
                spare = [examples.subset(np.arange(len(rows), examples.n_rows))]
                yield examples, rows
        if any(part.n_rows for part in spare):
            examples = joined(spare)
            yield examples, np.arange(examples.n_rows)

    def _shuffled_windows(
        self, free: Callable[[], NDArray[Any]]
    ) -> Iterator[tuple[Examples, Rows]]:
        draws, n_rows = self._runs.training, len(self._data.labels)
        random = np.random.Generator(np.random.SFC64(zlib.crc32(draws.data)))
        runs = draws.reshape(self._regions, -1).argsort(axis=1)
        runs += np.arange(self._regions)[:, None] * self._windows
        for numbers in runs.T:
            chunks = np.array([numbers, numbers + 1]) * self._n_chunks // len(draws)
            starts, ends = (chunks * self._data.chunk_rows).clip(max=n_rows)
            examples, rows = self._read(starts, ends, free())
            random.shuffle(rows)
            yield examples, rows

    def _consecutive_windows(
        self, size: int, free: Callable[[], NDArray[Any]]
    ) -> Iterator[tuple[Examples, Rows]]:
        """End each window with a whole batch, so that the batches are those of a fit in memory."""
        first, n_rows = 0, len(self._data.labels)
        while first < n_rows:
            end = min(first + self._size, n_rows)
            examples, rows = self._read(np.array([first]), np.array([end]), free())
            if end < n_rows and len(rows) >= size:
                rows = rows[: len(rows) // size * size]
                end = first + int(rows[-1]) + 1
            yield examples, rows
            first = end
