"""The cost of a batch under any network, and its gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ann_accel.core import Array, Namespace
from ann_accel.core.dropout import Dropout
from ann_accel.core.layers import penalty
from ann_accel.core.losses import Loss
from ann_accel.core.multilayer import Multilayer
from ann_accel.core.recurrent import Recurrent

Wiring = Multilayer | Recurrent


class Model(NamedTuple):
    """What a network computes, apart from its parameters."""

    wiring: Wiring
    loss: Loss
    capped: bool = False  # report no probability as less than eps; the gradient is unaffected
    drops_out: bool = False


class Batch(NamedTuple):
    X: Array
    y: Array  # (rows, outputs), or (rows, 1) class numbers that stand for one-hot rows
    weight: Array | None = None  # (rows, 1)


class Terms(NamedTuple):
    """The numbers in J = scale * sum(weight * row's cost) + decay * sum(weights²) / 2.

    Over m rows, the textbook has scale = 1 / m and decay = lambda / m.
    """

    scale: Any
    decay: Any = 0.0
    setting: Any = 0.0  # the loss's
    dropout: Any = 0.0
    first_row: Any = 0.0  # for dropout


def loss(
    xp: Namespace, model: Model, logits: Array, batch: Batch, terms: Terms
) -> tuple[Array, Array]:
    """Return J without its L2 term, and dJ/dlogits."""
    y = batch.y
    if y.shape[1] != logits.shape[1]:
        classes = xp.arange(logits.shape[1], dtype=y.dtype, device=y.device)
        y = xp.astype(y == classes, y.dtype)
    costs, delta = model.loss.evaluate(xp, logits, y, terms.setting)
    if model.capped and model.loss.logarithmic:
        costs = xp.minimum(costs, -math.log(xp.finfo(costs.dtype).eps))
    share = terms.scale if batch.weight is None else terms.scale * batch.weight
    return xp.sum(share * costs), share * delta


def cost(
    xp: Namespace, model: Model, parameters: Sequence[Array], batch: Batch, terms: Terms
) -> tuple[Array, Array, Any]:
    """Return J, dJ/dlogits and the forward pass."""
    dropout = Dropout(terms.dropout, terms.first_row) if model.drops_out else None
    seen = model.wiring.forward(xp, parameters, batch.X, dropout)
    value, delta = loss(xp, model, seen.sums[-1], batch, terms)
    return value + terms.decay * penalty(xp, parameters), delta, seen


def cost_and_gradient(
    xp: Namespace, model: Model, parameters: Sequence[Array], batch: Batch, terms: Terms
) -> tuple[Array, list[Array]]:
    """Return J and its gradient, which is shaped like the parameters."""
    value, delta, seen = cost(xp, model, parameters, batch, terms)
    return value, model.wiring.gradient(xp, parameters, seen, delta, terms.decay)
