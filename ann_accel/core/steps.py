"""The functions that a backend runs, once for each batch of rows.

Each maps (xp, state, data, scalars) to (new state, output). The state is a list of arrays that
starts with the parameters, the data is the batch's arrays, and the scalars are numbers that may
change from step to step. Steps compare by value, so that backends can reuse compiled code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ann_accel.core import Array, Namespace
from ann_accel.core.activations import Activation
from ann_accel.core.layers import dense_layers
from ann_accel.core.multilayer import Batch, Model, cost_and_gradient, forward
from ann_accel.core.optimizers import Optimizer

Arrays = Sequence[Array]
Scalars = Sequence[float]
Result = tuple[Arrays, Array]


@dataclass(frozen=True)
class Predict:
    """State: parameters. Output: a function of each row's logits."""

    activation: Activation
    readout: Callable[[Namespace, Array], Array]

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        seen = forward(xp, self.activation, dense_layers(state), data[0])
        return state, self.readout(xp, seen.sums[-1])


@dataclass(frozen=True)
class Accumulate:
    """State: parameters, then a running sum of gradients. Scalars: scale, decay. Output: cost."""

    model: Model

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        parameters, sums = state[: len(state) // 2], state[len(state) // 2 :]
        cost, gradient = cost_and_gradient(xp, self.model, parameters, Batch(*data), *scalars)
        return [*parameters, *(total + g for total, g in zip(sums, gradient, strict=True))], cost


@dataclass(frozen=True)
class Train:
    """State: parameters, then each of the optimiser's moments for all of them.

    Scalars: scale, decay, then the optimiser's settings. Output: the cost before the update.
    """

    model: Model
    optimizer: Optimizer

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n = len(state) // (1 + self.optimizer.n_moments)
        cost, gradient = cost_and_gradient(xp, self.model, state[:n], Batch(*data), *scalars[:2])
        return _updated(xp, self.optimizer, state, gradient, scalars[2:]), cost


@dataclass(frozen=True)
class TrainInParts:
    """`Train`, for batches that come in several parts.

    The state ends with a running sum of gradients. The scalars end with 1 for a batch's last
    part, which applies that sum and clears it, and with 0 for the others.
    """

    model: Model
    optimizer: Optimizer

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n, last = len(state) // (2 + self.optimizer.n_moments), scalars[-1]
        summed, cost = Accumulate(self.model)(xp, [*state[:n], *state[-n:]], data, scalars[:2])
        new = _updated(xp, self.optimizer, state[:-n], summed[n:], scalars[2:-1])
        kept = [last * a + (1.0 - last) * b for a, b in zip(new, state[:-n], strict=True)]
        return [*kept, *((1.0 - last) * total for total in summed[n:])], cost


def _updated(
    xp: Namespace, optimizer: Optimizer, state: Arrays, gradient: Arrays, settings: Scalars
) -> Arrays:
    n, new = len(gradient), list(state)
    for i, g in enumerate(gradient):
        new[i::n] = optimizer.update(xp, state[i], g, state[n + i :: n], *settings)
    return new
