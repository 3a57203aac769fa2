"""The model of what compiling costs and saves, and guesses at how much work is still to come."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import scipy.sparse

from ann_accel.training.examples import Examples
from ann_accel.training.problem import Parameters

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
    least_saving=5e-4,
    loading_weight=1e-9,
    products=3,
    per_step=30e-6,
    per_weight=2.2e-9,
    per_row=40e-9,
    per_unit=2e-9,
)


class Work(NamedTuple):
    """What one row of X takes in a forward pass."""

    widths: list[int]
    weights: int
    matrices: int
    dense: int  # multiply-adds, without those of a sparse X
    scattered: int  # with its entries
    itemsize: int

    @classmethod
    def of(cls, parameters: Parameters, X: Any) -> "Work":
        widths = [array.size for array in parameters if array.ndim == 1]
        dense = weights = sum([array.size for array in parameters]) - sum(widths)
        scattered = 0
        if scipy.sparse.issparse(X):
            dense = weights - parameters[0].size
            scattered = X.nnz * widths[0] // X.shape[0] + 1
        matrices = len(parameters) - len(widths)
        return cls(widths, weights, matrices, dense, scattered, parameters[0].itemsize)


def break_even_rows(
    costs: Costs, work: Work, examples: Examples, step_rows: int, earlier_rows: int
) -> float:
    """Return the rows from which compiling pays."""
    X = examples.X
    layers = len(work.widths)
    scale = work.itemsize / 4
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


def predictions_to_come(examples: Examples) -> int:
    """Guess the rows that a model will be asked about. A bulk call is seldom the only one."""
    X = examples.X
    is_bulk = X.shape[0] >= BULK_ROWS or X.size * X.dtype.itemsize > UNCACHED_BYTES
    return examples.n_rows * (BULK_CALLS if is_bulk else 1)


def epochs_to_come(
    losses: Sequence[float], max_epochs: int, patience: float, tol: float | None
) -> int:
    """Guess how much longer a fit will last. `tol` is None if it stops on a validation score.

    At first only the shortest likely fit counts, so that one which converges at once never pays
    for compiling. Later, an epoch's gain is taken to fall with the square of the epochs done.
    """
    done = len(losses)
    likely = 2 * patience
    if done >= TELLING_EPOCHS:
        gain = max(losses[-4] - losses[-1], 0.0) / 3
        growth = 2.0
        if tol is not None:
            growth = math.sqrt(gain / tol) if tol else math.inf
        likely = patience + done * max(growth - 1, 0.0)
    return int(min(likely, max_epochs - done))
