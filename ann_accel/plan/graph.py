"""A traced function, as a graph of operations on matrices."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

ROWS: Final = -1  # the height of a value with one row for each row of the batch, known at run time
STEPS: Final = -2  # likewise, with a row for each time step of a batch of sequences

Shape = tuple[int, int]  # A vector is one row, and a number is 1 x 1.

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
LOGICAL = frozenset({"logical_and", "logical_or", "logical_xor", "logical_not"})
UNARY = frozenset({"negative", "positive", "abs", "rint", "logical_not"})
UNARY |= {"sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"}
ELEMENTWISE = COMPARISONS | LOGICAL | UNARY
ELEMENTWISE |= {"add", "subtract", "multiply", "divide", "pow", "maximum", "minimum", "where"}
# Arithmetic on uint32. It starts from counters and scalars alone, so it never needs memory.
BITS = frozenset({"bits_add", "bits_multiply", "bits_xor", "bits_shift", "to_bits"})
COUNTERS = frozenset({"bits_constant", "column_number", "row_number"})
MASKS = COMPARISONS | LOGICAL | {"bits_at_least"}
OPERATIONS = ELEMENTWISE | BITS | MASKS
ROW_REDUCTIONS = frozenset({"row_sum", "row_max"})
STORES = frozenset({"store_state", "store_output"})
COPIES = STORES | {"copy", "start", "carry", "store_carry", "final"}
PRODUCTS = frozenset({"product", "shard_products"})
TOTALS = frozenset({"total", "shard_total"})
_REDUCTIONS = ROW_REDUCTIONS | {"tile_sums", "shard_products"}


class UnsupportedError(NotImplementedError):
    """The function cannot be compiled. Arguments: what it does, and perhaps in which call."""

    def __str__(self) -> str:
        what = " in ".join(self.args)
        return f"{what} cannot be compiled. Use jit=False, or add it to ann_accel.plan."


class Scan(NamedTuple):
    number: int  # in the order of tracing
    reverse: bool


@dataclass(frozen=True, eq=False)
class Node:
    """One value. Apart from MASKS, BITS and COUNTERS, values have the job's floating dtype.

    op                   detail    value
    -------------------  --------  --------------------------------------------------------
    state, data, scalar  index     an input
    sparse               index     data that only products read, as their left operand
    constant             number    or `bits_constant`, in uint32
    height               which     the step's number of ROWS or STEPS
    iota                           each column's number; `column_number` in uint32
    row_number                     each row's number, in uint32
    OPERATIONS                     as in NumPy, with the arguments broadcast to the node's shape
    copy                           a free value, for a reader that needs it in memory
    window               i, j      argument[i:, j:], cut or padded to another shape. What lies
                                   outside the argument, as when j is negative, is arbitrary
    ROW_REDUCTIONS                 one number for each row of the argument
    product              form      "ab": a @ b, "abT": a @ b.T, "aTb": a.T @ b, "1b": ones @ b
    shard_products       form      a product over the batch's rows, for each shard of them
    shard_total                    the sum of those products
    tile_sums                      the argument's partial sums, one for each tile
    total                          the sum of those partial sums
    store_state          index     overwrites a state array with the argument
    store_output                   hands the argument back to the caller
    start                scan, i   a scan's carry, a row for each sequence, set to the argument
    carry                scan, i   that carry at the beginning of a time step
    store_carry                    overwrites it with the first argument; the second is the `carry`
    final                          the carry after each sequence's last time step
    """

    op: str
    args: tuple["Node", ...]
    shape: Shape
    detail: Any = None
    free: bool = False  # depends on no array, so each kernel that needs it computes it inline

    @property
    def by_row(self) -> bool:
        """Whether the value is computed a tile of the batch's rows at a time."""
        return self.extent[0] in (ROWS, STEPS)

    @property
    def timed(self) -> bool:
        """Whether the value is computed a time step at a time."""
        return self.extent[0] == STEPS

    @property
    def is_sparse_product(self) -> bool:
        return self.op == "product" and self.args[0].op == "sparse"

    @property
    def start(self) -> "Node":
        """The value that a `store_carry` overwrites."""
        return self.args[1].args[0]

    @property
    def extent(self) -> Shape:
        """The shape that a loop covers to compute this value."""
        return self.args[0].shape if self.op in _REDUCTIONS else self.shape


def describe(nodes: Iterable[Node]) -> list[object]:
    """List the operations and constants that some values need, in the same way in any process.

    A function is identified by this record of what it computes, and never by its name.
    """
    numbers: dict[Node, int] = {}
    records: list[object] = []

    def number(node: Node) -> int:
        if node not in numbers:
            records.append([*(vars(node) | {"args": [*map(number, node.args)]}).values()])
            numbers[node] = len(numbers)
        return numbers[node]

    return [[*map(number, nodes)], records]
