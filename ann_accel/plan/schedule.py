"""Fuses a graph into kernels, and orders them in stages with a barrier between each two.

Work is cut into tiles. A value with a row axis tiles by row, and any other value by its own
rows and columns. Within a stage a worker reads only what it wrote itself, for the same tile.

With sequences, a stage has phases. An odd phase is a loop over the time steps, and holds one scan.
An even phase runs once, on values that have a row for each sequence.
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
    phase: int

    @property
    def is_loop(self) -> bool:
        return self.nodes[0].op in _IN_LOOPS


def phases(kernels: Sequence[Kernel]) -> list[tuple[int, list[Kernel]]]:
    """Group kernels by phase, each with its direction in time: 1, -1, or 0 if it runs once."""
    result = []
    for number, run in groupby(kernels, lambda kernel: kernel.phase):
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
    shared: frozenset[Node]  # those that a later stage reads, or a later loop over the time steps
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
        return any(kernel.phase for kernel in self.kernels)

    def read_later(self, ignoring: Sequence[Node]) -> frozenset[Node]:
        """Return the `shared` values, less those that only these nodes read. Not for scans."""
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


class _Position(NamedTuple):
    stage: int
    phase: int
    turn: int  # the order of the kernels within a phase


def schedule(state: Sequence[Node], stores: Sequence[Node]) -> Plan:
    """Return the plan for what `trace` returned."""
    nodes = in_order(stores)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            readers[arg].append(node)
    positions = _earliest(nodes, 0)
    if row_stage := _first_row_stage(positions):
        positions = _earliest(nodes, row_stage)
    if any(node.timed and position.stage > row_stage for node, position in positions.items()):
        raise UnsupportedError("A time step that reads a sum over the batch")
    positions = _postponed(nodes, readers, positions)
    stages = [
        _groups([node for node in nodes if positions[node].stage == stage], positions)
        for stage in range(1 + max(position.stage for position in positions.values()))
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
            earlier = positions[reader].stage < positions[store].stage
            if not earlier and kernel_of[reader] is not kernel_of[store]:
                raise UnsupportedError("Overwriting state that another kernel still reads")
    stored = [n for n in nodes if any(kernel_of[r] is not kernel_of[n] for r in readers[n])]
    shared = [n for n in stored if any(positions[r].stage > positions[n].stage for r in readers[n])]
    lasting = [
        node
        for node in stored
        if node.timed
        and any(r.timed and positions[r].phase > positions[node].phase for r in readers[node])
    ]
    last_stage = [node for node in nodes if positions[node].stage == len(stages) - 1]
    overlap = not lasting and not any(
        node.op == "store_state"
        or any(arg in shared and not positions[arg].stage for arg in node.args)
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
    """Return whether a tile of `node` reads other tiles of `arg`, and so needs a barrier."""
    if node.op == "total":
        return True
    return not node.by_row if arg.by_row else arg.shape != node.extent


def _fuses(arg: Node, node: Node) -> bool:
    """Return whether one loop can compute both, with `arg` in a register."""
    return arg.op in _IN_REGISTERS and node.op in _IN_LOOPS and arg.shape == node.extent


def _first_row_stage(positions: dict[Node, _Position]) -> int:
    """Return the stage at which the rows can start: after the state's slices and the like."""
    from_batch: set[Node] = set()
    for node in positions:
        if node.by_row or not from_batch.isdisjoint(node.args):
            from_batch.add(node)
    read = {arg for node in from_batch if node.by_row for arg in _computed(node.args)}
    return max((positions[arg].stage + 1 for arg in read - from_batch), default=0)


def _earliest(nodes: Sequence[Node], row_stage: int) -> dict[Node, _Position]:
    """Place each value as early as possible, but none of the rows' before `row_stage`."""
    positions: dict[Node, _Position] = {}
    for node in nodes:
        scan = node.detail[0].number if node.op == "carry" else 0
        bounds = [_Position(row_stage * node.by_row, 2 * scan + node.timed, 0)]
        for arg in _computed(node.args):
            stage, phase, turn = positions[arg]
            if _crosses_tiles(arg, node):
                bounds.append(_Position(stage + 1, 0, 0))
            elif arg.timed != node.timed:
                bounds.append(_Position(stage, phase + 1, 0))
            else:
                bounds.append(_Position(stage, phase, turn + (not _fuses(arg, node))))
        positions[node] = max(bounds)
    return positions


def _postponed(
    nodes: Sequence[Node], readers: dict[Node, list[Node]], earliest: dict[Node, _Position]
) -> dict[Node, _Position]:
    """Delay cheap values until their first reader, so that they need not pass through memory."""
    last: dict[tuple[int, bool, bool], _Position] = {}
    for node, position in earliest.items():
        key = position.stage, node.by_row, node.timed
        last[key] = max(last.get(key, position), position)
    positions = dict(earliest)
    for node in (node for node in reversed(nodes) if node.op in _MOVABLE):
        # A scan's carry is in its worker's private memory, so read it within the same stage.
        bounds = [last[earliest[node].stage, True, False]] if node.op == "final" else []
        for reader in readers[node]:
            stage, phase, turn = positions[reader]
            if _crosses_tiles(node, reader):
                bounds.append(last.get((stage - 1, node.by_row, node.timed), earliest[node]))
            else:
                bounds.append(_Position(stage, phase, turn - (not _fuses(node, reader))))
        positions[node] = min(bounds)
    return positions


def _groups(nodes: Sequence[Node], positions: dict[Node, _Position]) -> list[Group]:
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
    for node in sorted(nodes, key=positions.__getitem__):
        kernel = (positions[node], node.extent) if node.op in _IN_LOOPS else node
        parts[None if node.by_row else root(node)][kernel].append(node)
    groups = []
    for part in parts.values():
        kernels = tuple(Kernel(tuple(each), positions[each[0]].phase) for each in part.values())
        first = kernels[0].nodes[0]
        groups.append(Group(None if first.by_row else first.extent, kernels))
    return groups
