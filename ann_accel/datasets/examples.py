"""Rows of inputs, with their targets and weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ann_accel.core.transforms import Standardize, Transform
from ann_accel.data.matrices import for_precision, is_missing
from ann_accel.data.resident import take, to_host
from ann_accel.data.statistics import incomplete_rows
from ann_accel.data.targets import as_target_array, as_weights
from ann_accel.datasets.split import Rows

# Up to so many columns for each entry, a dense product with the zeros is the faster.
SPREAD_IN_TRAINING, SPREAD_IN_PREDICTION = 16, 3


class Examples(NamedTuple):
    """Rows with their targets, if any. With `bounds`, a row is a sequence of X's own rows."""

    X: Any  # a dense or CSR matrix, on the host or on a GPU
    y: Any = None
    weight: Any = None  # a column, as long as y
    bounds: Any = None  # sequence i has the time steps bounds[i] : bounds[i + 1]
    stepwise: bool = False  # whether y has a row for each time step
    transform: Transform | None = None  # that each step applies to its batch of X
    check: Callable[[], None] | None = None  # refuses an X that is not finite; None: that is done

    @property
    def n_rows(self) -> int:
        return self.X.shape[0] if self.bounds is None else len(self.bounds) - 1

    @property
    def data(self) -> list[Any]:
        return [array for array in (self.X, self.y, self.weight) if array is not None]

    @property
    def stays_sparse(self) -> bool:
        """Whether compiled code should use only the stored entries. Centring would fill X in."""
        X = self.X
        if type(X) is np.ndarray:
            return False
        spread = SPREAD_IN_PREDICTION if self.y is None else SPREAD_IN_TRAINING
        wide = scipy.sparse.issparse(X) and X.shape[1] > spread * (X.nnz / X.shape[0] + 4)
        return wide and not self.transform

    def row_weights(self) -> NDArray[Any] | None:
        """Return how much each row counts in a mean over targets, or None if each counts one."""
        if self.bounds is None or not self.stepwise:
            return None if self.weight is None else self.weight[:, 0]
        if self.weight is None:
            return np.diff(self.bounds)
        return np.add.reduceat(self.weight[:, 0], self.bounds[:-1], dtype=np.float64)

    def target_counts(self) -> NDArray[Any] | None:
        """Return the number of targets that each row has, or None if each has one."""
        return np.diff(self.bounds) if self.bounds is not None and self.stepwise else None

    def total_weight(self, rows: Rows | None = None) -> float:
        weights = self.row_weights()
        if weights is None:
            return self.n_rows if rows is None else len(rows)
        return float((weights if rows is None else weights[rows]).sum(dtype=np.float64))

    def input_rows(self, rows: Rows) -> Rows:
        """Return the rows of X that some rows stand for."""
        if self.bounds is None:
            return rows
        lengths = np.diff(self.bounds)[rows]
        shifts = self.bounds[rows + 1] - lengths.cumsum()
        return np.arange(lengths.sum()) + shifts.repeat(lengths)

    def target_rows(self, rows: Rows) -> Rows:
        return self.input_rows(rows) if self.stepwise else rows

    def subset(self, rows: Rows) -> "Examples":
        """Copy some of the rows."""
        targets = self.target_rows(rows)
        y, weight = (None if array is None else array[targets] for array in (self.y, self.weight))
        bounds = None if self.bounds is None else np.append(0, np.diff(self.bounds)[rows].cumsum())
        X = take(self.X, self.input_rows(rows))
        return self._replace(X=X, y=y, weight=weight, bounds=bounds)

    def in_float64(self) -> "Examples":
        """Return the same rows for steps in float64."""
        own = self.transform
        transform = Standardize(*(vector.astype(np.float64) for vector in own)) if own else None
        return self._replace(X=for_precision(self.X, np.dtype(np.float64)), transform=transform)

    def with_targets(self, y: Any, weight: Any) -> "Examples":
        """Add y, not yet encoded, and the sample weights, as users give them."""
        y = as_target_array(y)
        n = self.X.shape[0] if self.stepwise else self.n_rows
        if not len(y):
            raise ValueError("y is empty.")
        if n != len(y):
            raise ValueError(f"X and y have inconsistent numbers of samples: [{n}, {len(y)}].")
        return Examples(self.X, y, as_weights(weight, n), *self[3:])

    def complete_rows(self, inputs_too: bool) -> Rows:
        """Return the rows that lack no target, and if asked, no input."""

        def by_row(marks: Any, stepwise: bool) -> NDArray[np.bool_]:
            bounds = self.bounds if stepwise else None
            return marks if bounds is None else np.logical_or.reduceat(marks, bounds[:-1])

        lacking = by_row(is_missing(self.y).reshape(len(self.y), -1).any(axis=1), self.stepwise)
        if inputs_too:
            lacking = lacking | by_row(incomplete_rows(self.X), stepwise=True)
        return np.flatnonzero(~lacking)


def joined(parts: Sequence[Examples]) -> Examples:
    """Put the rows of several sets of examples one after another."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(scipy.sparse.issparse(part.X) for part in parts):
        X = scipy.sparse.vstack([scipy.sparse.csr_array(part.X) for part in parts], "csr")
    else:
        X = np.concatenate([to_host(part.X) for part in parts])
    y = None if first.y is None else np.concatenate([part.y for part in parts])
    weight = None if first.weight is None else np.concatenate([part.weight for part in parts])
    bounds = None
    if first.bounds is not None:
        bounds = np.concatenate([[0], *(np.diff(part.bounds) for part in parts)]).cumsum()
    return first._replace(X=X, y=y, weight=weight, bounds=bounds)
