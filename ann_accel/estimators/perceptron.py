"""The perceptron."""

import warnings
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions

from ann_accel.backends import Backend
from ann_accel.core import readouts
from ann_accel.core.activations import identity, step
from ann_accel.core.steps import Predict, Readout
from ann_accel.data.matrices import as_numbers, check_finite, float_dtype, for_precision
from ann_accel.data.resident import host_array, is_cupy, look_up
from ann_accel.data.sources import values_and_header
from ann_accel.estimators import sharing
from ann_accel.estimators.base import BaseModel
from ann_accel.estimators.classifier import CLASS_WEIGHT
from ann_accel.estimators.metrics import accuracy
from ann_accel.estimators.parameters import CONSTRAINTS
from ann_accel.estimators.perceptron_run import LINEAR, dense, train
from ann_accel.estimators.saving import saveable
from ann_accel.training import passes
from ann_accel.training.examples import Examples
from ann_accel.training.online import used_columns

FEW_WEIGHTS = 20_000  # Reading them all is quicker than picking those of a sparse row.
NAN_REMEDY = "Fill it in, for example with sklearn.impute.SimpleImputer, or leave the row out."

_SHARED = (
    *("alpha", "max_iter", "shuffle", "verbose", "random_state", "warm_start"),
    *("early_stopping", "n_iter_no_change", "backend", "jit", "n_threads", "max_memory"),
)


