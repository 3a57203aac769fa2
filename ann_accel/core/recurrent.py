"""Simple recurrent networks: forward pass and back-propagation through time.

Hidden layer j has z = below @ weights + bias + context @ feedback. Its context is zero at a
sequence's first step. After that it is the layer's own last a (Elman), or the network's last
outputs (Jordan). Dropout acts on what a layer passes upward, and never on a context.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ann_accel.core import Array, Namespace
from ann_accel.core.activations import Activation, Output
from ann_accel.core.dropout import Dropout, masked
from ann_accel.core.layers import Dense, dense_backward, dense_forward, dense_gradient, dense_layers
from ann_accel.core.multilayer import Multilayer

Arrays = list[Array]


class Pass(NamedTuple):
    """What the forward pass leaves behind, one entry a layer and one row a time step.

    The output layer's entries have a row for each target, and so do those of `hidden`.
    """

    inputs: Arrays  # X, then each hidden layer's a after dropout
    sums: Arrays  # z
    hidden: Arrays  # a
    masks: Arrays
    activations: Arrays  # a, at every step
    contexts: Arrays
    fed: Arrays  # the outputs that are fed back, if they are


def _split(parameters: Sequence[Array]) -> tuple[list[Dense], Dense, Sequence[Array]]:
    """Return the hidden layers, the output layer and the feedback matrices."""
    depth = len(parameters) // 3
    *layers, head = dense_layers(parameters[:-depth])
    return layers, head, parameters[-depth:]


class Recurrent(NamedTuple):
    activation: Activation
    fed_back: Output | None  # None: each layer feeds itself
    stepwise: bool  # whether each step has a target, or only each sequence's last

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        feedback = [(sizes[-1] if self.fed_back else units, units) for units in sizes[1:-1]]
        return [*Multilayer(self.activation).shapes(sizes), *feedback]

    def initial(self, uniform: Callable[..., Array], sizes: Sequence[int]) -> Iterator[Array]:
        """The feedback starts weak enough that a state fades, whatever the activation."""
        yield from Multilayer(self.activation).initial(uniform, sizes)
        for shape in self.shapes(sizes)[2 - len(sizes) :]:
            bound = max(shape) ** -0.5
            yield uniform(-bound, bound, shape)

    def forward(
        self, xp: Namespace, parameters: Sequence[Array], X: Array, dropout: Dropout | None = None
    ) -> Pass:
        layers, head, feedback = _split(parameters)
        units = [matrix.shape[1] for matrix in feedback]
        masks = [dropout.mask(xp, X, j, n) for j, n in enumerate(units[:-1])] if dropout else []

        def step(carried: Arrays, x: Arrays, masks: Arrays) -> tuple[Arrays, list[Arrays]]:
            contexts = [carried[-1 if self.fed_back else j] for j in range(len(layers))]
            inputs = list(x)
            sums: Arrays = []
            activations: Arrays = []
            for j, layer in enumerate(layers):
                if j:
                    inputs.append(masked(activations[-1], masks, j - 1))
                sums.append(dense_forward(layer, inputs[j]) + contexts[j] @ feedback[j])
                activations.append(self.activation.function(xp, sums[j]))
            fed = []
            if self.fed_back:
                fed.append(self.fed_back.function(xp, dense_forward(head, activations[-1])))
            return activations + fed, [inputs[1:], sums, activations, contexts, fed]

        widths = [*units, head.bias.shape[0]] if self.fed_back else units
        last, (inputs, sums, activations, contexts, fed) = xp.scan(step, widths, [[X], masks])
        hidden = activations if self.stepwise else last[: len(layers)]
        if dropout:
            masks = [*masks, dropout.mask(xp, hidden[-1], len(layers) - 1, units[-1])]
        top = masked(hidden[-1], masks, -1)
        sums = [*sums, dense_forward(head, top)]
        return Pass([X, *inputs, top], sums, hidden, masks, activations, contexts, fed)

    def deltas(
        self, xp: Namespace, parameters: Sequence[Array], seen: Pass, delta: Array
    ) -> list[Arrays]:
        """Return the hidden layers' deltas at every step, and that of any fed outputs."""
        layers, head, feedback = _split(parameters)
        slope = self.activation.slope
        assert slope is not None

        def step(later: Arrays, *now: Arrays) -> tuple[Arrays, list[Arrays]]:
            """`later` is the cost's derivative by each value that this step carried forward."""
            from_targets, sums, activations, masks, fed = now
            error = sum(from_targets, later[len(layers) - 1])
            fed_deltas = []
            if self.fed_back:
                fed_deltas.append(self.fed_back.backward(xp, fed[0], later[-1]))
                error = error + dense_backward(head, fed_deltas[0])
            deltas: Arrays = []
            for j in reversed(range(len(layers))):
                deltas.insert(0, error * slope(xp, sums[j], activations[j]))
                if j:
                    from_above = dense_backward(layers[j], deltas[0])
                    error = later[j - 1] + masked(from_above, masks, j - 1)
            earlier = [d @ matrix.T for d, matrix in zip(deltas, feedback, strict=True)]
            if self.fed_back:
                earlier = [*(0.0 * d for d in deltas), sum(earlier[1:], earlier[0])]
            return earlier, [deltas, fed_deltas]

        error = masked(dense_backward(head, delta), seen.masks, -1)
        start = [array.shape[1] for array in seen.activations + seen.fed]
        if not self.stepwise:
            start[len(layers) - 1] = error
        from_targets = [error] if self.stepwise else []
        each_step = [from_targets, seen.sums[:-1], seen.activations, seen.masks[:-1], seen.fed]
        return xp.scan(step, start, each_step, reverse=True)[1]

    def gradient(
        self, xp: Namespace, parameters: Sequence[Array], seen: Pass, delta: Array, decay: float
    ) -> Arrays:
        layers, head, feedback = _split(parameters)
        deltas, fed_deltas = self.deltas(xp, parameters, seen, delta)
        gradient: Arrays = []
        for layer, inputs, d in zip([*layers, head], seen.inputs, [*deltas, delta], strict=True):
            gradient += dense_gradient(xp, layer, inputs, d, decay)
        for d in fed_deltas:  # The output layer has a second use.
            weights, bias = dense_gradient(xp, head, seen.activations[-1], d, 0.0)
            gradient[-2:] = gradient[-2] + weights, gradient[-1] + bias
        for matrix, context, d in zip(feedback, seen.contexts, deltas, strict=True):
            gradient.append(context.T @ d + decay * matrix)
        return gradient
