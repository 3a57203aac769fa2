"""Explains why an input could not be converted to numbers: which column, and what to do."""

from contextlib import suppress
from typing import Any

import numpy as np

from ann_accel.data.containers import FRAMES, Container, container_of
from ann_accel.data.frames import names_of

FEATURE_REMEDY = (
    "Drop the column or encode it as numbers, or use TabularClassifier or TabularRegressor, which "
    "read text, categories and dates."
)
_REMEDIES = {
    "y": "Convert y to numbers, or use a classifier if it holds class labels.",
    "sample_weight": "Convert the weights to numbers.",
}
_MISSING_TYPES = ("NoneType", "NAType", "NaTType")


def explain(error: Exception, values: Any, name: str) -> Exception | None:
    """Return an error that names the first column with a value that is not a number, or None."""
    with suppress(RuntimeError, TypeError, ValueError):  # It may not even be a table.
        for label, column in _columns(values):
            if (culprit := _first_non_number(column)) is None:
                continue
            is_whole = name in _REMEDIES and label == 0
            place = name if is_whole else f"{name}'s column {label!r}"
            shown = repr(culprit) if isinstance(culprit, str) else str(culprit)
            remedy = _REMEDIES.get(name, FEATURE_REMEDY)
            text = f"{place} holds {shown[:60]}, which is not a number. {remedy}"
            if isinstance(error, np.exceptions.DTypePromotionError):
                return ValueError(f"{name} mixes numbers with columns of another kind: {text}")
            kind = TypeError if isinstance(error, TypeError) else ValueError
            return kind(f"{text} ({str(error)[:200]})")
    return None


def _columns(values: Any) -> list[tuple[Any, Any]]:
    """Return each column of a frame or a matrix, with its name or number."""
    container = container_of(values)
    if container not in FRAMES:
        matrix = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
        return list(enumerate(matrix.T)) if matrix.ndim == 2 else []
    if container is Container.PANDAS:
        return list(values.items())
    columns = values.columns if container is Container.ARROW else values.get_columns()
    return list(zip(names_of(values), columns, strict=True))


def _first_non_number(column: Any) -> object:
    array = np.asarray(column)
    if array.dtype.kind in "fiubc":
        return None
    if array.dtype.kind in "mM":
        return array[np.isnat(array).argmin()]
    for item in array.tolist():
        try:
            float(item)
        except (TypeError, ValueError):
            if type(item).__name__ not in _MISSING_TYPES:
                return item
    return None
