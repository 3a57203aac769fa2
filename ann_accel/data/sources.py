"""Data that may not fit in memory, read a run of rows at a time: arrays on disk."""

import math
import mmap
import tempfile
import weakref
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.matrices import READABLE, RowError, float_dtype
from ann_accel.data.resident import to_host
from ann_accel.data.targets import as_target_array

T = TypeVar("T")

PIECE_BYTES = 16 << 20  # Larger ones are no faster to check, convert or predict.


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a source. An estimator takes it in the place of X."""

    source: "Source"
    first: int
    X: Any
    y: Any = None
    weight: Any = None

    @contextmanager
    def located(self) -> Iterator[None]:
        """Make errors about these rows name their place in the source."""
        try:
            yield
        except RowError as error:
            before, row, after = error.args
            raise RowError(
                before, self.first + row, self.source.file_of(self.first + row) + after
            ) from None
        except ValueError as error:
            if (rows := len(self.y if self.X is None else self.X)) == self.source.n_rows:
                raise
            raise ValueError(f"In {self.source.span(self.first, rows)}: {error}") from error


def unwrapped(X: Any) -> tuple[Any, Any]:
    """Return X's values, and for a piece, the object that has its columns' names."""
    return (X.X, X.source.header) if isinstance(X, Piece) else (X, None)


class Source:
    """X, and optionally y and sample weights, of any size."""

    n_rows: int
    row_bytes: int
    header: Any  # a stand-in for X that has its columns, with their names if there are any
    array: Any = None  # X, if any rows can be sliced from it
    granule: float = math.inf  # the rows that its storage decodes at once

    def __init__(self, y: Any, weight: Any) -> None:
        self._y = y if y is None or is_on_disk(y) else as_target_array(y)
        self._weight = (
            weight if weight is None or is_on_disk(weight) else np.asanyarray(to_host(weight))
        )
        for name, values in (("y", self._y), ("sample_weight", self._weight)):
            if np.ndim(values) and values.shape[0] != self.n_rows:
                raise ValueError(
                    f"X and {name} have inconsistent numbers of samples: "
                    f"[{self.n_rows}, {values.shape[0]}]."
                )
        if not self.n_rows:
            raise ValueError("X has 0 samples.")

    def pieces(self, budget: int, inputs: bool = True) -> Iterator[Piece]:
        """Read all the rows in order. Without `inputs`, the pieces' X is None."""
        size = self.piece_rows(budget)
        for first in range(0, self.n_rows, size):
            rows = slice(first, min(first + size, self.n_rows))
            yield Piece(
                self, first, read(self.array, rows) if inputs else None, *self._labels(rows)
            )

    def piece_rows(self, budget: int) -> int:
        """A piece may be held several times over, and at twice its width."""
        rows = max(min(PIECE_BYTES, budget // 16) // (self.row_bytes + 16), 1)
        whole = self.granule * self.row_bytes <= budget // 4  # Part of a chunk costs as much.
        return int(max(rows // self.granule, 1) * self.granule) if whole else rows

    def _labels(self, rows: slice) -> list[Any]:
        parts = {"y": self._y, "sample_weight": self._weight}
        return [read(a, rows, name) if np.ndim(a) else a for name, a in parts.items()]

    def whole(self, budget: int) -> Piece:
        """Return all rows, with X mapped from a file unless it is small, and the rest in memory."""
        if isinstance(self.array, np.ndarray) and self.array.dtype in READABLE:
            return Piece(self, 0, self.array, *self._labels(slice(0, self.n_rows)))
        small, labels = self.n_rows * self.row_bytes <= budget // 2, list[Any]()
        X = Collector(self.n_rows, on_disk=not small)
        for piece in self.pieces(budget):
            odd = piece.X.dtype.kind in "fiu" and piece.X.dtype not in READABLE
            X.add(piece.X.astype(float_dtype(piece.X.dtype)) if odd else piece.X)
            labels.append((piece.y, piece.weight))
        y, weight = (
            np.concatenate(a) if np.ndim(a[0]) else a[0] for a in zip(*labels, strict=True)
        )
        return Piece(self, 0, X.result(), y, weight)

    def file_of(self, row: int) -> str:
        """Return words that follow a row's number, and name the file that holds it."""
        return ""

    def span(self, first: int, rows: int) -> str:
        return f"rows {first} to {first + rows - 1}{self.file_of(first)}"


class ArraySource(Source):
    def __init__(self, X: Any, y: Any, weight: Any) -> None:
        self.array, self.n_rows = X, X.shape[0]
        self.row_bytes = math.prod(X.shape[1:]) * X.dtype.itemsize
        self.granule = (getattr(X, "chunks", None) or [1])[0]
        self.header = np.empty((1, X.shape[-1]))
        super().__init__(y, weight)
        check_mapping(X, "X")


def is_on_disk(array: Any) -> bool:
    if isinstance(array, np.memmap):
        return getattr(array, "_mmap", None) is not None  # Arithmetic on one gives a plain array.
    return type(array).__module__.partition(".")[0] in ("h5py", "zarr") and hasattr(array, "shape")


def check_mapping(array: Any, name: str) -> None:
    """Touching a mapped page that its file no longer has would kill the process."""
    if (mapping := getattr(array, "_mmap", None)) is None:
        return
    present = (
        mapping.size() - array.offset // mmap.ALLOCATIONGRANULARITY * mmap.ALLOCATIONGRANULARITY
    )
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


class Collector:
    """Joins runs of rows into one array: in memory, or in a temporary file that has no name."""

    def __init__(self, n_rows: int, on_disk: bool) -> None:
        self._n_rows, self._on_disk, self._end = n_rows, on_disk, 0

    def add(self, rows: NDArray[Any]) -> None:
        if not self._end:
            self._kind = rows.dtype, (self._n_rows, *rows.shape[1:])
            if self._on_disk:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            else:
                self._array = np.empty(self._kind[1], rows.dtype)
        if self._on_disk:
            self._write(np.ascontiguousarray(rows, self._kind[0]))
        else:
            self._array[self._end : self._end + len(rows)] = rows
        self._end += len(rows)

    def _write(self, rows: NDArray[Any]) -> None:
        rest = rows.reshape(-1).view(np.uint8)
        try:
            while len(rest):
                rest = rest[self._file.write(rest.data) :]
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: training needs {rows[:1].nbytes * self._n_rows:,} bytes in "
                f"{tempfile.gettempdir()}. Point TMPDIR to a disk with more room.",
            ) from None

    def result(self) -> NDArray[Any]:
        if self._end != self._n_rows:
            raise ValueError(f"The data had {self._n_rows} rows, and then {self._end}: it changed.")
        if not self._on_disk:
            return self._array
        return np.asarray(np.memmap(self._file, self._kind[0], "r", shape=self._kind[1]))


def ahead(items: Iterable[T]) -> Generator[T, None, None]:
    """Make each item on a thread while the one before it is in use."""
    iterator = iter(items)
    with ThreadPoolExecutor(1, "ann_accel-reader") as reader:
        coming = reader.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, iterator, None)
            yield item
