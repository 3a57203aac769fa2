"""The multilayer network: forward pass and back-propagation."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ann_accel.core import Array, Namespace
from ann_accel.core.activations import Activation
from ann_accel.core.dropout import Dropout, masked
from ann_accel.core.layers import (
    dense_backward,
    dense_forward,
    dense_gradient,
    dense_initial,
    dense_layers,
)


class Pass(NamedTuple):
    """What the forward pass leaves behind, one entry a layer."""

    inputs: list[Array]  # X, then each hidden layer's a after dropout
    sums: list[Array]  # z
    hidden: list[Array]  # a
    masks: list[Array]


class Multilayer(NamedTuple):
    activation: Activation

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        """Return the parameters' shapes, given the units in each layer from the inputs on."""
        return [shape for pair in pairwise(sizes) for shape in (pair, pair[1:])]

    def initial(self, uniform: Callable[..., Array], sizes: Sequence[int]) -> Iterator[Array]:
        for fan_in, fan_out in pairwise(sizes):
            yield from dense_initial(uniform, fan_in, fan_out, self.activation.gain)

    def forward(
        self, xp: Namespace, parameters: Sequence[Array], X: Array, dropout: Dropout | None = None
    ) -> Pass:
        first, *others = dense_layers(parameters)
        seen = Pass(inputs=[X], sums=[dense_forward(first, X)], hidden=[], masks=[])
        inputs, sums, hidden, masks = seen
        for j, layer in enumerate(others):
            hidden.append(self.activation.function(xp, sums[j]))
            if dropout:
                masks.append(dropout.mask(xp, sums[j], j, sums[j].shape[1]))
            inputs.append(masked(hidden[j], masks, j))
            sums.append(dense_forward(layer, inputs[-1]))
        return seen

    def deltas(
        self, xp: Namespace, parameters: Sequence[Array], seen: Pass, delta: Array
    ) -> list[Array]:
        """Return every layer's delta, given the last layer's."""
        assert self.activation.slope is not None
        layers = dense_layers(parameters)
        deltas = [delta]
        for j in reversed(range(len(seen.hidden))):
            error = masked(dense_backward(layers[j + 1], deltas[0]), seen.masks, j)
            deltas.insert(0, error * self.activation.slope(xp, seen.sums[j], seen.hidden[j]))
        return deltas

    def gradient(
        self, xp: Namespace, parameters: Sequence[Array], seen: Pass, delta: Array, decay: float
    ) -> list[Array]:
        layers = dense_layers(parameters)
        deltas = self.deltas(xp, parameters, seen, delta)
        gradient: list[Array] = []
        for layer, inputs, delta in zip(layers, seen.inputs, deltas, strict=True):
            gradient += dense_gradient(xp, layer, inputs, delta, decay)
        return gradient
