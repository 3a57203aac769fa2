"""Stacked recurrent cells under a dense output layer, with back-propagation through time.

Each cell gets back its own last state (Elman), or the network's last outputs (Jordan). Dropout
acts on what a cell passes upward, and never on what it gets back.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from ann_accel.core import Array, Arrays, Namespace
from ann_accel.core.activations import Activation, Output
from ann_accel.core.architecture import Architecture, ForwardPass
from ann_accel.core.cells import Cell, SimpleCell
from ann_accel.core.dropout import DropoutMasks
from ann_accel.core.layers import Dense


def _masked(values: Array, masks: Arrays, layer: int) -> Array:
    """Apply a layer's dropout mask, to activations or to errors, if there are masks."""
    return values * masks[layer] if masks else values


class Recurrent(Architecture):
    """Carries each cell's state from one time step to the next, and then any outputs fed back.

    Parameters
    ----------
    cells : sequence of Cell
    head : Dense
        The output layer.
    fed_back : Output or None
        The function of the logits that the cells get back in place of their own states. Each
        must then be a `SimpleCell`, which keeps no other memory.
    stepwise : bool
        Whether each time step has a target, and not only each sequence's last.
    dropout : bool
    """

    def __init__(
        self,
        cells: Sequence[Cell],
        head: Dense,
        fed_back: Output | None = None,
        stepwise: bool = False,
        dropout: bool = False,
    ) -> None:
        super().__init__([*cells, head], fed_back, stepwise, dropout)
        self.cells, self.head, self.fed_back = tuple(cells), head, fed_back
        self.stepwise, self.dropout = stepwise, dropout
        widths = [cell.state_widths() for cell in cells]
        self._states = [slice(*ends) for ends in pairwise(accumulate(map(len, widths), initial=0))]
        self._widths = [width for own in widths for width in own] + [head.fan_out] * bool(fed_back)

    def forward(
        self, xp: Namespace, parameters: Arrays, X: Array, masks: DropoutMasks | None = None
    ) -> ForwardPass:
        *_, head = named = self._by_module(parameters)
        masks = masks if self.dropout else None
        below_top = enumerate(self.cells[:-1])
        dropped = [masks.mask(xp, X, j, cell.units) for j, cell in below_top] if masks else []

        def step(carried: Arrays, x: Arrays, dropped: Arrays) -> tuple[Arrays, list[Arrays]]:
            inputs = list(x)
            states: list[Array] = []
            caches: list[Arrays] = []
            for j, cell in enumerate(self.cells):
                if j:
                    inputs.append(_masked(caches[-1][0], dropped, j - 1))
                context = carried[-1:] if self.fed_back else carried[self._states[j]]
                state, cache = cell.forward(xp, named[j], inputs[j], context)
                states += state
                caches.append(cache)
            fed = []
            if self.fed_back:
                fed.append(self.fed_back.function(xp, self.head.apply(head, caches[-1][0])))
            return states + fed, [inputs[1:], fed, *caches]

        last, (inputs, fed, *caches) = xp.scan(step, self._widths, [[X], dropped])
        hidden = [cache[0] for cache in caches]
        if not self.stepwise:
            hidden = [last[state.start] for state in self._states]
        if masks:
            dropped = [*dropped, masks.mask(xp, hidden[-1], len(dropped), self.head.fan_in)]
        logits, top = self.head.forward(xp, head, _masked(hidden[-1], dropped, -1), None)
        return ForwardPass(logits, hidden, [*caches, top, [X, *inputs], dropped, fed], named)

    def gradient(self, xp: Namespace, forward: ForwardPass, delta: Array) -> list[Array]:
        named = forward.parameters
        *caches, top, inputs, _, _ = forward.caches
        fed_deltas, *deltas = self._deltas(xp, forward, delta)
        each = zip(self.cells, named, inputs, caches, deltas, strict=False)
        gradients = [cell.gradient(xp, p, x, cache, own) for cell, p, x, cache, own in each]
        head = self.head.gradient(xp, named[-1], top, delta)
        for fed_delta in fed_deltas:  # The output layer has a second use.
            second = self.head.gradient(xp, named[-1], caches[-1][:1], fed_delta)
            head = {name: head[name] + second[name] for name in head}
        return self._in_order([*gradients, head])

    def _deltas(self, xp: Namespace, forward: ForwardPass, delta: Array) -> list[Arrays]:
        """Return, at every time step, the deltas of any outputs fed back and then of each cell."""
        (*caches, top, _, dropped, fed), named = forward.caches, forward.parameters

        def step(later: Arrays, *now: Arrays) -> tuple[Arrays, list[Arrays]]:
            """`later` is the cost's derivative by each value that this step carried forward."""
            from_targets, dropped, fed, *caches = now
            from_above = list(from_targets)
            fed_deltas = [self.fed_back.backward(xp, fed[0], later[-1])] if self.fed_back else []
            from_above += [self.head.backward(xp, named[-1], (), d) for d in fed_deltas]
            deltas: list[Arrays] = []
            earlier: list[Array] = []
            for j, cell in reversed(list(enumerate(self.cells))):
                output, *others = later[self._states[j]]
                own, back = cell.backward(
                    xp, named[j], caches[j], [sum(from_above, output), *others]
                )
                deltas.insert(0, own)
                earlier[:0] = back
                if j:
                    from_above = [_masked(cell.input_error(xp, named[j], own), dropped, j - 1)]
            if self.fed_back:
                earlier = [*(0.0 * own[0] for own in deltas), sum(earlier[1:], earlier[0])]
            return earlier, [fed_deltas, *deltas]

        error = _masked(self.head.backward(xp, named[-1], top, delta), dropped, -1)
        start = list(self._widths)
        if not self.stepwise:
            start[self._states[-1].start] = error
        each_step = [[error] if self.stepwise else [], dropped[:-1], fed, *caches]
        return xp.scan(step, start, each_step, reverse=True)[1]


@lru_cache(1024)  # Building one takes longer than a small prediction.
def recurrent(
    sizes: tuple[int, ...],
    activation: Activation,
    fed_back: Output | None = None,
    stepwise: bool = False,
    dropout: bool = False,
    cell: type[Cell] = SimpleCell,
) -> Recurrent:
    """Return a recurrent network with so many units in each layer, from the inputs on."""
    cells = [
        cell(fan_in, units, sizes[-1] if fed_back else units, activation)
        for fan_in, units in pairwise(sizes[:-1])
    ]
    return Recurrent(
        cells, Dense(sizes[-2], sizes[-1], activation.gain), fed_back, stepwise, dropout
    )
