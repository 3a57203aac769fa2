"""The dense layer: its first weights, its forward pass and its backward pass."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ann_accel.core import Array, Namespace


class Dense(NamedTuple):
    weights: Array
    bias: Array


def dense_layers(parameters: Sequence[Array]) -> list[Dense]:
    return list(map(Dense, parameters[::2], parameters[1::2]))


def dense_initial(uniform: Callable[..., Array], fan_in: int, fan_out: int, gain: float) -> Dense:
    """Draw a layer by Glorot and Bengio's rule, from `uniform(low, high, shape)`."""
    bound = math.sqrt(gain / (fan_in + fan_out))
    return Dense(uniform(-bound, bound, (fan_in, fan_out)), uniform(-bound, bound, (fan_out,)))


def dense_forward(layer: Dense, inputs: Array) -> Array:
    """Return z. The inputs may be a sparse matrix."""
    return inputs @ layer.weights + layer.bias


def dense_backward(layer: Dense, delta: Array) -> Array:
    """Return the cost's derivative with respect to the layer's inputs."""
    return delta @ layer.weights.T


def dense_gradient(xp: Namespace, layer: Dense, inputs: Array, delta: Array, decay: float) -> Dense:
    """Return the layer's gradient, with that of `decay * penalty`."""
    return Dense(inputs.T @ delta + decay * layer.weights, xp.sum(delta, axis=0))


def penalty(xp: Namespace, parameters: Sequence[Array]) -> Array:
    """Return the L2 term, which skips biases."""
    return sum(0.5 * xp.sum(array * array) for array in parameters if array.ndim == 2)
