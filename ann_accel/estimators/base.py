"""What all estimators share: their backend, their inputs' names, and all-or-nothing fits."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from ann_accel import backends
from ann_accel.data.resident import to_host
from ann_accel.data.targets import as_target_array, as_weights
from ann_accel.training.examples import Examples
from ann_accel.training.order import Bookmark
from ann_accel.training.record import Memory

_SCALARS = (str, int, float, np.generic, Number)  # Other values are checked by their type alone.


class Continuation(NamedTuple):
    """What a later call needs to go on as one longer call would have."""

    memory: Memory
    bookmark: Bookmark
    random_state: Any  # A new one starts new draws.


class BaseModel(BaseEstimator):
    """Subclasses are dataclasses: scikit-learn reads the signature that `dataclass` writes."""

    _weights_name: ClassVar[str]  # of the attribute that every fit replaces
    # What a fresh fit must not build on. Other attributes are overwritten, or belong to a subclass.
    _forgotten: ClassVar = frozenset({"_continuation", "n_features_in_", "feature_names_in_"})
    _continuation: Continuation | None = None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, self._weights_name)

    def _validate_params(self) -> None:
        """Skip settings that have just passed: the check takes longer than a small call."""
        values = [getattr(self, name) for name in self._parameter_constraints]
        settings = [(type(value), isinstance(value, _SCALARS) and value) for value in values]
        if settings != vars(type(self)).get("_passed"):
            super()._validate_params()
            type(self)._passed = settings

    def _copy(self, without: Any = ()) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(item for item in vars(self).items() if item[0] not in without)
        return copy

    @contextmanager
    def _draft(self, fresh: bool) -> Iterator[Self]:
        """Yield a shallow copy to work on. It replaces this model only once it has new weights."""
        draft = self._copy(self._forgotten | {self._weights_name} if fresh else ())
        before = getattr(draft, self._weights_name, None)
        try:
            yield draft
        finally:
            if getattr(draft, self._weights_name, None) is not before:
                self.__dict__ = draft.__dict__

    def _backend(self) -> backends.Backend:
        precision = getattr(self, "precision", None)
        return backends.select(self.backend, self.jit, self.n_threads, precision)

    def _check_columns(self, given: Any, width: int, reset: bool) -> None:
        plain = isinstance(given, np.ndarray) and not hasattr(self, "feature_names_in_")
        if reset or not plain or width != getattr(self, "n_features_in_", None):
            validate_data(self, given, skip_check_array=True, reset=reset)

    def _with_targets(self, inputs: Examples, y: Any, weight: Any, reset: bool) -> Examples:
        """Add y, not yet encoded, and the sample weights."""
        y, n = as_target_array(y), inputs.X.shape[0] if inputs.stepwise else inputs.n_rows
        if not len(y):
            raise ValueError("y is empty.")
        if n != len(y):
            raise ValueError(f"X and y have inconsistent numbers of samples: [{n}, {len(y)}].")
        return inputs._replace(y=y, weight=as_weights(weight, n, np.dtype(np.float64)))

    def _compared(self, X: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
        """Return the targets, the predictions and the weights, as a metric takes them."""
        return y, to_host(self.predict(X)), to_host(weight)

    def _random_source(self) -> np.random.RandomState | Bookmark:
        if self._continuation and self._continuation.random_state == self.random_state:
            bookmark = self._continuation.bookmark
            return bookmark if self.shuffle else bookmark.unshuffled()
        return self._generator()

    def _generator(self) -> np.random.RandomState:
        return check_random_state(self.random_state)
