"""Takes the optimiser's steps over batches of rows."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.interface import Steps
from ann_accel.core import Array, Arrays
from ann_accel.core.dropout import hash_uint32
from ann_accel.core.objective import LossScalars
from ann_accel.core.optimizers import decay_factor
from ann_accel.core.steps import Train, TrainOnMicrobatch, UpdateScalars
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.split import Rows
from ann_accel.training.batches import blocks, microbatches, scalar_table
from ann_accel.training.executor import Executor
from ann_accel.training.problem import Problem
from ann_accel.training.state import HostArrays, TrainState, zeros
from ann_accel.training.weighting import WeightSpread


class BlockResult(NamedTuple):
    """What a block of batches has given."""

    losses: Array  # on the device, for each step
    batch: Rows  # that each step belongs to
    counts: Rows  # of each batch's rows
    done: int  # of the epoch's rows


class Stepper:
    """Moves the parameters and moments from a `TrainState` to the executor, and back on exit."""

    always_accumulates = False  # whether every batch is taken as microbatches

    def __init__(
        self, problem: Problem, state: TrainState, executor: Executor, batch_size: int
    ) -> None:
        self._problem, self._state = problem, state
        self.executor, self.batch_size = executor, batch_size
        network, config, own = problem.network, problem.config, state.optimizer
        assert config.optimizer is not None
        self._optimizer = optimizer = config.optimizer
        self._hyperparameters = config.hyperparameters or [v for _, v in optimizer.hyperparameters]
        if tuple(own.moments) != optimizer.moments:
            own.moments = {name: zeros(network, problem.dtype) for name in optimizer.moments}
            own.updates = 0
        self._n_kept = len(network.shapes) * (1 + len(own.moments))  # arrays of the job's state
        if config.dropout and not own.dropout_seed:  # A draw would change scikit-learn's shuffles.
            first_bias = list(state.parameters.values())[network.decays.index(False)]
            own.dropout_seed = zlib.crc32(first_bias.astype(np.float32).tobytes())
        self._accumulates = self.always_accumulates or executor.sizes.step_rows < batch_size
        # Unless it is None, a batch's loss is divided by this times its number of targets.
        self.mean_weight = WeightSpread(*own.weight_spread).expected
        self._row_weights: NDArray[Any] | None = None
        self._target_counts: Rows | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        state = self._state
        try:
            arrays, moments = self.fetch(last=True)
            parameters = dict(zip(state.parameters, arrays, strict=True))
            state.parameters, state.optimizer.moments = parameters, moments
        finally:
            self.executor.__exit__(*exception)

    def load(self, examples: Examples) -> None:
        """Start on these rows. From one window to the next, the state stays on the device."""
        self._row_weights, self._target_counts = examples.row_weights(), examples.target_counts()
        if self.executor.is_loaded:
            self.executor.replace_examples(examples)
            return
        problem, config = self._problem, self._problem.config
        kind = TrainOnMicrobatch if self._accumulates else Train
        flags = config.weight_decay > 0, bool(config.clip_norm)
        sums = zeros(problem.network, problem.dtype) if self._accumulates else []
        n_scalars = len((*LossScalars._fields, *UpdateScalars._fields, 0, *self._hyperparameters))
        function = kind(problem.objective, self._optimizer, *flags)
        self.executor.load(function, self._state.arrays() + sums, examples, n_scalars)

    def fetch(self, last: bool = False) -> tuple[HostArrays, dict[str, HostArrays]]:
        """Return the parameters and the moments, on the host."""
        arrays = self.executor.read(slice(self._n_kept), last) or self._state.arrays()
        n, names = len(self._state.parameters), self._optimizer.moments
        return arrays[:n], {name: arrays[i * n : (i + 1) * n] for i, name in enumerate(names, 1)}

    def parameters(self) -> HostArrays:
        return self.executor.read(slice(len(self._state.parameters)))

    def peek(self) -> Arrays:
        """Return the parameters on their device, where the next steps may overwrite them."""
        return self.executor.runner.peek(slice(len(self._state.parameters)))

    def train(self, rows: Rows, earlier: int) -> Iterator[BlockResult]:
        """Train on loaded rows, which follow so many others in their epoch."""
        runner, (step_rows, block_rows, _) = self.executor.runner, self.executor.sizes
        dtype = self._problem.dtype
        for block in blocks(rows, self.batch_size, self._row_weights, dtype, block_rows):
            divisors = block.weights
            if self.mean_weight:
                targets = self._count_targets(block.rows, block.starts, block.counts)
                divisors = self.mean_weight * targets
            scalars = self._scalars(earlier + block.first + block.starts, divisors, block.weights)
            steps = Steps(block.rows, block.starts, block.counts, scalars)
            batch = np.arange(len(scalars))
            if self._accumulates:
                steps, batch = microbatches(steps, step_rows)
            before = runner.steps_done()
            try:
                losses = runner.run(steps)
            finally:  # An interrupt may have left only some of the steps done.
                done = runner.steps_done() - before
                self._count_updates(int(batch[done]) if done < len(batch) else len(scalars))
            yield BlockResult(losses, batch, block.counts, earlier + block.first + len(block.rows))

    def _count_targets(self, rows: Rows, starts: Rows, counts: Rows) -> Rows:
        """Count the targets in each batch of these rows."""
        if self._target_counts is None:
            return counts
        before = np.append(0, self._target_counts[rows].cumsum())
        return before[starts + counts] - before[starts]

    def _count_updates(self, updates: int) -> None:
        self._state.optimizer.updates += updates
        self._state.history.has_updated |= updates > 0

    def _scalars(
        self, first_rows: Rows, divisors: NDArray[Any], weights: NDArray[Any]
    ) -> NDArray[np.float64]:
        """Tabulate the next batches, from their places, their divisors and their own weights."""
        config, own = self._problem.config, self._state.optimizer
        numbers = np.arange(own.updates + 1, own.updates + 1 + len(first_rows))
        place = own.epochs, first_rows, self._state.n_rows
        rates = config.schedule.rates(np, *place, own.samples, own.rate_cuts)
        loss = self._problem.loss_scalars(divisors)
        if config.dropout:
            counters = (numbers + own.dropout_seed).astype(np.uint32)
            loss = loss._replace(first_row=hash_uint32(counters))
        clip_norm: Any = config.clip_norm or 1.0
        if config.clip_norm and self.mean_weight:  # Clipping must not cancel a batch's weight.
            clip_norm = clip_norm * weights / divisors
        update = UpdateScalars(decay_factor(rates, config.weight_decay), clip_norm)
        rates = self._optimizer.step_rate(rates, numbers, *self._hyperparameters)
        return scalar_table(len(numbers), (*loss, *update, rates, *self._hyperparameters))
