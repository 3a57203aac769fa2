"""The interface of every backend: load a `Job`, then run its function on batches of rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# (xp, state, data, scalars) -> (new state, output). It must be pure and hashable.
StepFunction = Callable[[Any, Sequence[Any], Sequence[Any], Sequence[float]], tuple[Any, Any]]


class SequenceLayout(NamedTuple):
    """Makes a job's rows sequences. Sequence i has the time steps bounds[i] : bounds[i + 1]."""

    bounds: NDArray[np.int64]
    stepwise: tuple[bool, ...]  # for each data array, whether it has a row for each time step

    def most_steps(self, sequences: int) -> int:
        """Return the most time steps that a batch of this many sequences can have."""
        lengths = np.diff(self.bounds)
        shorter = max(len(lengths) - sequences, 0)
        return int(np.partition(lengths, shorter)[shorter:].sum())


class Job(NamedTuple):
    """A step function with its initial state and its data. A backend modifies none of them."""

    function: StepFunction
    state: Sequence[Any]  # vectors and matrices of the dtype to compute in, as `write` takes them
    data: Sequence[Any]  # 2-D arrays of any real dtype or CSR matrices
    n_scalars: int
    max_rows: int  # in one step
    sequences: SequenceLayout | None = None
    # Compiled code spreads each CSR batch into a dense block, unless this says that the function
    # only ever multiplies the first array, and that doing so entry by entry is the faster way.
    stays_sparse: bool = False


class Steps(NamedTuple):
    """Step i takes the rows order[starts[i] : starts[i] + counts[i]], and scalars[i]."""

    order: NDArray[np.int64] | None  # None: the data's own order
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    scalars: NDArray[np.float64]


class Runner(Protocol):
    """A job that is loaded on a device."""

    def run(self, steps: Steps) -> Any:
        """Run the steps. Return their outputs: a number each, or all of their rows joined.

        They are on the device, which may still be working on them.
        An interrupt leaves the state as it was after some whole step.
        """

    def steps_done(self) -> int:
        """Return the number of steps that have been applied to the state, over all calls."""

    def read(self, part: slice, last: bool = False) -> list[NDArray[Any]]:
        """Return host copies of some of the state's arrays. If `last`, the runner may free them."""

    def peek(self, part: slice) -> Sequence[Any]:
        """Return some of the state's arrays on the device. The next steps may overwrite them."""

    def write(self, state: Sequence[Any], first: int = 0) -> None:
        """Replace the state's arrays from index `first` on, with host or device arrays."""


Shuffle = Callable[[np.random.RandomState, NDArray[np.int64]], None]
# Loading raises plan.graph.UnsupportedError if the job's function cannot be compiled.
Loader = Callable[[Job], AbstractContextManager[Runner]]
