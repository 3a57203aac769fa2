"""Counts the rows that this process has passed through each kind of job.

A series of short calls is compiled once the calls so far would have repaid it. The counts are
never saved, so a loaded model starts with none.
"""

from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ann_accel.backends.compiled import CACHED_PROGRAMS
from ann_accel.core.architecture import Architecture
from ann_accel.training.state import TrainState

_ANY_COMPILED = ("any compiled job",)
_is_fitting = ContextVar("is_fitting", default=False)


class Fitting:
    """Surrounds a fit. Its predictions ignore the counts, or one seed could give two results."""

    def __enter__(self) -> None:
        self._token = _is_fitting.set(True)

    def __exit__(self, *exception: object) -> None:
        _is_fitting.reset(self._token)


@dataclass
class Usage:
    rows: int = 0


@lru_cache(CACHED_PROGRAMS)
def _usage(job: Hashable) -> Usage:
    """Return a job's count. It is forgotten no later than the job's compiled code is.

    So with more jobs in rotation than that, they run eagerly, and are not compiled on every call.
    """
    return Usage()


def prediction_usage(job: tuple[Any, ...]) -> Usage:
    return Usage() if _is_fitting.get() else _usage(job)


def note_compiling() -> None:
    _usage(_ANY_COMPILED).rows += 1


def has_compiler_started() -> bool:
    """Tell whether a prediction can count on an earlier call's having loaded the compiler."""
    return prediction_usage(_ANY_COMPILED).rows > 0


def earlier_training_rows(network: Architecture, state: TrainState) -> int:
    """Return how many of the samples that a model has been trained on count for this call.

    For a model that was made in this process, that is all of them, unless so many other jobs have
    run since its last call that its count has been forgotten. The history keeps the first answer.
    """
    if state.history.earlier_samples is None:
        state.history.earlier_samples = min(state.optimizer.samples, _usage(network.shapes).rows)
    return state.history.earlier_samples


def count_training_rows(network: Architecture, rows: int) -> None:
    _usage(network.shapes).rows += rows
