"""Optimisers: pure updates of one parameter array and of its moments."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ann_accel.core import Array, Namespace

Arrays = Sequence[Array]


class Optimizer(NamedTuple):
    """(w, *moments) = update(xp, w, gradient, moments, *settings). Moments start at zero."""

    update: Callable[..., Arrays]
    n_moments: int


def sgd(xp: Namespace, w: Array, g: Array, moments: Arrays, rate: float, momentum: float) -> Arrays:
    """v = momentum v - rate g; w = w + v."""
    velocity = momentum * moments[0] - rate * g
    return w + velocity, velocity


def nesterov(
    xp: Namespace, w: Array, g: Array, moments: Arrays, rate: float, momentum: float
) -> Arrays:
    """As `sgd`, but w moves by the velocity that a second step with this gradient would have."""
    _, velocity = sgd(xp, w, g, moments, rate, momentum)
    return sgd(xp, w, g, [velocity], rate, momentum)[0], velocity


def adam(
    xp: Namespace,
    w: Array,
    g: Array,
    moments: Arrays,
    rate: float,
    beta_1: float,
    beta_2: float,
    epsilon: float,
) -> Arrays:
    """Kingma and Ba's update, in the form that folds both bias corrections into `adam_rate`."""
    mean = beta_1 * moments[0] + (1.0 - beta_1) * g
    square = beta_2 * moments[1] + (1.0 - beta_2) * (g * g)
    return w - rate * mean / (xp.sqrt(square) + epsilon), mean, square


def adam_rate(rate: float, beta_1: float, beta_2: float, t: Array) -> Array:
    """Return the rate of updates number t = 1, 2, ..."""
    return rate * (1.0 - beta_2**t) ** 0.5 / (1.0 - beta_1**t)


def cosine_rate(xp: Namespace, rate: float, progress: Array) -> Array:
    """Return a rate that falls to zero along half a cosine, as progress goes from 0 to 1."""
    return rate * 0.5 * (1.0 + xp.cos(xp.pi * progress))


def inverse_scaling_rate(rate: float, power: float, samples_seen: int) -> float:
    return rate / (samples_seen + 1) ** power


def clipped(xp: Namespace, gradient: Arrays, limit: float) -> Arrays:
    """Scale the whole gradient down to a Euclidean norm of `limit`, if it has more."""
    norm = xp.sqrt(sum(xp.sum(g * g) for g in gradient))
    factor = limit / xp.maximum(norm, limit)
    return [factor * g for g in gradient]


SGD = Optimizer(sgd, 1)
NESTEROV = Optimizer(nesterov, 1)
ADAM = Optimizer(adam, 2)
