"""Class labels, to class numbers. No one-hot matrix is ever made."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.matrices import as_matrix
from ann_accel.data.resident import all_to_host, to_host
from ann_accel.data.targets import as_target_array

CHUNK_ROWS = 1 << 16  # of one column; this bounds the temporary arrays


def _chunks(y: NDArray[Any]) -> list[slice]:
    rows = max(1, CHUNK_ROWS // y[:1].size)
    return [slice(start, start + rows) for start in range(0, len(y), rows)]


def find_classes(y: NDArray[Any], name: str = "y") -> NDArray[Any]:
    """Return the sorted labels in a vector, or the column numbers of a multilabel matrix."""
    if not y.size:
        raise ValueError(f"{name} is empty.")
    if y.ndim == 2:
        return np.arange(y.shape[1])
    if y.dtype == object:
        return _object_classes(set(y), name)
    if len(y) > CHUNK_ROWS:
        y = np.concatenate([np.unique(y[rows]) for rows in _chunks(y)])
    classes = np.unique(y) if len(y) > 1 else np.array(y)
    if y.dtype.kind in "fc":
        as_matrix(classes[:, None], name)
        if np.any(classes % 1):
            raise ValueError(
                f"Unknown label type: continuous. {name} holds {classes[classes % 1 != 0][0]}, "
                "which is no class label. To predict numbers, use a regressor."
            )
    return classes


def _object_classes(labels: set[Any], name: str) -> NDArray[Any]:
    if all(isinstance(label, str) for label in labels):
        return np.array(sorted(labels), dtype=object)
    numbers = np.array(list(labels))
    if all(isinstance(label, int) for label in labels) and numbers.dtype.kind in "fO":
        return np.array(sorted(labels), dtype=object)  # No integer dtype holds them all.
    if numbers.dtype.kind not in "fiub" or numbers.ndim != 1:
        odd = min(repr(label) for label in labels if not isinstance(label, str))
        raise ValueError(
            f"Unknown label type: {name} must hold only strings or only numbers, with none "
            f"missing, but it holds {odd}."
        )
    return find_classes(numbers, name)


def resolve_classes(known: Any, found: NDArray[Any], listed: Any, partial: bool) -> NDArray[Any]:
    """Return a model's classes, from those that it has, those in y and those in `classes=`."""
    if listed is not None:
        listed = find_classes(as_target_array(list(to_host(listed))), "classes")
    if known is None:
        if partial and listed is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return found if listed is None else listed
    if not partial and found.tolist() != known.tolist():
        raise ValueError(
            "warm_start can only be used where `y` has the same classes as in the previous "
            f"call to fit. Previously got {known}, `y` has {found}"
        )
    if listed is not None and listed.tolist() != known.tolist():
        raise ValueError(f"classes={listed} differs from the first call's, {known}.")
    return known


def as_labels(y: Any) -> NDArray[Any]:
    """Return labels in the dtype that their classes have."""
    y = as_target_array(y, warn=False)
    if y.dtype == object and y.ndim == 1:
        found = find_classes(y)
        return found[found.searchsorted(y)]
    return as_matrix(y, "y") if y.ndim == 2 else y


def class_weights(
    setting: Any, classes: NDArray[Any], count: Callable[[], NDArray[Any]], partial: bool
) -> NDArray[np.float64]:
    """Return each class's weight under a `class_weight`: None, "balanced" or a dict of labels.

    `count` gives each class's total sample weight.
    """
    if isinstance(setting, str):
        if partial:
            raise ValueError(
                "class_weight 'balanced' is not supported for partial_fit, which sees too little "
                "of y. Pass a dict, as from sklearn.utils.class_weight.compute_class_weight."
            )
        totals = count()
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, totals.max())
    setting = all_to_host(setting) if setting else {}
    labels = classes.tolist()
    # A fold may lack a class, so a stray key counts as a slip only where some class has none.
    stray = setting.keys() - set(labels)
    if stray and set(labels) - setting.keys():
        raise ValueError(f"class_weight names {list(stray)}, but the classes are {labels}.")
    weights = [setting.get(label, 1.0) for label in labels]
    if not (all(isinstance(w, Real) and 0 <= float(w) < np.inf for w in weights) and any(weights)):
        raise ValueError(f"class_weight needs finite numbers, none negative, not all 0: {setting}.")
    return np.array(weights, np.float64)


def encode(y: NDArray[Any], found: NDArray[Any], classes: NDArray[Any]) -> NDArray[Any]:
    """Return one column of positions in `classes`, or a checked multilabel matrix.

    `found` is `find_classes(y)`.
    """
    if y.ndim == 2:
        y = as_matrix(y, "y")
        if not all(np.isin(y[rows], (0, 1)).all() for rows in _chunks(y)):
            raise ValueError(
                "Multioutput target data is not supported: a y with several columns marks the "
                "labels of each row, and may hold only 0 and 1."
            )
        return y
    number_of = {label: number for number, label in enumerate(classes.tolist())}
    if not all(label in number_of for label in found.tolist()):
        raise ValueError(
            f"`y` has classes not in `self.classes_`. `self.classes_` has {classes}. "
            f"'y' has {found}."
        )
    numbers = np.array([number_of[label] for label in found.tolist()])
    codes = np.empty((len(y), 1), np.min_scalar_type(len(classes) - 1))
    for rows in _chunks(y):
        codes[rows, 0] = numbers[found.searchsorted(y[rows])]
    return codes
