"""Layers in a row, with back-propagation, and the multilayer perceptron that is built from them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from ann_accel.core import Array, Arrays, Namespace
from ann_accel.core.activations import Activation
from ann_accel.core.architecture import Architecture, ForwardPass
from ann_accel.core.dropout import DropoutMasks
from ann_accel.core.layers import Activate, Dense, Dropout, Layer


class Sequential(Architecture):
    """Each layer takes the outputs of the one before. The last one gives the logits."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        self.layers = tuple(layers)

    def forward(
        self, xp: Namespace, parameters: Arrays, X: Array, masks: DropoutMasks | None = None
    ) -> ForwardPass:
        hidden, caches = [], []
        named = self._by_module(parameters)
        for j, layer in enumerate(self.layers):
            X, cache = layer.forward(xp, named[j], X, masks)
            caches.append(cache)
            if type(layer) is Activate:
                hidden.append(X)
        return ForwardPass(X, hidden, caches, named)

    def logits(self, xp: Namespace, parameters: Arrays, X: Array) -> Array:
        """Keeping no cache lets eager execution reuse each layer's memory."""
        for layer, p in zip(self.layers, self._by_module(parameters), strict=True):
            X = layer.forward(xp, p, X, None)[0]
        return X

    def errors(self, xp: Namespace, forward: ForwardPass, delta: Array) -> list[Array]:
        """Return the cost's derivative by each layer's outputs, given that by the logits."""
        named, errors = forward.parameters, [delta]
        for j in range(len(self.layers) - 1, 0, -1):
            errors.append(self.layers[j].backward(xp, named[j], forward.caches[j], errors[-1]))
        return errors[::-1]

    def gradient(self, xp: Namespace, forward: ForwardPass, delta: Array) -> list[Array]:
        errors = self.errors(xp, forward, delta)
        each = zip(self.layers, forward.parameters, forward.caches, errors, strict=True)
        return self._in_order([layer.gradient(xp, p, cache, dy) for layer, p, cache, dy in each])


@lru_cache(1024)  # Building one takes longer than a small prediction.
def multilayer(sizes: tuple[int, ...], activation: Activation, dropout: bool = False) -> Sequential:
    """Return a multilayer perceptron with so many units in each layer, from the inputs on."""
    first, *others = (Dense(*pair, activation.gain) for pair in pairwise(sizes))
    layers: list[Layer] = [first]
    for number, dense in enumerate(others):
        layers += [Activate(activation), *[Dropout(number)] * dropout, dense]
    return Sequential(layers)
