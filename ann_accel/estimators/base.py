"""What all estimators share: all-or-nothing changes, pickling, the backend and the reader."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ann_accel import backends
from ann_accel.data.resident import all_to_host, is_resident
from ann_accel.datasets.columns import Columns
from ann_accel.datasets.sampler import RandomSource
from ann_accel.estimators import saving, sharing
from ann_accel.estimators.attributes import Attributes
from ann_accel.estimators.sklearn_compat import RUNNING_FIT, QuickValidation
from ann_accel.io.settings import as_text
from ann_accel.io.storage import PathLike
from ann_accel.training.state import ResumeState

# The public methods that read a fitted model. Each call sees one state of it.
_READING_METHODS = (
    *("predict", "predict_proba", "predict_log_proba", "decision_function", "score"),
    *("hidden_activations", "as_problem", "to_sklearn"),
)


class BaseModel(QuickValidation):
    """Subclasses are dataclasses: scikit-learn reads the signature that `dataclass` writes.

    A method that changes the model works on a `_copy`, and ends with `_publish`.
    """

    _resume: ResumeState | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Run the reading methods on snapshots. A user's override might change the model."""
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("ann_accel."):
            for name in vars(cls).keys() & _READING_METHODS:
                setattr(cls, name, sharing.on_snapshot(vars(cls)[name]))

    def __getstate__(self) -> Attributes:
        return saving.to_pickle(super(BaseModel, self._copy(without=RUNNING_FIT)).__getstate__())

    def __setstate__(self, state: Attributes) -> None:
        super().__setstate__(saving.from_pickle(state))

    def get_params(self, deep: bool = True) -> Attributes:
        """Return the parameters by name. With `deep`, include those of nested estimators."""
        return super(BaseModel, sharing.snapshot(self)).get_params(deep)

    def set_params(self, **params: Any) -> Self:
        """Set parameters, all in one step. A fit that is running goes on with the old ones."""
        before = self._copy()
        self._publish(before, super(BaseModel, before._copy()).set_params(**params))
        return self

    def save(self, path: PathLike) -> None:
        """Write the fitted model to one safetensors file, which `ann_accel.load` reads.

        The file is replaced all at once, and holds neither code nor training data.
        """
        saving.save(self._copy(), path)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check first builds all the tags.
            check_is_fitted(self)

    def _copy(self, changes: Attributes | None = None, without: Iterable[str] = ()) -> Self:
        """Return a shallow copy, with some attributes replaced or removed."""
        copy = object.__new__(type(self))
        copy.__dict__ = state = self.__dict__ | changes if changes else self.__dict__.copy()
        for name in without:
            state.pop(name, None)
        return copy

    def _publish(self, before: Self, after: Self) -> None:
        """Make the changes from one copy to the other, in a step that no thread sees half done."""
        sharing.publish(self, before.__dict__, after.__dict__)

    @contextmanager
    def _transaction(self, without: Iterable[str] = ()) -> Iterator[Self]:
        """Yield a copy to change, and publish it unless there is an error."""
        with sharing.training_lock(self):
            before = self._copy()
            yield (after := before._copy(without=without))
            self._publish(before, after)

    def _settings_text(self, without: tuple[str, ...]) -> dict[str, str]:
        parameters = all_to_host(self.get_params(deep=False)).items()
        return {name: as_text(value) for name, value in parameters if name not in without}

    def _backend(self, X: Any = None) -> backends.Backend:
        """Under "auto", a GPU is taken at once only for data that is on one."""
        precision = self.__dict__.get("precision")
        starts_on_cpu = self.backend == "auto" and not is_resident(X)
        return backends.select(self.backend, self.jit, self.n_threads, precision, starts_on_cpu)

    def _make_columns(self, is_new: bool = False) -> Columns:
        get = self.__dict__.get
        known = get("n_features_in_"), get("feature_names_in_"), get("excluded_columns_")
        return Columns(type(self).__name__, is_new, *known, self._may_be_label)

    def _may_be_label(self, word: str) -> bool:
        """Tell whether a word in y may be a class, and so need not name a column of X."""
        is_possible = not hasattr(self, "classes_") or word in list(self.classes_)
        return isinstance(self, ClassifierMixin) and is_possible

    def _random_source(self) -> RandomSource:
        """Go on from the last call's draws, unless `random_state` has been changed."""
        if self._resume and self._resume.random_state == self.random_state:
            return self._resume.sampler if self.shuffle else self._resume.sampler.unshuffled()
        return self._generator()

    def _generator(self) -> np.random.RandomState:
        return check_random_state(self.random_state)
