"""Shared by the compiled backends: the signature of a job's code, and the check of its indices."""

import gc
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.interface import Job, SequenceLayout, StepFunction, Steps
from ann_accel.plan.graph import ROWS, STEPS, Node, UnsupportedError, describe
from ann_accel.plan.schedule import Plan, in_order, schedule
from ann_accel.plan.trace import trace

CACHED_PROGRAMS = 1024  # in memory; the least recently used program is dropped first
IMPORT_TIME = time.time()  # A source file that changes after this may not be the code that runs.


def ceil_divide(a: Any, b: int) -> Any:
    return (a + (b - 1)) // b


class DataFormat(NamedTuple):
    """The properties of a data array that code is compiled for. Rows and strides may vary."""

    dtype: np.dtype[Any]
    width: int
    adjacent: bool  # whether each row is contiguous in memory
    index_dtypes: tuple[np.dtype[Any], ...] = ()  # of a CSR matrix's indptr and indices
    height: int = ROWS  # or STEPS, if the array has a row for each time step

    @classmethod
    def of(cls, array: Any, stepwise: bool = False) -> "DataFormat":
        width = array.shape[1]
        if hasattr(array, "indptr"):
            return cls(array.dtype, width, False, (array.indptr.dtype, array.indices.dtype))
        adjacent = width == 1 or array.strides[1] == array.itemsize
        return cls(array.dtype, width, adjacent, height=STEPS if stepwise else ROWS)


@lru_cache(CACHED_PROGRAMS)
def _is_built_in(function: StepFunction) -> bool:
    """Return whether every function and class that a step function holds is this package's."""
    pending: list[Any] = [function]
    seen = set()
    while pending:
        part = pending.pop()
        if isinstance(part, type | FunctionType):
            if str(part.__module__).partition(".")[0] not in ("ann_accel", "builtins"):
                return False
            part = part.__closure__ if isinstance(part, FunctionType) else None
        if id(part) not in seen:
            seen.add(id(part))
            pending += gc.get_referents(part)
    return True


@dataclass(frozen=True)
class _CustomFunction:
    """A step function with a user's code in it. It equals any other that has the same graph.

    Such code may read a global variable or an attribute, so each job traces it again.
    """

    graph: str
    function: StepFunction = field(compare=False)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class Signature(NamedTuple):
    """The properties of a job that code is compiled for. Row counts and scalars may vary."""

    function: StepFunction
    dtype: np.dtype[Any]
    state_shapes: tuple[tuple[int, ...], ...]
    sources: tuple[DataFormat, ...]  # one for each data array
    n_scalars: int
    stays_sparse: bool

    @classmethod
    def of(cls, job: Job) -> "Signature":
        dtype = job.state[0].dtype
        shapes = tuple([array.shape for array in job.state])
        stepwise = job.sequences.stepwise if job.sequences else [False] * len(job.data)
        sources = tuple(map(DataFormat.of, job.data, stepwise))
        signature = cls(job.function, dtype, shapes, sources, job.n_scalars, job.stays_sparse)
        with suppress(TypeError):  # A user's object may be unhashable.
            if _is_built_in(job.function):
                return signature
        return signature._replace(function=_CustomFunction(signature.graph(), job.function))

    def trace(self, sharded: bool = False) -> tuple[list[Node], list[Node]]:
        function, dtype, shapes, sources, n_scalars, sparse = self
        data_shapes = [(source.height, source.width) for source in sources]
        return trace(function, dtype, shapes, data_shapes, n_scalars, sharded, sparse)

    def graph(self) -> str:
        return repr(describe(in_order(self.trace()[1])))


@lru_cache(CACHED_PROGRAMS)
def plan_for(signature: Signature, sharded: bool = False) -> Plan:
    """Trace and schedule the function. If `sharded`, sums over a batch are taken in shards."""
    function = signature.function
    if isinstance(function, _CustomFunction) and function.graph != signature.graph():
        raise UnsupportedError("A function that changes from one call to the next")
    return schedule(*signature.trace(sharded))


def heights_of(job: Job) -> dict[int, int]:
    """Return the most rows, and the most time steps, that a batch can have."""
    sequences = job.sequences
    return {ROWS: job.max_rows, STEPS: sequences.most_steps(job.max_rows) if sequences else 0}


def most_entries(job: Job) -> int:
    """Return the most stored entries that a batch of the first data array, a CSR matrix, has."""
    return SequenceLayout(job.data[0].indptr, ()).most_steps(job.max_rows)


def _row_count(job: Job) -> int:
    """Count the rows that all the data has, or return zero if a sequence reaches beyond it."""
    if not job.sequences:
        return min(array.shape[0] for array in job.data)
    bounds, stepwise = job.sequences
    needed = [bounds[-1] if each else len(bounds) - 1 for each in stepwise]
    within = all(a.shape[0] >= n for a, n in zip(job.data, needed, strict=True))
    plain = bounds.dtype == np.int64 and bounds.flags.c_contiguous
    return len(bounds) - 1 if within and plain and np.diff(bounds, prepend=-1).min() > 0 else 0


def checked_steps(job: Job, steps: Steps) -> Steps:
    """Check every index, since native code does not. Return the steps as contiguous arrays."""
    order = None if steps.order is None else np.ascontiguousarray(steps.order, np.int64)
    starts, counts = (np.ascontiguousarray(array, np.int64) for array in steps[1:3])
    n_rows = _row_count(job)
    if (
        (order is not None and order.view(np.uint64).max() >= n_rows)
        or steps.scalars.shape != (len(starts), job.n_scalars)
        or starts.shape != counts.shape
        or starts.min() < 0
        or not 0 < counts.min() <= counts.max() <= job.max_rows
        or (starts + counts).max() > (n_rows if order is None else len(order))
    ):
        raise IndexError("The steps do not fit the job's data.")
    return Steps(order, starts, counts, np.ascontiguousarray(steps.scalars, np.float64))
