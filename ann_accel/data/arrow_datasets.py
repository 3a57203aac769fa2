"""A data source for Arrow datasets, such as Parquet or CSV files. It is imported on demand."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet

from ann_accel.data.arrow_index import pandas_index_columns
from ann_accel.data.arrow_sources import ArrowSource, Names, is_number
from ann_accel.data.frames import named_in
from ann_accel.data.sources import Chunk

BUFFER_BYTES = 64 << 10  # for each Parquet column
# By default a scan runs far ahead of a slow consumer.
_NO_READAHEAD = {"batch_readahead": 0, "fragment_readahead": 0, "use_threads": False}
# By default a scan of a filtered dataset also keeps the bytes that it has read of a Parquet file.
_UNCACHED = ds.ParquetFragmentScanOptions(
    use_buffered_stream=True, buffer_size=BUFFER_BYTES, pre_buffer=False
)


def _type_class(kind: pa.DataType) -> tuple[bool, bool]:
    """Classify a type as numeric and as boolean. Within a class, Arrow refuses lossy casts."""
    return is_number(kind), pa.types.is_boolean(kind)


class DatasetSource(ArrowSource):
    """Reads a dataset file by file, and checks that they all have the same columns."""

    def __init__(self, dataset: ds.Dataset, y: Any, weight: Any, columns: Names | None) -> None:
        self._is_csv = isinstance(getattr(dataset, "format", None), ds.CsvFileFormat)
        try:
            self._files = list(dataset.get_fragments())
        except ValueError:  # A filtered dataset does not list its files.
            self._files = [dataset]
        self._choose_columns(dataset.schema, self._index(dataset.schema), y, weight, columns)
        labels = named_in(y, weight)
        self._starts = np.cumsum([0, *(self._count(file, labels) for file in self._files)])
        self.n_rows = int(self._starts[-1])
        super().__init__(y, weight)

    def _index(self, schema: pa.Schema) -> list[str]:
        """Return the pandas index's columns. Only the files' schemas may record them."""
        index = pandas_index_columns(schema)
        for file in self._files[:1]:
            with self._naming_errors(file):
                index += pandas_index_columns(getattr(file, "physical_schema", schema))
        return index

    def _count(self, file: ds.Fragment, labels: list[str]) -> int:
        with self._naming_errors(file):
            if hasattr(file, "physical_schema"):
                self._check_columns(file, labels)
            return file.count_rows()

    def _check_columns(self, file: ds.Fragment, labels: list[str]) -> None:
        """Check a file's schema, since Arrow would silently fill a missing column with nulls."""
        own = file.physical_schema
        keys = ds.get_partition_keys(file.partition_expression)
        known = {*self._schema.names, *self._files[0].physical_schema.names}
        if new := set(own.names) - known - set(pandas_index_columns(own)):
            raise ValueError(f"its schema has the columns {sorted(new)}, unlike the first file's.")
        for name in (*self._features, *labels):
            if name in keys:
                continue
            expected = self._schema.field(name).type
            if name not in own.names:
                raise ValueError(f"its schema has no column {name!r}.")
            kind = own.field(name).type
            if _type_class(kind) != _type_class(expected) and kind != pa.null():
                raise ValueError(f"its schema has {kind} in column {name!r}, not {expected}.")

    @contextmanager
    def _naming_errors(self, file: ds.Fragment, row: int = 0) -> Iterator[None]:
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

    def _batches(self, file: ds.Fragment, columns: Names, size: int) -> Iterator[pa.RecordBatch]:
        if not isinstance(file, ds.ParquetFileFragment):
            options = {"schema": self._schema} if hasattr(file, "physical_schema") else {}
            if isinstance(getattr(file, "format", None), ds.ParquetFileFormat):
                options["fragment_scan_options"] = _UNCACHED
            yield from file.to_batches(columns=columns, batch_size=size, **options, **_NO_READAHEAD)
            return
        # A scan would hold a whole row group, which by default is a million rows.
        keys = ds.get_partition_keys(file.partition_expression)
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

    def chunks(self, budget: int, inputs: bool = True) -> Iterator[Chunk]:
        columns = self._columns(inputs)
        for file, (start, end) in zip(self._files, pairwise(self._starts.tolist()), strict=True):
            batches = self._batches(file, columns, self.rows_per_chunk(budget))
            first = start
            while True:
                with self._naming_errors(file, first - start):
                    if (batch := next(batches, None)) is None:
                        if first != end:
                            raise ValueError(f"it no longer has {end - start} rows.")
                        break
                if batch.num_rows:
                    yield self._chunk(batch, first, inputs)
                first += batch.num_rows
