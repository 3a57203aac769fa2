"""What all networks have in common: named parameters, a forward pass and a gradient."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import NamedTuple

from ann_accel.core import Array, Arrays, NamedArrays, Namespace
from ann_accel.core.dropout import DropoutMasks
from ann_accel.core.layers import Module


class ForwardPass(NamedTuple):
    logits: Array
    hidden: Arrays  # each hidden layer's activations, with a row for each target
    caches: Sequence[Arrays]  # one for each module, and then any of the network's own
    parameters: Sequence[NamedArrays]  # of each module


class Architecture:
    """A network without the values of its parameters. Architectures compare by value.

    Attributes
    ----------
    modules : tuple of Module
    parameters : dict of Parameter
        By full name. "1.bias" is the bias of the second module that has parameters. The methods
        take and return arrays in this order, which is also the order of the random draws.
    shapes, decays, layer_numbers : sequence
        Those of each parameter. A layer's number starts its parameters' full names.
    size, n_weights : int
        The number of entries in all the parameters, and in those that decay.
    sizes : list of int
        The number of inputs, and then of units in each dense layer or cell.
    """

    def __init__(self, modules: Sequence[Module], *settings: Hashable) -> None:
        self.modules = tuple(modules)
        self._key = (type(self), self.modules, settings)
        self._hash = hash(self._key)
        owners = [i for i, module in enumerate(modules) if module.parameters()]
        listed = [(i, n, each) for n, i in enumerate(owners) for each in modules[i].parameters()]
        # Recurrent weights come last, so that a seed gives the other layers those of an MLP.
        listed.sort(key=lambda entry: entry[2].is_recurrent)
        self.parameters = {f"{n}.{each.name}": each for _, n, each in listed}
        self.layer_numbers = [n for _, n, _ in listed]
        self.shapes = tuple(each.shape for _, _, each in listed)
        self.decays = tuple(each.decays for _, _, each in listed)
        self.size = sum(map(math.prod, self.shapes))
        self.n_weights = sum(map(math.prod, compress(self.shapes, self.decays)))
        ends = [sizes for module in modules if (sizes := module.sizes())]
        self.sizes = [fan_in for fan_in, _ in ends[:1]] + [fan_out for _, fan_out in ends]
        self._places = [(j, i, each.name) for j, (i, _, each) in enumerate(listed)]
        self._groups: dict[str, list[str]] = {}
        for full_name, each in self.parameters.items():
            self._groups.setdefault(each.name, []).append(full_name)
        names = [name for group in self._groups.values() for name in group]
        self._grouped_shapes = [self.parameters[name].shape for name in names]
        self._grouped_places = [(name, names.index(name)) for name in self.parameters]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def forward(
        self, xp: Namespace, parameters: Arrays, X: Array, masks: DropoutMasks | None = None
    ) -> ForwardPass:
        raise NotImplementedError

    def logits(self, xp: Namespace, parameters: Arrays, X: Array) -> Array:
        """Return the result of a forward pass outside training."""
        return self.forward(xp, parameters, X).logits

    def gradient(self, xp: Namespace, forward: ForwardPass, delta: Array) -> list[Array]:
        """Return the gradient without the L2 term, given the cost's derivative by the logits."""
        raise NotImplementedError

    def kinks(self, forward: ForwardPass) -> list[Array]:
        pairs = zip(self.modules, forward.caches, strict=False)
        return [value for module, cache in pairs for value in module.kinks(cache)]

    def initial(self, uniform: Callable[..., Array], name: str) -> Array:
        """Draw a parameter's first values from `uniform(low, high, shape)`."""
        each = self.parameters[name]
        return uniform(each.center - each.bound, each.center + each.bound, each.shape)

    def grouped(self, parameters: NamedArrays) -> dict[str, list[Array]]:
        """Collect the parameters of each kind: {"weights": [...], "bias": [...]}."""
        return {kind: [parameters[name] for name in names] for kind, names in self._groups.items()}

    def ungrouped(self, arrays: Arrays) -> dict[str, Array] | None:
        """Name the arrays of all the groups in turn, or return None if their shapes do not fit."""
        if [array.shape for array in arrays] != self._grouped_shapes:
            return None
        return {name: arrays[i] for name, i in self._grouped_places}

    def _by_module(self, parameters: Arrays) -> list[dict[str, Array]]:
        named: list[dict[str, Array]] = [{} for _ in self.modules]
        for position, module, name in self._places:
            named[module][name] = parameters[position]
        return named

    def _in_order(self, by_module: Sequence[NamedArrays]) -> list[Array]:
        return [by_module[module][name] for _, module, name in self._places]
