"""The dataset that stays on disk, and is trained on a window of rows at a time."""

import hashlib
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.array_builder import ArrayBuilder
from ann_accel.data.labels import find_classes
from ann_accel.data.matrices import RowError, is_missing
from ann_accel.data.packed_rows import PackedRows
from ann_accel.data.sources import Source
from ann_accel.data.targets import as_target_array
from ann_accel.datasets.dataset import Dataset, add_to_digest
from ann_accel.datasets.encoders import ClassEncoder, Encoder
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.reader import Reader
from ann_accel.datasets.sampler import RandomSource, Sampler
from ann_accel.datasets.split import Rows
from ann_accel.datasets.windows import FEWEST_REGIONS, RowsOnDisk, WindowSampler, window_rows

SAMPLE_ROWS = 16  # that stand for the kind of data that a stream has


class StreamingDataset(Dataset):
    """One pass checks every row, and writes the encoded targets to a temporary file.

    X goes to one too, unless short runs of its rows can be read from anywhere in it. That pass
    also hashes the rows if they are to be `hashed`.
    """

    is_in_memory = False

    def __init__(
        self, source: Source, budget: int, reader: Reader, encoder: Encoder, hashed: bool
    ) -> None:
        self.encoder, self.n_rows = encoder, 0
        self.median_share = median_share((source.n_rows, source.header.shape[1]), budget)
        self._budget, self._digest = budget, hashlib.sha256()
        all_labels = None
        if isinstance(encoder, ClassEncoder):
            all_labels = _labels_in(source, budget, reader.missing == "drop")
        unit = source.storage_chunk_rows
        can_mix = unit == 1 or window_rows(source.row_bytes, unit, budget) >= FEWEST_REGIONS * unit
        is_copied = source.array is None or not can_mix
        X: ArrayBuilder | PackedRows = ArrayBuilder(source.n_rows, on_disk=True)
        labels = ArrayBuilder(source.n_rows, on_disk=True)
        skipped = []  # the lengths of leading chunks with no row to keep
        with closing(source.prefetched(budget)) as chunks:
            for chunk in chunks:
                with chunk.locating_errors():
                    given, kept = reader.examples((chunk, chunk.y, chunk.weight))
                    y = given.y if kept is None else given.y[kept]
                    if len(y):
                        y = encoder.encode(y) if self.n_rows else self._start(given, y, all_labels)
                if is_copied:
                    if not chunk.first:
                        has_gaps = reader.allows_nan or reader.missing != "error"
                        X = _temporary_copy(source, given.X.dtype, has_gaps)
                    X.add(given.X)
                if not (self.n_rows or len(y)):
                    skipped.append(given.n_rows)
                    continue
                while skipped:
                    labels.add(np.zeros(skipped.pop(), self._record))
                records = self._records(given, slice(None) if kept is None else kept, y)
                labels.add(records)
                self.n_rows += len(y)
                if hashed:
                    add_to_digest(self._digest, Examples(given.X, records.view(np.uint8)))
        self.n_dropped = source.n_rows - self.n_rows
        if self.n_rows:
            array, unit = (X.result(), 1) if is_copied else (source.array, int(unit))
            dtype = self.examples.X.dtype
            self._rows = RowsOnDisk(array, labels.result(), self.n_rows, unit, dtype)

    def _start(self, given: Examples, y: NDArray[Any], all_labels: Any) -> NDArray[Any]:
        """Encode the first targets, which fix the layout of every row's record."""
        y = self.encoder.fit_encode(y, all_labels)
        # Targets that are whole numbers in this chunk may have a gap, and be floats, in another.
        is_exact = isinstance(self.encoder, ClassEncoder) or y.dtype == np.float32
        fields = [("kept", bool), ("y", y.dtype if is_exact else np.float64, y.shape[1:])]
        if given.weight is not None:
            fields.append(("weight", np.float64, (1,)))
        self._record = np.dtype(fields)
        n = min(SAMPLE_ROWS, len(y))
        weight = None if given.weight is None else np.ones((n, 1))
        first_y = y[:n].astype(self._record["y"].base)
        self.examples = Examples(np.array(given.X[:n]), first_y, weight)
        return y

    def _records(self, given: Examples, kept: Rows | slice, y: NDArray[Any]) -> NDArray[Any]:
        records = np.zeros(given.n_rows, self._record)
        if len(y):
            records["kept"][kept] = True
            records["y"][kept] = y
            if given.weight is not None:
                records["weight"][kept] = given.weight[kept]
        return records

    def sampler(self, validation_fraction: float | None, random: RandomSource) -> Sampler:
        return WindowSampler(self._rows, self._budget, validation_fraction, random)

    def digest(self) -> "hashlib._Hash":
        digest = self._digest.copy()
        digest.update(str(self._budget).encode())  # It decides the order of the rows.
        return digest


def median_share(shape: tuple[int, ...], budget: int) -> float:
    """Return the share of rows that medians can be taken from, in a tenth of the budget."""
    return budget / 10 / max(8 * shape[0] * (shape[1] + 1), 1)


def merged_labels(labels: list[NDArray[Any]]) -> NDArray[Any]:
    """Return the classes of several parts of y."""
    if len({each.dtype.kind in "OUS" for each in labels}) > 1:
        labels = [each.astype(object) for each in labels]  # NumPy would turn numbers into text.
    return find_classes(np.concatenate(labels))


def _temporary_copy(
    source: Source, dtype: np.dtype[Any], has_gaps: bool
) -> ArrayBuilder | PackedRows:
    """Return the temporary file for rows of this dtype, which is no wider than the source."""
    packed = PackedRows(source.n_rows, source.column_dtypes, dtype, has_gaps)
    return packed if packed.saves_space() else ArrayBuilder(source.n_rows, on_disk=True)


def _labels_in(source: Source, budget: int, drops_missing: bool) -> NDArray[Any] | None:
    """Return the classes in all of y, without reading X, or None if y is multilabel."""
    found: list[NDArray[Any]] = []
    for chunk in source.chunks(budget, inputs=False):
        y = as_target_array(chunk.y, warn=False)
        if y.ndim == 2:
            return None
        with chunk.locating_errors():
            gaps = is_missing(y)
            if gaps.any():
                if not drops_missing:
                    row = int(gaps.argmax())
                    raise RowError("Input y contains NaN or a missing label, in row ", row, ".")
                y = y[~gaps]
            if len(y):
                found = [merged_labels([*found, find_classes(y)])]
    return found[0] if found else None
