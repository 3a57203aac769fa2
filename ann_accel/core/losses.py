"""Costs. Each starts from the logits z, and returns its terms and its derivative dcost/dz.

A row's cost is the sum of that row's terms.
"""

from collections.abc import Callable
from typing import NamedTuple

from ann_accel.core import Array, Namespace
from ann_accel.core.activations import log_logistic, logistic, softmax_terms


class Loss(NamedTuple):
    """(terms, delta) = function(xp, z, y)."""

    function: Callable[[Namespace, Array, Array], tuple[Array, Array]]
    output: str  # a key of OUTPUTS
    logarithmic: bool = False  # whether each term is minus the logarithm of a probability


def log_loss(xp: Namespace, z: Array, y: Array) -> tuple[Array, Array]:
    """-sum(y log p), with p = softmax(z)."""
    p, shifted, total = softmax_terms(xp, z)
    return xp.log(total) - xp.sum(y * shifted, axis=1, keepdims=True), p - y


def one_vs_all(xp: Namespace, z: Array, y: Array) -> tuple[Array, Array]:
    """-y log p - (1 - y) log(1 - p), with p = logistic(z), in a form that cannot overflow."""
    terms = xp.maximum(z, 0.0) - y * z - log_logistic(xp, xp.abs(z))
    return terms, logistic(xp, z) - y


def squared_error(xp: Namespace, z: Array, y: Array) -> tuple[Array, Array]:
    """(z - y)² / 2."""
    error = z - y
    return 0.5 * error * error, error


def logistic_squared_error(xp: Namespace, z: Array, y: Array) -> tuple[Array, Array]:
    """(p - y)² / 2, with p = logistic(z)."""
    p = logistic(xp, z)
    terms, error = squared_error(xp, p, y)
    return terms, error * p * (1.0 - p)


def poisson(xp: Namespace, z: Array, y: Array) -> tuple[Array, Array]:
    """Half the deviance, y log(y / mean) - y + mean, with mean = exp(z) and 0 log 0 = 0."""
    error = xp.exp(z) - y
    return y * (xp.log(xp.where(y > 0.0, y, 1.0)) - z) + error, error


LOSSES = {
    "log_loss": Loss(log_loss, "softmax", logarithmic=True),
    "one_vs_all": Loss(one_vs_all, "logistic", logarithmic=True),
    "squared_error": Loss(squared_error, "identity"),
    "logistic_squared_error": Loss(logistic_squared_error, "logistic"),
    "poisson": Loss(poisson, "exp"),
}
