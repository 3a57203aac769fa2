"""How many rows one step may take, and how many steps run between two looks at the clock."""

import math
from typing import NamedTuple

import numpy as np

from ann_accel.backends import Backend
from ann_accel.training.cost_model import Workload
from ann_accel.training.pacing import LEAD_SECONDS


class Limits(NamedTuple):
    """A step is bounded in time, so that Ctrl-C is answered, and in memory."""

    multiply_adds: int  # of four-byte numbers, in the forward pass
    activations: int
    rows: int


LIMITS = {"cpu": Limits(2 << 30, 8 << 20, 2048), "cuda": Limits(512 << 30, 128 << 20, 65_536)}
FEWEST_STEP_ROWS = 256
EAGER_BLOCK_STEPS = 2048  # time steps count as steps here
UPDATE_MULTIPLY_ADDS = 16  # in the forward pass, that take as long as updating one weight
STEPS_IN_A_BLOCK = 2  # of the largest size
EAGER_CHUNK_BYTES = 192 << 10  # in one temporary array; larger ones miss the cache
EAGER_CHUNK_ROWS = 16_384
LARGE_WEIGHTS, LARGE_STEP_ROWS = 1 << 15, 512  # BLAS repacks the weights for each chunk.


class StepSizes(NamedTuple):
    step_rows: int  # the most in one step; a larger batch is cut into microbatches
    block_rows: int  # the most between two looks at the clock
    lead_rows: float  # the most that the host may queue ahead of a GPU


def step_sizes(
    backend: Backend, work: Workload, batch_size: int | None, is_compiled: bool, may_switch: bool
) -> StepSizes:
    """Size a job's steps. Without a `batch_size`, any cut of the rows will do.

    A job that `may_switch` to compiled code cuts its batches as that code will.
    """
    examples, limits = work.examples, LIMITS[backend.name]
    as_compiled = is_compiled or (may_switch and batch_size)
    stays_sparse = examples.stays_sparse if as_compiled else work.scattered > 0
    multiply_adds = work.dense + work.scattered if stays_sparse else work.weights
    timely = limits.multiply_adds * 4 // work.itemsize // multiply_adds
    most = limits.rows
    if not (backend.is_gpu or is_compiled or batch_size) and examples.bounds is None:
        cached = EAGER_CHUNK_BYTES // (max(work.widths) * work.itemsize)
        fewest = LARGE_STEP_ROWS if work.weights > LARGE_WEIGHTS else FEWEST_STEP_ROWS
        fewest = limits.rows if stays_sparse else fewest  # Slicing a CSR matrix is slow.
        most = min(max(cached, fewest), EAGER_CHUNK_ROWS)
    units = sum(work.widths) + (0 if stays_sparse else examples.X.shape[1])
    rows = max(min(timely, limits.activations // units), FEWEST_STEP_ROWS)
    if examples.bounds is not None:  # So many time steps must hold the longest sequences.
        longest_first = -np.sort(examples.bounds[:-1] - examples.bounds[1:])[:most]
        rows = max(int(longest_first.cumsum().searchsorted(rows, "right")), 1)
    rows = min(rows, most, batch_size or examples.n_rows)

    updates = limits.multiply_adds // (UPDATE_MULTIPLY_ADDS * work.weights)
    block_rows = STEPS_IN_A_BLOCK * min(int(timely / work.length), updates * rows)
    if not is_compiled:
        block_rows = min(block_rows, int(EAGER_BLOCK_STEPS / work.length) * rows)
    is_queued = backend.library.is_asynchronous
    lead_rows = LEAD_SECONDS / work.gpu_seconds(rows) if is_queued else math.inf
    return StepSizes(rows, block_rows, lead_rows)
