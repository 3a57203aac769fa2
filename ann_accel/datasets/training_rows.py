"""Statistics of the rows that a call trains on, over all its chunks and all its ranks."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.data import statistics
from ann_accel.data.resident import take, to_host
from ann_accel.data.statistics import ColumnStats
from ann_accel.datasets.dataset import Dataset
from ann_accel.datasets.examples import Examples, joined
from ann_accel.datasets.sampler import Sampler
from ann_accel.datasets.split import Rows
from ann_accel.process_group import SINGLE_PROCESS, ProcessGroup

FEW_ROWS = 256  # in a call, for which revising the statistics would be a good part of the work

_Weighted = tuple[ColumnStats, float]


class TrainingRows(NamedTuple):
    dataset: Dataset
    sampler: Sampler | None = None  # None: all of the dataset's rows
    group: ProcessGroup = SINGLE_PROCESS
    n_rows: int = 0  # over all ranks; zero if they are only evaluated, and not trained on

    def _weighted(self, of_inputs: bool) -> Iterator[tuple[Any, Rows, NDArray[np.float64]]]:
        """Yield this rank's X or y in chunks, with the rows that count and their weights."""
        whole = [(self.dataset.examples, None)]
        for examples, given in self.sampler.training_chunks() if self.sampler else whole:
            rows = np.arange(examples.n_rows) if given is None else np.sort(given)
            own = examples.input_rows(rows) if of_inputs else examples.target_rows(rows)
            totals = examples.row_weights()
            if totals is None or examples.weight is None:
                weight = np.broadcast_to(1.0, len(own))
            elif of_inputs and examples.bounds is not None:  # All steps feed the weighted targets.
                lengths = np.diff(examples.bounds)[rows]
                weight = (totals[rows] / (lengths if examples.stepwise else 1.0)).repeat(lengths)
            else:
                weight = examples.weight[own, 0].astype(np.float64)
            if not weight.all():
                own, weight = own[weight > 0], weight[weight > 0]
            if len(own):
                yield examples.X if of_inputs else examples.y, own, weight

    def few_rows(self, of_inputs: bool) -> tuple[NDArray[Any], NDArray[Any] | None] | None:
        """Return X or y and a column of weights, if the call is small, dense and on this host."""
        if self.n_rows > FEW_ROWS or self.dataset.median_share is not None:
            return None
        examples = self.dataset.examples
        values = examples.X if of_inputs else examples.y
        is_plain = isinstance(values, np.ndarray) and len(values) == self.n_rows
        return (values, examples.weight) if is_plain else None

    def column_stats(self, of_inputs: bool) -> _Weighted:
        """Return the statistics of each column of X or y, and the rows' total weight."""
        own = (
            (statistics.column_stats(*each), each[2].sum()) for each in self._weighted(of_inputs)
        )
        merged = reduce(_merged, self.group.all_gather(reduce(_merged, own, None)))
        if not merged:
            raise ValueError("sample_weight is zero for every row that is left to train on.")
        return merged

    def medians(self) -> NDArray[np.float64]:
        share = self.dataset.median_share
        if share is None:
            return statistics.medians(*next(self._weighted(of_inputs=True)))
        random = np.random.default_rng(0)
        samples = []
        for X, rows, weight in self._weighted(of_inputs=True):
            picked = random.random(len(rows)) < share
            picked[0] = True
            scaled = weight[picked] / min(share, 1.0)
            samples.append(Examples(to_host(take(X, rows[picked])), None, scaled))
        sample = joined([part for parts in self.group.all_gather(samples) for part in parts])
        return statistics.medians(sample.X, np.arange(sample.n_rows), sample.weight)

    def class_totals(self, n_classes: int) -> NDArray[np.float64]:
        totals = np.zeros(n_classes)
        for y, rows, weight in self._weighted(of_inputs=False):
            totals += np.bincount(y[rows, 0], weight, n_classes)
        return self.group.all_reduce(totals)


def _merged(a: _Weighted | None, b: _Weighted | None) -> _Weighted | None:
    return (a[0].merged(b[0]), a[1] + b[1]) if a and b else a or b
