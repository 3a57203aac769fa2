"""How much each column matters, as trial networks see it.

Trees ignore a useless column, and a network overfits it. Turning each column's units up or down by
what the loss gains from them closes most of the gap between the two.
"""

import numpy as np

from ann_accel.core.layers import Dense
from ann_accel.core.objective import Batch, LossScalars, Objective
from ann_accel.core.sequential import Sequential
from ann_accel.core.transforms import PiecewiseEncoding
from ann_accel.data.statistics import Floats
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.split import Rows
from ann_accel.training.state import Parameters

MOST_ROWS, MOST_CELLS = 3000, 300_000  # that one network is tried on
LEAST_GAIN, MOST_GAIN = 0.1, 2.0


def importances(
    objective: Objective,
    parameters: Parameters,
    encoding: PiecewiseEncoding,
    held_out: Examples,
    rows: Rows,
) -> Floats:
    """Return the rise in the held-out loss when each column's units are set to their means."""
    assert isinstance(objective.network, Sequential)
    rows = rows[: min(MOST_ROWS, MOST_CELLS // len(encoding.slopes))]
    X, y, weight, *_ = held_out.subset(rows)
    batch, inputs = Batch(X, y.astype(X.dtype), weight), encoding.apply(np, X)
    others = dict(parameters)
    first = {"weights": others.pop("0.weights"), "bias": others.pop("0.bias")}
    sums, above = Dense.apply(first, inputs), Sequential(objective.network.layers[1:])

    def cost(z: Floats) -> float:
        logits = above.logits(np, [*others.values()], z)
        return float(objective.data_term(np, logits, batch, LossScalars(1 / len(rows)))[0])

    without = [cost(sums - inputs[:, own] @ first["weights"][own]) for own in encoding.slopes != 0]
    return np.array(without) - cost(sums)


def reweighted(encoding: PiecewiseEncoding, importance: Floats) -> PiecewiseEncoding:
    """Return the encoding with each column's units scaled by its importance."""
    importance = importance.clip(0)
    if not importance.mean() > 0:
        return encoding
    factors = np.sqrt(importance / importance.mean()).clip(LEAST_GAIN, MOST_GAIN)
    gain = encoding.gain * (factors @ (encoding.slopes != 0))
    return encoding._replace(gain=gain.astype(encoding.gain.dtype))
