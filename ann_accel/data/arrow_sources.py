"""Data sources that read Arrow record batches. This module is imported only for Arrow data."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ann_accel.data import frames
from ann_accel.data.batch_streams import BatchStream
from ann_accel.data.matrices import CACHED_BYTES, float_dtype
from ann_accel.data.not_numbers import FEATURE_REMEDY
from ann_accel.data.sources import Chunk, Source

Names = Sequence[str]


def is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def _dtype(kind: pa.DataType) -> np.dtype[Any]:
    """Return the NumPy dtype of an Arrow type. In older Arrow, `to_pandas_dtype` needs pandas."""
    return pa.array([], kind).to_numpy(zero_copy_only=False).dtype


class ArrowSource(Source):
    """Converts Arrow record batches to chunks. `y` and `weight` may be `ColumnNames`.

    The features are `columns` if given, or else all columns but the labels and the pandas `index`.
    """

    _is_csv = False

    def _choose_columns(
        self, schema: pa.Schema, index: list[str], y: Any, weight: Any, columns: Names | None
    ) -> None:
        self._schema = schema
        self._named = [frames.named_in(y), frames.named_in(weight)]
        labels = frames.named_in(y, weight)
        others = [name for name in schema.names if name not in labels and name not in index]
        self._features = others if columns is None else list(columns)
        frames.require_columns([*labels, *self._features], schema.names)
        if not self._features:
            raise ValueError("X has no column to use as a feature.")
        kinds = [schema.field(name).type for name in self._features]
        for name, kind in zip(self._features, kinds, strict=True):
            if not is_number(kind):
                raise ValueError(f"X's column {name!r} holds {kind}, not numbers. {FEATURE_REMEDY}")
        plain = {k: _dtype(pa.float64() if pa.types.is_decimal(k) else k) for k in set(kinds)}
        self.column_dtypes = [plain[kind] for kind in kinds]
        self._dtype = float_dtype(np.result_type(*plain.values()))
        self.header = schema.empty_table().select(self._features)
        self.row_bytes = len(kinds) * self._dtype.itemsize

    def _keep_labels(self, y: Any, weight: Any) -> None:
        super()._keep_labels(*(None if frames.named_in(each) else each for each in (y, weight)))

    def _columns(self, inputs: bool = True) -> list[str]:
        features = self._features if inputs else self._features[:1]  # A batch needs some column.
        return list(dict.fromkeys([*features, *self._named[0], *self._named[1]]))

    def _chunk(self, batch: pa.RecordBatch, first: int, inputs: bool) -> Chunk:
        labels = self._labels(slice(first, first + batch.num_rows))
        for i, names in enumerate(self._named):
            if columns := [_values(batch[name], self._is_csv) for name in names]:
                labels[i] = columns[0] if len(columns) == 1 else np.column_stack(columns)
        X = self._matrix(batch.select(self._features)) if inputs else None
        return Chunk(self, first, X, *labels)

    def _matrix(self, batch: pa.RecordBatch) -> NDArray[Any]:
        kind = pa.from_numpy_dtype(self._dtype)
        batch = batch.cast(pa.schema([(name, kind) for name in self._features]), safe=False)
        X = np.empty((batch.num_rows, batch.num_columns), self._dtype)
        size = max(CACHED_BYTES // self.row_bytes, 256)
        for first in range(0, len(X), size):
            X[first : first + size] = batch[first : first + size].to_tensor(null_to_nan=True)
        return X


class StreamSource(ArrowSource):
    """Reads a `BatchStream`, which is first copied for repeated reading if `budget` is given.

    Without a budget it is read only once, and its rows are not counted in advance.
    """

    def __init__(
        self, stream: BatchStream, y: Any, weight: Any, columns: Names | None, budget: int | None
    ) -> None:
        self._stream = stream
        self._choose_columns(stream.schema, stream.index_columns, y, weight, columns)
        self._keep_labels(y, weight)
        self.n_rows, self.is_counted = 0, budget is not None
        if budget is not None:
            self.n_rows = stream.store(self._columns(), self.rows_per_chunk(budget), budget)
            self._check_rows(self.n_rows)

    def _check_rows(self, n_rows: int) -> None:
        if not n_rows:
            raise ValueError("X has 0 samples. If it is a reader, it can be read only once.")
        super()._check_rows(n_rows)

    def chunks(self, budget: int, inputs: bool = True) -> Iterator[Chunk]:
        max_rows = min((a.shape[0] for a in (self._y, self._weight) if np.ndim(a)), default=np.inf)
        first = 0
        size = self.rows_per_chunk(budget)
        for batch in self._stream.batches(self._columns(inputs), size, budget):
            if first + batch.num_rows <= max_rows:  # Further rows are only counted, for the error.
                yield self._chunk(batch, first, inputs)
            first += batch.num_rows
        self._check_rows(first)

    def prefetched(self, budget: int) -> Generator[Chunk, None, None]:
        """Read a live stream on the calling thread, which a database cursor may be bound to."""
        yield from super().prefetched(budget) if self.is_counted else self.chunks(budget)


def _values(column: pa.Array, is_csv: bool) -> NDArray[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    values = column.to_numpy(zero_copy_only=False)
    if is_csv and values.dtype == object:
        return np.where(values == "", np.array(None), values)
    return values.copy()  # A view would keep its whole batch in memory.
