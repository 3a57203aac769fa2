"""The multilayer network: forward pass, cost and back-propagation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ann_accel.core import Array, Namespace
from ann_accel.core.activations import Activation
from ann_accel.core.layers import (
    Dense,
    dense_backward,
    dense_forward,
    dense_gradient,
    dense_layers,
    dense_penalty,
)
from ann_accel.core.losses import Loss


class Model(NamedTuple):
    """What a network computes, apart from its parameters."""

    activation: Activation
    loss: Loss
    capped: bool = False  # report no probability as less than eps; the gradient is unaffected


class Batch(NamedTuple):
    X: Array
    y: Array  # (rows, outputs), or (rows, 1) class numbers that stand for one-hot rows
    weight: Array | None = None  # (rows, 1)


class Pass(NamedTuple):
    """What the forward pass leaves behind, one entry a layer."""

    inputs: list[Array]  # X, then each hidden layer's a
    sums: list[Array]  # z


def forward(xp: Namespace, activation: Activation, layers: Sequence[Dense], X: Array) -> Pass:
    inputs, sums = [X], [dense_forward(layers[0], X)]
    for layer in layers[1:]:
        inputs.append(activation.function(xp, sums[-1]))
        sums.append(dense_forward(layer, inputs[-1]))
    return Pass(inputs, sums)


def backward(
    xp: Namespace, activation: Activation, layers: Sequence[Dense], seen: Pass, delta: Array
) -> list[Array]:
    """Return every layer's delta, given the last layer's."""
    assert activation.slope is not None
    deltas = [delta]
    for j in range(len(layers) - 1, 0, -1):
        slope = activation.slope(xp, seen.sums[j - 1], seen.inputs[j])
        deltas.insert(0, dense_backward(layers[j], deltas[0]) * slope)
    return deltas


def cost(
    xp: Namespace,
    model: Model,
    layers: Sequence[Dense],
    logits: Array,
    batch: Batch,
    scale: float,
    decay: float,
) -> tuple[Array, Array]:
    """Return J = scale * sum(weight * row's cost) + decay * sum(weights²) / 2, and dJ/dlogits.

    Over m rows, the textbook has scale = 1 / m and decay = lambda / m.
    """
    y = batch.y
    if y.shape[1] != logits.shape[1]:
        classes = xp.arange(logits.shape[1], dtype=y.dtype, device=y.device)
        y = xp.astype(y == classes, y.dtype)
    terms, delta = model.loss.function(xp, logits, y)
    if model.capped and model.loss.logarithmic:
        terms = xp.minimum(terms, -math.log(xp.finfo(terms.dtype).eps))
    share = scale if batch.weight is None else scale * batch.weight
    penalty = sum(dense_penalty(xp, layer) for layer in layers)
    return xp.sum(share * terms) + decay * penalty, share * delta


def cost_and_gradient(
    xp: Namespace,
    model: Model,
    parameters: Sequence[Array],
    batch: Batch,
    scale: float,
    decay: float,
) -> tuple[Array, list[Array]]:
    """Return `cost` and its gradient, which is shaped like the parameters."""
    layers = dense_layers(parameters)
    seen = forward(xp, model.activation, layers, batch.X)
    value, delta = cost(xp, model, layers, seen.sums[-1], batch, scale, decay)
    deltas = backward(xp, model.activation, layers, seen, delta)
    gradient: list[Array] = []
    for layer, inputs, delta in zip(layers, seen.inputs, deltas, strict=True):
        gradient += dense_gradient(xp, layer, inputs, delta, decay)
    return value, gradient
