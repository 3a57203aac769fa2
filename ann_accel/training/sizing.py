"""Decides whether a job is worth compiling, and how many rows one step may take.

Both follow from shapes, settings and losses, never from a timing, so that a seed gives one result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ann_accel.backends import Backend
from ann_accel.backends.interface import Loader
from ann_accel.training.examples import Examples
from ann_accel.training.problem import Parameters


class Limits(NamedTuple):
    """A step is bounded in time, so that Ctrl-C is answered, and in memory."""

    multiply_adds: int  # of four-byte numbers, in the forward pass
    activations: int
    rows: int


LIMITS = {"cpu": Limits(2 << 30, 8 << 20, 2048), "cuda": Limits(512 << 30, 128 << 20, 65_536)}
FEWEST_STEP_ROWS = 256
TRIFLING_MULTIPLY_ADDS = 250_000  # too few for BLAS to start threads
TRIFLING_ROWS = 16  # too few to repay loading the weights into compiled code
EAGER_BLOCK_STEPS = 2048  # time steps count as steps here
UPDATE_MULTIPLY_ADDS = 16  # in the forward pass, that take as long as updating one weight
STEPS_IN_A_BLOCK = 2  # of the largest size: the work between two looks at the clock
EAGER_CHUNK_BYTES = 192 << 10  # in one temporary array; larger ones miss the cache
EAGER_CHUNK_ROWS = 16_384
BULK_ROWS, BULK_CALLS = 250_000, 20
TELLING_EPOCHS = 10  # Fewer say little about how a fit will go on.

# Seconds, for four-byte numbers, fitted to timings of random networks on two current cores. Only
# their ratios matter.
EAGER_MULTIPLY_ADD, COMPILED_MULTIPLY_ADD = 10e-12, 4.2e-12
SPARSE_FACTOR = 11  # by which either takes longer for a sparse entry
UNCACHED_BYTES, UNCACHED_INPUT = 32 << 20, 1e-10  # Eager execution reads such data twice.


class Costs(NamedTuple):
    """What compiling a kind of step costs, and what it saves over eager execution."""

    compiling: float
    compiling_matrix: float
    least_saving: float  # in one call, to be worth loading the weights and starting threads
    loading_weight: float
    products: int  # for each layer
    per_step: float  # for each layer
    per_weight: float  # in each step
    per_row: float  # for each layer
    per_unit: float  # in each row


PREDICTING = Costs(
    compiling=0.08,
    compiling_matrix=0.003,
    least_saving=1e-3,
    loading_weight=0.3e-9,
    products=1,
    per_step=5e-6,
    per_weight=0.0,
    per_row=5e-9,
    per_unit=0.7e-9,
)
TRAINING = Costs(
    compiling=0.11,
    compiling_matrix=0.02,
    least_saving=2e-4,
    loading_weight=1e-9,
    products=3,
    per_step=30e-6,
    per_weight=2.2e-9,
    per_row=40e-9,
    per_unit=2e-9,
)


class Sizing(NamedTuple):
    load: Loader
    step_rows: int
    compiled: bool
    break_even: float  # the rows for which an eager job would be compiled instead
    block_rows: int


def is_trifling(backend: Backend, parameters: Parameters, examples: Examples) -> bool:
    """Tell a prediction that would be one eager step on the host, and take less than its sizing."""
    rows, weights = examples.X.shape[0], sum([array.size for array in parameters])
    plain = backend.name == "cpu" and backend.jit in ("auto", False) and examples.bounds is None
    unthreaded = rows <= FEWEST_STEP_ROWS and rows * weights <= TRIFLING_MULTIPLY_ADDS
    return plain and (unthreaded or (rows <= TRIFLING_ROWS and backend.n_threads is None))


class _Work(NamedTuple):
    """What one row of X takes in a forward pass."""

    widths: list[int]
    weights: int
    matrices: int
    dense: int  # multiply-adds, without those of a sparse X
    scattered: int  # with its entries
    itemsize: int

    @classmethod
    def of(cls, parameters: Parameters, X: Any) -> "_Work":
        widths = [array.size for array in parameters if array.ndim == 1]
        dense = weights = sum([array.size for array in parameters]) - sum(widths)
        scattered = 0
        if scipy.sparse.issparse(X):
            dense, scattered = weights - parameters[0].size, X.nnz * widths[0] // X.shape[0] + 1
        matrices = len(parameters) - len(widths)
        return cls(widths, weights, matrices, dense, scattered, parameters[0].itemsize)


def _break_even(
    costs: Costs, work: _Work, examples: Examples, step_rows: int, earlier_rows: int
) -> float:
    """Return the rows from which compiling pays."""
    X, layers, scale = examples.X, len(work.widths), work.itemsize / 4
    length = X.shape[0] / examples.n_rows
    eager = work.dense + SPARSE_FACTOR * work.scattered
    compiled = eager if examples.stays_sparse else work.weights
    per_row = costs.products * (eager * EAGER_MULTIPLY_ADD - compiled * COMPILED_MULTIPLY_ADD)
    per_row += sum(work.widths) * costs.per_unit
    if examples.check and X.nbytes > UNCACHED_BYTES:
        per_row += X.shape[1] * UNCACHED_INPUT
    per_step = layers * costs.per_step * length + work.weights * costs.per_weight * scale
    saved = (per_row * scale + layers * costs.per_row) * length + per_step / step_rows
    if saved <= 0:
        return math.inf
    compiling = costs.compiling + work.matrices * costs.compiling_matrix
    loading = costs.least_saving + work.weights * costs.loading_weight * scale
    return max(loading / saved, compiling / saved - earlier_rows)


def _step_rows(limits: Limits, work: _Work, examples: Examples, timely: int, spreads: bool) -> int:
    """Return the most rows that a step may take. `spreads`: whether it holds X as a dense block."""
    units = sum(work.widths) + (examples.X.shape[1] if spreads else 0)
    rows = max(min(timely, limits.activations // units), FEWEST_STEP_ROWS)
    if examples.bounds is None:
        return min(rows, limits.rows)
    longest_first = -np.sort(examples.bounds[:-1] - examples.bounds[1:])[: limits.rows]
    return max(int(longest_first.cumsum().searchsorted(rows, "right")), 1)


def predictions_to_come(examples: Examples) -> int:
    """Guess the rows that a model will be asked about. A bulk call is seldom the only one."""
    X = examples.X
    is_bulk = X.shape[0] >= BULK_ROWS or X.size * X.dtype.itemsize > UNCACHED_BYTES
    return examples.n_rows * (BULK_CALLS if is_bulk else 1)


def size_job(
    backend: Backend,
    costs: Costs,
    parameters: Parameters,
    examples: Examples,
    total_rows: int,
    earlier_rows: int = 0,
    batch_size: int | None = None,
) -> Sizing:
    """Size a job that is likely to pass `total_rows` rows through the network.

    The rows that a model has already been trained on count towards the cost of compiling, so a
    long series of short calls is fast too. Without a `batch_size`, any cut of the rows will do.
    """
    work, limits = _Work.of(parameters, examples.X), LIMITS[backend.name]
    wanted, length = batch_size or examples.n_rows, examples.X.shape[0] / examples.n_rows
    break_even = _break_even(costs, work, examples, min(wanted, limits.rows), earlier_rows)
    compiles = backend.compiles(total_rows > break_even)
    if compiles or not backend.compiles(would_pay=True):
        break_even = math.inf

    stays_sparse = examples.stays_sparse if compiles else work.scattered > 0
    multiply_adds = work.dense + work.scattered if stays_sparse else work.weights
    timely = limits.multiply_adds * 4 // work.itemsize // multiply_adds
    if backend.name == "cpu" and not (compiles or batch_size) and examples.bounds is None:
        cached = EAGER_CHUNK_BYTES // (max(work.widths) * work.itemsize)
        fewest = limits.rows if stays_sparse else FEWEST_STEP_ROWS  # Slicing a CSR matrix is slow.
        limits = limits._replace(rows=min(max(cached, fewest), EAGER_CHUNK_ROWS))
    rows = min(_step_rows(limits, work, examples, timely, not stays_sparse), wanted)

    updates = limits.multiply_adds // (UPDATE_MULTIPLY_ADDS * work.weights)
    block_rows = STEPS_IN_A_BLOCK * min(int(timely / length), updates * rows)
    if not compiles:
        block_rows = min(block_rows, int(EAGER_BLOCK_STEPS / length) * rows)
    return Sizing(backend.loader(compiles), rows, compiles, break_even, block_rows)


def epochs_to_come(
    losses: Sequence[float], max_epochs: int, patience: float, tol: float | None
) -> int:
    """Guess how much longer a fit will last. `tol` is None if it stops on a validation score.

    At first only the shortest likely fit counts, so that one which converges at once never pays
    for compiling. Later, an epoch's gain is taken to fall with the square of the epochs done.
    """
    done, likely = len(losses), 2 * patience
    if done >= TELLING_EPOCHS:
        gain = max(losses[-4] - losses[-1], 0.0) / 3
        growth = 2.0 if tol is None else math.sqrt(gain / tol) if tol else math.inf
        likely = patience + done * max(growth - 1, 0.0)
    return int(min(likely, max_epochs - done))
