"""`missing` and `standardize`: statistics from the training rows, and their use on any rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ann_accel.core.inputs import Statistics
from ann_accel.data import statistics
from ann_accel.data.matrices import for_precision, is_missing
from ann_accel.data.resident import take, to_host
from ann_accel.estimators.scaling import Running
from ann_accel.training.examples import Examples, joined
from ann_accel.training.ranks import Ranks
from ann_accel.training.split import Rows

FITTED = (
    *("fill_values_", "input_mean_", "input_scale_"),
    *("target_mean_", "target_scale_", "n_dropped_"),
    *("_running_inputs", "_running_targets"),
)
REMEDY = (
    'Fill it in, or fit with missing="mean" or "median" to have that done, or with '
    'missing="drop" to leave incomplete rows out of training.'
)
LATE_REMEDY = 'Fill it in. Only a model whose first fit had missing="mean", "median" or "drop" can.'
TARGET_REMEDY = 'missing="drop" leaves such rows out.'
# float32 loses a column's detail once its mean is this many times its spread.
LARGE_OFFSET = 1e3
FEW_ROWS = 256  # in a call, for which revising the statistics would be a good part of the work


class Training(NamedTuple):
    """The rows that statistics come from."""

    parts: Callable[[], Iterable[tuple[Examples, Rows | None]]]  # None: all of a part's rows
    ranks: Ranks
    sampling: float | None  # the share that medians are taken from; None if all are in one place
    n_rows: int  # over all ranks; zero if they are only looked at, and not trained on
    report_leap: Callable[[], None]  # hears that the last call's scale was far too small

    def weighted(self, of_inputs: bool) -> Iterator[tuple[Any, Rows, Any]]:
        """Yield this rank's X or y in parts, with the rows that count and their weights."""
        for examples, given in self.parts():
            rows = np.arange(examples.n_rows) if given is None else np.sort(given)
            own = examples.input_rows(rows) if of_inputs else examples.target_rows(rows)
            masses = examples.masses()
            if masses is None or examples.weight is None:
                weight = np.broadcast_to(1.0, len(own))
            elif of_inputs and examples.bounds is not None:  # All steps feed the weighted targets.
                lengths = np.diff(examples.bounds)[rows]
                weight = (masses[rows] / (lengths if examples.stepwise else 1.0)).repeat(lengths)
            else:
                weight = examples.weight[own, 0].astype(np.float64)
            if not weight.all():
                own, weight = own[weight > 0], weight[weight > 0]
            if len(own):
                yield examples.X if of_inputs else examples.y, own, weight

    def few_rows(self, of_inputs: bool) -> tuple[Any, Any] | None:
        """Return X or y and a column of weights, if the call is small, dense and on this host."""
        if self.n_rows > FEW_ROWS or self.sampling is not None:
            return None
        examples, _ = next(iter(self.parts()))
        values = examples.X if of_inputs else examples.y
        is_plain = isinstance(values, np.ndarray) and len(values) == self.n_rows
        return (values, examples.weight) if is_plain else None

    def moments(self, of_inputs: bool) -> tuple[statistics.ColumnStats, float]:
        """Return the moments over all ranks, and the rows' total weight."""
        own = ((statistics.column_stats(*part), part[2].sum()) for part in self.weighted(of_inputs))
        merged = reduce(_merged, self.ranks.gather(reduce(_merged, own, None)))
        if not merged:
            raise ValueError("sample_weight is zero for every row that is left to train on.")
        return merged

    def medians(self) -> Any:
        if self.sampling is None:
            return statistics.medians(*next(self.weighted(of_inputs=True)))
        random = np.random.default_rng(0)
        share = min(self.sampling, 1.0)
        samples = []
        for X, rows, weight in self.weighted(of_inputs=True):
            picked = random.random(len(rows)) < self.sampling
            picked[0] = True
            samples.append(Examples(to_host(take(X, rows[picked])), None, weight[picked] / share))
        sample = joined([part for parts in self.ranks.gather(samples) for part in parts])
        return statistics.medians(sample.X, np.arange(sample.n_rows), sample.weight)

    def class_totals(self, n_classes: int) -> Any:
        totals = np.zeros(n_classes)
        for y, rows, weight in self.weighted(of_inputs=False):
            totals += np.bincount(y[rows, 0], weight, n_classes)
        return self.ranks.add(totals)


def _merged(a: Any, b: Any) -> Any:
    return (a[0].merged(b[0]), a[1] + b[1]) if a and b else a or b


def complete(examples: Examples, inputs_too: bool) -> Rows:
    """Return the rows that lack no target, and if asked, no input."""

    def by_row(marks: Any, stepwise: bool) -> Any:
        bounds = examples.bounds if stepwise else None
        return marks if bounds is None else np.logical_or.reduceat(marks, bounds[:-1])

    targets = is_missing(examples.y).reshape(len(examples.y), -1).any(axis=1)
    lacking = by_row(targets, examples.stepwise)
    if inputs_too:
        lacking = lacking | by_row(statistics.incomplete_rows(examples.X), stepwise=True)
    return np.flatnonzero(~lacking)


