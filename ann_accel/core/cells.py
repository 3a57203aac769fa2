"""Recurrent cells: what one hidden layer does in one time step."""

from collections.abc import Sequence
from dataclasses import dataclass

from ann_accel.core import Array, Arrays, NamedArrays, Namespace
from ann_accel.core.activations import Activation
from ann_accel.core.layers import Activate, Dense, Module, Parameter


@dataclass(frozen=True)
class Cell(Module):
    """A function from inputs and a state to the next state, whose first array is the output.

    The state is zero before a sequence's first step. Every array in a state, a cache or the deltas
    has a row for each row of x, and the cache starts with the output too.
    """

    fan_in: int
    units: int
    context_units: int  # in the state that comes back: its own units, or the network's outputs
    activation: Activation

    def sizes(self) -> tuple[int, int]:
        return self.fan_in, self.units

    def state_widths(self) -> list[int]:
        return [self.units]

    def forward(
        self, xp: Namespace, p: NamedArrays, x: Array, state: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Return the next state and the cache."""
        raise NotImplementedError

    def backward(
        self, xp: Namespace, p: NamedArrays, cache: Arrays, errors: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Given the cost's derivative by the next state, return the deltas and that by `state`."""
        raise NotImplementedError

    def input_error(self, xp: Namespace, p: NamedArrays, deltas: Arrays) -> Array:
        """Return the cost's derivative by x."""
        raise NotImplementedError

    def gradient(
        self, xp: Namespace, p: NamedArrays, x: Array, cache: Arrays, deltas: Arrays
    ) -> NamedArrays:
        """Return the derivative by each parameter. The arrays hold the rows of all time steps."""
        raise NotImplementedError


class SimpleCell(Cell):
    """a = activation(x @ weights + bias + context @ feedback), as in Elman's network."""

    @property
    def _dense(self) -> Dense:
        return Dense(self.fan_in, self.units, self.activation.gain)

    def parameters(self) -> Sequence[Parameter]:
        shape = (self.context_units, self.units)
        bound = max(shape) ** -0.5  # This is weak enough that a state fades under any activation.
        feedback = Parameter("feedback", shape, decays=True, bound=bound, is_recurrent=True)
        return (*self._dense.parameters(), feedback)

    def forward(
        self, xp: Namespace, p: NamedArrays, x: Array, state: Arrays
    ) -> tuple[Arrays, Arrays]:
        (context,) = state
        z = Dense.apply(p, x) + context @ p["feedback"]
        a = self.activation.function(xp, z)
        return [a], [a, z, context]

    def backward(
        self, xp: Namespace, p: NamedArrays, cache: Arrays, errors: Arrays
    ) -> tuple[Arrays, Arrays]:
        a, z, _ = cache
        assert self.activation.slope is not None
        delta = errors[0] * self.activation.slope(xp, z, a)
        return [delta], [delta @ p["feedback"].T]

    def input_error(self, xp: Namespace, p: NamedArrays, deltas: Arrays) -> Array:
        return self._dense.backward(xp, p, (), *deltas)

    def gradient(
        self, xp: Namespace, p: NamedArrays, x: Array, cache: Arrays, deltas: Arrays
    ) -> NamedArrays:
        (_, _, context), (delta,) = cache, deltas
        return {**self._dense.gradient(xp, p, [x], delta), "feedback": context.T @ delta}

    def kinks(self, cache: Arrays) -> Arrays:
        a, z, _ = cache
        return Activate(self.activation).kinks([z, a])
