"""Finds the classes in y and encodes them as integers. No one-hot matrix is ever made."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.data.matrices import CHUNK_NUMBERS, as_matrix, chunks
from ann_accel.data.resident import all_to_host, to_host
from ann_accel.data.targets import as_target_array


def find_classes(y: NDArray[Any], name: str = "y") -> NDArray[Any]:
    """Return the sorted labels in a vector, or the column numbers of a multilabel matrix."""
    if not y.size:
        raise ValueError(f"{name} is empty.")
    if y.ndim == 2:
        return np.arange(y.shape[1])
    if y.dtype == object:
        return _object_classes(set(y), name)
    if len(y) > CHUNK_NUMBERS:
        y = np.concatenate([np.unique(chunk) for _, chunk in chunks(y)])
    classes = np.unique(y) if len(y) > 1 else np.array(y)
    if y.dtype.kind in "fc":
        as_matrix(classes[:, None], name)
        if np.any(classes % 1):
            raise ValueError(
                f"Unknown label type: continuous. {name} holds {classes[classes % 1 != 0][0]}, "
                "which is not a class label. To predict numbers, use a regressor."
            )
    return classes


def _object_classes(labels: set[Any], name: str) -> NDArray[Any]:
    if all(isinstance(label, str) for label in labels):
        return np.array(sorted(labels), dtype=object)
    numbers = np.array(list(labels))
    if all(isinstance(label, int) for label in labels) and numbers.dtype.kind in "fO":
        return np.array(sorted(labels), dtype=object)  # No integer dtype holds them all.
    if numbers.dtype.kind not in "fiub" or numbers.ndim != 1:
        example = min(repr(label) for label in labels if not isinstance(label, str))
        raise ValueError(
            f"Unknown label type: {name} must hold only strings or only numbers, with none "
            f"missing, but it holds {example}."
        )
    return find_classes(numbers, name)


def resolve_classes(
    known: NDArray[Any] | None, found: NDArray[Any], listed: Any, partial: bool
) -> NDArray[Any]:
    """Return the classes, given those already `known`, `found` in y and `listed` by the user."""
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
    """Return y as an array of labels, with an object dtype only if its classes need one."""
    y = as_target_array(y, warn=False)
    if y.dtype == object and y.ndim == 1:
        found = find_classes(y)
        return found[found.searchsorted(y)]
    return as_matrix(y, "y") if y.ndim == 2 else y


def class_weights(
    setting: str | dict[Any, float] | None,
    classes: NDArray[Any],
    count: Callable[[], NDArray[Any]],
    partial: bool,
) -> NDArray[np.float64]:
    """Return each class's weight under a `class_weight`: None, "balanced" or a dict of labels.

    `count` gives each class's total sample weight.
    """
    if setting is None:
        return np.ones(len(classes))
    if isinstance(setting, str):
        if partial:
            raise ValueError(
                "class_weight 'balanced' is not supported for partial_fit, which sees too little "
                "of y. Pass a dict, as from sklearn.utils.class_weight.compute_class_weight."
            )
        totals = count()
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, totals.max())
    given = all_to_host(setting)
    labels = classes.tolist()
    # A fold may lack a class, so an unknown key is an error only if some class has no key.
    unknown = given.keys() - set(labels)
    if unknown and set(labels) - given.keys():
        raise ValueError(f"class_weight names {list(unknown)}, but the classes are {labels}.")
    weights = [given.get(label, 1.0) for label in labels]
    if not (all(isinstance(w, Real) and 0 <= float(w) < np.inf for w in weights) and any(weights)):
        raise ValueError(f"class_weight needs finite numbers, none negative, not all 0: {given}.")
    return np.array(weights, np.float64)


def encode(y: NDArray[Any], found: NDArray[Any], classes: NDArray[Any]) -> NDArray[Any]:
    """Return each label's index in `classes` as one column, or a checked multilabel matrix.

    `found` must be the result of `find_classes(y)`.
    """
    if y.ndim == 2:
        y = as_matrix(y, "y")
        if not all(np.isin(chunk, (0, 1)).all() for _, chunk in chunks(y)):
            raise ValueError(
                "Multioutput target data is not supported: a y with several columns marks the "
                "labels of each row, and may hold only 0 and 1."
            )
        return y
    number_of = {label: number for number, label in enumerate(classes.tolist())}
    numbers = list(map(number_of.get, found.tolist()))
    if None in numbers:
        raise ValueError(
            f"`y` has classes not in `self.classes_`. `self.classes_` has {classes}. "
            f"'y' has {found}."
        )
    table = np.array(numbers, np.min_scalar_type(len(classes) - 1))
    if len(y) == 1:
        return table[:, None]
    codes = np.empty((len(y), 1), table.dtype)
    for first, chunk in chunks(y):
        codes[first : first + len(chunk), 0] = table[found.searchsorted(chunk)]
    return codes