def _scale(moments: statistics.ColumnStats, name: str) -> Any:
    scale = moments.scale()
    if not np.isfinite(scale).all():
        raise ValueError(f"Column {np.isfinite(scale).argmin()} of {name} is too large to square.")
    return scale


def _seen(
    model: Any, training: Training, of_inputs: bool, fresh: bool, partial: bool
) -> Running | None:
    """Add a call's rows to those seen before. Return None if the statistics stay as they are."""
    if fresh:
        return Running.first(*training.moments(of_inputs), training.n_rows, partial)
    name = "_running_inputs" if of_inputs else "_running_targets"
    if not (training.n_rows and (stored := getattr(model, name, None))):
        return None
    earlier, rows = Running._make(stored), training.few_rows(of_inputs)
    if rows and (later := earlier.deferring(*rows)):
        setattr(model, name, tuple(later))
        return None
    later, has_leapt = earlier.added(*training.moments(of_inputs))
    if has_leapt and later.is_stream:
        training.report_leap()
    return later


def _fill_values(model: Any, training: Training, seen: Running, fresh: bool) -> Any:
    """A median cannot be continued, so that of several calls is the weighted mean of theirs."""
    fill = seen.mean if model.missing == "mean" else training.medians()
    if fresh:
        return np.where(np.isnan(fill), seen.mean, fill)
    old = model.fill_values_
    if model.missing != "mean":
        fill = old + (fill - old) * (1 - Running(*model._running_inputs).weight / seen.weight)
    return np.where(seen.follows & ~np.isnan(fill), fill, old)


@np.errstate(over="ignore", invalid="ignore")
def learn_inputs(model: Any, training: Training, fresh: bool, partial: bool) -> list[int]:
    """Set a model's statistics of X. Return the columns that its first call had no value for."""
    if fresh and model.missing == "error" and not model.standardize:
        return []
    seen = _seen(model, training, True, fresh, partial)
    if not seen:
        return []
    moments, empty = seen.moments, np.equal(seen.weight, 0)
    if fills(model) or (fresh and model.missing != "error"):
        model.fill_values_ = _fill_values(model, training, seen, fresh)
        moments = moments.filled(model.fill_values_, seen.total)
    center = moments.mean if model.standardize else np.zeros(len(empty))
    scale = np.where(empty, np.inf, _scale(moments, "X") if model.standardize else 1.0)
    if not fresh:
        seen, center, scale = seen.revised((model.input_mean_, model.input_scale_), (center, scale))
    model.input_mean_, model.input_scale_, model._running_inputs = center, scale, seen.stored()
    return np.flatnonzero(empty).tolist() if fresh else []


@np.errstate(over="ignore", invalid="ignore")
def learn_targets(
    model: Any, training: Training, positive: bool, fresh: bool, partial: bool
) -> None:
    """Targets that have to stay `positive` are only divided by their mean."""
    seen = _seen(model, training, False, fresh, partial)
    if not seen:
        return
    center, scale = seen.mean, _scale(seen.moments, "y")
    if positive:
        center, scale = np.zeros_like(center), np.where(center > 0, center, 1.0)
    if not fresh:
        old = model.target_mean_, model.target_scale_
        seen, center, scale = seen.revised(old, (center, scale))
    model.target_mean_, model.target_scale_, model._running_targets = center, scale, seen.stored()


def fills(model: Any) -> bool:
    return model.missing != "error" and getattr(model, "fill_values_", None) is not None


def with_statistics(model: Any, examples: Examples, dtype: np.dtype[Any]) -> Examples:
    """Return the examples as steps of this dtype take them."""
    X = examples.X
    center = getattr(model, "input_mean_", None)
    if center is None:
        converted = for_precision(X, dtype)
        return examples if converted is X else examples._replace(X=converted)
    fill = model.fill_values_ if fills(model) else center
    factor = 1 / model.input_scale_
    if scipy.sparse.issparse(X):
        if np.isnan(X.data).any():
            X = X.copy()
            X.sum_duplicates()
            X.data = np.where(np.isnan(X.data), fill[X.indices], X.data)
        if not center.any() and (factor == 1).all():
            return examples._replace(X=for_precision(X, dtype))
    elif dtype == np.float32 and (abs(center) * factor).max() > LARGE_OFFSET:
        X = np.subtract(to_host(X), center, out=np.empty(X.shape, dtype), casting="unsafe")
        fill, center = fill - center, np.zeros_like(center)
    vectors = Statistics(*(vector.astype(dtype) for vector in (fill, center, factor)))
    return examples._replace(X=for_precision(X, dtype), statistics=vectors)
