"""Regression by a network, and the multilayer regressor."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ann_accel.core.losses import LOSSES, Loss
from ann_accel.core.steps import Readout
from ann_accel.data.resident import affine, to_host
from ann_accel.data.targets import as_targets
from ann_accel.estimators import preparation
from ann_accel.estimators.conversion import Convertible
from ann_accel.estimators.fitting import BaseNetwork, Call, Targets, has_stochastic_solver
from ann_accel.estimators.parameters import CONSTRAINTS, documented
from ann_accel.training.examples import Examples
from ann_accel.training.split import Rows

_LOSSES = {name for name, loss in LOSSES.items() if loss.output in ("identity", "exp")}


@dataclass(kw_only=True, eq=False, repr=False)
class Regressor(RegressorMixin, BaseNetwork):
    """What a network needs to predict numbers.

    Parameters
    ----------
    loss : {"squared_error", "poisson", "absolute_error", "huber", "quantile"}
        By default, half the squared error. "poisson" is half the deviance of exponential
        outputs. Each is summed over the outputs.
    quantile : float, default=0.5
        The quantile that loss="quantile" predicts.
    huber_delta : float, default=1.0
        The error at which loss="huber" turns from squared to absolute. With `standardize`, it
        counts in the target's standard deviations.

    Attributes
    ----------
    target_mean_, target_scale_ : ndarray
        With `standardize`: what it does to each target. Losses are those of the scaled targets.
    """

    quantile: float = 0.5
    huber_delta: float = 1.0

    _parameter_constraints: ClassVar = {
        **CONSTRAINTS,
        "loss": [StrOptions(_LOSSES)],
        "quantile": [Interval(Real, 0, 1, closed="neither")],
        "huber_delta": [Interval(Real, 0, None, closed="neither")],
    }

    @available_if(has_stochastic_solver)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch on these rows."""
        return self._fit(Call((X, y, sample_weight), partial=True))

    def predict(self, X: Any) -> Any:
        """Return a number for each row, or a row of them if there are several targets."""
        check_is_fitted(self)
        return self._outputs(X, self._decision(), self._unscaled)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², averaged over the targets."""
        return self._metric(*self._compared(X, to_host(y), sample_weight))

    def _unscaled(self, outputs: Any) -> Any:
        if getattr(self, "target_scale_", None) is not None:
            outputs = affine(outputs, self.target_scale_, self.target_mean_)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _decision(self) -> Readout:
        return self._output_function()

    def _targets(self, y: Any, fresh: bool, partial: bool, classes: Any = None) -> Targets:
        y = as_targets(y)
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f'loss="poisson" takes no negative targets, but y holds {y.min()}.')
        return Targets(y, y.shape[1], LOSSES[self.loss])

    def _learn_targets(self, examples: Examples, rows: Rows | None, loss: Loss) -> None:
        if self.standardize:
            preparation.learn_targets(self, examples, rows, positive=loss.output == "exp")

    def _balanced(self, examples: Examples, training: Examples, partial: bool) -> Examples:
        if getattr(self, "target_scale_", None) is None:
            return examples
        return examples._replace(y=(examples.y - self.target_mean_) / self.target_scale_)

    def _metric(self, y: Any, decisions: Any, weight: Any) -> float:
        return float(r2_score(y, decisions, sample_weight=weight))

    def _for_metrics(self, y: Any) -> Any:
        return as_targets(y).reshape(y.shape)


@documented
@dataclass(eq=False, repr=False)
class MLPRegressor(Regressor, Convertible):
    """A multilayer perceptron for regression, in place of scikit-learn's."""

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
