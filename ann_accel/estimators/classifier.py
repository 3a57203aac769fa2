"""Classification by a network, and the multilayer classifier."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ann_accel.backends import select
from ann_accel.core import readouts
from ann_accel.core.losses import LOSSES, Loss
from ann_accel.core.steps import Predict, Readout
from ann_accel.data.labels import class_weights, encode, find_classes, resolve_classes
from ann_accel.data.resident import is_cupy, look_up, own_device, to_host
from ann_accel.estimators.calls import Call
from ann_accel.estimators.conversion import Convertible
from ann_accel.estimators.fitting import BaseNetwork, Targets, has_stochastic_solver
from ann_accel.estimators.metrics import accuracy
from ann_accel.estimators.parameters import CONSTRAINTS, documented
from ann_accel.estimators.preparation import Training
from ann_accel.estimators.saving import saveable
from ann_accel.forking import cached_property
from ann_accel.training import passes
from ann_accel.training.examples import Examples
from ann_accel.training.problem import Parameters, Problem

# The core's loss for each of ours, where the outputs are logistic.
_ON_LOGISTIC_OUTPUTS = {
    "log_loss": "one_vs_all",
    "one_vs_all": "one_vs_all",
    "squared_error": "logistic_squared_error",
}
SAMPLED_ROWS = 256  # nearly always enough to see that a model predicts more than one class
GLANCED_ROWS = 16  # usually enough, and then a card needs no program for this
CLASS_WEIGHT = [dict, StrOptions({"balanced"}), None]


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, BaseNetwork):
    """What a network needs to classify.

    Parameters
    ----------
    loss : {"log_loss", "one_vs_all", "squared_error"}, default="log_loss"
        "log_loss" is the cross-entropy of a softmax. The others give each class a logistic
        output, and sum those outputs' cross-entropies or half their squared errors. Two classes
        take one logistic output, and multilabel targets take one for each label.
    class_weight : dict, "balanced" or None, default=None
        Multiplies each row's weight by that of its class. "balanced" gives every class the
        same total.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels, or the column numbers of a multilabel target.
    """

    loss: str = "log_loss"
    class_weight: Any = None

    _parameter_constraints: ClassVar = {
        **CONSTRAINTS,
        "loss": [StrOptions(set(_ON_LOGISTIC_OUTPUTS))],
        "class_weight": CLASS_WEIGHT,
    }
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
        return self._fit(Call((X, y, sample_weight), partial=True, classes=classes))

    def predict(self, X: Any) -> Any:
        """Return each row's likeliest class, or its row of labels."""
        readout = self._readout()
        if self._members()[0] is self:
            return self._outputs(X, readout.decision, self._labels)
        return self._outputs(X, readout.probability, lambda p: self._labels(self._likeliest(p)))

    def _likeliest(self, p: Any) -> Any:
        with own_device(p):
            return p > 0.5 if self._multilabel else p.argmax(axis=1)[:, None]

    def _labels(self, decisions: Any) -> Any:
        if not self._multilabel:
            return look_up(self.classes_, decisions[:, 0])
        labels = look_up(np.arange(2), decisions)
        return scipy.sparse.csr_matrix(to_host(labels)) if self._sparse_labels else labels

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return the probability of each of `classes_`, for each row."""
        readout = self._readout()
        if self.out_activation_ in ("softmax", "logistic"):
            return self._outputs(X, readout.probability)
        return self._outputs(X, self._output_function(), _two_sided)  # "identity" gives logits.

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithm of `predict_proba`, which is finite even where that is zero."""
        return self._outputs(X, self._readout().log_probability, logarithms=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose class, or whole set of labels, is predicted exactly."""
        return accuracy(self._comparisons(X, y, sample_weight))

    def _decision(self) -> Readout:
        return self._readout().decision

    def _readout(self) -> readouts.Readout:
        if not hasattr(self, "classes_"):
            check_is_fitted(self, "classes_")
        if self._multilabel:
            return readouts.MULTILABEL
        if len(self.classes_) == 2:
            return readouts.BINARY
        return readouts.SOFTMAX if self.out_activation_ == "softmax" else readouts.ONE_VS_ALL

    def _with_targets(self, inputs: Examples, y: Any, weight: Any, reset: bool) -> Examples:
        y = to_host(y)
        if reset:
            self._sparse_labels = scipy.sparse.issparse(y)
        return super()._with_targets(inputs, y, weight, reset)

    def _targets(
        self, y: Any, fresh: bool, partial: bool, classes: Any = None, found: Any = None
    ) -> Targets:
        own = find_classes(y)
        found = own if found is None else found
        if fresh:
            self._multilabel = y.ndim == 2
        elif self._multilabel != (y.ndim == 2):
            kind = "several labels" if self._multilabel else "one class"
            raise ValueError(f"The model was fitted with {kind} a row, but y has shape {y.shape}.")
        if self._multilabel and classes is not None:
            classes = found if fresh else None
        known = resolve_classes(None if fresh else self.classes_, found, classes, partial)
        if fresh:
            self.classes_: Any = known

        encoded = encode(y, own, self.classes_)
        loss = LOSSES[_ON_LOGISTIC_OUTPUTS[self.loss]]
        if self._multilabel:
            return Targets(encoded, y.shape[1], loss)
        if len(self.classes_) <= 2:
            return Targets(encoded, 1, loss, encoded[:, 0])
        loss = LOSSES["log_loss"] if self.loss == "log_loss" else loss
        return Targets(encoded, len(self.classes_), loss, encoded[:, 0])

    def _adjustment(
        self, training: Training, loss: Loss, fresh: bool, partial: bool
    ) -> Callable[[Examples], Examples]:
        if self.class_weight is None:
            return lambda examples: examples
        if self._multilabel:
            raise ValueError(
                "class_weight needs one class a row, but y is multilabel. Set "
                "class_weight=None, and pass fit a sample_weight with one number for each row, as "
                'from sklearn.utils.class_weight.compute_sample_weight("balanced", y).'
            )
        classes = self.classes_
        table = class_weights(
            self.class_weight, classes, lambda: training.class_totals(len(classes)), partial
        )
        return lambda e: e._replace(
            weight=table[e.y] if e.weight is None else table[e.y] * e.weight
        )

    def _metric(self, y: Any, decisions: Any, weight: Any) -> float:
        return float(np.average((y == decisions).all(axis=1), weights=weight))

    def _decoded(self, y: Any) -> Any:
        return y if self._multilabel else self.classes_[y[:, 0]]

    def _suspicion(self, problem: Problem, parameters: Parameters) -> str | None:
        if self._multilabel or len(self.classes_) < 2:
            return None
        inputs = problem.examples._replace(y=None, weight=None)
        function = Predict(problem.model.wiring, self._decision())

        def sample(count: int) -> Any:
            return np.arange(0, inputs.n_rows, max(1, inputs.n_rows // count))

        looks = [(problem.backend, sample(SAMPLED_ROWS)), (problem.backend, None)]
        if problem.backend.name == "cuda" and not is_cupy(inputs.X):
            looks.insert(0, (select("cpu", jit=False), sample(GLANCED_ROWS)))
        for backend, rows in looks:
            decisions = passes.predict(backend, function, parameters, inputs, rows)
            if decisions.min() < decisions.max():
                return None
        return (
            "Training stopped on a plateau: the model predicts one class for every training row. "
            "Scale the inputs, raise learning_rate_init or n_iter_no_change, or lower tol."
        )


def _two_sided(outputs: Any) -> Any:
    outputs = to_host(outputs)
    return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs


@saveable
@documented
@dataclass(eq=False, repr=False)
class MLPClassifier(Classifier, Convertible):
    """A multilayer perceptron for classification, in place of scikit-learn's."""

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
