"""Limits on BLAS threads. A BLAS thread pool serves the whole process, so limits can overlap."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from ann_accel.forking import after_fork_in_child, held_across_fork


class _Limit(NamedTuple):
    n_threads: int
    pools: list[Any]
    thread: int  # the id of the thread that set the limit


_lock = held_across_fork(threading.RLock())
_limits: dict[object, _Limit] = {}  # the limits that are in force
_own_sizes: dict[Any, int] = {}  # each limited pool's original number of threads


@cache
def _all_pools() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _pools(package: str) -> list[Any]:
    return [pool for pool in _all_pools() if package in "".join(Path(pool.filepath).parts[-3:-1])]


def _resize(pools: list[Any]) -> None:
    """Give each pool its tightest limit, or its original size if it has none."""
    for pool in pools:
        own = _own_sizes.pop(pool, None) or pool.num_threads
        sizes = [limit.n_threads for limit in _limits.values() if pool in limit.pools]
        if sizes:
            _own_sizes[pool] = own
        pool.set_num_threads(min([own, *sizes]))


def _lift(key: object) -> None:
    with _lock:
        if limit := _limits.pop(key, None):
            _resize(limit.pools)


@contextmanager
def limited(n_threads: int, package: str = "") -> Iterator[None]:
    """Limit every BLAS pool, or only the one that `package` ships, within a `with` block."""
    key = object()
    try:
        with _lock:
            _limits[key] = limit = _Limit(n_threads, _pools(package), threading.get_ident())
            _resize(limit.pools)
        yield
    finally:
        _lift(key)


def _lift_limits_of_other_threads() -> None:
    """Remove the limits set by threads that do not exist in a forked child."""
    for key, limit in list(_limits.items()):
        if limit.thread != threading.get_ident():
            _lift(key)


after_fork_in_child(_lift_limits_of_other_threads)
