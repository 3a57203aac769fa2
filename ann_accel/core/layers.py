"""Layers. Each declares its parameters, and has its backward pass beside its forward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ann_accel.core import Array, Arrays, NamedArrays, Namespace
from ann_accel.core.activations import Activation
from ann_accel.core.dropout import DropoutMasks


class Parameter(NamedTuple):
    """One trainable array. Its entries start at random, within `bound` of `center`."""

    name: str
    shape: tuple[int, ...]
    decays: bool = False  # whether the L2 term and weight decay apply, as they do to weights
    bound: float = 0.0
    center: float = 0.0
    is_recurrent: bool = False


@dataclass(frozen=True)
class Module:
    """A layer or a recurrent cell. It compares by value, so that compiled code can be reused."""

    def parameters(self) -> Sequence[Parameter]:
        return ()

    def sizes(self) -> tuple[int, int] | None:
        """Return the numbers of inputs and outputs, or None if each unit just passes through."""
        return None

    def kinks(self, cache: Arrays) -> Arrays:
        """Return the values at whose zeros the derivative jumps. Gradient checks avoid those."""
        return ()


class Layer(Module):
    """A function of each row. The `cache` holds what the forward pass keeps for the others."""

    def forward(
        self, xp: Namespace, p: NamedArrays, x: Array, masks: DropoutMasks | None
    ) -> tuple[Array, Arrays]:
        """Return the outputs and the cache. `masks` is None except in training."""
        raise NotImplementedError

    def backward(self, xp: Namespace, p: NamedArrays, cache: Arrays, dy: Array) -> Array:
        """Return the cost's derivative with respect to x."""
        raise NotImplementedError

    def gradient(self, xp: Namespace, p: NamedArrays, cache: Arrays, dy: Array) -> NamedArrays:
        """Return the cost's derivative with respect to each parameter, without the L2 term."""
        return {}


@dataclass(frozen=True)
class Dense(Layer):
    """y = x @ weights + bias, where x may be sparse. It starts by Glorot and Bengio's rule."""

    fan_in: int
    fan_out: int
    gain: float = 6.0

    def parameters(self) -> Sequence[Parameter]:
        bound = math.sqrt(self.gain / (self.fan_in + self.fan_out))
        return (
            Parameter("weights", (self.fan_in, self.fan_out), decays=True, bound=bound),
            Parameter("bias", (self.fan_out,), bound=bound),
        )

    def sizes(self) -> tuple[int, int]:
        return self.fan_in, self.fan_out

    @staticmethod
    def apply(p: NamedArrays, x: Array) -> Array:
        z = x @ p["weights"]
        z += p["bias"]  # In place, this saves eager execution an array.
        return z

    def forward(
        self, xp: Namespace, p: NamedArrays, x: Array, masks: DropoutMasks | None
    ) -> tuple[Array, Arrays]:
        return self.apply(p, x), (x,)

    def backward(self, xp: Namespace, p: NamedArrays, cache: Arrays, dy: Array) -> Array:
        return dy @ p["weights"].T

    def gradient(self, xp: Namespace, p: NamedArrays, cache: Arrays, dy: Array) -> NamedArrays:
        (x,) = cache
        return {"weights": x.T @ dy, "bias": xp.sum(dy, axis=0)}


@dataclass(frozen=True)
class Activate(Layer):
    """Applies an activation function to each unit."""

    activation: Activation

    def forward(
        self, xp: Namespace, p: NamedArrays, x: Array, masks: DropoutMasks | None
    ) -> tuple[Array, Arrays]:
        a = self.activation.function(xp, x)
        return a, (x, a)

    def backward(self, xp: Namespace, p: NamedArrays, cache: Arrays, dy: Array) -> Array:
        assert self.activation.slope is not None
        return dy * self.activation.slope(xp, *cache)

    def kinks(self, cache: Arrays) -> Arrays:
        z, _ = cache
        return [z] if self.activation.kinked else []


@dataclass(frozen=True)
class Dropout(Layer):
    """Zeroes random units in training. Layers with different numbers get unrelated masks."""

    number: int

    def forward(
        self, xp: Namespace, p: NamedArrays, x: Array, masks: DropoutMasks | None
    ) -> tuple[Array, Arrays]:
        if masks is None:
            return x, ()
        mask = masks.mask(xp, x, self.number, x.shape[1])
        return x * mask, (mask,)

    def backward(self, xp: Namespace, p: NamedArrays, cache: Arrays, dy: Array) -> Array:
        return dy * cache[0] if cache else dy
