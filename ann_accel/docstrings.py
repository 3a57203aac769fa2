"""Assembles numpydoc docstrings, so that a parameter is described once for many classes."""

from inspect import cleandoc
from typing import TypeVar

T = TypeVar("T")

_PARAMETERS, _ATTRIBUTES = "\n\nParameters\n----------\n", "\n\nAttributes\n----------\n"


def documented(cls: type[T]) -> type[T]:
    """Add the parameters and attributes that a class's bases list to its own docstring."""
    ours = (base for base in cls.__mro__ if base.__module__.startswith("ann_accel."))
    halves = [cleandoc(vars(base).get("__doc__") or "").partition(_ATTRIBUTES) for base in ours]
    parameters = filter(None, (half[0].partition(_PARAMETERS)[2] for half in halves))
    attributes = filter(None, (half[2] for half in halves))
    summary = halves[0][0].partition(_PARAMETERS)[0]
    cls.__doc__ = (
        summary + _PARAMETERS + "\n".join(parameters) + _ATTRIBUTES + "\n".join(attributes)
    )
    return cls
