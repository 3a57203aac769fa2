"""Builds one array from chunks of rows, in memory or in an anonymous temporary file."""

import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data import spill


class ArrayBuilder:
    """Collects `n_rows` rows through `add`. The first chunk sets the dtype and the width."""

    def __init__(self, n_rows: int, on_disk: bool) -> None:
        self._n_rows, self._on_disk = n_rows, on_disk
        self._end = 0

    def add(self, rows: NDArray[Any]) -> None:
        if not self._end:
            self._dtype = rows.dtype
            self._shape = (self._n_rows, *rows.shape[1:])
            if self._on_disk:
                spill.warn_if_in_memory()
                self._file = tempfile.TemporaryFile(buffering=0, dir=spill.directory())  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            else:
                self._array = np.empty(self._shape, self._dtype)
        if self._on_disk:
            self._write(np.ascontiguousarray(rows, self._dtype))
        else:
            self._array[self._end : self._end + len(rows)] = rows
        self._end += len(rows)

    def _write(self, rows: NDArray[Any]) -> None:
        rest = rows.reshape(-1).view(np.uint8)
        with spill.writing(f"{rows[:1].nbytes * self._n_rows:,} bytes"):
            while len(rest):
                rest = rest[self._file.write(rest.data) :]

    def result(self) -> NDArray[Any]:
        if self._end != self._n_rows:
            raise ValueError(f"While being read, X went from {self._n_rows} to {self._end} rows.")
        if not self._on_disk:
            return self._array
        return np.asarray(np.memmap(self._file, self._dtype, "r", shape=self._shape))
