"""What a batch's weighted loss is divided by.

scikit-learn divides by the batch's own total weight. That cancels whatever weight the batch has
more or less of than the others: all of it in a batch of one row, and much of a rare class's.
Dividing by the weight that a batch of its size has on average leaves the whole data's weighted
loss. Where the batches' totals hardly vary the two agree, and there scikit-learn's is kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.datasets.sampler import WeightRuns
from ann_accel.process_group import ProcessGroup

# A batch's own total is kept while its standard deviation is within the first share of its mean,
# and it holds no more than the second share of the variance of the rows' weights.
MOST_DEVIATION, MOST_VARIANCE_SHARE = 0.2, 0.3

ROUNDING = 1e-12  # A smaller variance is only the arithmetic's.
# Earlier calls count as no more than the larger of these, so that weights may drift over a stream.
REMEMBERED_TARGETS, REMEMBERED_CALLS = 20_000, 20

Runs = Callable[[], WeightRuns]  # reads the weights again on each call


class WeightSpread(NamedTuple):
    """The weights of the targets trained on. Variances are in units of the squared mean."""

    targets: float = 0.0
    mean: float = 1.0
    of_rows: float = 0.0
    of_batches: float = 0.0  # the variance of their mean weights

    def merged(self, other: "WeightSpread") -> "WeightSpread":
        """Add the rows of another call, which never share a batch with these."""
        earlier = min(self.targets, max(REMEMBERED_TARGETS, REMEMBERED_CALLS * other.targets))
        targets = earlier + other.targets
        if self[1:] == other[1:]:  # as without weights
            return WeightSpread(targets, *self[1:])
        mean = self.mean + (other.mean - self.mean) * (other.targets / targets)
        if not (self.targets and mean):
            return other._replace(targets=targets)
        of_rows = of_batches = 0.0
        for part, count in ((self, earlier), (other, other.targets)):
            share, ratio = count / targets, part.mean / mean
            of_rows += share * (ratio**2 * part.of_rows + (ratio - 1) ** 2)
            of_batches += share * (ratio**2 * part.of_batches + (ratio - 1) ** 2)
        return WeightSpread(targets, mean, of_rows, of_batches)

    @property
    def expected(self) -> float | None:
        """Return the mean weight if batches are to be divided by it, and None if by their own."""
        limit = min(MOST_DEVIATION**2, MOST_VARIANCE_SHARE * self.of_rows)
        varies = self.of_batches > max(limit, ROUNDING)
        return self.mean if varies else None


def spread_of(
    runs: Runs, own_rows: int, batch_size: int, shuffles: bool, group: ProcessGroup
) -> WeightSpread:
    """Describe the weights of one call's rows, of which this rank has `own_rows`."""
    own = [0.0, 0.0]
    for weights, counts in runs():
        own[0] += float(np.add.reduce(weights, dtype=np.float64))
        own[1] += len(weights) if counts is None else int(counts.sum())
    totals: list[Any] = [
        sum(each) for each in zip(*group.all_gather((*own, own_rows)), strict=True)
    ]
    total, targets, n_rows = totals
    mean, n_batches = total / targets, -(-n_rows // batch_size)
    if n_rows == 1 or not mean:
        return WeightSpread(targets, mean)

    squares = 0.0
    for weights, counts in runs():
        sizes = 1 if counts is None else counts
        squares += float(((weights / np.float64(mean) - sizes) ** 2 / sizes).sum())
    of_rows = sum(group.all_gather(squares)) / targets
    if shuffles or n_batches == 1:  # Random batches have this share of the variance on average.
        return WeightSpread(targets, mean, of_rows, of_rows * (n_batches - 1) / (n_rows - 1))

    sums, sizes = group.all_reduce(_by_batch(runs, own_rows, n_rows, batch_size))
    sums, sizes = sums[sums > 0], sizes[sums > 0]  # The others are skipped, as if they were absent.
    share = float(sizes.sum()) / targets
    targets, mean, of_rows = targets * share, mean / share, max((of_rows + 1) * share - 1, 0.0)
    of_batches = float(((sums / mean - sizes) ** 2 / sizes).sum()) / targets
    return WeightSpread(targets, mean, of_rows, of_batches)


def _by_batch(runs: Runs, own_rows: int, n_rows: int, batch_size: int) -> NDArray[np.float64]:
    """Return the weight and the targets that this rank's rows, in order, give to each batch."""
    firsts = (np.arange(0, n_rows, batch_size).astype(object) * own_rows // n_rows).astype(np.int64)
    totals, done = np.zeros((2, len(firsts))), 0
    for weights, counts in runs():
        batch = firsts.searchsorted(np.arange(done, done + len(weights)), "right") - 1
        np.add.at(totals[0], batch, weights.astype(np.float64))
        np.add.at(totals[1], batch, 1.0 if counts is None else counts.astype(np.float64))
        done += len(weights)
    return totals
