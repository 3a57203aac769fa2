"""The statistics of a model's inputs or targets, from one call to the next.

The weights depend on them, so a column keeps those of the first call if that was a fair sample.
Otherwise it follows the rows seen so far.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.statistics import ColumnStats

FAIR_ROWS = 50  # with a value, in the first call of a stream
UNFAIR_SPREAD = 4.0  # A stream's first call was no fair sample if scaled values get this large.
ROUNDING = 1e-9  # of a column's scale; training on the same rows again changes nothing
# A call that has at most this share of the weight, yet would multiply a column's variance by so
# much, is taken to hold an outlier there. It counts only if the call before it was like that too.
OUTLIER_SHARE, OUTLIER_GROWTH = 0.1, 4.0
# Revising takes half as long as training on a few rows. So small calls within so many standard
# deviations are only added to sums, until they make up this share of all the weight.
USUAL_DEVIATIONS, PENDING_SHARE = 5.0, 0.25


class RunningStats(NamedTuple):
    """The statistics of all the rows so far. Model files store the fields in this order."""

    weight: Any  # These three are the `ColumnStats` of the values that were present.
    mean: Any
    squares: Any
    total: float  # the weight of those rows
    is_stream: bool  # whether the first call was to `partial_fit`
    follows: Any  # for each column, whether its statistics follow the rows
    usual: Any  # the largest squared distance from `mean` that a pending value may have
    was_far: Any = False  # for each column, whether the last call seemed to hold an outlier
    # Of the rows since the last revision: their weight, and the weighted sums of their distances
    # from `mean` and of the squares of those.
    pending: tuple[float, Any, Any] = (0.0, 0.0, 0.0)

    @classmethod
    def first(cls, stats: ColumnStats, total: float, rows: int, is_stream: bool) -> "RunningStats":
        is_short = is_stream & (stats.weight / total * rows < FAIR_ROWS)
        return cls(*stats, total, is_stream, is_short | ~stats.varies(), _usual(stats))

    @property
    def stats(self) -> ColumnStats:
        return ColumnStats(self.weight, self.mean, self.squares)

    def stored(self) -> tuple[Any, ...] | None:
        """Return what later calls need, or None if nothing can change any more."""
        return tuple(self) if self.is_stream or self.follows.any() else None

    def deferring(self, rows: NDArray[Any], weights: NDArray[Any] | None) -> "RunningStats | None":
        """Add complete and usual rows to the pending ones. Return None if it is time to revise."""
        total, sums, squares = self.pending
        total += len(rows) if weights is None else float(weights.sum())
        if total > PENDING_SHARE * self.total:
            return None
        distance = (rows[0] if len(rows) == 1 else rows) - self.mean
        square = distance * distance
        if np.count_nonzero(square <= self.usual) < square.size:
            return None
        if weights is not None:
            distance, square = weights * distance, weights * square
        if distance.ndim == 2:
            distance, square = np.add.reduce(distance), np.add.reduce(square)
        return self._replace(was_far=False, pending=(total, sums + distance, squares + square))

    def added(self, stats: ColumnStats, total: float) -> tuple["RunningStats", bool]:
        """Merge in a call's rows. Also tell whether a variance has jumped in two calls running."""
        earlier, (weight, sums, squares) = self.stats, self.pending
        if weight:
            shift = sums / weight
            spread = np.maximum(squares - sums * shift, 0.0)
            earlier = earlier.merged(
                ColumnStats(np.full_like(shift, weight), self.mean + shift, spread)
            )
        merged = earlier.merged(stats)
        is_small = stats.weight <= OUTLIER_SHARE * earlier.weight
        is_far = is_small & earlier.varies() & (merged.squares > OUTLIER_GROWTH * earlier.squares)
        merged = ColumnStats(*np.where(is_far & np.logical_not(self.was_far), earlier, merged))
        total += self.total + weight
        running = RunningStats(*merged, total, self.is_stream, self.follows, _usual(merged), is_far)
        return running, bool((is_far & self.was_far).any())

    def revised(
        self, old: tuple[Any, Any], new: tuple[Any, Any]
    ) -> tuple["RunningStats", Any, Any]:
        """Choose each column's centre and scale, from those in use and those of all the rows."""
        shift, stretch = (new[0] - old[0]) / old[1], new[1] / old[1]
        follows = self.follows | (self.is_stream & (np.hypot(shift, stretch) > UNFAIR_SPREAD))
        moves = follows & ~(np.hypot(shift, stretch - 1) < ROUNDING)
        center, scale = np.where(moves, new, old)
        return self._replace(follows=follows), center, scale


def _usual(stats: ColumnStats) -> Any:
    """No value is usual in a column that has had none."""
    return np.where(stats.weight > 0, USUAL_DEVIATIONS**2 * stats.squares / stats.weight, -1)
