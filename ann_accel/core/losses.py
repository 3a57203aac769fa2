"""Loss functions. Each starts from the logits z, and returns its terms and its derivative dcost/dz.

A row's cost is the sum of that row's terms.
"""

from collections.abc import Callable
from typing import NamedTuple

from ann_accel.core import Array, Namespace
from ann_accel.core.activations import OUTPUTS, log_logistic, logistic, softmax_terms, step


class Loss(NamedTuple):
    """(terms, delta) = function(xp, z, y), with the value of its setting after y if it has one."""

    function: Callable[..., tuple[Array, Array]]
    output: str  # a key of OUTPUTS
    logarithmic: bool = False  # whether each term is minus the logarithm of a probability
    setting: tuple[str, float] | None = None  # its name among the parameters, and its default
    # For a loss with a kink: the side of it that z - y is on, given the setting.
    kink_side: Callable[[Array, float], Array] | None = None

    def evaluate(self, xp: Namespace, z: Array, y: Array, setting: float) -> tuple[Array, Array]:
        return self.function(xp, z, y, setting) if self.setting else self.function(xp, z, y)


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
    return terms, OUTPUTS["logistic"].backward(xp, p, error)


def poisson(xp: Namespace, z: Array, y: Array) -> tuple[Array, Array]:
    """Half the deviance, y log(y / mean) - y + mean, with mean = exp(z) and 0 log 0 = 0."""
    error = xp.exp(z) - y
    return y * (xp.log(xp.where(y > 0.0, y, 1.0)) - z) + error, error


def quantile(xp: Namespace, z: Array, y: Array, level: float) -> tuple[Array, Array]:
    """The pinball loss: (y - z) level where y is above z, and (z - y) (1 - level) where below."""
    error = z - y
    slope = (1.0 - level) * step(xp, error) - level * step(xp, -error)
    return slope * error, slope


def absolute_error(xp: Namespace, z: Array, y: Array) -> tuple[Array, Array]:
    """|z - y|."""
    terms, slope = quantile(xp, z, y, 0.5)
    return 2.0 * terms, 2.0 * slope


def huber(xp: Namespace, z: Array, y: Array, width: float) -> tuple[Array, Array]:
    """(z - y)² / 2 within `width` of y, and going on in a straight line beyond."""
    error = z - y
    slope = xp.minimum(xp.maximum(error, -width), width)
    return slope * (error - 0.5 * slope), slope


LOSSES = {
    "log_loss": Loss(log_loss, "softmax", logarithmic=True),
    "one_vs_all": Loss(one_vs_all, "logistic", logarithmic=True),
    "squared_error": Loss(squared_error, "identity"),
    "logistic_squared_error": Loss(logistic_squared_error, "logistic"),
    "poisson": Loss(poisson, "exp"),
    "absolute_error": Loss(absolute_error, "identity", kink_side=lambda error, _: error > 0.0),
    "quantile": Loss(
        quantile, "identity", setting=("quantile", 0.5), kink_side=lambda error, _: error > 0.0
    ),
    "huber": Loss(
        huber, "identity", setting=("huber_delta", 1.0), kink_side=lambda error, w: abs(error) > w
    ),
}
