"""Stores a matrix in a temporary file, with each column in the dtype of its source."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ann_accel.data.array_builder import ArrayBuilder
from ann_accel.data.matrices import CACHED_BYTES


class PackedRows:
    """Stores rows as NumPy records in a file, and converts them from and to one `dtype`.

    A record has a field for each dtype among the columns. With `has_missing`, it also has a bit for
    each column that marks a missing value, since integers cannot hold NaN.
    """

    def __init__(
        self,
        n_rows: int,
        column_dtypes: Sequence[np.dtype[Any]],
        dtype: DTypeLike,
        has_missing: bool,
    ) -> None:
        self.shape, self.dtype = (n_rows, len(column_dtypes)), np.dtype(dtype)
        groups: dict[str, list[int]] = {}
        for column, own in enumerate(column_dtypes):
            stored = own if own.itemsize < self.dtype.itemsize else self.dtype
            groups.setdefault(stored.name, []).append(column)
        self._columns = {name: _as_index(columns) for name, columns in groups.items()}
        fields = [(name, name, (len(columns),)) for name, columns in groups.items()]
        self._has_mask = has_missing and any(np.dtype(name).kind != "f" for name in groups)
        if self._has_mask:
            fields.append(("missing", "uint8", (math.ceil(self.shape[1] / 8),)))
        self._record = np.dtype(fields)
        self._step = max(CACHED_BYTES // (self.shape[1] * self.dtype.itemsize), 1)
        self._builder = ArrayBuilder(n_rows, on_disk=True)

    def saves_space(self) -> bool:
        """Return whether packing shrinks the file enough to be worth the time to unpack."""
        return self._record.itemsize <= 0.9 * self.shape[1] * self.dtype.itemsize

    def add(self, rows: NDArray[Any]) -> None:
        """Write the next rows."""
        for first in range(0, len(rows), self._step):
            part = rows[first : first + self._step]
            records = np.empty(len(part), self._record)
            if self._has_mask:
                missing = np.isnan(part)
                records["missing"] = np.packbits(missing, axis=1)
                part = np.where(missing, 0, part)
            for name, columns in self._columns.items():
                records[name] = part[:, columns]
            self._builder.add(records)

    def result(self) -> "PackedRows":
        """End the writing, and return this object for reading."""
        self._records = self._builder.result()
        return self

    def take(self, rows: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
        """Read the rows with these numbers into `out`, and return it."""
        for first in range(0, len(rows), self._step):
            records = self._records.take(rows[first : first + self._step])
            part = out[first : first + len(records)]
            for name, columns in self._columns.items():
                part[:, columns] = records[name]
            if self._has_mask:
                missing = np.unpackbits(records["missing"], axis=1, count=self.shape[1])
                np.copyto(part, np.nan, where=missing.view(bool))
        return out

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        numbers = np.arange(*rows.indices(self.shape[0]))
        return self.take(numbers, np.empty((len(numbers), self.shape[1]), self.dtype))


def _as_index(columns: list[int]) -> slice | NDArray[Any]:
    """Return a slice if the columns are adjacent, which is much faster, or else an array."""
    are_adjacent = columns[-1] - columns[0] + 1 == len(columns)
    return slice(columns[0], columns[-1] + 1) if are_adjacent else np.array(columns)
