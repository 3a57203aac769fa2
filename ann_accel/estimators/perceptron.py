"""The perceptron."""

import math
import warnings
from collections.abc import Callable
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
from ann_accel.core.activations import ACTIVATIONS, identity, step
from ann_accel.core.multilayer import Multilayer
from ann_accel.core.steps import Predict, Readout
from ann_accel.data.labels import agreed_classes, class_weights, encode, find_classes
from ann_accel.data.matrices import as_matrix, as_numbers, check_finite, float_dtype, for_precision
from ann_accel.data.resident import is_cupy, look_up
from ann_accel.data.sources import has_scattered_rows, unwrapped
from ann_accel.data.targets import check_weights
from ann_accel.estimators.base import BaseModel
from ann_accel.estimators.classifier import CLASS_WEIGHT
from ann_accel.estimators.metrics import accuracy
from ann_accel.estimators.parameters import CONSTRAINTS
from ann_accel.estimators.saving import saveable
from ann_accel.training import passes
from ann_accel.training.epochs import Settings
from ann_accel.training.examples import Examples
from ann_accel.training.online import Online, Penalties, Start, narrowed, used_columns
from ann_accel.training.order import Continuation, RowOrder
from ann_accel.training.problem import Parameters
from ann_accel.training.record import Memory
from ann_accel.training.split import Rows, Split

# Mistakes on this share of the rows bring a warning. No line does better on XOR.
INSEPARABLE_SHARE = 0.25
FEW_MISTAKES = 10
FEW_WEIGHTS = 20_000  # Reading them all is quicker than picking those of a sparse row.

