"""Decides whether a job is worth compiling, and how many rows one step may take.

Both follow from shapes, settings and losses, never from a timing, so that a seed gives one result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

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

# Rough costs in seconds, for four-byte numbers on a current processor. Only their ratios matter.
EAGER_MULTIPLY_ADD, SPARSE_MULTIPLY_ADD, COMPILED_MULTIPLY_ADD = 15e-12, 150e-12, 8e-12
LOADING_WEIGHT = 1e-9
TELLING_EPOCHS = 10  # Fewer say little about how a fit will go on.


class Costs(NamedTuple):
    """What compiling a kind of step costs, and what it saves over eager execution."""

    compiling: float
    least_saving: float  # in one call, to be worth loading the weights and starting threads
    products: int  # for each layer
    per_layer: float
    per_unit: float  # for each row
    per_weight: float


PREDICTING = Costs(0.15, 2e-3, products=1, per_layer=5e-6, per_unit=1e-9, per_weight=0.0)
TRAINING = Costs(0.3, 1e-3, products=3, per_layer=30e-6, per_unit=2e-9, per_weight=2.5e-9)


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
    X, n_rows, limits = examples.X, examples.n_rows, LIMITS[backend.name]
    itemsize, sparse, length = parameters[0].itemsize, scipy.sparse.issparse(X), X.shape[0] / n_rows
    widths = [array.size for array in parameters if array.ndim == 1]
    weights = sum(array.size for array in parameters) - sum(widths)
    matrices = len(parameters) - len(widths)
    dense = weights - sparse * parameters[0].size
    scattered = X.nnz * widths[0] // X.shape[0] + 1 if sparse else 0

    products = dense * EAGER_MULTIPLY_ADD + scattered * SPARSE_MULTIPLY_ADD
    compiled_products = dense + 8 * scattered if examples.stays_sparse else weights
    per_row = costs.products * (products - compiled_products * COMPILED_MULTIPLY_ADD)
    per_row += sum(widths) * costs.per_unit
    per_step = len(widths) * costs.per_layer * length + weights * costs.per_weight * itemsize / 4
    saved = per_row * length * itemsize / 4 + per_step / min(batch_size or n_rows, limits.rows)
    compiling = costs.compiling * (4 + matrices) / 6  # The figures are for two layers.
    loading = costs.least_saving + weights * LOADING_WEIGHT
    break_even = max(loading / saved, compiling / saved - earlier_rows) if saved > 0 else math.inf
    compiles = backend.compiles(total_rows > break_even)
    if compiles or not backend.compiles(would_pay=True):
        break_even = math.inf

    stays_sparse = examples.stays_sparse if compiles else sparse
    timely = (
        limits.multiply_adds * 4 // itemsize // (dense + scattered if stays_sparse else weights)
    )
    rows = min(timely, limits.activations // (sum(widths) + (0 if stays_sparse else X.shape[1])))
    if examples.bounds is not None:  # So far these are time steps.
        longest_first = -np.sort(examples.bounds[:-1] - examples.bounds[1:])[: limits.rows]
        rows = max(
            int(longest_first.cumsum().searchsorted(max(rows, FEWEST_STEP_ROWS), "right")), 1
        )
    else:
        if backend.name == "cpu" and not (compiles or sparse or batch_size):
            rows = min(rows, EAGER_CHUNK_BYTES // (max(widths) * itemsize))
        rows = max(min(rows, limits.rows), FEWEST_STEP_ROWS)
    rows = min(rows, batch_size or n_rows)
    updates = limits.multiply_adds // (UPDATE_MULTIPLY_ADDS * weights)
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
