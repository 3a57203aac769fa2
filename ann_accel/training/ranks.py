"""The processes that train one model together: this one alone, or the ranks of an MPI job."""

import os
import pickle
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import joblib
import numpy as np
from numpy.typing import NDArray

from ann_accel.backends import Backend, select
from ann_accel.backends.cuda import device

T = TypeVar("T")

_GATHER, _FIRST, _END = -1, -2, -3  # kinds of meeting; that of a sum is its size in bytes


class Ranks:
    """A single process. Every rank must call the same methods in the same order."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def first(self, value: T) -> T:
        """Return rank 0's value."""
        return value

    def add(self, array: NDArray[Any]) -> NDArray[Any]:
        """Replace a contiguous array with its sum over the ranks."""
        return array

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def agree(self, values: dict[str, Any]) -> None:
        first, *others = self.gather(values)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"The ranks differ in {name}: rank 0 has {first.get(name)}, and rank "
                        f"{rank} has {other.get(name)}."
                    )

    def share(self, backend: Backend, setting: str) -> Backend:
        """Give this rank its part of its machine. `setting` is the user's `backend`."""
        return backend


ALONE = Ranks()


class _Communicator(Ranks):
    """Each exchange starts with a roll call, at which a rank that has failed can say so."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._comm, self._mpi = comm, MPI
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.has_ended = False

    def meet(self, kind: int, failure: BaseException | None = None) -> None:
        roll = np.array([failure is not None, kind, -kind], np.int64)
        self._comm.Allreduce(self._mpi.IN_PLACE, roll, self._mpi.MAX)
        any_failed, highest, lowest = roll[0], roll[1], -roll[2]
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

    def gather(self, value: T) -> list[T]:
        pickled = pickle.dumps(value)  # This may fail, so it comes before the roll call.
        self.meet(_GATHER)
        return [pickle.loads(each) for each in self._comm.allgather(pickled)]

    def first(self, value: T) -> T:
        self.meet(_FIRST)
        return self._comm.bcast(value)

    def add(self, array: NDArray[Any]) -> NDArray[Any]:
        self.meet(array.nbytes)
        self._comm.Allreduce(self._mpi.IN_PLACE, array)
        return array

    def share(self, backend: Backend, setting: str) -> Backend:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        places = self.gather((platform.node(), cores))
        if backend.name == "cpu":
            threads = joblib.cpu_count(only_physical_cores=True) // places.count(places[self.rank])
            return backend._replace(n_threads=backend.n_threads or max(threads, 1))
        if ":" in setting:
            return backend
        neighbours = [node for node, _ in places[: self.rank]].count(platform.node())
        return select(f"cuda:{neighbours % device.count()}", backend.jit, None, backend.precision)


@contextmanager
def together(comm: Any) -> Iterator[Ranks]:
    """Yield a communicator's ranks. An error that leaves the block on one is raised on all."""
    if comm is not None and not hasattr(comm, "Allreduce"):
        raise TypeError(f"comm must be an mpi4py communicator, not {type(comm).__name__}.")
    if comm is None or comm.Get_size() == 1:
        yield ALONE
        return
    ranks = _Communicator(comm)
    try:
        yield ranks
    except BaseException as error:
        if not ranks.has_ended:
            ranks.meet(_END, error)
        raise
    ranks.meet(_END)
