"""Data that may not fit in memory, read a run of rows at a time: arrays on disk."""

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
from ann_accel.data.matrices import READABLE, RowError, float_dtype
from ann_accel.data.prefetch import prefetch
from ann_accel.data.resident import host_array
from ann_accel.data.targets import as_target_array

CHUNK_BYTES = 16 << 20  # Larger ones are no faster to check, convert or predict.


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a source. An estimator takes it in the place of X."""

    source: "Source"
    first: int
    X: Any
    y: Any = None
    weight: Any = None

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Make errors about these rows name their place in the source."""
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
            raise ValueError(f"In {self.source.span(self.first, rows)}: {error}") from error


def values_and_header(X: Any) -> tuple[Any, Any]:
    """Return X's values, and for a chunk, the object that has its columns' names."""
    return (X.X, X.source.header) if isinstance(X, Chunk) else (X, None)


class Source:
    """X, and optionally y and sample weights, of any size."""

    n_rows: int
    is_counted = True  # Otherwise `n_rows` is not known, and the rows can be read only once.
    row_bytes: int
    column_dtypes: list[np.dtype[Any]]  # as they are stored, which may be narrower than a chunk
    header: Any  # a stand-in for X that has its columns, with their names if there are any
    array: Any = None  # X, if any rows can be sliced from it
    storage_chunk_rows: float = math.inf  # the rows that its storage decodes at once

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
        """Read all the rows in order. Without `inputs`, the chunks' X is None."""
        size = self.rows_per_chunk(budget)
        for first in range(0, self.n_rows, size):
            rows = slice(first, min(first + size, self.n_rows))
            X = read(self.array, rows) if inputs else None
            yield Chunk(self, first, X, *self._labels(rows))

    def prefetched(self, budget: int) -> Generator[Chunk, None, None]:
        """Read all the rows in order, each chunk while the one before it is in use."""
        return prefetch(self.chunks(budget))

    def rows_per_chunk(self, budget: int) -> int:
        """A chunk may be held several times over, and at twice its width."""
        rows = max(min(CHUNK_BYTES, budget // 16) // (self.row_bytes + 16), 1)
        whole = (
            self.storage_chunk_rows * self.row_bytes <= budget // 4
        )  # Part of a chunk costs as much.
        return (
            int(max(rows // self.storage_chunk_rows, 1) * self.storage_chunk_rows)
            if whole
            else rows
        )

    def _labels(self, rows: slice) -> list[Any]:
        parts = {"y": self._y, "sample_weight": self._weight}
        return [read(a, rows, name) if np.ndim(a) else a for name, a in parts.items()]

    def whole(self, budget: int, narrow: bool = False) -> Chunk:
        """Return all rows, with X mapped from a file unless it is small, and the rest in memory.

        With `narrow`, a file of whole numbers keeps their dtype, unless some are missing.
        """
        if isinstance(self.array, np.ndarray) and self.array.dtype in READABLE:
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
            odd = chunk.X.dtype.kind in "fiu" and chunk.X.dtype not in READABLE
            dtype = own if narrow else float_dtype(chunk.X.dtype) if odd else chunk.X.dtype
            X.add(chunk.X.astype(dtype, copy=False))
            ys.append(chunk.y)
            weights.append(chunk.weight)
        y, weight = _joined(ys), _joined(weights)
        return Chunk(self, 0, X.result(), y, weight)

    def file_of(self, row: int) -> str:
        """Return words that follow a row's number, and name the file that holds it."""
        return ""

    def span(self, first: int, rows: int) -> str:
        return f"rows {first} to {first + rows - 1}{self.file_of(first)}"


def _joined(parts: list[Any]) -> Any:
    """None, or a single number, is the same in every chunk."""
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
    if isinstance(array, np.memmap):
        return getattr(array, "_mmap", None) is not None  # Arithmetic on one gives a plain array.
    return type(array).__module__.partition(".")[0] in ("h5py", "zarr") and hasattr(array, "shape")


def as_row_major(X: Any, max_memory: float | None) -> Any:
    """Copy a column-major array, as most data frames give, if it is in memory and there is room.

    Otherwise each number of a shuffled row would miss the cache.
    """
    if (
        not isinstance(X, np.ndarray)
        or abs(X.strides[1]) <= abs(X.strides[0])
        or is_on_disk(X.base)
    ):
        return X
    is_small = X.nbytes <= (max_memory or memory.SMALL_BYTES)
    return np.ascontiguousarray(X) if is_small or X.nbytes <= memory.budget(max_memory) else X


def check_mapping(array: Any, name: str) -> None:
    """Touching a mapped page that its file no longer has would kill the process."""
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
