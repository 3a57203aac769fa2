"""Simple recurrent networks: the multilayer estimators' interface, on sequences."""

import inspect
import traceback
import warnings
from dataclasses import KW_ONLY, dataclass
from itertools import takewhile
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions

from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.recurrent import Recurrent
from ann_accel.data import sequences
from ann_accel.data.resident import host_array, to_host
from ann_accel.data.targets import as_weights
from ann_accel.estimators.classifier import Classifier
from ann_accel.estimators.fitting import BaseNetwork
from ann_accel.estimators.parameters import documented
from ann_accel.estimators.regressor import Regressor
from ann_accel.estimators.saving import saveable
from ann_accel.training.examples import Examples
from ann_accel.training.problem import Parameters
from ann_accel.training.rules import Rule

_CONSTRAINTS = {
    "feedback": [StrOptions({"hidden", "output"})],
    "clip_norm": [Interval(Real, 0, None, closed="neither"), None],
    "target_per": [StrOptions({"auto", "sequence", "step"})],
}


@dataclass(kw_only=True, eq=False, repr=False)
class OnSequences(BaseNetwork):
    """Makes a network recurrent, and its rows sequences.

    Parameters
    ----------
    feedback : {"hidden", "output"}, default="hidden"
        What each hidden layer hears of the step before: its own activations (Elman), or the
        network's outputs (Jordan).
    clip_norm : float or None, default=1.0
        A batch's gradient is scaled down to at most this Euclidean norm. L-BFGS ignores it.
    target_per : {"auto", "sequence", "step"}, default="auto"
        What y has an entry for. "auto" is "step" if each of y's items is as long as its sequence.
        It warns if y could as well hold that many outputs for each sequence, as in a forecast.

    Attributes
    ----------
    recurrent_coefs_ : list of ndarray
        Each hidden layer's feedback weights, with a row for each unit that it hears.
    target_per_ : {"sequence", "step"}
        What the model answers for.
    """

    feedback: str = "hidden"
    clip_norm: float | None = 1.0
    target_per: str = "auto"

    _auto_batch_size: ClassVar = 32
    _streams: ClassVar = False
    _answers_flat = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags

    def _hidden_sizes(self) -> list[int]:
        if not (sizes := super()._hidden_sizes()):
            raise ValueError("hidden_layer_sizes is empty, but feedback needs a hidden layer.")
        return sizes

    def _rule(self, n_rows: int) -> Rule:
        return super()._rule(n_rows)._replace(clip_norm=self.clip_norm and float(self.clip_norm))

    def _wiring(self) -> Recurrent:
        fed_back = OUTPUTS[self.out_activation_] if self.feedback == "output" else None
        return Recurrent(ACTIVATIONS[self.activation], fed_back, self.target_per_ == "step")

    def _keep_parameters(self, parameters: Parameters) -> None:
        depth = len(parameters) // 3
        self.recurrent_coefs_ = parameters[-depth:]
        super()._keep_parameters(parameters[:-depth])

    def _listed_parameters(self) -> list[Any]:
        return [*super()._listed_parameters(), *self.recurrent_coefs_]

    def _read(self, X: Any, name: str, resident: bool) -> tuple[Examples, Any]:
        steps, bounds, first = sequences.as_sequences(X, name, resident)
        return Examples(steps, bounds=bounds), first

    def _as_given(self, inputs: Examples) -> Any:
        lengths = np.diff(inputs.bounds)
        return sequences.split_steps(inputs.X, inputs.bounds, lengths.min() == lengths.max())

    def _for_scorers(self) -> Any:
        """scikit-learn's metrics take all steps as one array."""
        copy = super()._for_scorers()
        copy._answers_flat = True
        return copy

    def _arranged(self, outputs: Any, X: Any, inputs: Examples) -> Any:
        if self.target_per_ == "sequence" or self._answers_flat:
            return outputs
        return sequences.split_steps(outputs, inputs.bounds, sequences.is_3d(X))

    def _chosen_target_per(self, bounds: Any, y: Any, weight: Any) -> str:
        if self.target_per != "auto":
            return self.target_per
        if not sequences.has_steps(y, bounds):
            return "sequence"
        if (
            sequences.is_ambiguous_target(y, bounds)
            and not sequences.has_steps(weight, bounds)
            and self._could_be_outputs(y)
        ):
            steps = bounds[1]
            _warn_caller(
                f"y is ambiguous: it has {steps} columns, and each sequence has {steps} steps. It "
                "is read as one target for each step, which is predicted from the steps so far. "
                f"To predict {steps} outputs from each whole sequence, as in a forecast, set "
                'target_per="sequence". To keep this reading, set target_per="step".'
            )
        return "step"

    def _could_be_outputs(self, y: Any) -> bool:
        """Tell whether the columns of a matrix could be the outputs of this kind of network."""
        return True

    def _with_targets(self, inputs: Examples, y: Any, weight: Any, reset: bool) -> Examples:
        if reset:
            self.target_per_ = self._chosen_target_per(inputs.bounds, y, weight)
        elif self.target_per not in ("auto", self.target_per_):
            raise ValueError(
                f'target_per has changed, but the model answers by "{self.target_per_}".'
            )
        inputs = inputs._replace(stepwise=self.target_per_ == "step")
        if inputs.stepwise and y is not None:
            y, weight = _by_step(inputs.bounds, y, weight)
        return super()._with_targets(inputs, y, weight, reset)

    def _compared(self, X: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
        predicted = self.predict(X)
        if self.target_per_ == "step" and not self._answers_flat:
            bounds = np.cumsum([0, *map(len, predicted)])
            y, weight = _by_step(bounds, y, weight)
            predicted = sequences.join_steps(predicted, bounds, "The prediction")
        return to_host(y), to_host(predicted), to_host(weight)


def _warn_caller(text: str) -> None:
    """Warn at once, before training, and name the line that called the library."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    inner = takewhile({"ann_accel", "sklearn"}.__contains__, packages)
    warnings.warn(text, stacklevel=len(list(inner)) + 1)


def _by_step(bounds: Any, y: Any, weight: Any) -> tuple[Any, Any]:
    """Return a target and a weight for each step. A sequence's weight goes to all its steps."""
    if sequences.has_steps(weight, bounds):
        weight = _flattened(sequences.join_steps(weight, bounds, "sample_weight"))
    elif (weight := as_weights(weight, len(bounds) - 1)) is not None:
        weight = weight[:, 0].repeat(np.diff(bounds))
    return _flattened(sequences.join_steps(y, bounds, "y")), weight


def _flattened(values: Any) -> Any:
    return values[:, 0] if getattr(values, "shape", ())[1:] == (1,) else values


@saveable
@documented
@dataclass(eq=False, repr=False)
class RNNClassifier(OnSequences, Classifier):
    """An Elman or Jordan network that classifies each sequence, or each step of it.

    X is an array of shape (sequences, steps, features), or a list of (steps, features) arrays.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "tanh"

    _parameter_constraints: ClassVar = Classifier._parameter_constraints | _CONSTRAINTS

    def _could_be_outputs(self, y: Any) -> bool:
        """Several labels for one sequence are marked by zeros and ones."""
        return {0, 1}.issuperset(np.asarray(host_array(y)).flat)


@saveable
@documented
@dataclass(eq=False, repr=False)
class RNNRegressor(OnSequences, Regressor):
    """An Elman or Jordan network that predicts numbers for each sequence, or each step of it.

    X is an array of shape (sequences, steps, features), or a list of (steps, features) arrays.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "tanh"
    _: KW_ONLY
    loss: str = "squared_error"

    _parameter_constraints: ClassVar = Regressor._parameter_constraints | _CONSTRAINTS
