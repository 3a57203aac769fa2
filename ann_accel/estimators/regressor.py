"""The multilayer regressor."""

from typing import Any, ClassVar, Self

from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.losses import LOSSES
from ann_accel.core.steps import Predict
from ann_accel.data.matrices import as_targets
from ann_accel.data.resident import to_host
from ann_accel.estimators.base import BaseMLP, Targets, has_stochastic_solver
from ann_accel.estimators.parameters import CONSTRAINTS, documented
from ann_accel.training.epochs import Scorer

_LOSSES = {name for name, loss in LOSSES.items() if loss.output in ("identity", "exp")}


@documented
class MLPRegressor(RegressorMixin, BaseMLP):
    """A multilayer perceptron for regression, in place of scikit-learn's.

    Parameters
    ----------
    loss : {"squared_error", "poisson"}, default="squared_error"
        Half the squared error of linear outputs, or half the Poisson deviance of exponential
        ones. Either is summed over the outputs.
    {shared}
    """

    _parameter_constraints: ClassVar = {**CONSTRAINTS, "loss": [StrOptions(_LOSSES)]}

    def __init__(
        self,
        loss: str = "squared_error",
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
        backend: str = "cpu",
        precision: str | None = None,
        jit: bool | str = "auto",
        n_threads: int | None = None,
    ) -> None:
        self._keep_arguments(locals())

    @available_if(has_stochastic_solver)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch on these rows."""
        return self._fit(X, y, sample_weight, partial=True)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return a number for each row, or a row of them if there are several targets."""
        check_is_fitted(self)
        outputs = self._outputs(X, self._output_function())
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², averaged over the targets."""
        return r2_score(to_host(y), to_host(self.predict(X)), sample_weight=to_host(sample_weight))

    def _targets(self, y: Any, fresh: bool, partial: bool, classes: Any = None) -> Targets:
        y = as_targets(y)
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f'loss="poisson" takes no negative targets, but y holds {y.min()}.')
        return Targets(y, y.shape[1], LOSSES[self.loss])

    def _scorer(self) -> Scorer:
        function = Predict(ACTIVATIONS[self.activation], self._output_function())
        return Scorer(function, lambda y, outputs, w: float(r2_score(y, outputs, sample_weight=w)))
