"""What all estimators share: their backend, their inputs' names, and all-or-nothing fits."""

import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import compress, repeat
from numbers import Number
from types import NoneType
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ann_accel import backends
from ann_accel.data import memory
from ann_accel.data.array_builder import ArrayBuilder
from ann_accel.data.batch_streams import BatchStream
from ann_accel.data.containers import Container, container_of
from ann_accel.data.frames import names_of
from ann_accel.data.resident import all_to_host, is_resident, to_host
from ann_accel.data.sources import ArraySource, Source, check_mapping, is_on_disk
from ann_accel.data.targets import as_target_array, as_weights
from ann_accel.estimators import saving, sharing
from ann_accel.estimators.selection import select
from ann_accel.forking import IMPORT_LOCK
from ann_accel.training.examples import Examples
from ann_accel.training.order import Bookmark, Continuation
from ann_accel.training.placement import CARD_SHARE

_SCALARS = (str, int, float, np.generic, Number)  # Other values are checked by their type alone.
# The public methods that read a fitted model. Each call sees one state of it.
_READING_METHODS = (
    *("predict", "predict_proba", "predict_log_proba", "decision_function", "score"),
    *("hidden_activations", "as_problem", "to_sklearn"),
)
# scikit-learn keeps these on an estimator for as long as a fit with callbacks runs.
_RUNNING_FIT = ("_callback_fit_ctx", "_skl_callbacks_to_teardown")


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return str(sorted(map(_text, value.items())))
    if isinstance(value, list | tuple | range):
        return f"({', '.join(map(_text, value))})"
    if value is None or isinstance(value, _SCALARS):
        return repr(value).removesuffix(".0")
    if isinstance(value, np.random.RandomState):
        state = json.dumps(value.get_state(legacy=False), default=np.ndarray.tolist)
        return f"RandomState({zlib.crc32(state.encode())})"
    if code := getattr(value, "__code__", None):
        body = code.co_code + _text(code.co_consts + code.co_names).encode()
        return f"{code.co_name}({zlib.crc32(body)})"
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))  # Addresses differ from run to run.


@lru_cache(maxsize=64)
def _are_scalars(types: tuple[type, ...]) -> list[bool]:
    return [issubclass(kind, _SCALARS) for kind in types]


@lru_cache(maxsize=64, typed=True)
def _cpu_backend(jit: bool | str, n_threads: int | None) -> backends.Backend:
    return backends.select("cpu", jit, n_threads)


