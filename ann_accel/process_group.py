"""The collective operations of the processes that train one model together."""

from typing import Any, TypeVar

from numpy.typing import NDArray

T = TypeVar("T")


class ProcessGroup:
    """A group of one process, for which each operation is trivial.

    `training/distributed.py` has the group of an MPI job. All of its ranks must call the same
    methods in the same order.
    """

    rank, size = 0, 1

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        return value

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        """Overwrite a contiguous array with its sum over the ranks, and return it."""
        return array

    def any(self, flag: bool) -> bool:
        return flag

    def check_equal(self, values: dict[str, Any]) -> None:
        """Raise a ValueError that names the first entry in which the ranks differ."""


SINGLE_PROCESS = ProcessGroup()