_LINEAR = Multilayer(ACTIVATIONS["identity"])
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
        As for `MLPClassifier`, except that `jit="auto"` always compiles training on a CPU.

    Attributes
    ----------
    coef_, intercept_ : ndarray
        A row and a number for each unit. Two classes share one unit.
    mistakes_ : ndarray of shape (n_iter_, n_units)
        The rows that each unit got wrong in each epoch. One that has stopped repeats its last.
    separated_ : bool
        Whether the units classify all of the last call's training rows rightly.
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
        self._validate_params()
        if self.warm_start and self.__sklearn_is_fitted__():
            coef_init = self.coef_ if coef_init is None else coef_init
            intercept_init = self.intercept_ if intercept_init is None else intercept_init
        with self._draft(fresh=True) as draft:
            draft.t_ = 1.0
            warning = draft._train((X, y, sample_weight), (coef_init, intercept_init), None, False)
        if warning:
            warnings.warn(warning, ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch on these rows. The first call must list all `classes`."""
        self._validate_params()
        if self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit")
        fresh = not self.__sklearn_is_fitted__()
        with self._draft(fresh) as draft:
            start = (None, None) if fresh else (self.coef_, self.intercept_)
            draft._train((X, y, sample_weight), start, classes, partial=True)
        return self

    def _train(
        self, data: tuple[Any, Any, Any], start: tuple[Any, Any], classes: Any, partial: bool
    ) -> str | None:
        backend, fresh = self._backend(), not self.__sklearn_is_fitted__()
        with self._whole(backend, data, by_name=not fresh) as (X, y, weight):
            X = _by_rows(self._features(backend, X, fresh).X)
            given = self._with_targets(Examples(X), y, weight, fresh)
        check_weights(given.weight)
        if given.y.ndim != 1:
            raise ValueError(f"y should be a 1d array of classes, not of shape {given.y.shape}.")
        found = find_classes(given.y)
        self.classes_: Any = agreed_classes(
            None if fresh else self.classes_, found, classes, partial
        )
        if len(self.classes_) < 2:
            raise ValueError("The number of classes has to be greater than one; got 1 class")
        examples = given._replace(y=encode(given.y, found, self.classes_))
        dtype = float_dtype(X.dtype if fresh else np.asarray(start[1]).dtype)
        first, widen = self._start(examples, *start, dtype, partial), None
        if used := used_columns(X):
            weights, widen = narrowed(first.weights, used[0])
            examples, first = examples._replace(X=used[1]), first._replace(weights=weights)

        split, score = Split(examples.n_rows), None
        if self.early_stopping:
            split = Split(examples.n_rows, float(self.validation_fraction), examples.y[:, 0])
        order = RowOrder(split, self._random_source())
        if self.early_stopping:
            order.training.sort()
            score = _unit_accuracy(backend, examples, order.validation, first.label)
        patience = math.inf if self.tol is None else self.n_iter_no_change - 1
        epochs = 1 if partial else int(self.max_iter)
        settings = Settings(epochs, self.shuffle and X.shape[0] > 1, float(self.tol or 0), patience)
        penalties, verbose = self._penalties(), bool(self.verbose)
        learner = Online(backend, examples, first, penalties, settings, verbose, score)
        cut_short = learner.run(order)

        self.mistakes_, (weights, bias) = np.array(learner.mistakes), learner.weights()
        if max(abs(weights).max(), abs(bias).max()) > np.finfo(dtype).max:
            raise ValueError(f"The weights overflow {dtype}. Scale the inputs, or lower eta0.")
        self.n_iter_, wrong = len(self.mistakes_), self.mistakes_[-1].sum()
        self.separated_ = not wrong
        if 0 < wrong <= FEW_MISTAKES and not partial:  # They may have been the last ones needed.
            rows = np.sort(order.training)
            right = _unit_accuracy(backend, examples, rows, first.label)([weights, bias])
            self.separated_ = bool((right == 1).all())
        self.t_ = getattr(self, "t_", 1.0) + self.n_iter_ * examples.n_rows
        self._continuation = Continuation(Memory(), order.bookmark(partial), self.random_state)
        coef = widen(weights.T) if widen else weights.T
        self.intercept_, self.coef_ = bias.astype(dtype), coef.astype(dtype, copy=False)
        return self._warning(cut_short, len(order.training))

    def _generator(self) -> np.random.RandomState:
        """Only the split has to follow scikit-learn's draws, and its generator is a slow one."""
        if self.early_stopping or not isinstance(self.random_state, Integral):
            return super()._generator()
        return np.random.RandomState(np.random.SFC64(int(self.random_state)))

    def _warning(self, cut_short: bool, n_rows: int) -> str | None:
        if cut_short and self.tol is not None:
            return (
                "Maximum number of iteration reached before convergence. Consider increasing "
                "max_iter to improve the fit."
            )
        worst = self.mistakes_[-1].max()
        if worst < INSEPARABLE_SHARE * n_rows or self.n_iter_ < 2 or self.separated_:
            return None
        return (
            f"The perceptron did not separate the classes: its last epoch got {worst} of {n_rows} "
            "rows wrong. If they are not linearly separable, as XOR is not, use MLPClassifier."
        )

    def _start(
        self, examples: Examples, coef: Any, intercept: Any, dtype: Any, partial: bool
    ) -> Start:
        classes, codes = self.classes_, examples.y[:, 0]
        weights = class_weights(
            self.class_weight, classes, lambda: np.bincount(codes, None, len(classes)), partial
        )
        labels, outside = np.arange(len(classes)), 1.0
        if len(classes) == 2:
            labels, outside = np.array([1]), weights[0]
        shape = (len(labels), examples.X.shape[1])
        coef = _initial(coef, shape, dtype, "coef_init")
        bias = _initial(intercept, shape[:1], dtype, "intercept_init")
        return Start(coef, bias, labels, weights[labels], outside)

    def _penalties(self) -> Penalties:
        l1_share = {"l2": 0.0, "l1": 1.0}.get(self.penalty or "", float(self.l1_ratio))
        alpha = float(self.alpha) if self.penalty else 0.0
        return Penalties(
            float(self.eta0), self.fit_intercept, (1 - l1_share) * alpha, l1_share * alpha
        )

    def _features(self, backend: Backend, X: Any, reset: bool, later: bool = False) -> Examples:
        X, header = unwrapped(X)
        named = X if header is None else header
        inputs = Examples(as_numbers(X, resident=backend.name == "cuda"))
        check = partial(check_finite, inputs.X, "X", given=named)
        if later:
            inputs = inputs.checked_by(check)
        else:
            check()
        self._check_columns(named, inputs.X.shape[1], reset)
        return inputs

    def _outputs(self, readout: Readout, backend: Backend, X: Any) -> Any:
        inputs = self._features(backend, X, reset=False, later=True)
        matrix, coef, bias = inputs.X, self.coef_, np.reshape(self.intercept_, -1)
        units = 1 if len(self.classes_) == 2 else len(self.classes_)
        if (np.shape(coef), len(bias)) != ((units, matrix.shape[1]), units):
            raise ValueError(
                f"coef_ and intercept_ have the shapes {np.shape(coef)} and {bias.shape}, which do "
                f"not fit {matrix.shape[1]} features and {len(self.classes_)} classes."
            )
        if units * matrix.shape[1] > FEW_WEIGHTS and (used := used_columns(matrix)):
            coef, matrix = coef[:, np.append(used[0], np.intp(0))], used[1]
        coef = _dense(coef)
        dtype = float_dtype(np.result_type(matrix.dtype, coef.dtype))
        parameters = [np.asarray(coef.T, dtype), np.asarray(bias, dtype)]
        function, inputs = (
            Predict(_LINEAR, readout),
            inputs._replace(X=for_precision(matrix, dtype)),
        )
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
        self.coef_ = scipy.sparse.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Undo `sparsify`."""
        self._check_fitted()
        self.coef_ = _dense(self.coef_)
        return self


def _dense(weights: Any) -> Any:
    return weights.toarray() if scipy.sparse.issparse(weights) else np.asarray(weights)


def _by_rows(X: Any) -> Any:
    """Return X with each row in one place, and each entry stored once."""
    if scipy.sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return np.ascontiguousarray(X) if has_scattered_rows(X) else X


def _initial(given: Any, shape: tuple[int, ...], dtype: Any, name: str) -> Any:
    if given is None:
        return np.broadcast_to(dtype.type(0), shape)
    given = _dense(given)
    if given.shape != shape and (shape[0] > 1 or given.size != math.prod(shape)):
        raise ValueError(f"Provided {name} does not match dataset: {given.shape} is not {shape}.")
    matrix = as_matrix(given.reshape(shape[0], -1), name)
    return matrix.astype(float_dtype(matrix.dtype), copy=False).reshape(shape)


def _unit_accuracy(
    backend: Backend, examples: Examples, rows: Rows, labels: Any
) -> Callable[[Parameters], Any]:
    inputs = Examples(for_precision(examples.X, np.dtype(np.float64))).subset(rows)
    inside, weight = examples.y[rows] == labels, None
    if examples.weight is not None and not (weight := examples.weight[rows, 0]).any():
        raise ValueError("The sample weights for validation set are all zero.")

    def score(parameters: Parameters) -> Any:
        decisions = passes.predict(backend, Predict(_LINEAR, step), parameters, inputs)
        return np.average(decisions == inside, axis=0, weights=weight)

    return score
