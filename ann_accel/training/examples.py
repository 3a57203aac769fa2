"""The rows that a network is run on, and the jobs that take them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ann_accel.backends.interface import Job, SequenceLayout, StepFunction
from ann_accel.core.inputs import Expansion, Statistics, expanded, prepared
from ann_accel.core.steps import Behind
from ann_accel.data.matrices import for_precision
from ann_accel.data.resident import take, to_host
from ann_accel.training.split import Rows

CACHED_BYTES = 1 << 20  # A second pass over so few costs little.
# Up to so many columns for each entry, a dense product with the zeros is the faster.
SPREAD_IN_TRAINING, SPREAD_IN_PREDICTION = 16, 3


class Examples(NamedTuple):
    """Rows with their targets, if any. With `bounds`, a row is a sequence of X's own rows."""

    X: Any
    y: Any = None
    weight: Any = None  # a column, as long as y
    bounds: Any = None  # as in `SequenceLayout`
    stepwise: bool = False  # whether y has a row for each time step
    statistics: Sequence[NDArray[Any]] = ()  # that steps prepare X with
    expansion: Sequence[NDArray[Any]] = ()  # or else expand it with
    check: Callable[[], None] | None = None  # refuses an X that is not finite; None: that is done

    @property
    def n_rows(self) -> int:
        return self.X.shape[0] if self.bounds is None else len(self.bounds) - 1

    @property
    def data(self) -> list[Any]:
        return [array for array in (self.X, self.y, self.weight) if array is not None]

    @property
    def stays_sparse(self) -> bool:
        """Whether compiled code should multiply by X entry by entry. It cannot centre it so."""
        X = self.X
        spread = SPREAD_IN_PREDICTION if self.y is None else SPREAD_IN_TRAINING
        wide = scipy.sparse.issparse(X) and X.shape[1] > spread * (X.nnz / X.shape[0] + 4)
        return wide and not self.statistics

    def checked_by(self, check: Callable[[], None]) -> "Examples":
        """Check X now, unless it is so large that `passes.predict` should, as it reads each row."""
        X = self.X
        is_plain = isinstance(X, np.ndarray) and X.dtype.kind == "f" and self.bounds is None
        if is_plain and X.nbytes > CACHED_BYTES:
            return self._replace(check=cache(check))
        check()
        return self

    def masses(self) -> NDArray[Any] | None:
        """Return how much each row counts in a mean over targets, or None if each counts one."""
        if self.bounds is None or not self.stepwise:
            return None if self.weight is None else self.weight[:, 0]
        if self.weight is None:
            return np.diff(self.bounds)
        return np.add.reduceat(self.weight[:, 0], self.bounds[:-1], dtype=np.float64)

    def target_counts(self) -> NDArray[Any] | None:
        """Return the number of targets that each row has, or None if each has one."""
        return np.diff(self.bounds) if self.bounds is not None and self.stepwise else None

    def total_mass(self, rows: Rows | None = None) -> float:
        masses = self.masses()
        if masses is None:
            return self.n_rows if rows is None else len(rows)
        return float((masses if rows is None else masses[rows]).sum(dtype=np.float64))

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

    def widened(self) -> "Examples":
        """Return the same rows for steps in float64."""
        statistics = [vector.astype(np.float64) for vector in self.statistics]
        return self._replace(X=for_precision(self.X, np.dtype(np.float64)), statistics=statistics)

    def job(
        self, function: StepFunction, state: Sequence[NDArray[Any]], n_scalars: int, max_rows: int
    ) -> Job:
        data = self.data
        sequences = None
        if self.bounds is not None:
            sequences = SequenceLayout(self.bounds, (True, *[self.stepwise] * (len(data) - 1)))
        if self.statistics:
            function = Behind(prepared, Statistics, function)
        if self.expansion:
            function = Behind(expanded, Expansion, function)
        state = [*state, *self.statistics, *self.expansion]
        return Job(function, state, data, n_scalars, max_rows, sequences, self.stays_sparse)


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
