"""Fuses a graph into kernels, and orders them in stages with a barrier between each two.

Work is cut into tiles. A value with a row axis tiles by row, and any other value by its own
rows and columns. Within a stage a worker reads only what it wrote itself, for the same tile.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ann_accel.plan.graph import (
    ELEMENTWISE,
    ROW_REDUCTIONS,
    ROWS,
    STORES,
    TOTALS,
    Node,
    Shape,
    UnsupportedError,
)

_IN_REGISTERS = ELEMENTWISE | TOTALS
_MOVABLE = _IN_REGISTERS | {"tile_sums"}
_IN_LOOPS = _MOVABLE | ROW_REDUCTIONS | STORES


class Kernel(NamedTuple):
    """One gather, one product, or one loop that computes several values of the same extent."""

    nodes: tuple[Node, ...]

    @property
    def is_loop(self) -> bool:
        return self.nodes[0].op in _IN_LOOPS


class Group(NamedTuple):
    """Kernels that a worker runs one after another on each of its tiles."""

    shape: Shape | None  # what the tiles cover; None for the batch's rows
    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class Plan:
    state: Sequence[Node]
    output: Node
    stages: Sequence[Sequence[Group]]
    stored: frozenset[Node]  # values that another kernel reads, and so must be in memory
    shared: frozenset[Node]  # those among them that a later stage reads
    steps_overlap: bool  # whether a step may start before the last stage of the previous one ends

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for stage in self.stages for group in stage for kernel in group.kernels]

    @property
    def nodes(self) -> list[Node]:
        return [node for kernel in self.kernels for node in kernel.nodes]


class _Place(NamedTuple):
    stage: int
    turn: int  # among the kernels of a group


def schedule(state: Sequence[Node], stores: Sequence[Node]) -> Plan:
    nodes = _in_order(stores)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            readers[arg].append(node)
    places = _postponed(nodes, readers, _earliest(nodes))
    stages = [
        _groups([node for node in nodes if places[node].stage == stage], places)
        for stage in range(1 + max(place.stage for place in places.values()))
    ]
    kernel_of = {
        node: kernel
        for groups in stages
        for group in groups
        for kernel in group.kernels
        for node in kernel.nodes
    }
    for store in (node for node in stores if node.op == "store_state"):
        for reader in readers[state[store.detail]]:
            earlier = places[reader].stage < places[store].stage
            if not earlier and kernel_of[reader] is not kernel_of[store]:
                raise UnsupportedError("Overwriting state that another kernel still reads")
    stored = [n for n in nodes if any(kernel_of[r] is not kernel_of[n] for r in readers[n])]
    shared = [n for n in stored if any(places[r].stage > places[n].stage for r in readers[n])]
    last_stage = [node for node in nodes if places[node].stage == len(stages) - 1]
    overlap = not any(
        node.op == "store_state"
        or any(arg in shared and not places[arg].stage for arg in node.args)
        for node in last_stage
    )
    return Plan(state, stores[0], stages, frozenset(stored), frozenset(shared), overlap)


def _computed(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if not node.free and node.op != "state"]


def _in_order(roots: Sequence[Node]) -> list[Node]:
    """List what the roots need, each value after its arguments."""
    done: dict[Node, None] = {}
    pending = list(reversed(roots))
    while pending:  # Deep networks would exhaust Python's stack if this recursed.
        missing = [arg for arg in _computed(pending[-1].args) if arg not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def _crosses_tiles(arg: Node, node: Node) -> bool:
    if node.op == "total":
        return True
    return not node.by_row if arg.by_row else arg.shape != node.extent


def _fuses(arg: Node, node: Node) -> bool:
    return arg.op in _IN_REGISTERS and node.op in _IN_LOOPS and arg.shape == node.extent


def _earliest(nodes: Sequence[Node]) -> dict[Node, _Place]:
    places: dict[Node, _Place] = {}
    for node in nodes:
        bounds = [_Place(0, 0)]
        for arg in _computed(node.args):
            stage, turn = places[arg]
            if _crosses_tiles(arg, node):
                bounds.append(_Place(stage + 1, 0))
            else:
                bounds.append(_Place(stage, turn + (not _fuses(arg, node))))
        places[node] = max(bounds)
    return places


def _postponed(
    nodes: Sequence[Node], readers: dict[Node, list[Node]], earliest: dict[Node, _Place]
) -> dict[Node, _Place]:
    """Move cheap values up to their first reader, so that they need not pass through memory."""
    last_turn: dict[tuple[int, bool], int] = defaultdict(int)
    for node, (stage, turn) in earliest.items():
        last_turn[stage, node.by_row] = max(last_turn[stage, node.by_row], turn)
    places = dict(earliest)
    for node in (node for node in reversed(nodes) if node.op in _MOVABLE):
        bounds = []
        for reader in readers[node]:
            stage, turn = places[reader]
            if _crosses_tiles(node, reader):
                bounds.append(_Place(stage - 1, last_turn[stage - 1, node.by_row]))
            else:
                bounds.append(_Place(stage, turn - (not _fuses(node, reader))))
        places[node] = min(bounds)
    return places


def _groups(nodes: Sequence[Node], places: dict[Node, _Place]) -> list[Group]:
    """Put a stage's row work in one group, and the rest in a group for each connected part."""
    parent: dict[Node, Node] = {}

    def root(node: Node) -> Node:
        while node in parent:
            node = parent[node]
        return node

    for node in (node for node in nodes if not node.by_row):
        for arg in node.args:
            if not arg.free and not _crosses_tiles(arg, node) and root(arg) is not root(node):
                parent[root(node)] = root(arg)

    parts: dict[Node | None, dict[object, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in sorted(nodes, key=lambda node: places[node].turn):
        kernel = (places[node].turn, node.extent) if node.op in _IN_LOOPS else node
        parts[None if node.by_row else root(node)][kernel].append(node)
    groups = []
    for part in parts.values():
        kernels = tuple(Kernel(tuple(members)) for members in part.values())
        shape = kernels[0].nodes[0].extent
        groups.append(Group(None if shape[0] == ROWS else shape, kernels))
    return groups
