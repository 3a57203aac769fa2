"""The record of a function: a graph of operations on matrices."""

from dataclasses import dataclass
from typing import Any, Final

ROWS: Final = -1  # the height of a value with one row for each row of the batch, known at run time

Shape = tuple[int, int]  # A vector is one row, and a number is 1 x 1.

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
ELEMENTWISE = COMPARISONS | {
    *("add", "subtract", "multiply", "divide", "negative", "maximum", "minimum", "abs"),
    *("sqrt", "exp", "expm1", "log", "log1p", "tanh", "where"),
}
ROW_REDUCTIONS = frozenset({"row_sum", "row_max"})
STORES = frozenset({"store_state", "store_output"})
PRODUCTS = frozenset({"product", "shard_products"})
TOTALS = frozenset({"total", "shard_total"})
_REDUCTIONS = ROW_REDUCTIONS | {"tile_sums", "shard_products"}


class UnsupportedError(NotImplementedError):
    """The function uses something that plans do not cover."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} cannot be compiled. Use jit=False, or add it to ann_accel.plan.")


@dataclass(frozen=True, eq=False)
class Node:
    """One value. Comparisons give masks; all other values have the job's floating dtype.

    op                   detail    value
    -------------------  --------  --------------------------------------------------------
    state, data, scalar  index     an input
    constant             number
    iota                           each column's number
    ELEMENTWISE                    as in the array API, with broadcasting
    ROW_REDUCTIONS                 one number for each row of the argument
    product              form      "ab": a @ b, "abT": a @ b.T, "aTb": a.T @ b, "1b": ones @ b
    shard_products       form      a product over the batch's rows, for each shard of them
    shard_total                    the sum of those products
    tile_sums                      the argument's sum in pieces, one for each fixed tile
    total                          the sum of those pieces
    store_state          index     overwrites a state array with the argument
    store_output                   hands the argument back to the caller
    """

    op: str
    args: tuple["Node", ...]
    shape: Shape
    detail: Any = None
    free: bool = False  # reads no array, so any kernel can compute it for itself

    @property
    def by_row(self) -> bool:
        """Whether the value is computed a tile of the batch's rows at a time."""
        return self.extent[0] == ROWS

    @property
    def extent(self) -> Shape:
        """The shape that a loop covers to compute this value."""
        return self.args[0].shape if self.op in _REDUCTIONS else self.shape
