"""Reads an X whose rows are sequences, with a target for each sequence or for each time step."""

import inspect
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from ann_accel.data import sequences
from ann_accel.data.resident import host_array, is_cupy
from ann_accel.data.sources import values_and_header
from ann_accel.data.targets import as_weights
from ann_accel.datasets.columns import Data
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.reader import Reader
from ann_accel.datasets.split import Rows

_REMOVE_PADDING = (
    " If NaN pads the sequences to one length, pass a list of (steps, features) arrays without the "
    "padding instead."
)


@dataclass
class SequenceReader(Reader):
    """Joins the time steps of all the sequences into one matrix.

    Parameters
    ----------
    target_per : {"auto", "sequence", "step"}
        "auto" is replaced by one of the others once y has been read.
    has_labels : bool
        Whether y holds classes, and not numbers.
    joins_steps : bool
        Whether the predictions for all time steps stay one array, as metrics take them.
    """

    target_per: str = "auto"
    has_labels: bool = False
    joins_steps: bool = False

    can_stream = False

    def as_given(self, inputs: Examples) -> Any:
        lengths = np.diff(inputs.bounds)
        return sequences.split_steps(inputs.X, inputs.bounds, lengths.min() == lengths.max())

    def _numbers(self, X: Any, name: str) -> tuple[Examples, Any]:
        steps, bounds, first = sequences.as_sequences(X, name, self.backend.is_gpu)
        return Examples(steps, bounds=bounds), first

    def _nan_remedy(self) -> str:
        return super()._nan_remedy() + _REMOVE_PADDING

    def _with_targets(self, inputs: Examples, y: Any, weight: Any) -> Examples:
        if self.target_per == "auto":
            self.target_per = self._infer_target_per(inputs.bounds, y, weight)
        inputs = inputs._replace(stepwise=self.target_per == "step")
        if inputs.stepwise and y is not None:
            y, weight = _by_step(inputs.bounds, y, weight)
        return inputs.with_targets(y, weight)

    def _infer_target_per(self, bounds: Rows, y: Any, weight: Any) -> str:
        if not sequences.has_steps(y, bounds):
            return "sequence"
        if (
            sequences.is_ambiguous_target(y, bounds)
            and not sequences.has_steps(weight, bounds)
            # Several labels for one sequence would be marked by zeros and ones.
            and (not self.has_labels or {0, 1}.issuperset(np.asarray(host_array(y)).flat))
        ):
            steps = bounds[1]
            _warn_caller(
                f"y is ambiguous: it has {steps} columns, and each sequence has {steps} steps. It "
                "is read as one target for each step, which is predicted from the steps so far. "
                f"To predict {steps} outputs from each whole sequence, as in a forecast, set "
                'target_per="sequence". To keep this reading, set target_per="step".'
            )
        return "step"

    def _predicted(self, predict: Callable[[Examples, bool], Any], X: Any) -> Any:
        inputs = self.inputs(X)
        outputs = predict(inputs, is_cupy(X))
        if self.target_per == "sequence" or self.joins_steps:
            return outputs
        is_3d = sequences.is_3d(values_and_header(X)[0])
        return sequences.split_steps(outputs, inputs.bounds, is_3d)

    def _comparable(self, y: Any, predicted: Any, weight: Any) -> Data:
        if self.target_per == "step" and not self.joins_steps:
            bounds = np.cumsum([0, *map(len, predicted)])
            y, weight = _by_step(bounds, y, weight)
            predicted = sequences.join_steps(predicted, bounds, "The prediction")
        return super()._comparable(y, predicted, weight)


def _warn_caller(text: str) -> None:
    """Warn at once, before training, and name the line that called the library."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    inner = takewhile({"ann_accel", "sklearn"}.__contains__, packages)
    warnings.warn(text, stacklevel=len(list(inner)) + 1)


def _by_step(bounds: Rows, y: Any, weight: Any) -> tuple[Any, Any]:
    """Return a target and a weight for each step. A sequence's weight goes to all its steps."""
    if sequences.has_steps(weight, bounds):
        weight = _flattened(sequences.join_steps(weight, bounds, "sample_weight"))
    elif (weight := as_weights(weight, len(bounds) - 1)) is not None:
        weight = weight[:, 0].repeat(np.diff(bounds))
    return _flattened(sequences.join_steps(y, bounds, "y")), weight


def _flattened(values: Any) -> Any:
    return values[:, 0] if getattr(values, "shape", ())[1:] == (1,) else values