class BaseModel(BaseEstimator):
    """Subclasses are dataclasses: scikit-learn reads the signature that `dataclass` writes."""

    # What a fresh fit must not build on. Other attributes are overwritten, or belong to a subclass.
    _forgotten: ClassVar = frozenset(
        {"_continuation", "n_features_in_", "feature_names_in_", "excluded_columns_"}
    )
    _continuation: Continuation | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Run the reading methods on snapshots. A user's override might change the model."""
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("ann_accel."):
            for name in vars(cls).keys() & _READING_METHODS:
                setattr(cls, name, sharing.on_snapshot(vars(cls)[name]))

    def __getstate__(self) -> dict[str, Any]:
        return super(BaseModel, self._copy(without=_RUNNING_FIT)).__getstate__()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters by name. With `deep`, include those of nested estimators."""
        return super(BaseModel, sharing.snapshot(self)).get_params(deep)

    def set_params(self, **params: Any) -> Self:
        """Set parameters, all in one step. A fit that is running goes on with the old ones."""
        changed = self._copy()
        before = changed.__dict__.copy()
        super(BaseModel, changed).set_params(**params)
        sharing.publish(self, before, changed.__dict__)
        return self

    @property
    def _weights_name(self) -> str:
        """The attribute that every fit replaces."""
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, self._weights_name)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check first builds all the tags.
            check_is_fitted(self)

    def save(self, path: Any) -> None:
        """Write the fitted model to one safetensors file, which `ann_accel.load` reads.

        The file is replaced all at once, and holds neither code nor training data.
        """
        saving.save(self._copy(), path)

    def _described(self, without: tuple[str, ...]) -> dict[str, str]:
        """Return the parameters as text, for comparing them with another process's."""
        parameters = all_to_host(self.get_params(deep=False)).items()
        return {name: _text(value) for name, value in parameters if name not in without}

    def _validate_params(self) -> None:
        """Skip settings that have just passed: the check takes longer than a small call."""
        values = list(map(getattr, repeat(self), self._parameter_constraints))
        types = tuple(map(type, values))
        settings = types, tuple(compress(values, _are_scalars(types)))
        if settings != vars(type(self)).get("_passed"):
            super()._validate_params()
            type(self)._passed = settings

    def _copy(self, without: Iterable[str] = ()) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__ = state = self.__dict__.copy()
        for name in without:
            state.pop(name, None)
        return copy

    @contextmanager
    def _draft(self, fresh: bool, start: Self | None = None) -> Iterator[Self]:
        """Yield a shallow copy to work on. Its changes reach this model if it gets new weights.

        `start` is an earlier snapshot to copy instead, taken under the same training lock.
        """
        with sharing.training_lock(self):
            start = (self if start is None else start)._copy()
            draft = start._copy(self._forgotten | {start._weights_name} if fresh else ())
            before = getattr(draft, draft._weights_name, None)
            try:
                yield draft
            finally:
                if getattr(draft, draft._weights_name, None) is not before:
                    sharing.publish(self, start.__dict__, draft.__dict__)

    def _backend(self, X: Any = None, for_ranks: bool = False) -> backends.Backend:
        """Under "auto", a card is taken at once only for data that is on one, and for MPI ranks."""
        precision = getattr(self, "precision", None)
        is_usual = self.jit in ("auto", False) and type(self.n_threads) in (int, NoneType)
        if self.backend == "cpu" and is_usual and precision is None:  # Nothing needs looking for.
            return _cpu_backend(self.jit, self.n_threads)
        starts_on_cpu = self.backend == "auto" and not (for_ranks or is_resident(X))
        return backends.select(self.backend, self.jit, self.n_threads, precision, starts_on_cpu)

    def _check_columns(self, given: Any, width: int, reset: bool) -> None:
        if reset or not self._has_own_columns(given, width):
            validate_data(self, given, skip_check_array=True, reset=reset)

    def _has_own_columns(self, given: Any, width: int) -> bool:
        """Pass the usual inputs quickly, since scikit-learn's check outlasts a small prediction."""
        names = getattr(self, "feature_names_in_", None)
        if names is not None:
            is_frame = container_of(given) in (Container.PANDAS, Container.POLARS)
            columns = names_of(given) if is_frame else []
            return set(map(type, columns)) == {str} and columns == np.asarray(names).tolist()
        nameless = isinstance(given, np.ndarray) or scipy.sparse.issparse(given)
        return nameless and width == getattr(self, "n_features_in_", None)

    def _with_targets(self, inputs: Examples, y: Any, weight: Any, reset: bool) -> Examples:
        """Add y, not yet encoded, and the sample weights."""
        y = as_target_array(y)
        n = inputs.X.shape[0] if inputs.stepwise else inputs.n_rows
        if not len(y):
            raise ValueError("y is empty.")
        if n != len(y):
            raise ValueError(f"X and y have inconsistent numbers of samples: [{n}, {len(y)}].")
        return inputs._replace(y=y, weight=as_weights(weight, n))

    def _source(
        self,
        backend: backends.Backend,
        X: Any,
        y: Any = None,
        weight: Any = None,
        by_name: bool = True,
        once: bool = False,
    ) -> tuple[Source | None, int]:
        """Return X as a source with its budget, unless it can be used where it lies.

        The data must have been through `select`. With `once`, it will be read only one time.
        """
        if type(X) is np.ndarray and backend.name == "cpu":
            return None, 0
        names = getattr(self, "feature_names_in_", None) if by_name else None
        if isinstance(X, BatchStream):
            with IMPORT_LOCK:
                from ann_accel.data.arrow_sources import StreamSource

            budget = memory.budget(self.max_memory)
            return StreamSource(X, y, weight, names, None if once else budget), budget
        if container_of(X) is Container.DATASET:
            with IMPORT_LOCK:
                from ann_accel.data.datasets import DatasetSource

            return DatasetSource(X, y, weight, names), memory.budget(self.max_memory)
        room = math.inf
        if isinstance(X, np.ndarray):
            check_mapping(X, "X")
            most = self.max_memory
            if X.nbytes > memory.SMALL_BYTES:
                room = CARD_SHARE * backend.library.room()
            elif not most:
                most = math.inf
            if X.nbytes <= room and not (
                is_on_disk(X) and X.nbytes > (most or memory.data_limit())
            ):
                return None, 0
        elif not is_on_disk(X):
            return None, 0
        source = ArraySource(X, y, weight) if X.ndim > 1 else None
        return source, int(min(memory.budget(self.max_memory), room))

    @contextmanager
    def _whole(
        self, backend: backends.Backend, data: Any, by_name: bool, narrow: bool = False
    ) -> Iterator[Any]:
        """Yield (X, y, weight) with all of X at hand, if need be in a mapped file.

        `by_name` reads the fitted model's columns. `narrow` is as for `Source.whole`.
        """
        data = select(self, data, fresh=not by_name)
        source, budget = self._source(backend, data[0], data[1], data[2], by_name)
        if source is None:
            yield data
        else:
            piece = source.whole(budget, narrow)
            with piece.locating_errors():
                yield piece, piece.y, piece.weight

    def _piecewise(self, X: Any, answer: Callable[[backends.Backend, Any], Any]) -> Any:
        """Return the answers for all of X, which is read a piece at a time if it is on disk."""
        is_plain = X.ndim > 1 if type(X) is np.ndarray else scipy.sparse.issparse(X)
        if is_plain and self.backend == "cpu":
            return answer(self._backend(), X)
        X = select(self, (X, None, None))[0]
        backend = self._backend(X)
        source, budget = self._source(backend, X, once=True)
        if source is None:
            return answer(backend, X)
        answers = ArrayBuilder(source.n_rows, on_disk=False)
        parts = []  # the answers that cannot be written into an array of known size
        with closing(source.prefetched(budget)) as pieces:
            for piece in pieces:
                with piece.locating_errors():
                    own = answer(backend, piece)
                if source.is_counted and not scipy.sparse.issparse(own):
                    answers.add(own)
                else:
                    parts.append(own)
        if parts and scipy.sparse.issparse(parts[0]):
            return scipy.sparse.vstack(parts, "csr")
        return np.concatenate(parts) if parts else answers.result()

    def _comparisons(self, X: Any, y: Any, weight: Any) -> Iterator[tuple[Any, Any, Any]]:
        X, y, weight = select(self, (X, y, weight))
        source, budget = self._source(self._backend(X), X, y, weight, once=True)
        if source is None:
            yield self._compared(X, y, weight)
            return
        with closing(source.prefetched(budget)) as pieces:
            for piece in pieces:
                with piece.locating_errors():
                    yield self._compared(piece, piece.y, piece.weight)

    def _compared(self, X: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
        """Return the targets, the predictions and the weights, as a metric takes them."""
        return to_host(y), to_host(self.predict(X)), to_host(weight)

    def _random_source(self) -> np.random.RandomState | Bookmark:
        if self._continuation and self._continuation.random_state == self.random_state:
            bookmark = self._continuation.bookmark
            return bookmark if self.shuffle else bookmark.unshuffled()
        return self._generator()

    def _generator(self) -> np.random.RandomState:
        return check_random_state(self.random_state)
