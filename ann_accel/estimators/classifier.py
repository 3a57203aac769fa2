"""The multilayer classifier."""

from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ann_accel.core import readouts
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.losses import LOSSES
from ann_accel.core.steps import Predict
from ann_accel.data.labels import encode, find_classes
from ann_accel.data.matrices import as_matrix, as_target_array
from ann_accel.data.resident import look_up, to_host
from ann_accel.estimators.base import BaseMLP, Targets, has_stochastic_solver
from ann_accel.estimators.parameters import CONSTRAINTS, documented
from ann_accel.training.epochs import Scorer
from ann_accel.training.problem import Problem

# The core's loss for each of ours, where the outputs are logistic.
_ON_LOGISTIC_OUTPUTS = {
    "log_loss": "one_vs_all",
    "one_vs_all": "one_vs_all",
    "squared_error": "logistic_squared_error",
}
SAMPLED_ROWS = 256  # nearly always enough to see that a model predicts more than one class


@documented
class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multilayer perceptron for classification, in place of scikit-learn's.

    Parameters
    ----------
    loss : {"log_loss", "one_vs_all", "squared_error"}, default="log_loss"
        "log_loss" is the cross-entropy of a softmax. The others give each class a logistic
        output, and sum those outputs' cross-entropies or half their squared errors. Two classes
        take one logistic output, and multilabel targets take one for each label.
    {shared}
    classes_ : ndarray
        The sorted labels, or the column numbers of a multilabel target.
    """

    _parameter_constraints: ClassVar = {
        **CONSTRAINTS,
        "loss": [StrOptions(set(_ON_LOGISTIC_OUTPUTS))],
    }

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 0.0001,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: int = 10,
        max_fun: int = 15000,
        loss: str = "log_loss",
        backend: str = "cpu",
        precision: str | None = None,
        jit: bool | str = "auto",
        n_threads: int | None = None,
    ) -> None:
        self._keep_arguments(locals())

    _sparse_labels = False

    @cached_property
    def _multilabel(self) -> bool:
        """`fit` sets this. A model that was assembled from public attributes has to infer it."""
        several_logistic = self.out_activation_ == "logistic" and self.n_outputs_ > 1
        return several_logistic and self.loss == "log_loss"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @available_if(has_stochastic_solver)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one more epoch on these rows. The first call must list all `classes`."""
        return self._fit(X, y, sample_weight, partial=True, classes=classes)

    def predict(self, X: Any) -> Any:
        """Return each row's likeliest class, or its row of labels."""
        decisions = self._outputs(X, self._readout().decision)
        if not self._multilabel:
            return look_up(self.classes_, decisions[:, 0])
        labels = look_up(np.arange(2), decisions)
        return scipy.sparse.csr_matrix(to_host(labels)) if self._sparse_labels else labels

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return the probability of each of `classes_`, for each row."""
        readout = self._readout()
        if self.out_activation_ in ("softmax", "logistic"):
            return self._outputs(X, readout.probability)
        outputs = to_host(self._outputs(X, self._output_function()))  # "identity" gives the logits.
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithm of `predict_proba`, which is finite even where that is zero."""
        return self._outputs(X, self._readout().log_probability)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose class, or whole set of labels, is predicted exactly."""
        y = as_target_array(y, warn=False)
        if y.dtype == object and y.ndim == 1:
            found = find_classes(y)  # These have the labels' natural dtype.
            y = found[found.searchsorted(y)]
        y, predicted = as_matrix(y, "y") if y.ndim == 2 else y, to_host(self.predict(X))
        return accuracy_score(y, predicted, sample_weight=to_host(sample_weight))

    def _readout(self) -> readouts.Readout:
        check_is_fitted(self, "classes_")
        if self._multilabel:
            return readouts.MULTILABEL
        if len(self.classes_) == 2:
            return readouts.BINARY
        return readouts.SOFTMAX if self.out_activation_ == "softmax" else readouts.ONE_VS_ALL

    def _targets(self, y: Any, fresh: bool, partial: bool, classes: Any = None) -> Targets:
        sparse, y = scipy.sparse.issparse(y), as_target_array(y)
        found = find_classes(y)
        listed = (
            None if classes is None else find_classes(as_target_array(list(classes)), "classes")
        )
        if fresh:
            if partial and listed is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self._multilabel, self._sparse_labels = y.ndim == 2, sparse
            self.classes_ = found if listed is None or self._multilabel else listed
        elif self._multilabel != (y.ndim == 2):
            kind = "several labels" if self._multilabel else "one class"
            raise ValueError(f"The model was fitted with {kind} a row, but y has shape {y.shape}.")
        elif not partial and found.tolist() != self.classes_.tolist():
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {found}"
            )
        if not (listed is None or self._multilabel or listed.tolist() == self.classes_.tolist()):
            raise ValueError(f"classes={listed} differs from the first call's, {self.classes_}.")

        encoded, loss = encode(y, found, self.classes_), LOSSES[_ON_LOGISTIC_OUTPUTS[self.loss]]
        if self._multilabel:
            return Targets(encoded, y.shape[1], loss)
        if len(self.classes_) <= 2:
            return Targets(encoded, 1, loss, encoded[:, 0])
        loss = LOSSES["log_loss"] if self.loss == "log_loss" else loss
        return Targets(encoded, len(self.classes_), loss, encoded[:, 0])

    def _scorer(self) -> Scorer:
        def accuracy(y: NDArray[Any], decisions: NDArray[Any], weight: Any) -> float:
            return float(np.average((y == decisions).all(axis=1), weights=weight))

        return Scorer(Predict(ACTIVATIONS[self.activation], self._readout().decision), accuracy)

    def _suspicion(self, problem: Problem) -> str | None:
        if self._multilabel or len(self.classes_) < 2:
            return None
        for X in (problem.X[:: max(1, len(problem.y) // SAMPLED_ROWS)], problem.X):
            decisions = self._checked_outputs(problem.backend, X, self._readout().decision)
            if decisions.min() < decisions.max():
                return None
        return (
            "Training stopped on a plateau: the model predicts one class for every training row. "
            "Scale the inputs, raise learning_rate_init or n_iter_no_change, or lower tol."
        )
