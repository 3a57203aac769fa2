"""Activation functions, each beside its derivative."""

from collections.abc import Callable
from typing import NamedTuple

from ann_accel.core import Array, Namespace


class Activation(NamedTuple):
    """a = function(xp, z) and da/dz = slope(xp, z, a)."""

    function: Callable[[Namespace, Array], Array]
    slope: Callable[[Namespace, Array, Array], Array] | None  # None: forward only
    gain: float = 6.0  # initial weights lie within sqrt(gain / (fan_in + fan_out)) of zero
    kinked: bool = False  # whether the slope jumps at z = 0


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


ACTIVATIONS = {
    "identity": Activation(identity, lambda xp, z, a: 1.0),
    "logistic": Activation(logistic, lambda xp, z, a: a * (1.0 - a), gain=2.0),
    "tanh": Activation(lambda xp, z: xp.tanh(z), lambda xp, z, a: 1.0 - a * a),
    "relu": Activation(lambda xp, z: xp.maximum(z, 0.0), lambda xp, z, a: step(xp, a), kinked=True),
    "sign": Activation(lambda xp, z: 2.0 * step(xp, z) - 1.0, None),
}

# What turns the logits into a network's outputs. Each loss names the one that it assumes.
OUTPUTS: dict[str, Callable[[Namespace, Array], Array]] = {
    "identity": identity,
    "logistic": logistic,
    "softmax": softmax,
    "exp": lambda xp, z: xp.exp(z),
}
