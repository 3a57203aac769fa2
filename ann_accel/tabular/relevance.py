"""How much each column matters, as trial networks see it.

Trees ignore a useless column, and a network overfits it. Turning each column's units up or down by
what the loss gains from them closes most of the gap between the two.
"""

from typing import Any

import numpy as np

from ann_accel.core.cost import Batch, Model, Terms, loss
from ann_accel.core.inputs import Expansion, expanded
from ann_accel.core.layers import dense_forward, dense_layers
from ann_accel.training.examples import Examples
from ann_accel.training.problem import Parameters

MOST_ROWS, MOST_CELLS = 3000, 300_000  # that one network is tried on
QUIETEST, LOUDEST = 0.1, 2.0


def importances(model: Model, parameters: Parameters, held: Examples, rows: Any) -> Any:
    """Return the rise in the held-out loss when each column's units are set to their means."""
    units = Expansion(*held.expansion)
    rows = rows[: min(MOST_ROWS, MOST_CELLS // len(units.slopes))]
    X, y, weight, *_ = held.subset(rows)
    batch = Batch(X, y.astype(X.dtype), weight)
    inputs = expanded(np, X, units)
    first = dense_layers(parameters)[0]
    sums = dense_forward(first, inputs)

    def cost(z: Any) -> float:
        if len(parameters) > 2:
            hidden = model.wiring.activation.function(np, z)
            z = model.wiring.forward(np, parameters[2:], hidden).sums[-1]
        return float(loss(np, model, z, batch, Terms(1 / len(rows)))[0])

    without = [cost(sums - inputs[:, own] @ first.weights[own]) for own in units.slopes != 0]
    return np.array(without) - cost(sums)


def reweighted(expansion: Any, importance: Any) -> Expansion:
    units, importance = Expansion(*expansion), importance.clip(0)
    if not importance.mean() > 0:
        return units
    volume = np.sqrt(importance / importance.mean()).clip(QUIETEST, LOUDEST)
    gain = units.gain * (volume @ (units.slopes != 0))
    return units._replace(gain=gain.astype(units.gain.dtype))
