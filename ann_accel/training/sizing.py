"""Decides whether a job is worth compiling, and how many rows one step may take.

Both follow from shapes and settings, never from a timing, so that a seed gives one result.
"""

from typing import Any, NamedTuple

import scipy.sparse

from ann_accel.backends import Backend
from ann_accel.backends.interface import Loader
from ann_accel.training.problem import Parameters

# A step is bounded in time, so that Ctrl-C is answered, and in memory. Larger batches go in parts.
STEP_MULTIPLY_ADDS = 2 << 30  # in the forward pass
STEP_ACTIVATIONS = 8 << 20
FEWEST_STEP_ROWS, MOST_STEP_ROWS = 256, 2048
CUDA_STEP_FACTOR = 32

# Rough costs in seconds on a current desktop core. Only their ratios matter.
COMPILING, LOADING = 0.2, 200e-6
EAGER_MULTIPLY_ADD, SPARSE_MULTIPLY_ADD, COMPILED_MULTIPLY_ADD = 15e-12, 250e-12, 6e-12
LOADING_WEIGHT = 1.5e-9


class Costs(NamedTuple):
    """What eager execution spends on a kind of step."""

    products: int  # for each layer
    per_layer: float
    per_unit: float  # for each row
    per_weight: float


PREDICTING = Costs(products=1, per_layer=5e-6, per_unit=1e-9, per_weight=0.0)
TRAINING = Costs(products=3, per_layer=30e-6, per_unit=2e-9, per_weight=4e-9)


class Sizing(NamedTuple):
    load: Loader
    step_rows: int


def size_job(
    backend: Backend,
    costs: Costs,
    parameters: Parameters,
    X: Any,
    batch_size: int,
    total_rows: int,
    earlier_rows: int = 0,
) -> Sizing:
    """Size a job that is likely to pass `total_rows` rows through the network.

    Rows from earlier calls count towards compiling, so a long series of short calls is fast too.
    """
    weights, units = sum(w.size for w in parameters[::2]), sum(b.size for b in parameters[1::2])
    multiply_adds, width, products = weights, units + X.shape[1], weights * EAGER_MULTIPLY_ADD
    if scipy.sparse.issparse(X):
        dense, sparse = weights - parameters[0].size, X.nnz * parameters[1].size // X.shape[0]
        multiply_adds, width = dense + sparse + 1, units
        products = dense * EAGER_MULTIPLY_ADD + sparse * SPARSE_MULTIPLY_ADD
    per_step = len(parameters) // 2 * costs.per_layer + weights * costs.per_weight
    saved_per_row = (
        costs.products * (products - weights * COMPILED_MULTIPLY_ADD)
        + units * costs.per_unit
        + per_step / min(batch_size, MOST_STEP_ROWS)
    )
    compiles = backend.compiles(
        saved_per_row * total_rows > LOADING + weights * LOADING_WEIGHT
        and saved_per_row * (total_rows + earlier_rows) > COMPILING
    )
    if compiles:  # Compiled code spreads a batch of sparse rows out.
        multiply_adds, width = weights, units + X.shape[1]
    rows = min(STEP_MULTIPLY_ADDS // multiply_adds, STEP_ACTIVATIONS // width, MOST_STEP_ROWS)
    rows = max(rows, FEWEST_STEP_ROWS) * (CUDA_STEP_FACTOR if backend.name == "cuda" else 1)
    return Sizing(backend.loader(compiles), min(rows, batch_size))
