"""Activation functions, each beside its derivative."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ann_accel.core import Array, Namespace


class Activation(NamedTuple):
    """A function of each unit, a = function(xp, z), and its derivative da/dz = slope(xp, z, a)."""

    function: Callable[[Namespace, Array], Array]
    slope: Callable[[Namespace, Array, Array], Array] | None  # None: forward only
    gain: float = 6.0  # initial weights lie within sqrt(gain / (fan_in + fan_out)) of zero
    kinked: bool = False  # whether the slope jumps or bends at z = 0

    def __hash__(self) -> int:
        """A user's function may be an object that cannot be hashed."""
        return id(self.function)


class Output(NamedTuple):
    """An output function, p = function(xp, z), and dcost/dz = backward(xp, p, dcost/dp)."""

    function: Callable[[Namespace, Array], Array]
    backward: Callable[[Namespace, Array, Array], Array]


LEAK = 0.01
GELU_LINEAR, GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


def identity(xp: Namespace, z: Array) -> Array:
    return z


def logistic(xp: Namespace, z: Array) -> Array:
    return 1.0 / (1.0 + xp.exp(-z))


def log_logistic(xp: Namespace, z: Array) -> Array:
    """Return log(logistic(z)), which stays finite where logistic(z) underflows."""
    return xp.minimum(z, 0.0) - xp.log1p(xp.exp(-xp.abs(z)))


def step(xp: Namespace, z: Array) -> Array:
    """Return 1 where z is positive, and 0 elsewhere."""
    return xp.astype(z > 0.0, z.dtype)


def softmax_terms(xp: Namespace, z: Array) -> tuple[Array, Array, Array]:
    """Return (softmax(z), shifted, total), where log(softmax(z)) = shifted - log(total)."""
    shifted = z - xp.max(z, axis=1, keepdims=True)
    powers = xp.exp(shifted)
    total = xp.sum(powers, axis=1, keepdims=True)
    return powers / total, shifted, total


def softmax(xp: Namespace, z: Array) -> Array:
    return softmax_terms(xp, z)[0]


def gated(
    gate: Callable[[Array], Array], gate_slope: Callable[[Array], Array | float]
) -> Activation:
    """Return the activation z logistic(gate(z))."""

    def slope(xp: Namespace, z: Array, a: Array) -> Array:
        opening = logistic(xp, gate(z))
        return opening + a * (1.0 - opening) * gate_slope(z)

    return Activation(lambda xp, z: z * logistic(xp, gate(z)), slope)


ACTIVATIONS = {
    "identity": Activation(identity, lambda xp, z, a: 1.0),
    "logistic": Activation(logistic, lambda xp, z, a: a * (1.0 - a), gain=2.0),
    "tanh": Activation(lambda xp, z: xp.tanh(z), lambda xp, z, a: 1.0 - a * a),
    "relu": Activation(lambda xp, z: xp.maximum(z, 0.0), lambda xp, z, a: step(xp, a), kinked=True),
    "leaky_relu": Activation(
        lambda xp, z: xp.maximum(z, LEAK * z),
        lambda xp, z, a: LEAK + (1.0 - LEAK) * step(xp, a),
        kinked=True,
    ),
    "elu": Activation(
        lambda xp, z: xp.where(z > 0.0, z, xp.expm1(z)),
        lambda xp, z, a: xp.minimum(a, 0.0) + 1.0,
        kinked=True,
    ),
    "silu": gated(lambda z: z, lambda z: 1.0),
    # Hendrycks and Gimpel's tanh form, since the array API has no erf.
    "gelu": gated(
        lambda z: z * (GELU_LINEAR + GELU_CUBIC * (z * z)),
        lambda z: GELU_LINEAR + 3.0 * GELU_CUBIC * (z * z),
    ),
    "sign": Activation(lambda xp, z: 2.0 * step(xp, z) - 1.0, None),
}

# What turns the logits into a network's outputs. Each loss names the one that it assumes.
OUTPUTS = {
    "identity": Output(identity, lambda xp, p, error: error),
    "logistic": Output(logistic, lambda xp, p, error: error * p * (1.0 - p)),
    "softmax": Output(
        softmax, lambda xp, p, error: p * (error - xp.sum(p * error, axis=1, keepdims=True))
    ),
    "exp": Output(lambda xp, z: xp.exp(z), lambda xp, p, error: error * p),
}
