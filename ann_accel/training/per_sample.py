"""The perceptron's training: one sample at a time, with each unit stopping on its own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.per_sample import PerSampleJob
from ann_accel.core import Arrays
from ann_accel.core.perceptron import Learn, Rates, Units, norms
from ann_accel.data.statistics import Floats
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.sampler import ArraySampler
from ann_accel.training.batches import scalar_table
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.epochs import run_epochs
from ann_accel.training.executor import compiles_per_sample
from ann_accel.training.pacing import LEAD_SECONDS, Pacer
from ann_accel.training.state import all_finite
from ann_accel.training.stopping import stale_epochs

SPARSE_BIAS_RATE = 0.01  # scikit-learn's: the bias is updated far more often than a sparse weight
SMALLEST_SCALE = 1e-50  # of the weights, at which it is multiplied into them
BLOCK_ROWS, BLOCK_WORK = 16_384, 1 << 26  # in one native call; the work is units times entries
GPU_ENTRY = 20e-9  # the seconds that a GPU takes for each of a row's entries, by estimate


class PerceptronRule(NamedTuple):
    """The learning rate, and the strengths of the L2 and L1 penalties."""

    rate: float
    fits_bias: bool
    l2: float
    l1: float


class FirstUnits(NamedTuple):
    """What training starts from, with an entry or a row for each unit. See `Units`."""

    weights: Floats
    bias: Floats
    label: Any
    inside: Any
    outside: Any


class PerSampleTrainer:
    """After `run`, `weights` returns the result, and `mistakes` has a row for each epoch.

    During `run`, the state and what `weights` returns are on the backend's device. Under early
    stopping, `score` returns each unit's accuracy on the validation rows.
    """

    def __init__(
        self,
        examples: Examples,
        sampler: ArraySampler,
        start: FirstUnits,
        rule: PerceptronRule,
        config: TrainConfig,
        context: Context,
        score: Callable[[Arrays], Floats] | None = None,
    ) -> None:
        self._examples, self._sampler, self._rule, self._score = examples, sampler, rule, score
        self._config, self._context, self._library = config, context, context.backend.library
        self.is_compiled = compiles_per_sample(context.backend)
        n = len(start.bias)
        self._wide = np.zeros((2 if rule.l1 > 0 else 1, *start.weights.shape))
        self._wide[0] = start.weights
        self._narrow = np.zeros((len(Units._fields), n, 1))
        units = Units(*self._narrow[..., 0])
        units.bias[:], units.label[:] = start.bias, start.label
        units.inside[:], units.outside[:] = start.inside, start.outside
        self._penalized = bool(rule.l1 or rule.l2)
        if self._penalized:
            units.squares[:], units.sizes[:] = (norm[:, 0] for norm in norms(np, self._wide[0]))
        self._active = np.arange(n)
        self._stale, self._best = np.zeros(n), np.full(n, -np.inf)
        self._scale, self._owed = 1.0, 0.0
        self.mistakes: list[NDArray[np.int64]] = []

    def run(self) -> bool:
        """Train, and return whether some unit had not stopped by the last epoch."""
        job, library = PerSampleJob(Learn(self._penalized), self._examples.data), self._library
        with self._context.backend.per_sample_loader(self.is_compiled)(job) as self._runner:
            self._wide, self._narrow = library.upload(self._wide), library.upload(self._narrow)
            limit = run_epochs(self, self._sampler, self._config, self._context)
            self._wide, self._narrow = library.fetch([self._wide, self._narrow])
        return limit is not None

    def weights(self) -> Arrays:
        return [self._wide[0].T, Units(*self._narrow).bias[:, 0]]

    def save(self, is_last: bool) -> None:
        """A perceptron has no checkpoints."""

    def start_epoch(self) -> None:
        rows = self._sampler.training
        X = self._examples.X
        rate, fits_bias, l2, l1 = self._rule
        sparse = hasattr(X, "nnz")
        entries = X.nnz // X.shape[0] + 1 if sparse else X.shape[1]
        size = min(BLOCK_ROWS, BLOCK_WORK // (entries * len(self._active)))
        shrink = max(1.0 - rate * l2, SMALLEST_SCALE)
        if shrink < 1:
            size = min(size, int(math.log(SMALLEST_SCALE) / math.log(shrink)))
        size = max(size, 1)
        bias_rate = 0.0
        if fits_bias:
            bias_rate = SPARSE_BIAS_RATE if sparse else 1.0
        units = Units(*self._narrow)
        units.cost[self._which()] = units.mistakes[self._which()] = 0.0
        self._write()
        pacer = Pacer(self._library, LEAD_SECONDS / GPU_ENTRY / entries)
        for first in range(0, len(rows), size):
            block = rows[first : first + size]
            changing: tuple[Any, ...] = (1.0, 1.0, 0.0)
            if self._penalized:
                scales = np.append(self._scale, np.full(len(block), shrink)).cumprod()
                owed = np.append(self._owed, np.full(len(block), rate * l1)).cumsum()
                changing = scales[:-1], scales[1:], owed[1:]
                self._scale, self._owed = scales[-1], owed[-1]
            self._runner.run(
                block, scalar_table(len(block), Rates(rate, bias_rate, l2, l1, *changing))
            )
            if first + size < len(rows):
                pacer.queued(first + size)
            if self._scale < SMALLEST_SCALE:
                self._read()
                self._write()
        self._read()

    def _write(self) -> None:
        which = self._which()
        self._runner.write(self._wide[:, which], self._narrow[:, which])

    def _read(self) -> None:
        """Take the active units back, with the scale multiplied in."""
        wide, narrow = self._runner.read()
        if self._scale != 1:
            units = Units(*narrow)
            for array, power in ((wide[0], 1), (units.squares, 2), (units.sizes, 1)):
                array *= self._scale**power
        self._wide[:, self._which()], self._narrow[:, self._which()] = wide, narrow
        self._scale = 1.0

    def _which(self) -> slice | NDArray[np.int64]:
        return slice(None) if len(self._active) == len(self._stale) else self._active

    def finish_epoch(self) -> bool:
        units, active = Units(*self._narrow[..., 0]), self._active
        extremes = self._library.extremes([self._wide[0], units.bias])
        mistakes, cost, *extremes = self._library.fetch([units.mistakes, units.cost, *extremes])
        self.mistakes.append(mistakes.astype(np.int64))
        if not all_finite([cost, *extremes]):
            raise ValueError(
                f"Floating-point under-/overflow occurred at epoch #{len(self.mistakes)}. "
                "Scale the inputs, or lower eta0."
            )
        costs = cost / len(self._sampler.training)
        scores = self._score(self.weights()) if self._score else -costs
        if self._context.callback.is_verbose:
            line = f"{self.mistakes[-1].sum()} mistakes, objective = {costs.mean():.6f}"
            validation = f", validation score = {scores.mean():.6f}" if self._score else ""
            self._context.callback.log(f"Epoch {len(self.mistakes)}: {line}{validation}")
        self._stale = stale_epochs(self._stale, self._best, scores, self._config.tol)
        self._best = np.maximum(self._best, scores)
        self._active = active[self._stale[active] <= self._config.patience]
        return not len(self._active)
