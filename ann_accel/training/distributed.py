"""Data-parallel training over MPI: the ranks, their share of a machine, and their joint steps."""

import os
import pickle
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate, pairwise
from typing import Any

import joblib
import numpy as np
from numpy.typing import NDArray

from ann_accel.backends import Backend, select
from ann_accel.backends.cuda import device
from ann_accel.backends.interface import Steps
from ann_accel.datasets.columns import Data
from ann_accel.datasets.split import Rows
from ann_accel.process_group import SINGLE_PROCESS, ProcessGroup, T
from ann_accel.training.batches import block_rows, microbatches, scalar_columns
from ann_accel.training.stepping import BlockResult, Stepper

_GATHER, _BROADCAST, _END = -1, -2, -3  # kinds of operation; that of a sum is its size in bytes


class MPIGroup(ProcessGroup):
    """Each operation starts with a barrier, at which a rank that has failed can say so."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._comm, self._mpi = comm, MPI
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.has_ended = False

    def barrier(self, kind: int, failure: BaseException | None = None) -> None:
        flags = np.array([failure is not None, kind, -kind], np.int64)
        self._comm.Allreduce(self._mpi.IN_PLACE, flags, self._mpi.MAX)
        any_failed, highest, lowest = flags[0], flags[1], -flags[2]
        if not any_failed and highest == lowest:
            return
        self.has_ended = True
        own = failure and (isinstance(failure, ValueError), f"{type(failure).__name__}: {failure}")
        reports = [
            (rank, report) for rank, report in enumerate(self._comm.allgather(own)) if report
        ]
        if not reports:
            raise RuntimeError("The ranks are out of step: each must make the same call.")
        if failure is None:
            rank, (is_value_error, text) = reports[0]
            error_type = ValueError if is_value_error else RuntimeError
            raise error_type(f"Rank {rank} failed with {text}")

    def all_gather(self, value: T) -> list[T]:
        pickled = pickle.dumps(value)  # This may fail, so it comes before the barrier.
        self.barrier(_GATHER)
        return [pickle.loads(each) for each in self._comm.allgather(pickled)]

    def broadcast(self, value: T) -> T:
        self.barrier(_BROADCAST)
        return self._comm.bcast(value)

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        self.barrier(array.nbytes)
        self._comm.Allreduce(self._mpi.IN_PLACE, array)
        return array

    def any(self, flag: bool) -> bool:
        return any(self.all_gather(flag))

    def check_equal(self, values: dict[str, Any]) -> None:
        first, *others = self.all_gather(values)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"The ranks differ in {name}: rank 0 has {first.get(name)}, and rank "
                        f"{rank} has {other.get(name)}."
                    )


def process_group(comm: Any) -> AbstractContextManager[ProcessGroup]:
    """Enter an mpi4py communicator's group. An error within it on one rank is raised on all."""
    if comm is not None and not hasattr(comm, "Allreduce"):
        raise TypeError(f"comm must be an mpi4py communicator, not {type(comm).__name__}.")
    is_alone = comm is None or comm.Get_size() == 1
    return nullcontext(SINGLE_PROCESS) if is_alone else _sharing_errors(MPIGroup(comm))


@contextmanager
def _sharing_errors(group: MPIGroup) -> Iterator[ProcessGroup]:
    try:
        yield group
    except BaseException as error:
        if not group.has_ended:
            group.barrier(_END, error)
        raise
    group.barrier(_END)


def check_same_call(
    group: ProcessGroup, settings: dict[str, Any], data: Data, validation: Data, checkpoint: object
) -> None:
    """Refuse ranks that differ in their settings, or in which arguments they have been given."""
    given = {"sample_weight": data[2], "X_val": validation[0], "sample_weight_val": validation[2]}
    given["checkpoint"] = checkpoint
    group.check_equal(settings | {f"having {name}": given[name] is not None for name in given})


def rank_backend(group: ProcessGroup, backend: Backend, setting: str) -> Backend:
    """Give this rank its share of its machine. `setting` is the user's `backend` parameter."""
    if group.size == 1:
        return backend
    if backend.may_move:  # Ranks take a GPU at once, if there is one.
        backend = backend.on_gpu()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    places = group.all_gather((platform.node(), cores))
    if not backend.is_gpu:
        threads = joblib.cpu_count(only_physical_cores=True) // places.count(places[group.rank])
        return backend._replace(n_threads=backend.n_threads or max(threads, 1))
    if ":" in setting:
        return backend
    neighbours = [node for node, _ in places[: group.rank]].count(platform.node())
    return select(f"cuda:{neighbours % device.count()}", backend.jit, None, backend.precision)


class DataParallelStepper(Stepper):
    """Each rank sums the gradient of its share of a batch, and all apply the total."""

    always_accumulates = True

    def train(self, rows: Rows, earlier: int) -> Iterator[BlockResult]:
        group, size, n_rows = self._problem.context.group, self.batch_size, self._state.n_rows
        own_length = block_rows(size, self.executor.sizes.block_rows * group.size)
        length = min(group.all_gather(own_length))
        for first in range(0, n_rows, length):
            end = min(first + length, n_rows)
            places = np.append(np.arange(first, end, size), end)
            cuts = (places.astype(object) * len(rows) // n_rows).astype(np.int64)
            own = rows[cuts[0] : cuts[-1]]
            starts, counts = cuts[:-1] - cuts[0], np.diff(cuts)
            row_weights = None if self._row_weights is None else self._row_weights[own]
            sums = np.bincount(np.arange(len(counts)).repeat(counts), row_weights, len(counts))
            own_sums = [counts, sums, self._count_targets(own, starts, counts)]
            totals, weights, targets = group.all_reduce(np.array(own_sums, np.float64))
            kept = weights > np.finfo(self._problem.dtype).smallest_normal
            divisors = self.mean_weight * targets if self.mean_weight else weights
            if kept.any():
                scalars = self._scalars(places[:-1][kept], divisors[kept], weights[kept])
                each = zip(starts[kept], counts[kept], scalars, strict=True)
                losses = [self._step(own[start : start + count], row) for start, count, row in each]
                counted = totals[kept].astype(np.int64)
                yield BlockResult(np.array(losses), np.arange(len(losses)), counted, end)

    def _step(self, rows: Rows, scalars: NDArray[np.float64]) -> float:
        problem, runner = self._problem, self.executor.runner
        group, download = problem.context.group, problem.context.backend.library.download
        first = self._n_kept
        cost = np.zeros(1, problem.dtype)
        one = np.ones(1, np.int64)
        if len(rows):
            whole = Steps(rows, 0 * one, len(rows) * one, scalars[None])
            steps, _ = microbatches(whole, self.executor.sizes.step_rows)
            loss, update = scalar_columns(steps.scalars)
            loss.decay[:] = update.is_last[:] = 0.0
            loss.first_row[:] = (loss.first_row + group.rank * self.batch_size) % 2**32
            cost += download(runner.run(steps)).sum()
        gradient = runner.read(slice(first, first + len(problem.network.shapes)))
        total = group.all_reduce(np.concatenate([*(array.ravel() for array in gradient), cost]))
        bounds = pairwise(accumulate((array.size for array in gradient), initial=0))
        pairs = zip(bounds, gradient, strict=True)
        runner.write([total[i:j].reshape(like.shape) for (i, j), like in pairs], first)
        # A last microbatch with no weight adds the L2 term, and makes the update.
        scalars = scalars[None].copy()
        scalar_columns(scalars)[0].scale[:] = 0.0
        penalty = download(runner.run(Steps(None, 0 * one, one, scalars)))
        self._count_updates(1)
        return float(total[-1] + penalty[0])
