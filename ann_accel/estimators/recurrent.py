"""Simple recurrent networks: the multilayer estimators' interface, on sequences."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar

from sklearn.utils import Tags

from ann_accel.backends import Backend
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.architecture import Architecture
from ann_accel.core.recurrent import recurrent
from ann_accel.datasets.reader import Reader
from ann_accel.datasets.sequence_reader import SequenceReader
from ann_accel.docstrings import documented
from ann_accel.estimators.classifier import Classifier
from ann_accel.estimators.network_estimator import NetworkEstimator
from ann_accel.estimators.regressor import Regressor
from ann_accel.estimators.saving import saveable
from ann_accel.estimators.sklearn_compat import Interval, StrOptions

_CONSTRAINTS = {
    "feedback": [StrOptions({"hidden", "output"})],
    "clip_norm": [Interval(Real, 0, None, closed="neither"), None],
    "target_per": [StrOptions({"auto", "sequence", "step"})],
}


@dataclass(kw_only=True, eq=False, repr=False)
class RecurrentEstimator(NetworkEstimator):
    """Makes a network recurrent, and its rows sequences.

    Parameters
    ----------
    feedback : {"hidden", "output"}, default="hidden"
        What each hidden layer gets back from the previous time step: its own activations
        (Elman), or the network's outputs (Jordan).
    clip_norm : float or None, default=1.0
        A batch's gradient is scaled down to at most this Euclidean norm. L-BFGS ignores it.
    target_per : {"auto", "sequence", "step"}, default="auto"
        What y has an entry for. "auto" is "step" if each of y's items is as long as its sequence.
        It warns if y could as well hold that many outputs for each sequence, as in a forecast.

    Attributes
    ----------
    recurrent_coefs_ : list of ndarray
        Each hidden layer's feedback weights, with a row for each unit that is fed back.
    target_per_ : {"sequence", "step"}
        What the model predicts a target for.
    """

    feedback: str = "hidden"
    clip_norm: float | None = 1.0
    target_per: str = "auto"

    _auto_batch_size: ClassVar = 32
    _joins_steps = False  # True on the copy that a scorer gets, since metrics take one array

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags

    def _hidden_sizes(self) -> list[int]:
        if not (sizes := super()._hidden_sizes()):
            raise ValueError("hidden_layer_sizes is empty, but feedback needs a hidden layer.")
        return sizes

    def _make_network(self, sizes: tuple[int, ...], dropout: bool = False) -> Architecture:
        fed_back = OUTPUTS[self.out_activation_] if self.feedback == "output" else None
        stepwise = self.target_per_ == "step"
        return recurrent(sizes, ACTIVATIONS[self.activation], fed_back, stepwise, dropout)

    def _make_reader(
        self, backend: Backend, is_new: bool = False, is_fitting: bool = False
    ) -> Reader:
        target_per = self.target_per if is_new else self.target_per_
        if is_fitting and self.target_per not in ("auto", target_per):
            raise ValueError(f'target_per has changed, but the model answers by "{target_per}".')
        reader = SequenceReader(
            **vars(super()._make_reader(backend, is_new)), target_per=target_per
        )
        reader.has_labels, reader.joins_steps = isinstance(self, Classifier), self._joins_steps
        return reader


@saveable
@documented
@dataclass(eq=False, repr=False)
class RNNClassifier(RecurrentEstimator, Classifier):
    """An Elman or Jordan network that classifies each sequence, or each step of it.

    X is an array of shape (sequences, steps, features), or a list of (steps, features) arrays.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "tanh"

    _parameter_constraints: ClassVar = Classifier._parameter_constraints | _CONSTRAINTS


@saveable
@documented
@dataclass(eq=False, repr=False)
class RNNRegressor(RecurrentEstimator, Regressor):
    """An Elman or Jordan network that predicts numbers for each sequence, or each step of it.

    X is an array of shape (sequences, steps, features), or a list of (steps, features) arrays.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "tanh"
    _: KW_ONLY
    loss: str = "squared_error"

    _parameter_constraints: ClassVar = Regressor._parameter_constraints | _CONSTRAINTS
