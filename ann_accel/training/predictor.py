"""The one predictor: runs fitted networks on checked inputs, and averages an ensemble's outputs."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends import PRECISIONS, Backend
from ann_accel.core.architecture import Architecture
from ann_accel.core.readouts import Readout
from ann_accel.core.steps import Averaged, HiddenOutput, Predict, Step
from ann_accel.data.matrices import float_dtype
from ann_accel.data.resident import own_device
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.preprocessor import Preprocessor
from ann_accel.training.executor import run_forward
from ann_accel.training.state import Parameters


class FittedNetwork(NamedTuple):
    network: Architecture
    parameters: Parameters
    preprocessor: Preprocessor = Preprocessor()


class Predictor(NamedTuple):
    """It computes in the backend's precision, or else in the wider of X's and the weights'.

    With `keep_on_device`, a method leaves its result on the backend's GPU.
    """

    members: Sequence[FittedNetwork]
    backend: Backend

    def predict(
        self,
        readout: Readout,
        inputs: Examples,
        keep_on_device: bool = False,
        is_logarithm: bool = False,
    ) -> Any:
        """Return the members' mean output. Logarithms are averaged as their numbers would be."""
        first, count = self.members[0], len(self.members)
        if first.preprocessor.encoding:  # The members share it, so one step runs them all.
            step = Averaged(Predict(first.network, readout), count)
            state = [array for member in self.members for array in member.parameters.values()]
            inputs = first.preprocessor.inputs(inputs, state[0].dtype)
            return run_forward(self.backend, step, first.network, state, inputs)

        if count == 1:
            outputs = self._run(Predict(first.network, readout), inputs, keep_on_device)
            return first.preprocessor.unscale_targets(outputs)
        alone = (Predictor([member], self.backend) for member in self.members)
        each = (predictor.predict(readout, inputs, keep_on_device) for predictor in alone)
        with self.backend.library.scope():  # The members share one upload.
            total = next(each)
            with own_device(total):
                total = reduce(np.logaddexp if is_logarithm else np.add, each, total)
                return total - math.log(count) if is_logarithm else total / count

    def hidden_activations(self, layer: int, inputs: Examples, keep_on_device: bool) -> Any:
        function = HiddenOutput(self.members[0].network, layer)
        return self._run(function, inputs, keep_on_device)

    def _run(self, step: Step, inputs: Examples, keep_on_device: bool) -> Any:
        ((network, parameters, preprocessor),) = self.members
        arrays = list(parameters.values())
        if precision := self.backend.precision:
            dtype = np.dtype(PRECISIONS[precision])
        else:
            dtype = float_dtype(np.promote_types(inputs.X.dtype, arrays[0].dtype))
        state = [np.asarray(array, dtype) for array in arrays]
        inputs = preprocessor.inputs(inputs, dtype)
        return run_forward(self.backend, step, network, state, inputs, None, keep_on_device)
