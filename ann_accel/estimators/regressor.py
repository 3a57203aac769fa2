"""Regression by a network, and the multilayer regressor."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

from sklearn.base import RegressorMixin
from sklearn.utils.metaestimators import available_if

from ann_accel.core.losses import LOSSES
from ann_accel.data.metrics import r2
from ann_accel.datasets.encoders import RegressionEncoder
from ann_accel.docstrings import documented
from ann_accel.estimators.multilayer import MultilayerEstimator
from ann_accel.estimators.network_estimator import NetworkEstimator, has_stochastic_solver
from ann_accel.estimators.parameters import CONSTRAINTS, FitArguments
from ann_accel.estimators.saving import saveable
from ann_accel.estimators.sklearn_compat import Interval, InvalidParameterError, NamesFrom

_LAYER_SIZES: tuple[type, ...] = (tuple, list, range, int)  # the types that people give them as


def _regression_losses() -> list[str]:
    return [name for name, loss in LOSSES.items() if loss.output in ("identity", "exp")]


@dataclass(kw_only=True, eq=False, repr=False)
class Regressor(RegressorMixin, NetworkEstimator):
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
        "loss": [NamesFrom(_regression_losses)],
        "quantile": [Interval(Real, 0, 1, closed="neither")],
        "huber_delta": [Interval(Real, 0, None, closed="neither")],
    }

    @available_if(has_stochastic_solver)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch on these rows."""
        return self._fit(FitArguments((X, y, sample_weight), is_partial=True))

    def predict(self, X: Any) -> Any:
        """Return a number for each row, or a row of them if there are several targets."""
        self._check_fitted()
        readout = RegressionEncoder.decision(self.out_activation_)
        return self._outputs(X, readout, RegressionEncoder.decode)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², averaged over the targets."""
        return r2(self._comparisons(X, y, sample_weight))

    def _make_encoder(self, call: FitArguments | None = None) -> RegressionEncoder:
        return RegressionEncoder(self.loss)


@saveable
@documented
@dataclass(eq=False, repr=False)
class MLPRegressor(Regressor, MultilayerEstimator):
    """A multilayer perceptron for regression, in place of scikit-learn's."""

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    def _validate_params(self) -> None:
        if isinstance(self.loss, _LAYER_SIZES):
            raise InvalidParameterError(
                f"The 'loss' parameter of {type(self).__name__} must name a loss, but it is "
                f"{self.loss!r}. As in scikit-learn, it is the first positional parameter. For "
                f"layer sizes, write hidden_layer_sizes={self.loss!r}."
            )
        super()._validate_params()
