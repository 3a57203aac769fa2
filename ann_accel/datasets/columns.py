"""Which columns of a call's X are a model's features, its targets and its sample weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from ann_accel.data import frames
from ann_accel.data.batch_streams import BatchStream
from ann_accel.data.containers import FRAMES, Container, container_of
from ann_accel.data.zarr_chunks import warn_of_absent_chunks

Data = tuple[Any, Any, Any]  # X, y and sample_weight, of any types that users pass

_PLAIN = (np.ndarray, type(None))


def _never(word: str) -> bool:
    return False


@cache
def _placeholder(name: str) -> type:
    """scikit-learn's check of columns keeps them on an object, and names that object's class."""
    return type(name, (BaseEstimator,), {})


@dataclass
class Columns:
    """The columns that a model reads. While it `is_new`, they are learned from the next X."""

    model_name: str  # for messages
    is_new: bool = False
    count: int | None = None
    names: NDArray[Any] | None = None
    excluded: Sequence[str] | None = None  # those that the first fit read as y or as weights
    may_be_label: Callable[[str], bool] = _never  # tells a class from a column's name

    def check(self, given: Any, width: int) -> None:
        """Refuse an X with other columns than the first, in scikit-learn's words."""
        if self.is_new and type(given) is np.ndarray:
            self.count, self.is_new = width, False
        if not self.is_new and self._is_usual(given, width):
            return
        holder = _placeholder(self.model_name)()
        known = {"n_features_in_": self.count, "feature_names_in_": self.names}
        vars(holder).update((name, value) for name, value in known.items() if value is not None)
        validate_data(holder, given, skip_check_array=True, reset=self.is_new)
        self.count, self.names = map(vars(holder).get, known)
        self.is_new = False

    def _is_usual(self, given: Any, width: int) -> bool:
        """Pass the usual inputs quickly, since scikit-learn's check outlasts a small prediction."""
        if self.names is not None:
            is_frame = container_of(given) in (Container.PANDAS, Container.POLARS)
            columns = frames.names_of(given) if is_frame else []
            return set(map(type, columns)) == {str} and columns == np.asarray(self.names).tolist()
        has_no_names = isinstance(given, np.ndarray) or scipy.sparse.issparse(given)
        return has_no_names and width == self.count

    def select(self, data: Data) -> Data:
        """Return the data with names resolved, and with no stored index among the features.

        Frames come back as features, targets and weights. Arrow data whose columns are named stays
        whole, with `ColumnNames` for y or the weights, so that it can be read in chunks.
        """
        X, y, weight = data
        if type(X) is np.ndarray and X.ndim > 1 and type(y) in _PLAIN and type(weight) in _PLAIN:
            return data
        container = container_of(X)
        if y is not None or weight is not None:
            for name, values in (("y", y), ("sample_weight", weight)):
                _check_labels(values, name, X, container)
        if container is None:
            return self._sequence_features(X), y, weight
        if container is Container.ZARR:
            warn_of_absent_chunks(X, "X")
            return data
        if container is Container.STREAM:
            X = BatchStream(X)
        if isinstance(y, str | list | tuple) or isinstance(weight, str | list | tuple):
            y = frames.as_column_names(y, X, self.may_be_label)
            weight = frames.as_column_names(weight, X, _never)
        named = frames.named_in(y, weight)
        if self.is_new and named:
            self.excluded = named
        if container not in FRAMES:
            return X, y, weight
        if not named:
            return self._features(X), y, weight
        if container is Container.ARROW:
            return import_module("pyarrow.dataset").dataset(X), y, weight
        return frames.split(X, y, weight, None if self.names is None else list(self.names))

    def _features(self, frame: Any) -> Any:
        """Return the columns of a frame in memory that the model reads."""
        if self.is_new:
            return frames.without_index(frames.as_table(frame))
        names = None if self.names is None else list(self.names)
        if names is not None:
            frame = frames.as_table(frame)
        if self.excluded:  # A model that was fitted by name also reads by name.
            columns = frames.names_of(frame)
            own = [c for c in columns if c not in self.excluded] if names is None else names
            if own != columns:
                frames.require_columns(own, columns)
                frame = frames.selected(frame, own)
        # Models from earlier versions may have been fitted with the index among their features.
        if len(frame.columns) == self.count:
            return frame
        return frames.without_index(frame, names or ())

    def _sequence_features(self, X: Any) -> Any:
        """Treat each item of a list of frames or Zarr arrays as a whole X would be treated."""
        is_listed = isinstance(X, list | tuple) or (
            getattr(X, "dtype", None) is np.dtype(object) and X.ndim == 1
        )
        if not (is_listed and container_of(next(iter(X), None)) in (*FRAMES, Container.ZARR)):
            return X
        for number, item in enumerate(X):
            if container_of(item) is Container.ZARR:
                warn_of_absent_chunks(item, f"X[{number}]")
        return [self._features(item) if container_of(item) in FRAMES else item for item in X]


def _check_labels(values: Any, name: str, X: Any, container: Container | None) -> None:
    if isinstance(values, str) and container in (None, Container.ZARR):
        raise ValueError(
            f"{name}={values!r} names a column, but X is of type {type(X).__name__}, which has no "
            f"column names. Pass the values of {name}, or make X a pandas, polars or Arrow table."
        )
    if container_of(values) is Container.ZARR:
        warn_of_absent_chunks(values, name)
