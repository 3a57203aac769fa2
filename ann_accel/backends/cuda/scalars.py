"""The table of the kernels' arguments for each step: which rows it takes, and its scalars.

Whatever depends on a step's scalars alone is computed here, on the host and in float64 as Python
would. Kernels receive the results in their own precision, so float32 code has no double in it.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.plan.graph import ELEMENTWISE, STEPS, Node
from ann_accel.plan.schedule import Plan

# The first of the step's entries in the row order, and in the output. For sequences, also the first
# of its offsets and the number of its time steps.
_ROW_FIELDS = {"start": "i8", "position": "i8", "mark": "i8", "count": "i4", "total": "i4"}
_C_TYPES = {"i8": "long long", "i4": "int", "u4": "unsigned", "f4": "float", "f8": "double"}


def _evaluate(
    node: Node, scalars: NDArray[np.float64], table: NDArray[Any], known: dict[Node, Any]
) -> Any:
    if node.op == "height":
        return table["total" if node.detail == STEPS else "count"].astype(np.float64)
    if not node.args:
        return scalars[:, node.detail] if node.op == "scalar" else node.detail
    if node not in known:
        args = [_evaluate(arg, scalars, table, known) for arg in node.args]
        known[node] = args[0] if node.op == "to_bits" else getattr(np, node.op)(*args)
    return known[node]


class StepTable:
    """A record for each step. `fields` names the one that holds each number that kernels read."""

    def __init__(self, plan: Plan, dtype: np.dtype[Any]) -> None:
        @cache
        def is_host_value(node: Node) -> bool:
            """Whether a value depends only on constants, the step's scalars and its row count."""
            is_leaf = node.op in ("scalar", "height", "constant")
            is_computed = node.op in ELEMENTWISE or node.op == "to_bits"
            return is_leaf or (is_computed and all(map(is_host_value, node.args)))

        self.fields: dict[Node, str] = {}
        pending = [arg for node in plan.nodes for arg in node.args if arg.free]
        for node in pending:  # It grows while it is read.
            if not is_host_value(node):
                pending += [arg for arg in node.args if arg not in pending]
            elif node.op != "constant":
                self.fields.setdefault(node, f"number_{len(self.fields)}")
        real = f"f{dtype.itemsize}"
        numbers = {name: "u4" if n.op == "to_bits" else real for n, name in self.fields.items()}
        self._kinds = _ROW_FIELDS | numbers
        self._record = np.dtype([*self._kinds.items()], align=True)

    @property
    def declaration(self) -> str:
        members = " ".join(f"{_C_TYPES[kind]} {name};" for name, kind in self._kinds.items())
        return f"struct Step {{ {members} }};"

    @np.errstate(all="ignore")
    def filled(self, scalars: NDArray[np.float64], **rows: Any) -> NDArray[Any]:
        """Return the records, given each step's scalars and the fields that describe its rows."""
        table = np.zeros(len(scalars), self._record)
        for name, column in rows.items():
            table[name] = column
        known: dict[Node, Any] = {}
        for node, name in self.fields.items():
            table[name] = _evaluate(node, scalars, table, known)
        return table
