"""Estimates of what compiling, or moving to a GPU, costs and saves.

They come from shapes, settings and losses, never from a timing, so that a seed gives one result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ann_accel.core.architecture import Architecture
from ann_accel.datasets.examples import Examples

TELLING_EPOCHS = 10  # Fewer say little about how a fit will go on.

# Seconds, for four-byte numbers, fitted to timings of random networks on two current cores. Only
# their ratios matter. Compiling is taken to find the disk cache empty.
EAGER_MULTIPLY_ADD, COMPILED_MULTIPLY_ADD = 7e-12, 4.2e-12
EAGER_SPARSE, COMPILED_SPARSE = 110e-12, 46e-12  # for a multiply-add with a sparse entry
UNCACHED_BYTES, UNCACHED_INPUT = 32 << 20, 1e-10  # Eager execution reads such data twice.
CPU_WEIGHT = 0.3e-9  # to update one
# These are guesses for a modest GPU, and none has been measured.
GPU_START = 2.0  # to import CuPy, create a context, and compile and check the kernels
GPU_CALL, GPU_BYTE = 2e-3, 1e-10  # to load a job, and to move one byte of it
GPU_STEP, GPU_TIME_STEP, GPU_MULTIPLY_ADD = 8e-6, 3e-6, 0.1e-12


class Costs(NamedTuple):
    """What compiling a kind of step costs, and what it saves over eager execution."""

    compiling: float
    compiling_matrix: float  # more, for each weight matrix
    least_saving: float  # in one call, to be worth loading the weights and starting threads
    loading_weight: float
    products: int  # for each layer; the rest are seconds saved
    per_step: float  # for each layer
    per_weight: float  # in each step
    per_row: float  # for each layer
    per_unit: float  # in each row


PREDICTING = Costs(
    compiling=0.11,
    compiling_matrix=0.003,
    least_saving=1e-3,
    loading_weight=0.3e-9,
    products=1,
    per_step=5e-6,
    per_weight=0.0,
    per_row=5e-9,
    per_unit=0.7e-9,
)
PREDICTING_LATER = PREDICTING._replace(compiling=0.02)  # once the compiler has been loaded
TRAINING = Costs(
    compiling=0.07,
    compiling_matrix=0.015,
    least_saving=5e-4,
    loading_weight=1e-9,
    products=3,
    per_step=30e-6,
    per_weight=1.5e-9,
    per_row=40e-9,
    per_unit=2.6e-9,
)


class Workload:
    """The work of passing rows like these through a network, or through several `members`."""

    def __init__(
        self,
        costs: Costs,
        network: Architecture,
        examples: Examples,
        dtype: np.dtype[Any],
        members: int = 1,
    ) -> None:
        X = examples.X
        self.costs, self.examples, self.itemsize = costs, examples, dtype.itemsize
        self.widths = network.sizes[1:] * members
        self.weights, self.matrices = network.n_weights * members, sum(network.decays) * members
        self.length = X.shape[0] / examples.n_rows  # of a sequence, on average
        # The multiply-adds of one row's forward pass, apart from and with a sparse X's entries.
        self.dense, self.scattered = self.weights, 0
        if hasattr(X, "nnz"):
            self.dense -= X.shape[1] * self.widths[0]
            self.scattered = X.nnz * self.widths[0] // X.shape[0] + 1

    def break_even_rows(self, step_rows: int) -> tuple[float, float]:
        """Return the rows that repay loading compiled code for a call, and compiling it."""
        costs, examples, layers = self.costs, self.examples, len(self.widths)
        scale = self.itemsize / 4
        eager = self.dense * EAGER_MULTIPLY_ADD + self.scattered * EAGER_SPARSE
        per_row = costs.products * (eager - self._forward() * COMPILED_MULTIPLY_ADD)
        per_row += sum(self.widths) * costs.per_unit
        if examples.check and examples.X.nbytes > UNCACHED_BYTES:
            per_row += examples.X.shape[1] * UNCACHED_INPUT
        per_step = layers * costs.per_step * self.length + self.weights * costs.per_weight * scale
        saved = (per_row * scale + layers * costs.per_row) * self.length + per_step / step_rows
        if saved <= 0:
            return math.inf, math.inf
        compiling = costs.compiling + self.matrices * costs.compiling_matrix
        loading = costs.least_saving + self.weights * costs.loading_weight * scale
        return loading / saved, compiling / saved

    def gpu_seconds(self, step_rows: int) -> float:
        """Estimate the time that a GPU takes for each row."""
        latency = GPU_STEP + (0.0 if self.examples.bounds is None else GPU_TIME_STEP * self.length)
        return latency / step_rows + self._multiply_adds() * GPU_MULTIPLY_ADD

    def repays_gpu(self, n_rows: int, step_rows: int, passes: int, earlier_rows: int) -> bool:
        """Tell whether so many passes gain from a GPU, and with earlier rows repay starting it."""
        on_cpu = self._multiply_adds() * COMPILED_MULTIPLY_ADD
        on_cpu += bool(self.costs.per_weight) * self.weights * CPU_WEIGHT / step_rows
        saved = on_cpu - self.gpu_seconds(step_rows)
        moved = self.examples.X.size / self.examples.n_rows * n_rows
        moved += 2 * self.costs.products * self.weights
        gain = saved * n_rows * passes - GPU_CALL - moved * self.itemsize * GPU_BYTE
        return gain > 0 and gain + saved * earlier_rows > GPU_START

    def _multiply_adds(self) -> float:
        """Count those of one row in compiled code, where one of eight-byte numbers counts twice."""
        return self.costs.products * self._forward() * self.itemsize / 4 * self.length

    def _forward(self) -> float:
        """Count the dense multiply-adds that take as long as a row's compiled forward pass."""
        sparse = self.dense + self.scattered * COMPILED_SPARSE / COMPILED_MULTIPLY_ADD
        return sparse if self.examples.stays_sparse else self.weights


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
        growth = 1.5
        if tol is not None:
            growth = math.sqrt(gain / tol) if tol else math.inf
        likely = patience + done * max(growth - 1, 0.0)
    return int(min(likely, max_epochs - done))
