"""Eager execution, one array operation at a time: the reference for all compiled code."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends import blas
from ann_accel.backends.interface import Job, Steps
from ann_accel.backends.sequences import Packed


class ArrayLibrary:
    """An array library: its namespace, and the transfers that the array API does not cover.

    The methods are those of a synchronous library, such as NumPy. `cuda.gpu.GPU` overrides them.

    Parameters
    ----------
    xp : namespace
    upload : callable
        Brings a host array or a CSR matrix to the device.
    download : callable
        Brings an array to the host.
    take : callable
        Picks a matrix's rows, by an index array or a slice.
    """

    is_asynchronous = False  # whether a call only queues its work

    def __init__(
        self,
        xp: Any,
        upload: Callable[[Any], Any],
        download: Callable[[Any], NDArray[Any]],
        take: Callable[[Any, Any], Any] = operator.getitem,
    ) -> None:
        self.xp, self.upload, self.download, self.take = xp, upload, download, take

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context that surrounds all use of the device."""
        return nullcontext()

    def share(self, array: Any) -> Any:
        """Upload data that nothing will modify, once for all the jobs within one `scope`."""
        return self.upload(array)

    def stage(self, array: Any) -> Any:
        """Upload a matrix from a background thread, while the device computes."""
        return array

    def fetch(self, arrays: Sequence[Any]) -> list[NDArray[Any]]:
        """Download several arrays, with one wait for the device."""
        return [self.download(array) for array in arrays]

    def keep(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Return device copies of what `Runner.peek` gave, if later steps could overwrite it."""
        return arrays

    def extremes(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Return stand-ins that are quick to fetch, with the same largest magnitude and NaNs."""
        return arrays

    def wait(self) -> None:
        """Return once the work queued so far is done."""

    def marker(self) -> Callable[[], bool]:
        """Return a function that tells whether the work queued so far is done."""
        return lambda: True

    def room(self) -> float:
        """Return the device's free bytes, if it has memory of its own."""
        return math.inf


# These bypass NumPy's Python wrappers, which cost more than the arithmetic on a small array.
_DIRECT = {
    "sum": lambda x, axis=None, **options: np.add.reduce(x, axis, **options),
    "max": lambda x, axis=None, **options: np.maximum.reduce(x, axis, **options),
    "argmax": np.ndarray.argmax,
    "astype": np.array,  # which also takes scalars
}
NUMPY = ArrayLibrary(SimpleNamespace(**vars(np) | _DIRECT), upload=lambda a: a, download=np.asarray)


class EagerRunner:
    """Calls a job's function on each batch. The data and the state stay on the device."""

    def __init__(self, library: ArrayLibrary, job: Job) -> None:
        self._library, self._function, self._sequences = library, job.function, job.sequences
        self._host_dtype = job.state[0].dtype
        self._dtype = getattr(library.xp, self._host_dtype.type.__name__)
        self._data = [library.share(array) for array in job.data]
        # The size of a sparse batch follows from its rows, so their numbers stay on the host.
        self._is_sparse = any(hasattr(array, "indptr") for array in job.data)
        # One attribute, so that no interrupt can fall between the count and the state.
        self._progress: tuple[int, Sequence[Any]] = (0, [])
        self.write(job.state)

    def run(self, steps: Steps) -> Any:
        xp = self._library.xp
        outputs = self._outputs(steps)
        first = next(outputs)
        if len(steps.counts) == 1:
            return first[None] if first.ndim == 0 else first
        if first.ndim == 0:
            return xp.stack([first, *outputs])
        if self._sequences:
            return xp.concat([first, *outputs])
        joined = xp.empty(
            (int(steps.counts.sum()), first.shape[1]), dtype=self._dtype, device=first.device
        )
        end = first.shape[0]
        joined[:end, :] = first
        for output in outputs:
            joined[end : end + output.shape[0], :] = output
            end += output.shape[0]
        return joined

    def _outputs(self, steps: Steps) -> Iterator[Any]:
        order = steps.order
        if order is not None and not (self._sequences or self._is_sparse):
            order = self._library.upload(order)
        for start, count, scalars in zip(*(column.tolist() for column in steps[1:]), strict=True):
            rows = slice(start, start + count) if order is None else order[start : start + count]
            xp, batch = self.batch(rows)
            done, state = self._progress
            state, output = self._function(xp, state, batch, scalars)
            if output.dtype != self._dtype:  # NumPy widens float32 that meets a mask or a float64.
                *state, output = (xp.astype(array, self._dtype) for array in (*state, output))
            self._progress = (done + 1, state)
            if self._sequences and output.ndim:
                output = self._taken(output, self._library.upload(xp.unpacking(output.shape[0])))
            yield output

    def batch(self, rows: Any) -> tuple[Any, list[Any]]:
        """Return the namespace and the arrays that the function gets for some rows."""
        library, sequences = self._library, self._sequences
        if not sequences:
            return library.xp, [self._taken(array, rows) for array in self._data]
        xp = Packed(library.xp, sequences.bounds, rows)
        indices = [library.upload(xp.sequence_rows), library.upload(xp.step_rows)]
        pairs = zip(self._data, sequences.stepwise, strict=True)
        return xp, [self._taken(array, indices[stepwise]) for array, stepwise in pairs]

    def _taken(self, array: Any, rows: Any) -> Any:
        if not (isinstance(rows, slice) and rows == slice(0, array.shape[0])):
            array = self._library.take(array, rows)
        return array if array.dtype == self._dtype else self._library.xp.astype(array, self._dtype)

    def steps_done(self) -> int:
        return self._progress[0]

    def read(self, part: slice, last: bool = False) -> list[NDArray[Any]]:
        done, state = self._progress
        copy = None if last and done else True  # Steps make new arrays, which need no copy.
        arrays = state[part] if self._library is NUMPY else self._library.fetch(state[part])
        return [np.array(array, self._host_dtype, copy=copy, order="C") for array in arrays]

    def peek(self, part: slice) -> Sequence[Any]:
        return self._progress[1][part]

    def write(self, state: Sequence[Any], first: int = 0) -> None:
        done, old = self._progress
        new = state if self._library is NUMPY else map(self._library.upload, state)
        self._progress = (done, [*old[:first], *new, *old[first + len(state) :]])


@contextmanager
def load(library: ArrayLibrary, n_threads: int | None, job: Job) -> Iterator[EagerRunner]:
    threads = nullcontext() if n_threads is None else blas.limited(n_threads)
    # Overflow needs no warning: some formulas rely on it, and callers check for divergence.
    with library.scope(), np.errstate(all="ignore"), threads:
        runner = EagerRunner(library, job)
        try:
            yield runner
        finally:
            runner.__dict__.clear()  # This frees GPU memory even if the runner is still held.


@np.errstate(all="ignore")
def call(job: Job) -> NDArray[Any]:
    """Call a job's function once on all of its rows, in NumPy, and return the output."""
    dtype = job.state[0].dtype
    data = [array.astype(dtype, copy=False) for array in job.data]
    return np.asarray(job.function(NUMPY.xp, job.state, data, ())[1], dtype)
