"""Arrow datasets as sources. Arrow does all the parsing; this module is imported only for them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from ann_accel.data.matrices import float_dtype
from ann_accel.data.sources import Piece, Source

CACHED_BYTES = 512 << 10  # Columns are turned into rows so many at a time.
BUFFER_BYTES = 64 << 10  # for each Parquet column
# By default a scan runs far ahead of a slow consumer.
_FRUGAL = {"batch_readahead": 0, "fragment_readahead": 0, "use_threads": False}


def _is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def _family(kind: pa.DataType) -> tuple[bool, bool]:
    """Arrow refuses a cast that loses something, except from text or to booleans."""
    return _is_number(kind), pa.types.is_boolean(kind)


def _names(value: Any, n_columns: int) -> list[str]:
    """Return the columns that y or the weights name, if that is what they do."""
    if isinstance(value, str):
        return [value]
    listed = isinstance(value, list | tuple) and len(value) <= n_columns
    return list(value) if listed and all(isinstance(name, str) for name in value) else []


def _dtype(kind: Any) -> np.dtype[Any]:
    """In older releases of Arrow, `kind.to_pandas_dtype()` needs pandas."""
    return pa.array([], kind).to_numpy(zero_copy_only=False).dtype


class ArrowSource(Source):
    """`y` and `weight` may name columns. The features are `columns`, or else all the others."""

    def __init__(self, dataset: Any, y: Any, weight: Any, columns: Sequence[str] | None) -> None:
        self._schema = schema = dataset.schema
        if len(set(schema.names)) < len(schema):
            raise ValueError(f"Some of the dataset's columns share a name: {schema.names}.")
        self._is_csv = isinstance(getattr(dataset, "format", None), pyarrow.dataset.CsvFileFormat)
        self._named = [_names(value, len(schema)) for value in (y, weight)]
        labels = [name for names in self._named for name in names]
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        others = [name for name in schema.names if name not in labels and name not in index]
        self._features = others if columns is None else list(columns)
        if absent := [name for name in (*labels, *self._features) if name not in schema.names]:
            raise ValueError(f"The dataset has no column {absent[0]!r}. It has {schema.names}.")
        if not self._features:
            raise ValueError("The dataset has no column to use as a feature.")
        kinds = [schema.field(name).type for name in self._features]
        for name, kind in zip(self._features, kinds, strict=True):
            if not _is_number(kind):
                raise ValueError(f"The dataset's column {name!r} holds {kind}, which is no number.")
        plain = [np.float64 if pa.types.is_decimal(k) else _dtype(k) for k in kinds]
        self._dtype = float_dtype(np.result_type(*set(plain)))
        self.header = schema.empty_table().select(self._features)
        self.row_bytes = len(kinds) * self._dtype.itemsize

        try:
            self._files = list(dataset.get_fragments())
        except ValueError:  # A filtered dataset does not show its files.
            self._files = [dataset]
        self._starts = np.cumsum([0, *(self._count(file, labels) for file in self._files)])
        self.n_rows = int(self._starts[-1])
        y_names, weight_names = self._named
        super().__init__(None if y_names else y, None if weight_names else weight)

    def _count(self, file: Any, labels: list[str]) -> int:
        with self._reading(file):
            if hasattr(file, "physical_schema"):
                self._check_columns(file, labels)
            return file.count_rows()

    def _check_columns(self, file: Any, labels: list[str]) -> None:
        """Arrow would fill a column that is missing with nulls."""
        own = file.physical_schema
        keys = pyarrow.dataset.get_partition_keys(file.partition_expression)
        known = {*self._schema.names, *self._files[0].physical_schema.names}
        if new := set(own.names) - known:
            raise ValueError(f"its schema has the columns {sorted(new)}, unlike the first file's.")
        for name in (*self._features, *labels):
            if name in keys:
                continue
            expected = self._schema.field(name).type
            if name not in own.names:
                raise ValueError(f"its schema has no column {name!r}.")
            kind = own.field(name).type
            if _family(kind) != _family(expected) and kind != pa.null():
                raise ValueError(f"its schema has {kind} in column {name!r}, not {expected}.")

    @contextmanager
    def _reading(self, file: Any, row: int = 0) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            place = getattr(file, "path", "The dataset")
            after = f" after row {row}" if row else ""
            raise ValueError(f"{place} cannot be read{after}: {error}") from error

    def file_of(self, row: int) -> str:
        number = int(self._starts.searchsorted(row, "right")) - 1
        path = getattr(self._files[number], "path", None)
        return f" (row {row - self._starts[number]} of {path})" if path else ""

    def _batches(self, file: Any, columns: list[str], size: int) -> Iterator[Any]:
        if not isinstance(file, pyarrow.dataset.ParquetFileFragment):
            schema = {"schema": self._schema} if hasattr(file, "physical_schema") else {}
            yield from file.to_batches(columns=columns, batch_size=size, **schema, **_FRUGAL)
            return
        # A scan would hold a whole row group, which by default is a million rows.
        keys = pyarrow.dataset.get_partition_keys(file.partition_expression)
        groups = [group.id for group in file.row_groups]
        own = [name for name in columns if name not in keys]
        with pyarrow.parquet.ParquetFile(
            file.open(), buffer_size=BUFFER_BYTES, pre_buffer=False
        ) as reader:
            for batch in reader.iter_batches(size, groups, own, use_threads=False):
                arrays = []
                for name in columns:
                    array = pa.repeat(keys[name], len(batch)) if name in keys else batch[name]
                    arrays.append(array.cast(self._schema.field(name).type))
                yield pa.record_batch(arrays, columns)

    def pieces(self, budget: int, inputs: bool = True) -> Iterator[Piece]:
        features = self._features if inputs else self._features[:1]  # A batch needs some column.
        columns = list(dict.fromkeys([*features, *self._named[0], *self._named[1]]))
        for file, (start, end) in zip(self._files, pairwise(self._starts.tolist()), strict=True):
            batches = self._batches(file, columns, self.piece_rows(budget))
            first = start
            while True:
                with self._reading(file, first - start):
                    if (batch := next(batches, None)) is None:
                        if first != end:
                            raise ValueError(f"it had {end - start} rows a moment ago.")
                        break
                if batch.num_rows:
                    yield self._piece(batch, first, inputs)
                first += batch.num_rows

    def _piece(self, batch: Any, first: int, inputs: bool) -> Piece:
        labels = self._labels(slice(first, first + batch.num_rows))
        for i, names in enumerate(self._named):
            if columns := [_values(batch[name], self._is_csv) for name in names]:
                labels[i] = columns[0] if len(columns) == 1 else np.column_stack(columns)
        X = self._matrix(batch.select(self._features)) if inputs else None
        return Piece(self, first, X, *labels)

    def _matrix(self, batch: Any) -> Any:
        kind = pa.from_numpy_dtype(self._dtype)
        batch = batch.cast(pa.schema([(name, kind) for name in self._features]), safe=False)
        X = np.empty((batch.num_rows, batch.num_columns), self._dtype)
        size = max(CACHED_BYTES // self.row_bytes, 256)
        for first in range(0, len(X), size):
            X[first : first + size] = batch[first : first + size].to_tensor(null_to_nan=True)
        return X


def _values(column: Any, is_csv: bool) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    values = column.to_numpy(zero_copy_only=False)
    if is_csv and values.dtype == object:
        return np.where(values == "", np.array(None), values)
    return values
