"""Plans for functions that take one row at a time, and update several units independently.

Here ROWS counts the units. A wide value has a column for each entry of the data's row, and a narrow
value has one column. Wide intermediate values are not stored: each loop over the entries
recomputes those that it needs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from ann_accel.plan.graph import ELEMENTWISE, ROWS, Node, UnsupportedError
from ann_accel.plan.schedule import in_order
from ann_accel.plan.trace import TracingNamespace

WIDE = 2  # stands for the number of entries


class Shapes(NamedTuple):
    """How many of each input there are. The first data array is wide, and the others are not."""

    wide: int
    narrow: int
    data: int
    scalars: int


class Emitter(Protocol):
    """What a backend has to emit. `entry` is None outside a loop over the entries."""

    def entries(self) -> AbstractContextManager[Any]: ...
    def load(self, node: Node, entry: Any) -> Any: ...
    def apply(self, node: Node, args: Sequence[Any]) -> Any: ...
    def store(self, node: Node, entry: Any, value: Any) -> None: ...
    def new_sum(self) -> Any: ...
    def add(self, total: Any, term: Any) -> None: ...
    def finish(self, total: Any) -> Any: ...


def trace(function: Callable[..., Any], shapes: Shapes) -> list[Node]:
    """Trace `function(xp, wide, narrow, data, scalars)`, and return its stores."""
    xp = TracingNamespace(np.dtype(np.float64), sharded=False)
    state = xp.inputs("state", [(ROWS, WIDE)] * shapes.wide + [(ROWS, 1)] * shapes.narrow)
    data = xp.inputs("data", [(1, WIDE)] + [(1, 1)] * (shapes.data - 1))
    scalars = xp.inputs("scalar", [()] * shapes.scalars)
    wide, narrow = function(xp, state[: shapes.wide], state[shapes.wide :], data, scalars)
    return xp.updates([x.node for x in state], [*wide, *narrow])


def _passes(stores: Sequence[Node]) -> Iterator[list[Node]]:
    """Yield the sums of each loop over the entries. The last loop also does the wide stores."""
    nodes = in_order(stores)
    depth: dict[Node, int] = {}
    for node in nodes:
        after = [depth.get(arg, 0) + (arg.op == "row_sum") for arg in node.args]
        depth[node] = max(after, default=0)
    sums = [node for node in nodes if node.op == "row_sum"]
    wide = [node for node in stores if node.shape[1] == WIDE]
    last = max(depth[node] for node in sums + wide)
    for level in range(last + 1):
        own = [node for node in sums if depth[node] == level]
        yield own + wide if level == last else own


def emit_unit(stores: Sequence[Node], emitter: Emitter) -> None:
    """Emit the update of one unit from one row."""
    narrow: dict[Node, Any] = {}

    def value(node: Node, entry: Any, known: dict[Node, Any]) -> Any:
        if node not in known:
            if node.op not in ELEMENTWISE | {"state", "data", "scalar", "constant"}:
                raise UnsupportedError(f"{node.op}, on one row at a time,")
            args = [value(arg, entry, known) for arg in node.args]
            known[node] = emitter.apply(node, args) if args else emitter.load(node, entry)
        return known[node]

    def hoist(node: Node) -> None:
        for arg in node.args:
            if arg.shape[1] == WIDE:
                hoist(arg)
            else:
                value(arg, None, narrow)

    def store(nodes: Sequence[Node], entry: Any, known: dict[Node, Any]) -> None:
        results = [value(node.args[0], entry, known) for node in nodes]
        for node, result in zip(nodes, results, strict=True):
            emitter.store(node, entry, result)

    for nodes in _passes(stores):
        for node in nodes:
            hoist(node)
        sums = {node: emitter.new_sum() for node in nodes if node.op == "row_sum"}
        with emitter.entries() as entry:
            known = dict(narrow)
            for node, total in sums.items():
                emitter.add(total, value(node.args[0], entry, known))
            store([node for node in nodes if node not in sums], entry, known)
        narrow |= {node: emitter.finish(total) for node, total in sums.items()}
    store([node for node in stores if node.shape[1] != WIDE], None, narrow)
