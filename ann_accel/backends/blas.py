"""Limits on the threads of BLAS libraries, which belong to the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits: dict[Any, list[int]] = {}  # for each limited pool: its own size, then the limits in force


@cache
def _pools() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def limited(n_threads: int, package: str = "") -> Iterator[None]:
    """Limit every pool, or the one that a package ships. Calls may overlap in any order."""
    pools = [pool for pool in _pools() if package in "".join(Path(pool.filepath).parts[-3:-1])]
    with _lock:
        for pool in pools:
            _limits.setdefault(pool, [pool.num_threads]).append(n_threads)
            pool.set_num_threads(min(_limits[pool]))
    try:
        yield
    finally:
        with _lock:
            for pool in pools:
                _limits[pool].remove(n_threads)
                pool.set_num_threads(min(_limits[pool]))
                if len(_limits[pool]) == 1:
                    del _limits[pool]
