"""Everything that relies on scikit-learn's private names, or differs between its versions."""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from itertools import compress, repeat
from numbers import Number
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils._param_validation import Interval, InvalidParameterError, Options, StrOptions
from sklearn.utils.metadata_routing import process_routing

from ann_accel.data.resident import all_to_host
from ann_accel.datasets.columns import Data
from ann_accel.datasets.encoders import ClassEncoder

__all__ = ["Interval", "InvalidParameterError", "Options", "StrOptions"]

# scikit-learn keeps the first two on an estimator for as long as a fit with callbacks runs.
RUNNING_FIT = ("_callback_fit_ctx", "_skl_callbacks_to_teardown")
CALLBACKS = (*RUNNING_FIT, "_skl_callbacks", "_parent_callback_ctx")
# From scikit-learn 1.10, a hook requests metadata by name. Before, it took one `metadata` dict.
_ROUTES_TO_CALLBACKS = hasattr(CallbackSupportMixin, "get_metadata_routing")
_SCALARS = (str, int, float, np.generic, Number)  # Other values are checked by their type alone.


class NamesFrom(StrOptions):
    """Accepts the names that a function lists at the time of the check, as from a table."""

    def __init__(self, names: Callable[[], Iterable[str]]) -> None:
        self.type, self.deprecated, self.hidden, self._names = str, set[str](), False, names

    @property
    def options(self) -> set[str]:
        return set(self._names())


@lru_cache(maxsize=64)
def _are_scalars(types: tuple[type, ...]) -> list[bool]:
    return [issubclass(kind, _SCALARS) for kind in types]


class QuickValidation(BaseEstimator):
    def _validate_params(self) -> None:
        """Skip settings that have just passed: the check takes longer than a small call."""
        values = list(map(getattr, repeat(self), self._parameter_constraints))
        types = tuple(map(type, values))
        settings = types, tuple(compress(values, _are_scalars(types)))
        if settings != vars(type(self)).get("_passed"):
            super()._validate_params()
            type(self)._passed = settings


def has_callbacks(estimator: BaseEstimator) -> bool:
    return hasattr(estimator, "_skl_callbacks")


def callback_context(estimator: BaseEstimator, tasks: int) -> Any:
    return estimator._init_callback_context(max_subtasks=tasks)


def hook_arguments(
    estimator: BaseEstimator, method: str, data: Data, validation: Data
) -> list[dict[str, Any]]:
    """Return a callback's arguments for the beginning of a task, and those for its end.

    Metrics need host arrays. X and y are copied from a GPU only for a hook that takes them.
    """
    X, y, weight = data
    weights = None if weight is None else {"sample_weight": weight}
    if not _ROUTES_TO_CALLBACKS:
        both = [_on_demand(weights)] * 2
    elif not get_config()["enable_metadata_routing"]:
        both = [all_to_host(weights)] * 2
    else:
        names = ("sample_weight", "X_val", "y_val", "sample_weight_val")
        given = zip(names, (weight, *validation), strict=True)
        metadata = {name: value for name, value in given if value is not None}
        routed = process_routing(estimator, method, **metadata)["callback"]
        both = [all_to_host(routed[hook]) for hook in ("on_fit_task_begin", "on_fit_task_end")]
    shared = {"estimator": estimator, "X": _on_demand(X), "y": _on_demand(y)}
    return [shared | {"metadata": each} for each in both]


def _on_demand(values: object) -> Callable[[], object]:
    return cache(partial(all_to_host, values))


def label_attributes(theirs: BaseEstimator) -> dict[str, bool]:
    """Return what the labels of scikit-learn's fitted MLP were like, by our attributes' names."""
    if not (binarizer := getattr(theirs, "_label_binarizer", None)):
        return {}
    is_multilabel = binarizer.y_type_.startswith("multilabel")
    return {"_multilabel": is_multilabel, "_sparse_labels": binarizer.sparse_input_}


def complete_mlp(theirs: BaseEstimator, encoder: object) -> None:
    """Give scikit-learn's MLP the private attributes that a fit would have."""
    theirs._no_improvement_count = 0
    if isinstance(encoder, ClassEncoder):
        y = np.eye(theirs.n_outputs_, dtype=int) if encoder.is_multilabel else encoder.classes
        y = scipy.sparse.csr_matrix(y) if encoder.is_multilabel and encoder.is_sparse else y
        theirs._label_binarizer = LabelBinarizer().fit(y)
