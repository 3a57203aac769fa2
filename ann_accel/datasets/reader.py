"""The one reader of X: it selects the columns, converts them to numbers and checks them."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.sparse

from ann_accel.backends import Backend
from ann_accel.data.matrices import as_numbers, check_finite, is_surely_finite
from ann_accel.data.resident import is_cupy, to_host
from ann_accel.data.sources import Source, values_and_header
from ann_accel.datasets.chunking import map_chunks, open_source
from ann_accel.datasets.columns import Columns, Data
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.split import Rows

CACHED_BYTES = 1 << 20  # A second pass over so few costs little.

_USE_IMPUTER = "Fill it in, for example with sklearn.impute.SimpleImputer, or leave the row out."
_USE_MISSING = (
    'Fill it in, or fit with missing="mean" or "median" to have that done, or with '
    'missing="drop" to leave incomplete rows out of training.'
)
_TOO_LATE = 'Fill it in. Only a model whose first fit had missing="mean", "median" or "drop" can.'
_USE_DROP = 'missing="drop" leaves such rows out.'


@dataclass
class Reader:
    """Reads the data of one call.

    Parameters
    ----------
    backend : Backend
        Arrays on a GPU stay there if it is CUDA.
    columns : Columns
        What X must look like. On a first fit, it learns that from X.
    max_memory : float or None
        The bytes of data on disk that may be held at once.
    missing : str or None
        The estimators' parameter, or None for a model that has none.
    has_fill_values : bool or None
        Whether a fitted model fills missing values, or None on a first fit.
    """

    backend: Backend
    columns: Columns
    max_memory: float | None = None
    missing: str | None = None
    has_fill_values: bool | None = None

    can_stream = True  # Otherwise data on disk is mapped, and trained on where it lies.

    @property
    def allows_nan(self) -> bool:
        if self.has_fill_values is None:
            return self.missing not in (None, "error")
        return self.has_fill_values

    def inputs(self, X: Any, name: str = "X", may_defer_check: bool = False) -> Examples:
        """Return X as checked numbers. A prediction can look for NaN as it reads each row."""
        X, header = values_and_header(X)
        inputs, named = self._numbers(X, name)
        named = named if header is None else header
        is_floats = isinstance(inputs.X, np.ndarray) and inputs.X.dtype.kind == "f"
        is_small = is_floats and inputs.X.nbytes <= CACHED_BYTES
        # Usual data passes this first look, and then needs none of the words for an error.
        if not (is_small and is_surely_finite(inputs.X)):
            details = {"given": named, "remedy": self._nan_remedy(), "bounds": inputs.bounds}
            check = partial(check_finite, inputs.X, name, allow_nan=self.allows_nan, **details)
            is_large = is_floats and not is_small and inputs.bounds is None
            if may_defer_check and is_large and not (self.allows_nan or self.backend.precision):
                inputs = inputs._replace(check=cache(check))
            else:
                check()
        self.columns.check(named, inputs.X.shape[1])
        return inputs

    def examples(self, data: Data, is_validation: bool = False) -> tuple[Examples, Rows | None]:
        """Return the rows, with y not yet encoded, and under missing="drop" those to keep."""
        X, y, weight = data
        inputs = self.inputs(X, "X_val" if is_validation else "X")
        if self.missing == "drop":  # Validation rows are filled, as in prediction.
            examples = self._with_targets(inputs, y.tolist() if np.ma.is_masked(y) else y, weight)
            return examples, examples.complete_rows(inputs_too=not is_validation)
        examples = self._with_targets(inputs, y, weight)
        targets = examples.y.reshape(len(examples.y), -1)
        bounds = examples.bounds if examples.stepwise else None
        check_finite(targets, "y", remedy=_USE_DROP if self.missing else "", bounds=bounds)
        return examples, None

    def source(self, data: Data, reads_once: bool = False) -> tuple[Source | None, int]:
        """Return selected data as a source with its memory budget, unless it is all at hand."""
        names = None if self.columns.names is None else list(self.columns.names)
        return open_source(data, self.backend, names, self.max_memory, reads_once)

    @contextmanager
    def whole(self, data: Data, keeps_integers: bool) -> Iterator[Data]:
        """Yield the data with all of X at hand, if need be in a mapped file."""
        data = self.columns.select(data)
        source, budget = self.source(data)
        if source is None:
            yield data
        else:
            chunk = source.whole(budget, keeps_integers)
            with chunk.locating_errors():
                yield chunk, chunk.y, chunk.weight

    def map(self, X: Any, predict: Callable[[Examples, bool], Any]) -> Any:
        """Return `predict(inputs, is_on_gpu)` for all of X, a chunk at a time if it is on disk."""
        is_plain = X.ndim > 1 if type(X) is np.ndarray else scipy.sparse.issparse(X)
        if not is_plain or self.backend.is_gpu:
            data = self.columns.select((X, None, None))
            X, (source, budget) = data[0], self.source(data, reads_once=True)
            if source is not None:
                return map_chunks(source, budget, partial(self._predicted, predict))
        return self._predicted(predict, X)

    def comparisons(self, data: Data, predict: Callable[[Any], Any]) -> Iterator[Data]:
        """Yield (y, predictions, weights) on the host, chunk by chunk, as metrics take them."""
        X, y, weight = data = self.columns.select(data)
        source, budget = self.source(data, reads_once=True)
        if source is None:
            yield self._comparable(y, predict(X), weight)
            return
        with closing(source.prefetched(budget)) as chunks:
            for chunk in chunks:
                with chunk.locating_errors():
                    yield self._comparable(chunk.y, predict(chunk), chunk.weight)

    def as_given(self, inputs: Examples) -> Any:
        """Return rows in the form that a user would pass as X."""
        return inputs.X

    def _numbers(self, X: Any, name: str) -> tuple[Examples, Any]:
        """Return X as numbers, and the object that has its columns' names."""
        return Examples(as_numbers(X, name, self.backend.is_gpu)), X

    def _nan_remedy(self) -> str:
        if self.missing is None:
            return _USE_IMPUTER
        return _USE_MISSING if self.has_fill_values is None else _TOO_LATE

    def _with_targets(self, inputs: Examples, y: Any, weight: Any) -> Examples:
        return inputs.with_targets(y, weight)

    def _predicted(self, predict: Callable[[Examples, bool], Any], X: Any) -> Any:
        return predict(self.inputs(X, may_defer_check=True), is_cupy(X))

    def _comparable(self, y: Any, predicted: Any, weight: Any) -> Data:
        return to_host(y), to_host(predicted), to_host(weight)
