"""Lets threads share one estimator.

An estimator's state is its `__dict__`. A fit works on a copy, and then replaces the whole
dictionary in one step. A prediction keeps the dictionary that it started with, so it needs no lock.
Fits of one estimator take turns, so that each starts from the result of the one before.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from operator import is_
from typing import Any, TypeVar

from ann_accel.forking import after_fork_in_child

Model = TypeVar("Model")

_ABSENT = object()


class _Locks:
    def __init__(self) -> None:
        self.training = threading.RLock()  # held for a whole fit
        self.publishing = threading.RLock()  # held only while the state is replaced
        self.is_training = False


# Keyed by the estimator's id. As attributes, locks would be shared by copies and break pickling.
_LOCKS: dict[int, _Locks] = {}
after_fork_in_child(_LOCKS.clear)  # The threads that hold the locks do not exist there.


def _locks_of(model: object) -> _Locks:
    key = id(model)
    if (locks := _LOCKS.get(key)) is None:
        locks = _LOCKS.setdefault(key, _Locks())
        weakref.finalize(model, _LOCKS.pop, key, None)
    return locks


def training_lock(model: object) -> AbstractContextManager[Any]:
    """Return the reentrant lock that a call holds while it changes the model's weights."""
    return _locks_of(model).training


@contextmanager
def exclusive_fit(model: object) -> Iterator[None]:
    """Hold the training lock, and refuse a second fit that the first one's callback starts."""
    locks = _locks_of(model)
    with locks.training:
        if locks.is_training:
            raise RuntimeError(
                "A callback cannot train the model that is being fitted, because the running fit "
                "would overwrite the result. Train a copy, such as the callback's fitted_estimator."
            )
        try:
            locks.is_training = True
            yield
        finally:
            locks.is_training = False


def snapshot(model: Model) -> Model:
    """Return a view of the model that later fits and calls to `set_params` leave as it is."""
    view = object.__new__(type(model))
    view.__dict__ = model.__dict__
    return view


def on_snapshot(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method that only reads the model see one state of it from start to end."""

    @wraps(method)
    def read(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return method(snapshot(self), *args, **kwargs)

    return read


def publish(model: object, before: dict[str, Any], after: dict[str, Any]) -> None:
    """Apply the difference between two states to the model, in one step.

    Whatever else has been set on the model in the meantime is kept.
    """
    with _locks_of(model).publishing:
        now = model.__dict__
        if len(now) == len(before) and all(map(is_, now.values(), before.values())):
            model.__dict__ = after.copy()  # Nothing has, as is usual.
            return
        state = now | {k: new for k, new in after.items() if before.get(k, _ABSENT) is not new}
        for key in before.keys() - after.keys():
            state.pop(key, None)
        model.__dict__ = state
