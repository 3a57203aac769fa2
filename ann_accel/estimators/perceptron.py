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

from ann_accel.core.activations import identity
from ann_accel.core.readouts import Readout
from ann_accel.data.matrices import float_dtype
from ann_accel.data.metrics import accuracy
from ann_accel.data.resident import host_array
from ann_accel.datasets.columns import Data
from ann_accel.datasets.encoders import ClassEncoder
from ann_accel.datasets.loading import LoadOptions, load_dataset
from ann_accel.datasets.preprocessor import PreprocessingConfig
from ann_accel.datasets.reader import Reader
from ann_accel.estimators import attributes
from ann_accel.estimators.base import BaseModel
from ann_accel.estimators.classifier import CLASS_WEIGHT
from ann_accel.estimators.parameters import CONSTRAINTS
from ann_accel.estimators.saving import saveable
from ann_accel.estimators.sklearn_compat import Interval, StrOptions
from ann_accel.training.callbacks import ProgressLog
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.per_sample import PerceptronRule
from ann_accel.training.perceptron import predict_perceptron, to_dense, train_perceptron
from ann_accel.training.state import OptimizerState, ResumeState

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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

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
        with self._transaction(without=attributes.LEARNED | {"coef_"}) as model:
            if model.warm_start and self.__sklearn_is_fitted__():
                coef_init = self.coef_ if coef_init is None else coef_init
                intercept_init = self.intercept_ if intercept_init is None else intercept_init
            warning = model._train((X, y, sample_weight), (coef_init, intercept_init))
        if warning:
            warnings.warn(warning, ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch on these rows. The first call must list all `classes`."""
        with self._transaction() as model:
            start = (model.coef_, model.intercept_) if hasattr(model, "coef_") else (None, None)
            model._train((X, y, sample_weight), start, classes, is_partial=True)
        return self

    def _train(
        self, data: Data, start: tuple[Any, Any], listed: Any = None, is_partial: bool = False
    ) -> str | None:
        """Train this copy of the model from (coef, intercept). Return any warning to give."""
        self._validate_params()
        if is_partial and self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit")
        is_new = not self.__sklearn_is_fitted__()
        reader = self._make_reader(data[0], is_new)
        dataset = load_dataset(data, reader, self._make_encoder(is_partial, listed), LoadOptions())

        config = TrainConfig(
            dtype=float_dtype((dataset.examples.X if is_new else to_dense(start[1])).dtype),
            preprocessing=PreprocessingConfig(class_weight=self.class_weight),
            shuffle=self.shuffle and dataset.n_rows > 1,
            max_iter=1 if is_partial else int(self.max_iter),
            tol=float(self.tol or 0),
            patience=math.inf if self.tol is None else self.n_iter_no_change - 1,
            early_stopping=self.early_stopping,
            validation_fraction=float(self.validation_fraction),
            is_partial=is_partial,
        )
        alpha = float(self.alpha) if self.penalty else 0.0
        l1 = {"l2": 0.0, "l1": 1.0}.get(self.penalty or "", float(self.l1_ratio))
        rule = PerceptronRule(float(self.eta0), self.fit_intercept, (1 - l1) * alpha, l1 * alpha)
        context = Context(reader.backend, ProgressLog(self.verbose > 0))
        result = train_perceptron(dataset, config, rule, start, self._random_source(), context)

        self.__dict__.update(attributes.of_data(reader, dataset))
        self.coef_, self.intercept_, self.mistakes_, self.separated_, sampler, warning = result
        self.n_iter_ = len(self.mistakes_)
        self.t_: float = getattr(self, "t_", 1.0) + self.n_iter_ * dataset.n_rows
        sampler = sampler._replace(saves_rows=is_partial)
        self._resume = ResumeState(OptimizerState(), sampler, self.random_state)
        return warning

    def _make_reader(self, X: Any, is_new: bool = False) -> Reader:
        return Reader(self._backend(X), self._make_columns(is_new), self.max_memory)

    def _make_encoder(self, is_partial: bool = False, listed: Any = None) -> ClassEncoder:
        classes = self.classes_ if hasattr(self, "coef_") else None
        return ClassEncoder("log_loss", classes, False, False, is_partial, listed, False)

    def _generator(self) -> np.random.RandomState:
        """Only the split has to follow scikit-learn's draws, and its generator is a slow one."""
        if self.early_stopping or not isinstance(self.random_state, Integral):
            return super()._generator()
        return np.random.RandomState(np.random.SFC64(int(self.random_state)))

    def _outputs(self, X: Any, readout: Readout, finish: Callable[[Any], Any] = lambda a: a) -> Any:
        reader, weights = self._make_reader(X), (self.coef_, self.intercept_, len(self.classes_))
        predict = partial(predict_perceptron, *weights, readout, reader.backend)
        return reader.map(X, lambda inputs, on_gpu: finish(predict(inputs, on_gpu)))

    def decision_function(self, X: Any) -> Any:
        """Return each unit's weighted sum: a number a row for two classes, and a row for more."""
        self._check_fitted()
        sums = self._outputs(X, identity)
        return sums[:, 0] if sums.shape[1] == 1 else sums

    def predict(self, X: Any) -> Any:
        """Return each row's class."""
        self._check_fitted()
        encoder = self._make_encoder()
        return self._outputs(X, encoder.decision("softmax"), encoder.decode)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose class is predicted."""
        return accuracy(self._make_reader(X).comparisons((X, y, sample_weight), self.predict))

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse matrix, which is smaller after an L1 penalty."""
        self._check_fitted()
        with self._transaction() as model:
            model.coef_ = scipy.sparse.csr_matrix(host_array(model.coef_))
        return self

    def densify(self) -> Self:
        """Undo `sparsify`."""
        self._check_fitted()
        with self._transaction() as model:
            model.coef_ = to_dense(model.coef_)
        return self
