"""Optimisers: pure updates of one parameter array and of its moments."""

from collections.abc import Callable
from typing import NamedTuple

from ann_accel.core import Array, Arrays, Namespace


def _unchanged_rate(rate: Array, t: Array, *hyperparameters: float) -> Array:
    return rate


class Optimizer(NamedTuple):
    """A rule for updating a parameter w, given its gradient g.

    Attributes
    ----------
    update : callable
        (w, *moments) = update(xp, w, g, moments, rate, *hyperparameters).
    moments : tuple of str
        Names the arrays that it keeps for each parameter. They start at zero, and pass only to
        an optimiser that has the same names.
    hyperparameters : tuple of (name, default)
        An estimator that has a parameter of the name supplies its value.
    step_rate : callable
        rate = step_rate(scheduled rate, t, *hyperparameters), for updates number t = 1, 2, ...
    is_adaptive : bool
        Whether it scales its own steps. The schedules "invscaling" and "adaptive" then do nothing.
    """

    update: Callable[..., Arrays]
    moments: tuple[str, ...]
    hyperparameters: tuple[tuple[str, float], ...] = ()
    step_rate: Callable[..., Array] = _unchanged_rate
    is_adaptive: bool = False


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


def adam_rate(rate: Array, t: Array, beta_1: float, beta_2: float, epsilon: float) -> Array:
    """rate sqrt(1 - beta_2^t) / (1 - beta_1^t)."""
    return rate * (1.0 - beta_2**t) ** 0.5 / (1.0 - beta_1**t)


def decay_factor(rate: Array, weight_decay: float) -> Array:
    """Return what AdamW's decoupled weight decay multiplies the weights by."""
    return 1.0 - rate * weight_decay


def clipped(xp: Namespace, gradient: Arrays, limit: float) -> Arrays:
    """Scale the whole gradient down to a Euclidean norm of `limit`, if it has more."""
    norm = xp.sqrt(sum(xp.sum(g * g) for g in gradient))
    factor = limit / xp.maximum(norm, limit)
    return [factor * g for g in gradient]


SGD = Optimizer(sgd, ("velocity",), (("momentum", 0.0),))
NESTEROV = SGD._replace(update=nesterov)  # "sgd" stands for this with `nesterovs_momentum`.
ADAM = Optimizer(
    adam,
    ("mean", "square"),
    (("beta_1", 0.9), ("beta_2", 0.999), ("epsilon", 1e-8)),
    adam_rate,
    is_adaptive=True,
)

# The estimators accept each name as `solver`.
OPTIMIZERS = {"adam": ADAM, "sgd": SGD}
