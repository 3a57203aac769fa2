"""Reads data that may not fit in memory, such as arrays on disk, in chunks of rows."""

import math
import mmap
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data import memory
from ann_accel.data.array_builder import ArrayBuilder
from ann_accel.data.matrices import NATIVE_DTYPES, RowError, float_dtype
from ann_accel.data.prefetch import prefetch
from ann_accel.data.resident import host_array
from ann_accel.data.targets import as_target_array

CHUNK_BYTES = 16 << 20  # Larger chunks are no faster to check, convert or predict.


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a source, from row `first` on. An estimator accepts it as X."""

    source: "Source"
    first: int
    X: Any
    y: Any = None
    weight: Any = None

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Make errors about these rows give their row numbers and file in the whole source."""
        try:
            yield
        except RowError as error:
            before, row, after = error.args
            row += self.first
            raise RowError(before, row, self.source.file_of(row) + after) from None
        except ValueError as error:
            rows = len(self.y if self.X is None else self.X)
            if rows == self.source.n_rows:
                raise
            span = f"rows {self.first} to {self.first + rows - 1}{self.source.file_of(self.first)}"
            raise ValueError(f"In {span}: {error}") from error


def values_and_header(X: Any) -> tuple[Any, Any]:
    """Return X's values and, if X is a chunk, an empty table that has its column names."""
    return (X.X, X.source.header) if isinstance(X, Chunk) else (X, None)


