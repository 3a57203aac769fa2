"""The one ensemble driver: trains networks side by side, with one program and one copy of the data.

Each has a thread. On a CPU it has a core too, and never waits for the others, which is faster than
sharing each member's steps among cores. In compiled code on a GPU the threads share a launch
batcher, so that one launch takes a step for all of them.
"""

import copy
import math
import time
from collections.abc import Sequence
from concurrent.futures import as_completed
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from ann_accel.backends.cpu.thread_tuner import allowed_threads
from ann_accel.backends.launch_batcher import LaunchBatcher
from ann_accel.core.architecture import Architecture
from ann_accel.data import memory
from ann_accel.datasets.dataset import Dataset
from ann_accel.threads import ThreadPool
from ann_accel.training.callbacks import Callback
from ann_accel.training.checkpoint import Checkpoint
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.fit import place, train, training_dtype
from ann_accel.training.state import COPIES_IN_TRAINING, SURELY_FITS_BYTES, TrainState
from ann_accel.training.usage import earlier_training_rows

MEMBER_BYTES = 4096  # at the least, in the Python objects around each member's arrays
ROW_ORDER_BYTES = 8  # for each row


class Task(NamedTuple):
    """The arguments of `train` that may differ among an ensemble's networks."""

    dataset: Dataset
    config: TrainConfig
    state: TrainState
    callback: Callback = Callback()
    checkpoint: Checkpoint | None = None


def draw_seeds(random: np.random.RandomState, count: int) -> list[int]:
    return random.randint(2**31 - 1, size=count).tolist()


def _can_overlap(dataset: Dataset, context: Context) -> bool:
    """Some callbacks expect one thread, ranks one order of calls, and a stream has one budget."""
    return context.callback.is_thread_safe and context.group.size == 1 and dataset.is_in_memory


def _cpu_workers(count: int, dataset: Dataset, context: Context) -> int:
    shares_cores = _can_overlap(dataset, context) and not context.backend.is_gpu
    return min(count, allowed_threads(context.backend.n_threads)) if shares_cores else 1


def check_ensemble_size(
    count: int, network: Architecture, dataset: Dataset, config: TrainConfig, context: Context
) -> None:
    """Refuse `count` new networks if training and keeping them cannot fit into memory."""
    kept_copies, kept_bytes = 1, MEMBER_BYTES
    if config.optimizer and config.is_resumable:
        kept_copies += len(config.optimizer.moments)
        kept_bytes += ROW_ORDER_BYTES * dataset.n_rows * dataset.is_in_memory
    training = _cpu_workers(count, dataset, context)
    copies = training * COPIES_IN_TRAINING + (count - training) * kept_copies
    needed = copies * network.size * training_dtype(dataset, config, {}).itemsize
    needed += count * kept_bytes
    if needed > SURELY_FITS_BYTES and needed > memory.usable():
        raise ValueError(
            f"n_ensemble={count} networks with layers of {network.sizes} units have "
            f"{count * network.size:,} weights. Training them needs {needed / 2**30:,.1f} GiB, and "
            f"this process may use {memory.usable() / 2**30:,.1f} GiB. Lower n_ensemble or "
            "hidden_layer_sizes."
        )


def train_many(
    network: Architecture, tasks: Sequence[Task], context: Context, shares_time: bool = True
) -> list[TrainState]:
    """Call `train` for each task, and return their states.

    If it `shares_time`, each member gets its part of the time up to the context's deadline.
    Otherwise they all have that deadline, and those that would start after it are left untrained.
    """
    count, first = len(tasks), tasks[0]
    if count == 1:
        own = context._replace(callback=first.callback, checkpoint=first.checkpoint)
        return [train(network, first.dataset, first.config, first.state, own)]
    for task in tasks:  # Settle this before the members start to add to the count.
        earlier_training_rows(network, task.state)
    context = context._replace(copies=max(count, context.copies))
    if context.backend.may_move:
        context, placed = place(network, first.dataset, first.config, first.state, context)
        if placed is not first.dataset:  # It is now streamed.
            tasks = [task._replace(dataset=placed) for task in tasks]
    backend, dataset = context.backend, tasks[0].dataset
    deadlines = [copy.copy(context.deadline) for _ in tasks]
    cores, at_once = allowed_threads(backend.n_threads), _cpu_workers(count, dataset, context)
    batcher = None
    if _can_overlap(dataset, context) and backend.is_gpu and backend.may_compile:
        at_once = cores = count
        batcher = LaunchBatcher(count)

    def train_member(number: int) -> None:
        (dataset, config, state, callback, checkpoint), deadline = tasks[number], deadlines[number]
        if shares_time and math.isfinite(deadline.end):
            waves_left, now = math.ceil((count - number) / at_once), time.monotonic()
            deadline.end = min(deadline.end, now + (deadline.end - now) / waves_left)
        wave = min(at_once, count - number // at_once * at_once)  # The last may be smaller.
        threads = backend.n_threads if at_once == 1 else cores // wave
        own = backend._replace(n_threads=threads, batcher=batcher)
        within = Context(own, callback, deadline, checkpoint, context.group, context.copies)
        with batcher.taking_part() if batcher else nullcontext():
            if shares_time or not number or within.has_time():
                train(network, dataset, config, state, within)

    with backend.library.scope():  # All the members share one upload of the data.
        if at_once == 1:
            for number in range(count):
                train_member(number)
        else:
            with ThreadPool(at_once, "ann_accel-member") as pool:
                try:
                    futures = [pool.submit(train_member, number) for number in range(count)]
                    for future in as_completed(futures):
                        future.result()
                except BaseException:
                    pool.shutdown(wait=False, cancel_futures=True)
                    for deadline in deadlines:
                        deadline.end = -math.inf
                    if batcher:
                        batcher.leave(count)
                    raise
    return [task.state for task in tasks]
