"""The functions that a backend runs, once for each batch of rows.

Each maps (xp, state, data, scalars) to (new state, output). The state is a list of arrays that
starts with the parameters, the data is the batch's arrays, and the scalars are numbers that may
change from step to step. Steps compare by value, so that backends can reuse compiled code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ann_accel.core import Array, Namespace
from ann_accel.core.cost import Batch, Model, Terms, Wiring, cost_and_gradient, loss
from ann_accel.core.optimizers import Optimizer, clipped

Arrays = Sequence[Array]
Scalars = Sequence[float]
Result = tuple[Arrays, Array]
Step = Callable[[Namespace, Arrays, Arrays, Scalars], Result]
Readout = Callable[[Namespace, Array], Array]


class Controls(NamedTuple):
    """A training step's scalars are its `Terms`, these, and then the optimiser's settings."""

    shrink: Any = 1.0  # multiplies the weights, but not the biases, before the update
    limit: Any = 1.0  # of the gradient's norm
    last: Any = 1.0  # 1 for a batch's last part, and 0 for the others


_TERMS, _CONTROLS = len(Terms._fields), len(Controls._fields)


@dataclass(frozen=True)
class Behind:
    """Another step, behind a fixed function of its inputs. The state ends with its constants."""

    function: Callable[[Namespace, Array, Any], Array]
    constants: Any  # the named tuple that it takes them in
    step: Step

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n = len(self.constants._fields)
        X = self.function(xp, data[0], self.constants(*state[-n:]))
        new, output = self.step(xp, state[:-n], [X, *data[1:]], scalars)
        return [*new, *state[-n:]], output


@dataclass(frozen=True)
class Guarded:
    """Another step, whose output is NaN for each row with an input that is not finite."""

    step: Step

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        new, output = self.step(xp, state, data, scalars)
        return new, output + xp.sum(0.0 * data[0], axis=1, keepdims=True)


@dataclass(frozen=True)
class Averaged:
    """State: that of each of several models in turn. Output: the mean of a step's outputs."""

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
    """State: parameters. Output: a function of each row's logits."""

    wiring: Wiring
    readout: Readout

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        return state, self.readout(xp, self.wiring.forward(xp, state, data[0]).sums[-1])


@dataclass(frozen=True)
class Reveal:
    """State: parameters. Output: a hidden layer's activations."""

    wiring: Wiring
    layer: int

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        return state, self.wiring.forward(xp, state, data[0]).hidden[self.layer]


@dataclass(frozen=True)
class Evaluate:
    """`Predict`, with a running sum of the loss after the parameters. Scalars: `Terms`."""

    model: Model
    readout: Readout

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        *parameters, total = state
        logits = self.model.wiring.forward(xp, parameters, data[0]).sums[-1]
        value, _ = loss(xp, self.model, logits, Batch(*data), Terms(*scalars))
        return [*parameters, total + value], self.readout(xp, logits)


@dataclass(frozen=True)
class Accumulate:
    """State: parameters, then a running sum of gradients. Scalars: `Terms`. Output: the cost."""

    model: Model

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        parameters, sums = state[: len(state) // 2], state[len(state) // 2 :]
        terms = Terms(*scalars[:_TERMS])
        cost, gradient = cost_and_gradient(xp, self.model, parameters, Batch(*data), terms)
        return [*parameters, *(total + g for total, g in zip(sums, gradient, strict=True))], cost


@dataclass(frozen=True)
class Train:
    """State: parameters, then each of the optimiser's moments for all of them.

    Output: the cost before the update.
    """

    model: Model
    optimizer: Optimizer
    shrinks: bool = False
    clips: bool = False

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n = len(state) // (1 + self.optimizer.n_moments)
        terms = Terms(*scalars[:_TERMS])
        cost, gradient = cost_and_gradient(xp, self.model, state[:n], Batch(*data), terms)
        return self._updated(xp, state, gradient, scalars[_TERMS:]), cost

    def _updated(self, xp: Namespace, state: Arrays, gradient: Arrays, scalars: Scalars) -> Arrays:
        controls, settings = Controls(*scalars[:_CONTROLS]), scalars[_CONTROLS:]
        if self.clips:
            gradient = clipped(xp, gradient, controls.limit)
        n = len(gradient)
        new = list(state)
        for i, g in enumerate(gradient):
            w = controls.shrink * state[i] if self.shrinks and g.ndim == 2 else state[i]
            new[i::n] = self.optimizer.update(xp, w, g, state[n + i :: n], *settings)
        return new


class TrainInParts(Train):
    """`Train`, for batches that come in several parts.

    The state ends with a running sum of gradients, which a batch's last part applies and clears.
    """

    def __call__(self, xp: Namespace, state: Arrays, data: Arrays, scalars: Scalars) -> Result:
        n = len(state) // (2 + self.optimizer.n_moments)
        last = Controls(*scalars[_TERMS:][:_CONTROLS]).last
        summed, cost = Accumulate(self.model)(xp, [*state[:n], *state[-n:]], data, scalars)
        new = self._updated(xp, state[:-n], summed[n:], scalars[_TERMS:])
        kept = [last * a + (1.0 - last) * b for a, b in zip(new, state[:-n], strict=True)]
        return [*kept, *((1.0 - last) * total for total in summed[n:])], cost
