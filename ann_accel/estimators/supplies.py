"""A fit's rows, checked and encoded: held in memory, or left on disk and streamed."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import is_classifier

from ann_accel.backends import Backend
from ann_accel.data import memory
from ann_accel.data.array_builder import ArrayBuilder
from ann_accel.data.labels import find_classes
from ann_accel.data.matrices import RowError, chunks, is_missing
from ann_accel.data.packed_rows import PackedRows
from ann_accel.data.sources import Source, as_row_major
from ann_accel.data.targets import as_target_array
from ann_accel.estimators.calls import Call
from ann_accel.forking import cached_property
from ann_accel.training.examples import Examples
from ann_accel.training.order import Bookmark, RowOrder
from ann_accel.training.ranks import Ranks
from ann_accel.training.split import Rows, Split
from ann_accel.training.windows import FEWEST_STRATA, Store, WindowOrder, window_rows

Random = np.random.RandomState | Bookmark
Parts = Callable[[], Iterator[tuple[Examples, Rows | None]]]
SAMPLE_ROWS = 16  # of a stream, that stand for the kind of data that it has


def add_to_digest(digest: Any, examples: Examples) -> None:
    """Hash the numbers in some rows, however they lie in memory."""
    arrays = examples.data if examples.bounds is None else [*examples.data, examples.bounds]
    for array in arrays:
        is_sparse = scipy.sparse.issparse(array)
        parts = [array.indptr, array.indices, array.data] if is_sparse else [array]
        for part in parts:
            digest.update(f"{part.dtype} {part.shape[1:]}".encode())
            for _, chunk in chunks(part):
                digest.update(np.ascontiguousarray(chunk).data)


def _all_labels(labels: list[Any]) -> Any:
    """Return the classes of several runs of y."""
    if len({each.dtype.kind in "OUS" for each in labels}) > 1:
        labels = [each.astype(object) for each in labels]  # NumPy would turn numbers into text.
    return find_classes(np.concatenate(labels))


def _sampling(shape: tuple[int, ...], budget: int) -> float:
    """Return the share of rows that medians can be taken from, in a tenth of the budget."""
    return budget / 10 / max(8 * shape[0] * (shape[1] + 1), 1)


def _remark(model: Any, given: Examples, kept: Rows) -> str:
    """Name what `missing="drop"` has cost besides rows."""
    if not len(kept) and isinstance(given.X, np.ndarray):
        empty = np.isnan(given.X).all(axis=0)
        if empty.any():
            names = getattr(model, "feature_names_in_", range(given.X.shape[1]))
            return f", as column {names[empty.argmax()]!r} has none"
    if len(kept) and is_classifier(model) and given.y.ndim == 1:
        labels = (given.y[~is_missing(given.y)], given.y[given.target_rows(kept)])
        before, after = (set(find_classes(y).tolist()) for y in labels)
        if lost := sorted(before - after):
            return f", among them every row of the classes {lost}"
    return ""


class InMemory:
    """`encoded` is all the rows that are trained or validated on. There may be none left."""

    def __init__(self, model: Any, backend: Backend, call: Call, fresh: bool, ranks: Ranks) -> None:
        given, kept = model._examples(backend, call.data, fresh)
        self.dropped = 0 if kept is None else given.n_rows - len(kept)
        self.remark = ""
        if kept is not None and self.dropped:
            self.remark = _remark(model, given, kept)
            given = given.subset(kept)
        self.sampling = None
        if ranks.size > 1:
            self.sampling = _sampling(given.X.shape, memory.budget(model.max_memory) // ranks.size)
        self.n_rows = given.n_rows
        self._stratifies = ranks.size == 1 and not given.stepwise
        if not self.n_rows:
            if ranks.size > 1:
                raise ValueError(f"Every row of this shard lacks a value{self.remark}.")
            return
        found = None
        if ranks.size > 1 and is_classifier(model):  # A shard may lack a class.
            found = _all_labels(ranks.gather(find_classes(given.y)))
        self.targets = model._targets(given.y, fresh, call.partial, call.classes, found)
        self.encoded = given._replace(X=as_row_major(given.X, model.max_memory), y=self.targets.y)

    def order(self, fraction: float | None, random: Random) -> RowOrder:
        strata = self.targets.strata if self._stratifies and fraction is not None else None
        return RowOrder(Split(self.n_rows, fraction, strata), random)

    def training_parts(self, order: Any) -> Parts:
        return lambda: iter([(self.encoded, order and order.training)])

    def held_out(self, order: Any) -> tuple[Examples, Rows | None]:
        return self.encoded, order.validation

    def digest(self) -> Any:
        return self._digest.copy()

    @cached_property
    def _digest(self) -> Any:
        """An ensemble asks for it before its members' threads start, and they only copy it."""
        digest = hashlib.sha256()
        add_to_digest(digest, self.encoded)
        return digest