class Source:
    """The base class for reading X, and optionally y and sample weights, in chunks.

    A subclass sets the attributes below before it calls `__init__`. Unless it has an `array`, it
    also overrides `chunks`, which gets each chunk's y and weights from `_labels`.
    """

    n_rows: int
    is_counted = True  # Otherwise `n_rows` is not known, and the rows can be read only once.
    row_bytes: int
    column_dtypes: list[np.dtype[Any]]  # in storage, which may be narrower than a chunk's dtype
    header: Any  # a stand-in for X that has its columns, with their names if there are any
    array: Any = None  # X itself, if it allows random access to its rows
    storage_chunk_rows: float = math.inf  # the rows that the file format decodes at once

    def __init__(self, y: Any, weight: Any) -> None:
        self._keep_labels(y, weight)
        self._check_rows(self.n_rows)

    def _keep_labels(self, y: Any, weight: Any) -> None:
        if y is not None and not is_on_disk(y):
            y = as_target_array(y)
        if weight is not None and not is_on_disk(weight):
            weight = np.asanyarray(host_array(weight))
        self._y, self._weight = y, weight

    def _check_rows(self, n_rows: int) -> None:
        for name, values in (("y", self._y), ("sample_weight", self._weight)):
            if np.ndim(values) and values.shape[0] != n_rows:
                raise ValueError(
                    f"X and {name} have inconsistent numbers of samples: "
                    f"[{n_rows}, {values.shape[0]}]."
                )
        if not n_rows:
            raise ValueError("X has 0 samples.")

    def chunks(self, budget: int, inputs: bool = True) -> Iterator[Chunk]:
        """Yield all rows in order, within `budget` bytes. Without `inputs`, X is not read."""
        size = self.rows_per_chunk(budget)
        for first in range(0, self.n_rows, size):
            rows = slice(first, min(first + size, self.n_rows))
            X = read(self.array, rows) if inputs else None
            yield Chunk(self, first, X, *self._labels(rows))

    def prefetched(self, budget: int) -> Generator[Chunk, None, None]:
        """Yield the chunks, reading each on a background thread while the last is in use."""
        return prefetch(self.chunks(budget))

    def rows_per_chunk(self, budget: int) -> int:
        """Return a chunk size that leaves space in the budget for several widened copies."""
        rows = max(min(CHUNK_BYTES, budget // 16) // (self.row_bytes + 16), 1)
        stored = self.storage_chunk_rows  # Part of a stored chunk costs as much to read as all.
        fits = stored * self.row_bytes <= budget // 4
        return int(max(rows // stored, 1) * stored) if fits else rows

    def _labels(self, rows: slice) -> list[Any]:
        parts = {"y": self._y, "sample_weight": self._weight}
        return [read(a, rows, name) if np.ndim(a) else a for name, a in parts.items()]

    def whole(self, budget: int, narrow: bool = False) -> Chunk:
        """Return all rows as one chunk, whose X is a memory-mapped file unless it is small.

        With `narrow`, integers keep their dtype in that file, unless some are missing.
        """
        if isinstance(self.array, np.ndarray) and self.array.dtype in NATIVE_DTYPES:
            return Chunk(self, 0, self.array, *self._labels(slice(0, self.n_rows)))
        on_disk = self.n_rows * self.row_bytes > budget // 2
        own = np.result_type(*set(self.column_dtypes)) if narrow and on_disk else np.dtype(float)
        narrow = own.kind in "biu" and own.itemsize < 8
        X = ArrayBuilder(self.n_rows, on_disk)
        ys, weights = [], []
        for chunk in self.chunks(budget):
            if narrow and np.isnan(chunk.X).any():
                del X
                return self.whole(budget)
            is_unusual = chunk.X.dtype.kind in "fiu" and chunk.X.dtype not in NATIVE_DTYPES
            dtype = own if narrow else float_dtype(chunk.X.dtype) if is_unusual else chunk.X.dtype
            X.add(chunk.X.astype(dtype, copy=False))
            ys.append(chunk.y)
            weights.append(chunk.weight)
        return Chunk(self, 0, X.result(), _concatenate(ys), _concatenate(weights))

    def file_of(self, row: int) -> str:
        """Return the text that follows a row number in an error message, to name its file."""
        return ""


def _concatenate(parts: list[Any]) -> Any:
    """Concatenate the chunks' labels. None or a single number is the same in every chunk."""
    return np.concatenate(parts) if np.ndim(parts[0]) else parts[0]


class ArraySource(Source):
    def __init__(self, X: Any, y: Any, weight: Any) -> None:
        self.array, self.n_rows = X, X.shape[0]
        self.row_bytes = math.prod(X.shape[1:]) * X.dtype.itemsize
        self.column_dtypes = [X.dtype] * X.shape[-1]
        self.storage_chunk_rows = (getattr(X, "chunks", None) or [1])[0]
        self.header = np.empty((1, X.shape[-1]))
        super().__init__(y, weight)
        check_mapping(X, "X")


def is_on_disk(array: Any) -> bool:
    """Return whether this is a memory map, an HDF5 dataset or a Zarr array."""
    if isinstance(array, np.memmap):
        return getattr(array, "_mmap", None) is not None  # A computed memmap has no file.
    return type(array).__module__.partition(".")[0] in ("h5py", "zarr") and hasattr(array, "shape")


def as_row_major(X: Any, max_memory: float | None) -> Any:
    """Return a row-major copy of a column-major array, if it is in memory and fits the budget.

    Most data frames are column-major, and each value of a shuffled row would then miss the cache.
    """
    is_column_major = isinstance(X, np.ndarray) and abs(X.strides[1]) > abs(X.strides[0])
    if not is_column_major or is_on_disk(X.base):
        return X
    is_small = X.nbytes <= (max_memory or memory.SMALL_BYTES)
    return np.ascontiguousarray(X) if is_small or X.nbytes <= memory.budget(max_memory) else X


def check_mapping(array: Any, name: str) -> None:
    """Raise an error if a memory map's file was truncated, since reading it would crash."""
    if (mapping := getattr(array, "_mmap", None)) is None:
        return
    skipped = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
    present = mapping.size() - skipped
    if present < len(mapping):
        start = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        row = max(present - start, 0) // max(array.strides[0], 1) if array.flags.c_contiguous else 0
        raise ValueError(f"{name}'s file {array.filename} has been truncated, from row {row} on.")


def read(array: Any, rows: slice, name: str = "X") -> NDArray[Any]:
    check_mapping(array, name)
    try:
        is_text = array.dtype.kind in "OS" and hasattr(array, "asstr")  # h5py gives bytes.
        values = (array.asstr() if is_text else array)[rows]
    except Exception as error:  # Each codec fails with a type of its own.
        raise ValueError(
            f"{name} cannot be read in rows {rows.start} to {rows.stop - 1}, where it may be "
            f"damaged or truncated: {error}"
        ) from error
    return values.astype(object) if values.dtype.kind == "T" else values
