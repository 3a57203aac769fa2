"""Accuracy and R², over rows that may come in several parts of (y, predictions, weights)."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from ann_accel.data import statistics
from ann_accel.data.labels import as_labels
from ann_accel.data.resident import host_array
from ann_accel.data.targets import as_targets, as_weights

Parts = Iterable[tuple[Any, Any, Any]]


def _weighed(parts: Parts) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the parts that count, each with a weight for every row."""
    counted = False
    for y, predicted, weight in parts:
        weight = as_weights(1.0 if weight is None else weight, predicted.shape[0])
        assert weight is not None
        weight = weight[:, 0]
        if weight.any():
            counted = True
            yield y, predicted, weight
    if not counted:
        raise ValueError("sample_weight is zero for every row.")


def _are_alike(y: Any, predicted: Any) -> bool:
    """Tell two equally long vectors of whole numbers, or of words."""
    if not (y.ndim == 1 and y.size and y.shape == predicted.shape):
        return False
    whole = y.dtype.kind in "iub" and predicted.dtype.kind in "iub"
    words = y.dtype.kind in "UO" and isinstance(y[0], str) and isinstance(predicted[0], str)
    return whole or words


def accuracy(parts: Parts) -> float:
    parts = iter(parts)
    first = list(islice(parts, 2))
    if len(first) == 1:
        ((y, predicted, weight),) = first
        y = as_labels(y)
        if weight is None and _are_alike(y, predicted):  # scikit-learn's checks would sort both.
            return int(np.count_nonzero(y == predicted)) / len(y)
        return accuracy_score(y, predicted, sample_weight=host_array(weight))
    right = total = 0.0
    for y, predicted, weight in _weighed(chain(first, parts)):
        right += accuracy([(y, predicted, weight)]) * weight.sum()
        total += weight.sum()
    return float(right / total)


def r2(parts: Parts) -> float:
    parts = iter(parts)
    first = list(islice(parts, 2))
    if len(first) == 1:
        ((y, predicted, weight),) = first
        return float(r2_score(host_array(y), predicted, sample_weight=host_array(weight)))
    spread = None
    errors = np.zeros(1)
    for given, predicted, weight in _weighed(chain(first, parts)):
        y = as_targets(given.squeeze(1) if given.shape[1:] == (1,) else given)
        if y.size != predicted.size:
            raise ValueError(
                f"y has {y.shape[1]} columns, and the model predicts {predicted[0].size}."
            )
        own = statistics.column_stats(y, np.arange(len(y)), weight)
        spread = spread.merged(own) if spread else own
        errors = errors + _squared_errors(y, predicted.reshape(y.shape), weight)
    assert spread is not None
    return _explained(errors, spread)


def r2_of_matrices(y: Any, predicted: Any, weight: Any) -> float:
    """Return R² for checked matrices of one shape. scikit-learn's checks outlast a short epoch."""
    if len(y) < 2:
        return r2([(y, predicted, weight)])  # It warns that R² is undefined.
    weight = np.ones(len(y)) if weight is None else weight.astype(np.float64)
    total = weight.sum()
    mean = np.einsum("i,ij", weight, y.astype(float, copy=False)) / total
    spread = statistics.ColumnStats(total, mean, _squared_errors(y, mean, weight))
    return _explained(_squared_errors(y, predicted, weight), spread)


def _squared_errors(y: Any, predicted: Any, weight: Any) -> Any:
    return np.einsum("i,ij", weight, np.subtract(predicted, y, dtype=float) ** 2)


def _explained(errors: Any, spread: statistics.ColumnStats) -> float:
    """A constant target scores 1 if it is met exactly, and otherwise 0, as in scikit-learn."""
    unexplained = np.divide(errors, spread.squares, out=np.sign(errors), where=spread.varies())
    return float(np.mean(1 - unexplained))