@saveable
@dataclass(kw_only=True, eq=False, repr=False)
class Perceptron(ClassifierMixin, BaseModel):
    """Rosenblatt's perceptron, in place of scikit-learn's.

    Each misclassified sample is added to the weights, or taken from them, before the next is
    seen. With three or more classes, each has a unit that tells it from the rest. The rule is
    sequential, so a GPU does not speed it up.

    Parameters
    ----------
    penalty : {"l2", "l1", "elasticnet"} or None, default=None
    alpha : float, default=0.0001
        The penalty's strength.
    l1_ratio : float, default=0.15
        The share of it that is L1, under "elasticnet".
    fit_intercept : bool, default=True
    max_iter : int, default=1000
        The most epochs in one call to `fit`.
    tol : float or None, default=0.001
        The least gain that counts as progress. None runs all `max_iter` epochs.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new order.
    verbose : int, default=0
        Whether to print each epoch's mistakes.
    eta0 : float, default=1.0
        What each update is multiplied by.
    n_jobs : int or None, default=None
        Unused: all classes learn in one pass over the data.
    random_state : int, RandomState or None, default=0
        Seeds the validation split and the shuffles.
    early_stopping : bool, default=False
        Whether each unit stops on its accuracy on held-out rows, instead of on its loss.
    validation_fraction : float, default=0.1
        The share of rows that `early_stopping` holds out.
    n_iter_no_change : int, default=5
        A unit stops after this many epochs in a row without progress.
    class_weight : dict, "balanced" or None, default=None
    warm_start : bool, default=False
        Whether `fit` starts from the current weights.
    backend, jit, n_threads, max_memory
        As for `MLPClassifier`, except that `jit="auto"` always compiles training, and that
        `backend="auto"` trains on the CPU unless X is on a GPU.

    Attributes
    ----------
    coef_, intercept_ : ndarray
        A row and a number for each unit. Two classes share one unit.
    mistakes_ : ndarray of shape (n_iter_, n_units)
        The rows that each unit got wrong in each epoch. One that has stopped repeats its last.
    separated_ : bool
        Whether the units classify all of the last call's training rows rightly.
    excluded_columns_ : list of str
        The columns of X that the first fit read as y or `sample_weight`, if it named any.
    classes_, n_iter_, t_, n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    penalty: str | None = None
    alpha: float = 0.0001
    l1_ratio: float = 0.15
    fit_intercept: bool = True
    max_iter: int = 1000
    tol: float | None = 0.001
    shuffle: bool = True
    verbose: int = 0
    eta0: float = 1.0
    n_jobs: int | None = None
    random_state: Any = 0
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    class_weight: Any = None
    warm_start: bool = False
    backend: str = "cpu"
    jit: bool | str = "auto"
    n_threads: int | None = None
    max_memory: float | None = None

    _weights_name = "coef_"
    _parameter_constraints: ClassVar = {
        **{name: CONSTRAINTS[name] for name in _SHARED},
        "penalty": [StrOptions({"l2", "l1", "elasticnet"}), None],
        "l1_ratio": [Interval(Real, 0, 1, closed="both")],
        "fit_intercept": ["boolean"],
        "tol": [*CONSTRAINTS["tol"], None],
        "eta0": CONSTRAINTS["learning_rate_init"],
        "n_jobs": [Integral, None],
        "validation_fraction": [Interval(Real, 0, 1, closed="neither")],
        "class_weight": CLASS_WEIGHT,
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Train from zero or from the given weights. After an error, the model is as it was."""
        with self._draft(fresh=True) as draft:
            draft._validate_params()
            if draft.warm_start and self.__sklearn_is_fitted__():
                coef_init = self.coef_ if coef_init is None else coef_init
                intercept_init = self.intercept_ if intercept_init is None else intercept_init
            draft.t_ = 1.0
            warning = train(draft, (X, y, sample_weight), (coef_init, intercept_init))
        if warning:
            warnings.warn(warning, ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch on these rows. The first call must list all `classes`."""
        with sharing.training_lock(self):
            fresh = not self.__sklearn_is_fitted__()
            with self._draft(fresh) as draft:
                draft._validate_params()
                if draft.early_stopping:
                    raise ValueError("early_stopping should be False with partial_fit")
                start = (None, None) if fresh else (draft.coef_, draft.intercept_)
                train(draft, (X, y, sample_weight), start, classes, partial=True)
        return self

    def _generator(self) -> np.random.RandomState:
        """Only the split has to follow scikit-learn's draws, and its generator is a slow one."""
        if self.early_stopping or not isinstance(self.random_state, Integral):
            return super()._generator()
        return np.random.RandomState(np.random.SFC64(int(self.random_state)))

    def _features(self, backend: Backend, X: Any, reset: bool, later: bool = False) -> Examples:
        X, header = values_and_header(X)
        named = X if header is None else header
        inputs = Examples(as_numbers(X, resident=backend.name == "cuda"))
        check = partial(check_finite, inputs.X, "X", given=named, remedy=NAN_REMEDY)
        if later:
            inputs = inputs.checked_by(check)
        else:
            check()
        self._check_columns(named, inputs.X.shape[1], reset)
        return inputs

    def _outputs(self, readout: Readout, backend: Backend, X: Any) -> Any:
        inputs = self._features(backend, X, reset=False, later=True)
        matrix = inputs.X
        coef, bias = host_array(self.coef_), np.asarray(host_array(self.intercept_)).ravel()
        units = 1 if len(self.classes_) == 2 else len(self.classes_)
        if (np.shape(coef), len(bias)) != ((units, matrix.shape[1]), units):
            raise ValueError(
                f"coef_ and intercept_ have the shapes {np.shape(coef)} and {bias.shape}, which do "
                f"not fit {matrix.shape[1]} features and {len(self.classes_)} classes."
            )
        if units * matrix.shape[1] > FEW_WEIGHTS and (used := used_columns(matrix)):
            columns, matrix = used
            coef = coef[:, np.append(columns, np.intp(0))]
        coef = dense(coef)
        dtype = float_dtype(np.result_type(matrix.dtype, coef.dtype))
        parameters = [np.asarray(coef.T, dtype), np.asarray(bias, dtype)]
        function = Predict(LINEAR, readout)
        inputs = inputs._replace(X=for_precision(matrix, dtype))
        trained_rows = int(getattr(self, "t_", 0))
        return passes.predict(backend, function, parameters, inputs, None, trained_rows, is_cupy(X))

    def decision_function(self, X: Any) -> Any:
        """Return each unit's weighted sum: a number a row for two classes, and a row for more."""
        self._check_fitted()
        sums = self._piecewise(X, partial(self._outputs, identity))
        return sums[:, 0] if sums.shape[1] == 1 else sums

    def predict(self, X: Any) -> Any:
        """Return each row's class."""
        self._check_fitted()
        readout = step if len(self.classes_) == 2 else readouts.largest
        return self._piecewise(
            X, lambda *given: look_up(self.classes_, self._outputs(readout, *given)[:, 0])
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose class is predicted."""
        return accuracy(self._comparisons(X, y, sample_weight))

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse matrix, which is smaller after an L1 penalty."""
        self._check_fitted()
        with self._draft(fresh=False) as draft:
            draft.coef_ = scipy.sparse.csr_matrix(host_array(draft.coef_))
        return self

    def densify(self) -> Self:
        """Undo `sparsify`."""
        self._check_fitted()
        with self._draft(fresh=False) as draft:
            draft.coef_ = dense(draft.coef_)
        return self
