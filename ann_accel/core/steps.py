"""The functions that a backend runs, once for each batch of rows.

Each maps (xp, state, data, scalars) to (new state, output). The state is a list of arrays that
starts with the parameters, the data is the batch's arrays, and the scalars are numbers that may
change from step to step. Steps compare by value, so that backends can reuse compiled code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ann_accel.core import Array, Arrays, Namespace, Scalar
from ann_accel.core.architecture import Architecture
from ann_accel.core.objective import Batch, LossScalars, Objective
from ann_accel.core.optimizers import Optimizer, clipped
from ann_accel.core.readouts import Readout
from ann_accel.core.transforms import Transform

Scalars = Sequence[float]
Result = tuple[Arrays, Array]
Step = Callable[[Namespace, Arrays, Arrays, Scalars], Result]


class UpdateScalars(NamedTuple):
    """A training step's scalars are its `LossScalars`, these, the rate and the hyperparameters."""

    decay_factor: Scalar = 1.0  # multiplies the parameters that decay, before the update
    clip_norm: Scalar = 1.0
    is_last: Scalar = 1.0  # 1 for a batch's last microbatch, and 0 for the others


_LOSS, _UPDATE = len(LossScalars._fields), len(UpdateScalars._fields)


@dataclass(frozen=True)
class Preprocessed:
    """Runs another step on transformed inputs. The state ends with the transform's arrays."""

    transform: type[Transform]
    step: Step

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n = len(self.transform._fields)
        X = self.transform(*state[-n:]).apply(xp, data[0])
        new, output = self.step(xp, state[:-n], [X, *data[1:]], scalars)
        return [*new, *state[-n:]], output


@dataclass(frozen=True)
class CheckFinite:
    """Runs another step, and makes its output NaN in each row with an input that is not finite."""

    step: Step

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        new, output = self.step(xp, state, data, scalars)
        return new, output + xp.sum(0.0 * data[0], axis=1, keepdims=True)


@dataclass(frozen=True)
class Averaged:
    """Outputs the mean of a step's outputs for several networks, whose states follow each other."""

    step: Step
    members: int

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n = len(state) // self.members
        outputs = (
            self.step(xp, state[i : i + n], data, scalars)[1] for i in range(0, len(state), n)
        )
        return state, sum(outputs) / self.members


@dataclass(frozen=True)
class Predict:
    """Outputs a function of each row's logits."""

    network: Architecture
    readout: Readout

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        return state, self.readout(xp, self.network.logits(xp, state, data[0]))


@dataclass(frozen=True)
class HiddenOutput:
    """Outputs the activations of one hidden layer."""

    network: Architecture
    layer: int

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        return state, self.network.forward(xp, state, data[0]).hidden[self.layer]


@dataclass(frozen=True)
class Evaluate:
    """Outputs what `Predict` does, and adds the loss to a running sum at the end of the state."""

    objective: Objective
    readout: Readout

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        *parameters, total = state
        logits = self.objective.network.logits(xp, parameters, data[0])
        value, _ = self.objective.data_term(xp, logits, Batch(*data), LossScalars(*scalars))
        return [*parameters, total + value], self.readout(xp, logits)


@dataclass(frozen=True)
class Accumulate:
    """Outputs the cost, and adds its gradient to running sums in the state's second half."""

    objective: Objective

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        parameters, sums = state[: len(state) // 2], state[len(state) // 2 :]
        own = LossScalars(*scalars[:_LOSS])
        cost, gradient = self.objective.cost_and_gradient(xp, parameters, Batch(*data), own)
        return [*parameters, *(total + g for total, g in zip(sums, gradient, strict=True))], cost


@dataclass(frozen=True)
class Train:
    """Updates the parameters, and outputs the cost before the update.

    The state holds the parameters, and then each of the optimiser's moments for all of them.
    """

    objective: Objective
    optimizer: Optimizer
    has_weight_decay: bool = False
    clips: bool = False

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n, own = len(self.objective.network.parameters), LossScalars(*scalars[:_LOSS])
        cost, gradient = self.objective.cost_and_gradient(xp, state[:n], Batch(*data), own)
        return self._updated(xp, state, gradient, scalars[_LOSS:]), cost

    def _updated(self, xp: Namespace, state: Arrays, gradient: Arrays, scalars: Scalars) -> Arrays:
        update, settings = UpdateScalars(*scalars[:_UPDATE]), scalars[_UPDATE:]
        if self.clips:
            gradient = clipped(xp, gradient, update.clip_norm)
        n, decays = len(gradient), self.objective.network.decays
        new = list(state)
        for i, g in enumerate(gradient):
            w = update.decay_factor * state[i] if self.has_weight_decay and decays[i] else state[i]
            new[i::n] = self.optimizer.update(xp, w, g, state[n + i :: n], *settings)
        return new


class TrainOnMicrobatch(Train):
    """`Train` with gradient accumulation, for batches that take several steps.

    The state ends with running sums of the gradient, which a batch's last step applies and clears.
    """

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n = len(self.objective.network.parameters)
        last = UpdateScalars(*scalars[_LOSS:][:_UPDATE]).is_last
        summed, cost = Accumulate(self.objective)(xp, [*state[:n], *state[-n:]], data, scalars)
        new = self._updated(xp, state[:-n], summed[n:], scalars[_LOSS:])
        kept = [last * a + (1.0 - last) * b for a, b in zip(new, state[:-n], strict=True)]
        return [*kept, *((1.0 - last) * total for total in summed[n:])], cost
