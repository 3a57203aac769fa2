"""What the compiled backends share: what their code depends on, and the guard in front of it."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.interface import Job, StepFunction, Steps
from ann_accel.plan.schedule import Plan, schedule
from ann_accel.plan.trace import trace

CACHED_PROGRAMS = 128


def ceil_divide(a: Any, b: int) -> Any:
    return (a + (b - 1)) // b


class Source(NamedTuple):
    """What compiled code needs to know of a data array. Its size and strides may vary."""

    dtype: np.dtype[Any]
    width: int
    adjacent: bool  # whether a row's numbers lie side by side
    index_dtypes: tuple[np.dtype[Any], ...] = ()  # of a CSR matrix's indptr and indices

    @classmethod
    def of(cls, array: Any) -> "Source":
        width = array.shape[1]
        if hasattr(array, "indptr"):
            return cls(array.dtype, width, False, (array.indptr.dtype, array.indices.dtype))
        return cls(array.dtype, width, width == 1 or array.strides[1] == array.itemsize)


class Signature(NamedTuple):
    """What compiled code needs to know of a job. Row counts and scalars are not among it."""

    function: StepFunction
    dtype: np.dtype[Any]
    state_shapes: tuple[tuple[int, ...], ...]
    sources: tuple[Source, ...]
    n_scalars: int

    @classmethod
    def of(cls, job: Job) -> "Signature":
        shapes, sources = tuple(a.shape for a in job.state), tuple(map(Source.of, job.data))
        return cls(job.function, job.state[0].dtype, shapes, sources, job.n_scalars)


@lru_cache(CACHED_PROGRAMS)
def plan_for(signature: Signature, sharded: bool = False) -> Plan:
    function, dtype, shapes, sources, n_scalars = signature
    widths = [source.width for source in sources]
    return schedule(*trace(function, dtype, shapes, widths, n_scalars, sharded))


def checked_steps(job: Job, steps: Steps) -> Steps:
    """Native code trusts every index, so none reaches it unseen."""
    order = None if steps.order is None else np.ascontiguousarray(steps.order, np.int64)
    starts, counts = (np.ascontiguousarray(array, np.int64) for array in steps[1:3])
    n_rows = min(array.shape[0] for array in job.data)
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