class Streamed:
    """One pass checks every row, and writes the encoded targets to a temporary file.

    X goes to one too, unless short runs of its rows can be read from anywhere in it.
    `encoded` is only a few of the rows.
    """

    def __init__(
        self, model: Any, backend: Backend, call: Call, fresh: bool, source: Source, budget: int
    ) -> None:
        self._budget = budget
        self._digest = hashlib.sha256()
        self.n_rows = 0
        self.remark = ""
        self.sampling = _sampling((source.n_rows, source.header.shape[1]), budget)
        found = _classes(source, budget, model.missing == "drop") if is_classifier(model) else None
        window = window_rows(source.row_bytes, source.storage_chunk_rows, budget)
        direct = (
            source.storage_chunk_rows == 1 or window >= FEWEST_STRATA * source.storage_chunk_rows
        )
        X: ArrayBuilder | PackedRows = ArrayBuilder(source.n_rows, on_disk=True)
        labels = ArrayBuilder(source.n_rows, on_disk=True)
        skipped = []  # the lengths of leading pieces with no row to keep
        with closing(source.prefetched(budget)) as pieces:
            for piece in pieces:
                with piece.locating_errors():
                    data = (piece, piece.y, piece.weight)
                    given, kept = model._examples(backend, data, fresh and not piece.first)
                    kept = slice(None) if kept is None else kept
                    y = given.y[kept]
                    if len(y):
                        y = self._encoded(model, call, fresh, given, y, found)
                if not direct:
                    if not piece.first:
                        X = _copy_for(source, given.X.dtype, _takes_gaps(model))
                    X.add(given.X)
                if not (self.n_rows or len(y)):
                    skipped.append(given.n_rows)
                    continue
                while skipped:
                    labels.add(np.zeros(skipped.pop(), self._record))
                records = self._records(given, kept, y)
                labels.add(records)
                self.n_rows += len(y)
                if call.checkpoint is not None:
                    add_to_digest(self._digest, Examples(given.X, records.view(np.uint8)))
        self.dropped = source.n_rows - self.n_rows
        if self.n_rows:
            array, granule = (
                (source.array, int(source.storage_chunk_rows)) if direct else (X.result(), 1)
            )
            self._store = Store(array, labels.result(), self.n_rows, granule, self.encoded.X.dtype)

    def _encoded(
        self, model: Any, call: Call, fresh: bool, given: Examples, y: Any, found: Any
    ) -> Any:
        if self.n_rows:
            return model._targets(y, fresh=False, partial=True).y
        self.targets = model._targets(y, fresh, call.partial, call.classes, found)
        y = self.targets.y
        # Targets that are whole numbers in this piece may have a gap, and be floats, in another.
        exact = is_classifier(model) or y.dtype == np.float32
        fields = [("kept", bool), ("y", y.dtype if exact else np.float64, y.shape[1:])]
        if given.weight is not None:
            fields.append(("weight", np.float64, (1,)))
        self._record = np.dtype(fields)
        n = min(SAMPLE_ROWS, len(y))
        weight = None if given.weight is None else np.ones((n, 1))
        self.encoded = Examples(np.array(given.X[:n]), y[:n].astype(self._record["y"].base), weight)
        return y

    def _records(self, given: Examples, kept: Any, y: Any) -> Any:
        records = np.zeros(given.n_rows, self._record)
        if len(y):
            records["kept"][kept] = True
            records["y"][kept] = y
            if given.weight is not None:
                records["weight"][kept] = given.weight[kept]
        return records

    def order(self, fraction: float | None, random: Random) -> WindowOrder:
        return WindowOrder(self._store, self._budget, fraction, random)

    def training_parts(self, order: Any) -> Parts:
        return order.in_order

    def held_out(self, order: Any) -> tuple[Examples, Rows | None]:
        return order.held_out(), None

    def digest(self) -> Any:
        digest = self._digest.copy()
        digest.update(str(self._budget).encode())  # It decides the order of the rows.
        return digest


def _takes_gaps(model: Any) -> bool:
    return any(each.missing != "error" for each in (model, *getattr(model, "estimators_", ())))


def _copy_for(source: Source, dtype: Any, has_gaps: bool) -> ArrayBuilder | PackedRows:
    """Return the temporary file for rows of this dtype, which is no wider than the source."""
    packed = PackedRows(source.n_rows, source.column_dtypes, dtype, has_gaps)
    return packed if packed.saves_space() else ArrayBuilder(source.n_rows, on_disk=True)


def _classes(source: Source, budget: int, drops: bool) -> Any:
    found: list[Any] = []
    for piece in source.chunks(budget, inputs=False):
        y = as_target_array(piece.y, warn=False)
        if y.ndim == 2:
            return None
        with piece.locating_errors():
            gaps = is_missing(y)
            if gaps.any():
                if not drops:
                    row = int(gaps.argmax())
                    raise RowError("Input y contains NaN or a missing label, in row ", row, ".")
                y = y[~gaps]
            if len(y):
                found = [_all_labels([*found, find_classes(y)])]
    return found[0] if found else None


def supply_for(
    model: Any, backend: Backend, call: Call, fresh: bool, ranks: Ranks
) -> InMemory | Streamed:
    source, budget = model._source(backend, *call.data, by_name=not fresh)
    if source is None:
        return InMemory(model, backend, call, fresh, ranks)
    large = source.n_rows * source.row_bytes > budget // 2
    size = model._rule(source.n_rows).batch_size
    in_batches = model.solver != "lbfgs" and ranks.size == 1 and model._streams
    if large and in_batches and window_rows(source.row_bytes + 32, 1, budget) >= size:
        return Streamed(model, backend, call, fresh, source, budget)
    if large and model.missing == "drop":
        raise ValueError(
            'missing="drop" would copy more than max_memory here, since this fit cannot stream. '
            'Use "mean" or "median", or raise max_memory.'
        )
    # A checkpoint identifies its data by their bytes, in the dtype that they are read in.
    piece = source.whole(budget, narrow=call.checkpoint is None)
    call = call._replace(data=(piece, piece.y, piece.weight))
    with piece.locating_errors():
        return InMemory(model, backend, call, fresh, ranks)
