"""The cost of a batch under any network, and its gradient."""

import math
from typing import NamedTuple

from ann_accel.core import Array, Arrays, Namespace, Scalar
from ann_accel.core.architecture import Architecture, ForwardPass
from ann_accel.core.dropout import DropoutMasks
from ann_accel.core.losses import Loss


class Batch(NamedTuple):
    X: Array
    y: Array  # (rows, outputs), or (rows, 1) class numbers that stand for one-hot rows
    weight: Array | None = None  # (rows, 1)


class LossScalars(NamedTuple):
    """The numbers in J = scale * sum(weight * row's cost) + decay * sum(weights²) / 2.

    Over m rows, the textbook has scale = 1 / m and decay = lambda / m.
    """

    scale: Scalar
    decay: Scalar = 0.0
    setting: Scalar = 0.0  # of the loss, such as its quantile
    dropout: Scalar = 0.0
    first_row: Scalar = 0.0  # seeds the dropout masks


class Objective(NamedTuple):
    """A network with the loss that it is trained on."""

    network: Architecture
    loss: Loss
    capped: bool = False  # report no probability as less than eps; the gradient is unaffected

    def data_term(
        self, xp: Namespace, logits: Array, batch: Batch, scalars: LossScalars
    ) -> tuple[Array, Array]:
        """Return J without its L2 term, and dJ/dlogits."""
        y = batch.y
        if y.shape[1] != logits.shape[1]:
            classes = xp.arange(logits.shape[1], dtype=y.dtype, device=y.device)
            y = xp.astype(y == classes, y.dtype)
        costs, delta = self.loss.evaluate(xp, logits, y, scalars.setting)
        if self.capped and self.loss.logarithmic:
            costs = xp.minimum(costs, -math.log(xp.finfo(costs.dtype).eps))
        share = scalars.scale if batch.weight is None else scalars.scale * batch.weight
        return xp.sum(share * costs), share * delta

    def cost(
        self, xp: Namespace, parameters: Arrays, batch: Batch, scalars: LossScalars
    ) -> tuple[Array, Array, ForwardPass]:
        """Return J, dJ/dlogits and the forward pass."""
        masks = DropoutMasks(scalars.dropout, scalars.first_row)
        forward = self.network.forward(xp, parameters, batch.X, masks)
        value, delta = self.data_term(xp, forward.logits, batch, scalars)
        pairs = zip(parameters, self.network.decays, strict=True)
        penalty = sum([0.5 * xp.sum(w * w) for w, decays in pairs if decays])
        return value + scalars.decay * penalty, delta, forward

    def cost_and_gradient(
        self, xp: Namespace, parameters: Arrays, batch: Batch, scalars: LossScalars
    ) -> tuple[Array, list[Array]]:
        """Return J and its gradient, which is shaped like the parameters."""
        value, delta, forward = self.cost(xp, parameters, batch, scalars)
        gradient = self.network.gradient(xp, forward, delta)
        for i, decays in enumerate(self.network.decays):
            if decays:  # Once popped, the product is a temporary that NumPy can add to in place.
                gradient.insert(i, gradient.pop(i) + scalars.decay * parameters[i])
        return value, gradient
