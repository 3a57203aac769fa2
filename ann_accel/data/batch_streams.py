"""Reads an Arrow reader, an Arrow scanner or a polars `LazyFrame` as a stream of batches."""

import tempfile
import warnings
import weakref
from collections.abc import Generator
from importlib import import_module
from typing import IO, TYPE_CHECKING, Any

from ann_accel.data import memory, spill
from ann_accel.data.arrow_index import pandas_index_columns

if TYPE_CHECKING:
    import pyarrow as pa

Batches = Generator["pa.RecordBatch", None, None]


class BatchStream:
    """A stream of record batches. It can be read only once, unless `store` has copied it.

    A lazy query is never run twice, since it might give different rows or a different order.
    """

    n_rows: int | None = None  # known once it is stored

    def __init__(self, given: Any) -> None:
        self._given = given
        self._file: IO[bytes] | None = None
        if hasattr(given, "collect_schema"):
            self.schema = given.collect_schema().to_frame().to_arrow().schema
        else:
            self.schema = given.projected_schema if hasattr(given, "scan_batches") else given.schema
        # A scanner that computes its columns drops the metadata that describes the index.
        self.index_columns = pandas_index_columns(self.schema) + pandas_index_columns(
            getattr(given, "dataset_schema", self.schema)
        )

    def batches(self, columns: list[str], size: int, budget: int) -> Batches:
        """Yield these columns, at most `size` rows at a time."""
        for batch in self._whole_batches(columns, size, budget):
            for first in range(0, batch.num_rows, size):
                yield batch.slice(first, size).select(columns)

    def _whole_batches(self, columns: list[str], size: int, budget: int) -> Batches:
        given = self._given
        if self._file:
            self._file.seek(0)
            yield from import_module("pyarrow.ipc").open_stream(self._file)
        elif hasattr(given, "collect_schema"):
            # By position, since polars reads some names as patterns.
            wanted = import_module("polars").nth([*map(self.schema.get_field_index, columns)])
            for frame in given.select(wanted).collect_batches(chunk_size=size):
                yield from frame.to_arrow().combine_chunks().to_batches()
        else:
            yield from _arrow_batches(given, budget)

    def store(self, columns: list[str], size: int, budget: int) -> int:
        """Copy these columns, to a temporary file unless they are small. Return the row count."""
        if self.n_rows is not None:
            return self.n_rows
        file = tempfile.SpooledTemporaryFile(budget // 4, dir=spill.directory())  # noqa: SIM115
        weakref.finalize(self, file.close)
        n_rows, writer = 0, None
        for batch in self.batches(columns, size, budget):
            n_rows += batch.num_rows
            with spill.writing(f"space for a copy of at least {n_rows:,} rows"):
                writer = writer or import_module("pyarrow.ipc").new_stream(file, batch.schema)
                writer.write_batch(batch)
                file.flush()
        self._file, self.n_rows = file, n_rows
        return n_rows

    def discard(self) -> None:
        """Delete the stored copy."""
        if self._file:
            self._file.close()


def _arrow_batches(given: Any, budget: int) -> Batches:
    """Yield a scanner's or a reader's batches, and warn if Arrow holds far more than the budget.

    A scanner's read-ahead is fixed when it is created, so it cannot be limited here.
    """
    allocated = import_module("pyarrow").total_allocated_bytes
    start, has_warned = allocated(), False
    for batch in given.to_batches() if hasattr(given, "scan_batches") else given:
        if not has_warned and allocated() - start > budget + memory.SMALL_BYTES:
            has_warned = True
            warnings.warn(
                "Arrow holds more than max_memory for X, because X reads ahead or has very large "
                "batches. Pass the dataset itself instead of a scanner, or dataset.filter(...), "
                "which holds only a few row groups at a time.",
                stacklevel=2,
            )
        yield batch
