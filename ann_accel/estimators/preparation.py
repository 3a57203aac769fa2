"""`missing` and `standardize`: statistics from the training rows, and their use on any rows."""

from typing import Any

import numpy as np
import scipy.sparse

from ann_accel.core.inputs import Statistics
from ann_accel.data import statistics
from ann_accel.data.matrices import for_precision, is_missing
from ann_accel.data.resident import to_host
from ann_accel.training.examples import Examples
from ann_accel.training.split import Rows

FITTED = (
    *("fill_values_", "input_mean_", "input_scale_"),
    *("target_mean_", "target_scale_", "n_dropped_"),
)
REMEDY = (
    'Fill it in, or fit with missing="mean" or "median" to have that done, or with '
    'missing="drop" to leave incomplete rows out of training.'
)
# float32 loses a column's detail once its mean is this many times its spread.
LARGE_OFFSET = 1e3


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


def _weighted_rows(examples: Examples, rows: Rows | None, of_inputs: bool) -> tuple[Rows, Any]:
    """Return the rows of X or of y that training sees, and their sample weights."""
    rows = np.arange(examples.n_rows) if rows is None else np.sort(rows)
    own = examples.input_rows(rows) if of_inputs else examples.target_rows(rows)
    if examples.weight is None:
        return own, np.broadcast_to(1.0, len(own))
    weight = examples.weight[examples.target_rows(rows), 0].astype(np.float64)
    if examples.bounds is not None and of_inputs and not examples.stepwise:
        weight = weight.repeat(np.diff(examples.bounds)[rows])
    if not weight.any():
        raise ValueError("sample_weight is zero for every row that is left to train on.")
    return own[weight > 0], weight[weight > 0] / weight.max()


def _scale(moments: statistics.Moments, name: str) -> Any:
    if not np.isfinite(scale := moments.scale()).all():
        raise ValueError(f"Column {np.isfinite(scale).argmin()} of {name} is too large to square.")
    return scale


@np.errstate(over="ignore", invalid="ignore")
def learn_inputs(model: Any, examples: Examples, rows: Rows | None) -> list[int]:
    """Set a model's statistics of X. Return the columns that have no value, and are ignored."""
    if model.missing == "error" and not model.standardize:
        return []
    chosen = (examples.X, *_weighted_rows(examples, rows, of_inputs=True))
    moments = statistics.moments(*chosen)
    empty = np.equal(moments.weight, 0)
    if model.missing != "error":
        model.fill_values_ = (
            moments.mean if model.missing == "mean" else statistics.medians(*chosen)
        )
        moments = moments.filled(model.fill_values_, chosen[2].sum())
    model.input_mean_ = moments.mean if model.standardize else np.zeros(len(empty))
    model.input_scale_ = np.where(empty, np.inf, _scale(moments, "X") if model.standardize else 1.0)
    return np.flatnonzero(empty).tolist()


@np.errstate(over="ignore", invalid="ignore")
def learn_targets(model: Any, examples: Examples, rows: Rows | None, positive: bool) -> None:
    """Targets that have to stay `positive` are only divided by their mean."""
    moments = statistics.moments(examples.y, *_weighted_rows(examples, rows, of_inputs=False))
    model.target_mean_, model.target_scale_ = moments.mean, _scale(moments, "y")
    if positive:
        model.target_mean_ = np.zeros_like(moments.mean)
        model.target_scale_ = np.where(moments.mean > 0, moments.mean, 1.0)


def fills(model: Any) -> bool:
    return model.missing != "error" and getattr(model, "fill_values_", None) is not None


def with_statistics(model: Any, examples: Examples, dtype: np.dtype[Any]) -> Examples:
    """Return the examples as steps of this dtype take them."""
    X, center = examples.X, getattr(model, "input_mean_", None)
    if center is None:
        return examples._replace(X=for_precision(X, dtype))
    fill, factor = model.fill_values_ if fills(model) else center, 1 / model.input_scale_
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
