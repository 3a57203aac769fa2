"""Locks that are safe across `os.fork`.

A child process has only the thread that forked. A lock that another thread held at that moment
would never be released there, and what it guards would stay half changed. So a fork first waits
until it holds every lock that is registered here, and both processes then release them.
"""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Lock = TypeVar("Lock", bound="threading.Lock | threading.RLock")

_locks: list["threading.Lock | threading.RLock"] = []
_forking = threading.local()  # `held` lists the locks that this thread has taken for its fork.


def held_across_fork(lock: Lock) -> Lock:
    """Register a lock that lasts as long as the process, and return it."""
    _locks.append(lock)
    return lock


def after_fork_in_child(function: Callable[[], None]) -> None:
    """Register a function that every forked child process calls first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _acquire_all() -> None:
    """Acquire every lock. To avoid deadlock, release the others before waiting for one."""
    _forking.held = held = []
    while waiting := [lock for lock in _locks if lock not in held]:
        lock = waiting[0]
        if not lock.acquire(blocking=False):
            _release_all()
            lock.acquire()
        held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all
    )

# Python locks a module while it is imported, so imports within functions take this lock.
IMPORT_LOCK = held_across_fork(threading.RLock())
# With random_state=None, the first weights and every shuffle are drawn under this lock.
held_across_fork(np.random.get_bit_generator().lock)  # type: ignore[attr-defined]


class cached_property(functools.cached_property[T]):
    """Works like `functools.cached_property`, without its class-wide lock in Python 3.11."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
