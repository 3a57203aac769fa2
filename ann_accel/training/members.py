"""Trains the members of an ensemble side by side, with one program and one copy of the data.

Each has a thread. On a CPU it has a core too, and never waits for the others, which is faster than
sharing each member's steps among cores. In compiled code on a GPU the threads share a launch
batcher, so that one launch takes a step for all of them.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np

from ann_accel.backends import Backend
from ann_accel.backends.cpu.thread_tuner import allowed_threads
from ann_accel.backends.launch_batcher import LaunchBatcher
from ann_accel.core.cost import Wiring
from ann_accel.data import memory
from ann_accel.threads import ThreadPool
from ann_accel.training.epochs import Watcher
from ann_accel.training.problem import COPIES_IN_TRAINING, SURELY_FITS_BYTES

T = TypeVar("T")
W = TypeVar("W", bound=Watcher)

MEMBER_BYTES = 4096  # at the least, in the Python objects around each member's arrays


def seeds(random: np.random.RandomState, count: int) -> list[int]:
    return random.randint(2**31 - 1, size=count).tolist()


def _cpu_workers(count: int, backend: Backend, side_by_side: bool) -> int:
    shares_cores = side_by_side and backend.name == "cpu"
    return min(count, allowed_threads(backend.n_threads)) if shares_cores else 1


def check_ensemble_size(
    count: int,
    sizes: Sequence[int],
    wiring: Wiring,
    dtype: Any,
    backend: Backend,
    *,
    kept_copies: int = 1,
    kept_bytes: int = 0,
    side_by_side: bool = True,
) -> None:
    """Refuse `count` networks with layers of these `sizes` if they cannot fit into memory.

    A trained member keeps `kept_copies` arrays like its weights, and `kept_bytes` besides.
    """
    weights = sum(map(math.prod, wiring.shapes(sizes)))
    training = _cpu_workers(count, backend, side_by_side)
    copies = training * COPIES_IN_TRAINING + (count - training) * kept_copies
    needed = copies * weights * np.dtype(dtype).itemsize + count * (kept_bytes + MEMBER_BYTES)
    if needed > SURELY_FITS_BYTES and needed > memory.usable():
        raise ValueError(
            f"n_ensemble={count} networks with layers of {list(sizes)} units have "
            f"{count * weights:,} weights. Training them needs {needed / 2**30:,.1f} GiB, and this "
            f"process may use {memory.usable() / 2**30:,.1f} GiB. Lower n_ensemble or "
            "hidden_layer_sizes."
        )


def train_members(
    train: Callable[[int, Backend, W], T],
    watchers: list[W],
    backend: Backend,
    *,
    side_by_side: bool = True,
    shares_time: bool = True,
) -> list[T]:
    """Call `train(number, backend, watcher)` for each watcher, sharing out the cores.

    The watchers start with one deadline. With `shares_time`, each gets its part of the time.
    """
    count = len(watchers)
    deadline = watchers[0].started + watchers[0].max_seconds
    cores = allowed_threads(backend.n_threads)
    at_once = _cpu_workers(count, backend, side_by_side)
    batcher = None
    if side_by_side and backend.name == "cuda" and backend.compiles(would_pay=True):
        at_once = cores = count
        batcher = LaunchBatcher(count)

    def member(number: int) -> T:
        watcher = watchers[number]
        if shares_time and watcher.max_seconds:  # At zero, the ensemble has been given up.
            watcher.started = time.monotonic()
            waves_left = math.ceil((count - number) / at_once)
            watcher.max_seconds = (deadline - watcher.started) / waves_left
        wave = min(at_once, count - number // at_once * at_once)  # The last may be smaller.
        threads = backend.n_threads if at_once == 1 else cores // wave
        with batcher.taking_part() if batcher else nullcontext(), backend.library.scope():
            return train(number, backend._replace(n_threads=threads, batcher=batcher), watcher)

    if at_once == 1:
        return [member(number) for number in range(count)]
    with ThreadPool(at_once, "ann_accel-member") as pool:
        try:
            futures = [pool.submit(member, number) for number in range(count)]
            for future in as_completed(futures):
                future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for watcher in watchers:
                watcher.max_seconds = 0.0
            if batcher:
                batcher.leave(count)
            raise
    return [future.result() for future in futures]
