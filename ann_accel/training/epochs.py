"""The one epoch loop, which the minibatch trainer and the perceptron share."""

import time
from contextlib import nullcontext
from typing import Protocol

from ann_accel.datasets.sampler import Sampler
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context


class Learner(Protocol):
    @property
    def is_compiled(self) -> bool: ...

    def start_epoch(self) -> None:
        """Train on the rows in the sampler's order. On a GPU, this only queues the work."""

    def finish_epoch(self) -> bool:
        """Wait for the epoch's results, record them, and return True if training is finished."""

    def save(self, is_last: bool) -> None:
        """Save a checkpoint if one is due, as it is if this may have been the last epoch."""


def run_epochs(
    learner: Learner, sampler: Sampler, config: TrainConfig, context: Context, done: int = 0
) -> str | None:
    """Train on from `done` epochs. Return "max_iter" or "max_time" if that limit ended training."""
    backend = context.backend
    prefetches = config.shuffle and backend.library.is_asynchronous
    waiting = backend.batcher.standing_aside if backend.batcher else nullcontext
    for epoch in range(done + 1, config.max_iter + 1):
        began, is_last = time.monotonic(), epoch == config.max_iter
        context.callback.on_epoch_begin()
        if config.shuffle:
            shuffle = backend.shuffler(learner.is_compiled)
            sampler.shuffle(shuffle)
        with sampler.prefetching(shuffle, waiting) if prefetches and not is_last else nullcontext():
            learner.start_epoch()
        is_finished = learner.finish_epoch()
        has_time = context.has_time()
        now = time.monotonic()
        learner.save(is_finished or is_last or now + 3 * (now - began) >= context.deadline.end)
        if is_finished:
            return None
        if not has_time:
            return "max_time"
    return "max_iter"
