"""Checks a program against NumPy on its first use on a GPU, before any result depends on it.

The check takes one short step on synthetic numbers. The user's own would make a poor test: their
moments start at zero, their updates are tiny, and their data may be extreme.
"""

import copy
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ann_accel.backends.compiled import DataFormat
from ann_accel.backends.cuda import device
from ann_accel.forking import held_across_fork
from ann_accel.plan.graph import UnsupportedError

ROWS = 5  # a whole tile and a part of one
# The error allowed in each array, as a share of what the rows have added to it. Rounding is allowed
# for by counting a share of the whole array too.
TOLERANCES = {"float64": 1e-7, "float32": 5e-3, "tf32": 0.15, "bfloat16": 0.4}
ROUNDING_SHARE = 1e-3
# Rounding can flip a unit such as a ReLU, so a check may retry. A wrong kernel fails every time.
DRAWS = 8
SPARSE_ENTRIES = 8  # in a row, at most

_lock = held_across_fork(threading.RLock())
_verdicts: dict[Hashable, Exception | None] = {}


class CaptureError(RuntimeError):
    """A graph could not be made. None of the steps that were asked for has been taken."""


class WrongResultError(RuntimeError):
    """Compiled code disagrees with NumPy."""


def verify(key: Hashable, precision: str, error_of: Callable[[np.random.Generator], float]) -> None:
    """Raise an error if a program fails its check. The result is cached under `key`.

    `error_of` draws a job, runs it both ways and returns their `relative_error`.
    """
    with _lock:
        if key not in _verdicts:
            _verdicts[key] = _verdict(TOLERANCES[precision], error_of)
    if verdict := _verdicts[key]:
        raise copy.copy(verdict)


def _verdict(
    tolerance: float, error_of: Callable[[np.random.Generator], float]
) -> Exception | None:
    random = np.random.default_rng(0)
    try:
        for _ in range(DRAWS):
            if (error := error_of(random)) <= tolerance:
                return None
    except Exception as failure:
        if device.is_passing(failure) or isinstance(failure, CaptureError):
            raise  # It may work next time.
        return copy.copy(failure)  # A copy has no traceback, and so holds no arrays.
    return WrongResultError(
        f"The compiled CUDA code failed its check: a trial step differs from NumPy's by a "
        f"relative error of {error:.2g}. Use jit=False."
    )


def warn_of(error: Exception) -> None:
    text = f"CUDA runs eagerly, which is slower, because of a {type(error).__name__}: {error}"
    warnings.warn(text, RuntimeWarning, stacklevel=1)


@contextmanager
def tolerating(is_optional: bool) -> Iterator[None]:
    """Where compiled code `is_optional`, turn a failure to build it into a warning.

    A function that cannot be compiled is not a failure of the GPU, so the caller gets that error.
    """
    try:
        yield
    except Exception as error:
        if not is_optional or isinstance(error, UnsupportedError) or device.is_passing(error):
            raise
        warn_of(error)


@np.errstate(all="ignore")
def relative_error(
    results: Iterable[NDArray[Any]], expected: Iterable[NDArray[Any]], baselines: Iterable[Any]
) -> float:
    """Return the worst error of any array, over the expected array's distance from its baseline.

    A NaN is right only where NumPy has one.
    """
    worst = 0.0
    for ours, theirs, baseline in zip(results, expected, baselines, strict=True):
        signal = theirs - baseline
        if not np.isfinite(signal).all():
            agrees = ~np.isfinite(theirs) & ~np.isfinite(ours)
            ours, theirs = np.where(agrees, 0, ours), np.where(agrees, 0, theirs)
            signal = np.nan_to_num(signal, posinf=0, neginf=0)
        size = np.linalg.norm(signal) + ROUNDING_SHARE * (np.linalg.norm(theirs) + ROUNDING_SHARE)
        error = np.linalg.norm(ours - theirs) / size
        worst = max(worst, float(np.nan_to_num(error, nan=np.inf, posinf=np.inf)))
    return worst


def synthetic_state(
    random: np.random.Generator, like: Sequence[NDArray[Any]]
) -> list[NDArray[Any]]:
    """Return arrays of the same shapes, with negative entries only where those have some.

    Each matrix is a window that slides over one row of numbers, so it takes no memory. It moves
    by two, or a square matrix would equal its transpose.
    """
    state = []
    for array in like:
        height, width = (1, *array.shape)[-2:]
        numbers = random.uniform(0.25, 1.0, 2 * height + width - 2)
        if array.min() < 0:
            numbers *= random.choice([-1.0, 1.0], len(numbers)) / np.sqrt(height)
        else:
            numbers /= height
        windows = sliding_window_view(numbers.astype(array.dtype), width)[::2]
        state.append(windows if array.ndim == 2 else windows[0])
    return state


def synthetic_data(random: np.random.Generator, source: DataFormat, rows: int, width: int) -> Any:
    """Return an array that compiled code reads as it would read this source."""
    if source.index_dtypes:
        count = min(width, SPARSE_ENTRIES)
        columns = [np.sort(random.choice(width, count, replace=False)) for _ in range(rows)]
        indptr_dtype, index_dtype = source.index_dtypes
        matrix = scipy.sparse.csr_array((rows, width), dtype=source.dtype)
        matrix.data = random.random(rows * count).astype(source.dtype)
        matrix.indices = np.concatenate(columns).astype(index_dtype)
        matrix.indptr = np.arange(rows + 1, dtype=indptr_dtype) * count
        return matrix
    is_float = source.dtype.kind == "f"
    numbers = random.random((rows, width)) if is_float else random.integers(2, size=(rows, width))
    return numbers.astype(source.dtype)
