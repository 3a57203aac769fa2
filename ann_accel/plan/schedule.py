"""Fuses a graph into kernels, and orders them in stages with a barrier between each two.

Work is cut into tiles. A value with a row axis tiles by row, and any other value by its own
rows and columns. Within a stage a worker reads only what it wrote itself, for the same tile.

A tile of sequences goes through sweeps. Odd sweeps repeat their kernels for each time step, and
hold one scan each. Even sweeps run once, on values with a row for each sequence.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ann_accel.plan.graph import (
    COPIES,
    ELEMENTWISE,
    ROW_REDUCTIONS,
    TOTALS,
    Node,
    Shape,
    UnsupportedError,
)

_IN_REGISTERS = ELEMENTWISE | TOTALS | {"carry", "final", "window"}
_MOVABLE = _IN_REGISTERS | {"tile_sums"}
_IN_LOOPS = _MOVABLE | ROW_REDUCTIONS | COPIES


class Kernel(NamedTuple):
    """One gather, one product, or one loop that computes several values of the same extent."""

    nodes: tuple[Node, ...]
    sweep: int

    @property
    def is_loop(self) -> bool:
        return self.nodes[0].op in _IN_LOOPS


def sweeps(kernels: Sequence[Kernel]) -> list[tuple[int, list[Kernel]]]:
    """Cut kernels into sweeps, each with its direction in time: 1, -1, or 0 if it runs once."""
    result = []
    for number, run in groupby(kernels, lambda kernel: kernel.sweep):
        members = list(run)
        reverse = any(n.op == "carry" and n.detail[0].reverse for k in members for n in k.nodes)
        result.append((-1 if reverse else number % 2, members))
    return result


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
    shared: frozenset[Node]  # those that a later stage reads, or a later walk through time
    steps_overlap: bool  # whether a step may start before the last stage of the previous one ends

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for stage in self.stages for group in stage for kernel in group.kernels]

    @property
    def nodes(self) -> list[Node]:
        return [node for kernel in self.kernels for node in kernel.nodes]

    @property
    def timed(self) -> bool:
        """Whether the rows are sequences."""
        return any(kernel.sweep for kernel in self.kernels)

    def read_later(self, ignoring: Sequence[Node]) -> frozenset[Node]:
        """Return what stays `shared` if these readers, in a plan with no scan, take copies."""
        if not ignoring:
            return self.shared
        stages = [[n for g in stage for k in g.kernels for n in k.nodes] for stage in self.stages]
        stage_of = {node: number for number, nodes in enumerate(stages) for node in nodes}
        return frozenset(
            arg
            for node in stage_of.keys() - ignoring
            for arg in node.args
            if arg in self.shared and stage_of[arg] < stage_of[node]
        )


class _Place(NamedTuple):
    stage: int
    sweep: int
    turn: int  # among the kernels of a sweep


def schedule(state: Sequence[Node], stores: Sequence[Node]) -> Plan:
    nodes = in_order(stores)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            readers[arg].append(node)
    places = _earliest(nodes, 0)
    if row_stage := _first_row_stage(places):
        places = _earliest(nodes, row_stage)
    if any(node.timed and place.stage > row_stage for node, place in places.items()):
        raise UnsupportedError("A time step that reads a sum over the batch")
    places = _postponed(nodes, readers, places)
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
    lasting = [
        node
        for node in stored
        if node.timed
        and any(r.timed and places[r].sweep > places[node].sweep for r in readers[node])
    ]
    last_stage = [node for node in nodes if places[node].stage == len(stages) - 1]
    overlap = not lasting and not any(
        node.op == "store_state"
        or any(arg in shared and not places[arg].stage for arg in node.args)
        for node in last_stage
    )
    return Plan(state, stores[0], stages, frozenset(stored), frozenset(shared + lasting), overlap)


def _computed(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if not node.free and node.op != "state"]


def in_order(roots: Sequence[Node]) -> list[Node]:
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


def _first_row_stage(places: dict[Node, _Place]) -> int:
    """Return the stage by which all that the rows read of the state, such as slices, is ready."""
    from_batch: set[Node] = set()
    for node in places:
        if node.by_row or not from_batch.isdisjoint(node.args):
            from_batch.add(node)
    read = {arg for node in from_batch if node.by_row for arg in _computed(node.args)}
    return max((places[arg].stage + 1 for arg in read - from_batch), default=0)


def _earliest(nodes: Sequence[Node], row_stage: int) -> dict[Node, _Place]:
    places: dict[Node, _Place] = {}
    for node in nodes:
        scan = node.detail[0].number if node.op == "carry" else 0
        bounds = [_Place(row_stage * node.by_row, 2 * scan + node.timed, 0)]
        for arg in _computed(node.args):
            stage, sweep, turn = places[arg]
            if _crosses_tiles(arg, node):
                bounds.append(_Place(stage + 1, 0, 0))
            elif arg.timed != node.timed:
                bounds.append(_Place(stage, sweep + 1, 0))
            else:
                bounds.append(_Place(stage, sweep, turn + (not _fuses(arg, node))))
        places[node] = max(bounds)
    return places


def _postponed(
    nodes: Sequence[Node], readers: dict[Node, list[Node]], earliest: dict[Node, _Place]
) -> dict[Node, _Place]:
    """Move cheap values up to their first reader, so that they need not pass through memory."""
    last: dict[tuple[int, bool, bool], _Place] = {}
    for node, place in earliest.items():
        key = place.stage, node.by_row, node.timed
        last[key] = max(last.get(key, place), place)
    places = dict(earliest)
    for node in (node for node in reversed(nodes) if node.op in _MOVABLE):
        # What a scan leaves is in its worker's own memory, which the next tile overwrites.
        bounds = [last[earliest[node].stage, True, False]] if node.op == "final" else []
        for reader in readers[node]:
            stage, sweep, turn = places[reader]
            if _crosses_tiles(node, reader):
                bounds.append(last.get((stage - 1, node.by_row, node.timed), earliest[node]))
            else:
                bounds.append(_Place(stage, sweep, turn - (not _fuses(node, reader))))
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
    for node in sorted(nodes, key=places.__getitem__):
        kernel = (places[node], node.extent) if node.op in _IN_LOOPS else node
        parts[None if node.by_row else root(node)][kernel].append(node)
    groups = []
    for part in parts.values():
        kernels = tuple(Kernel(tuple(each), places[each[0]].sweep) for each in part.values())
        first = kernels[0].nodes[0]
        groups.append(Group(None if first.by_row else first.extent, kernels))
    return groups
