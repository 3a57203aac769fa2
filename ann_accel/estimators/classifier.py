"""Classification by a network, and the multilayer classifier."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ann_accel.data.metrics import accuracy
from ann_accel.datasets import encoders
from ann_accel.datasets.encoders import ClassEncoder, RegressionEncoder
from ann_accel.docstrings import documented
from ann_accel.estimators.multilayer import MultilayerEstimator
from ann_accel.estimators.network_estimator import NetworkEstimator, has_stochastic_solver
from ann_accel.estimators.parameters import CONSTRAINTS, FitArguments
from ann_accel.estimators.saving import saveable
from ann_accel.estimators.sklearn_compat import StrOptions
from ann_accel.forking import cached_property

CLASS_WEIGHT = [dict, StrOptions({"balanced"}), None]


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, NetworkEstimator):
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
        "loss": [StrOptions(set(encoders.CLASSIFIER_LOSSES))],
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
        return self._fit(FitArguments((X, y, sample_weight), is_partial=True, classes=classes))

    def predict(self, X: Any) -> Any:
        """Return each row's likeliest class, or its row of labels."""
        readouts = (encoder := self._make_encoder()).readouts(getattr(self, "out_activation_", ""))
        if self._members()[0] is self:
            return self._outputs(X, readouts.decision, encoder.decode)
        return self._outputs(X, readouts.probability, encoder.decode_probabilities)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return the probability of each of `classes_`, for each row."""
        readouts = self._make_encoder().readouts(self.out_activation_)
        if self.out_activation_ in ("softmax", "logistic"):
            return self._outputs(X, readouts.probability)
        # As in scikit-learn, setting `out_activation_` to "identity" gives the logits.
        readout = RegressionEncoder.decision(self.out_activation_)
        return self._outputs(X, readout, encoders.two_sided)

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithm of `predict_proba`, which is finite even where that is zero."""
        readouts = self._make_encoder().readouts(self.out_activation_)
        return self._outputs(X, readouts.log_probability, log=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose class, or whole set of labels, is predicted exactly."""
        return accuracy(self._comparisons(X, y, sample_weight))

    def _make_encoder(self, call: FitArguments | None = None) -> ClassEncoder:
        listing = (call.is_partial, call.classes) if call else (False, None)
        if call and not self.__sklearn_is_fitted__():
            return ClassEncoder(self.loss, None, False, hasattr(call.data[1], "nnz"), *listing)
        if not hasattr(self, "classes_"):
            check_is_fitted(self, "classes_")
        known = self.classes_, self._multilabel, self._sparse_labels
        return ClassEncoder(self.loss, *known, *listing)


@saveable
@documented
@dataclass(eq=False, repr=False)
class MLPClassifier(Classifier, MultilayerEstimator):
    """A multilayer perceptron for classification, in place of scikit-learn's."""

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
