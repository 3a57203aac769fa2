"""Minibatch training: what happens in each epoch, and around them."""

import math
from collections.abc import Generator
from contextlib import closing, nullcontext
from functools import partial

import numpy as np

from ann_accel.core import Arrays
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.sampler import Sampler
from ann_accel.training import stopping
from ann_accel.training.cost_model import TRAINING, epochs_to_come
from ann_accel.training.distributed import DataParallelStepper
from ann_accel.training.epochs import run_epochs
from ann_accel.training.executor import Executor
from ann_accel.training.pacing import Pacer
from ann_accel.training.problem import Problem
from ann_accel.training.state import HostArrays, Parameters, TrainState, all_finite
from ann_accel.training.stepping import BlockResult, Stepper
from ann_accel.training.usage import count_training_rows, earlier_training_rows
from ann_accel.training.validation import ValidationSet, Validator
from ann_accel.training.weighting import WeightSpread, spread_of


class Trainer:
    """Trains `state.parameters`. However `run` ends, the state holds whole steps only."""

    def __init__(
        self,
        problem: Problem,
        sampler: Sampler,
        state: TrainState,
        validation: ValidationSet | None = None,
    ) -> None:
        self._problem, self._sampler, self._state = problem, sampler, state
        self._config, self._context = config, context = problem.config, problem.context
        self._history, self._library = state.history, context.backend.library
        self._first_parameters = list(state.parameters.values()) if config.early_stopping else None
        history, group = state.history, context.group
        batch_size = min(config.batch_size, state.n_rows)
        earlier = earlier_training_rows(problem.network, state)
        if not (history.losses and state.optimizer.weight_spread):  # A checkpoint has it already.
            self._measure_weights(batch_size)

        epochs: float = config.max_iter  # Ranks cannot switch to compiled code in mid-fit.
        if group.size == 1:
            epochs = epochs_to_come([], config.max_iter, config.patience, config.tol)
        rows = math.inf if history.is_compiled else sampler.n_rows * epochs * context.copies
        own_batch = math.ceil(batch_size * sampler.n_rows / state.n_rows)
        work = problem.workload(TRAINING)
        self._executor = Executor(context.backend, work, rows, earlier, own_batch, None, group)
        kind = Stepper if group.size == 1 else DataParallelStepper
        self._stepper = kind(problem, state, self._executor, batch_size)
        calls = math.inf if self.is_compiled else epochs
        self._validator = Validator(problem, validation, calls) if validation else None

        # On the device: this epoch's parameters and its results, and a best epoch's parameters.
        self._validated: Arrays = ()
        self._validation_results: Arrays = ()
        self._queued: list[BlockResult] = []
        self._best: Arrays = ()
        self._has_diverged = False
        self._loss_sum, self._rows_trained, self._rows_reached = 0.0, 0, 0

    @property
    def is_compiled(self) -> bool:
        return self._executor.is_compiled

    def run(self) -> None:
        config, state, history, limit = self._config, self._state, self._history, None
        samples = state.optimizer.samples
        try:
            with self._stepper, self._validator or nullcontext():
                try:
                    if not history.is_finished:
                        done = len(history.losses)
                        limit = run_epochs(self, self._sampler, config, self._context, done)
                finally:
                    self._fetch_best()
        finally:
            if history.best_parameters:
                state.parameters = self._named(history.best_parameters)
            if self._has_diverged:  # Such moments would ruin any further training.
                state.optimizer.moments = {}
            state.random = self._sampler.state()
            count_training_rows(self._problem.network, state.optimizer.samples - samples)
        if not all_finite(state.arrays()):
            if not all_finite(parameters := list(state.parameters.values())):
                raise ValueError(stopping.diverged_in_epoch(state, config, parameters))
            state.optimizer.moments = {}
        if limit == "max_time":
            epoch = len(history.losses)
            history.warning = f"Training reached max_time in epoch {epoch}, before converging."
        elif limit and config.schedule.kind != "cosine":  # That is meant to run to its end.
            history.warning = (
                f"Stochastic Optimizer: Maximum iterations ({config.max_iter}) reached and the "
                "optimization hasn't converged yet."
            )

    def start_epoch(self) -> None:
        """On a GPU, the steps and their validation are all queued before the one wait for them."""
        config, losses = self._config, self._history.losses
        if losses and not self.is_compiled:
            tol = None if config.early_stopping else config.tol
            epochs = epochs_to_come(losses, config.max_iter, config.patience, tol)
            rows = epochs * self._sampler.n_rows * self._context.copies
            if self._executor.compile_if_repaid(rows) and self._validator:
                self._validator.compile()
        self._take_steps()
        self._history.is_compiled = self.is_compiled
        if not (self._queued or self._rows_trained):
            raise ValueError("sample_weight is zero for every row that is left to train on.")
        if self._validator:
            self._validated = self._stepper.peek()
            self._validation_results = self._validator.start(self._validated)

    def finish_epoch(self) -> bool:
        state, history, callback = self._state, self._history, self._context.callback
        history.losses.append(loss := self._epoch_loss())
        callback.log(f"Iteration {len(history.losses)}, loss = {loss:.8f}", is_routine=True)
        epoch = self._evaluate(loss)
        rules = stopping.STOPPING_RULES
        is_finished = any(rule(epoch, state, self._config, callback) for rule in rules)
        history.was_stopped = self._context.group.any(callback.on_epoch_end(state, self._fetch))
        history.is_finished = is_finished or history.was_stopped
        return history.is_finished

    def save(self, is_last: bool) -> None:
        def fetch() -> tuple[HostArrays, dict[str, HostArrays]]:
            self._fetch_best()
            return self._stepper.fetch()

        if self._context.checkpoint and not self._history.was_cut_short:
            self._context.checkpoint.save_if_due(self._state, self._sampler, fetch, is_last)

    def _take_steps(self) -> None:
        """Take an epoch's steps, for as long as the loss is finite and there is time."""
        context, n_rows = self._context, self._state.n_rows
        is_timed = context.deadline.end < math.inf
        lead = 0.0 if is_timed else self._executor.sizes.lead_rows / context.copies
        pacer = Pacer(self._library, lead)
        self._loss_sum, self._rows_trained, self._rows_reached, self._queued = 0.0, 0, n_rows, []
        with closing(self._blocks()) as blocks:
            for block in blocks:
                if isinstance(block.losses, np.ndarray):
                    self._add_losses(block)
                else:
                    self._queued.append(block)
                if block.done < n_rows:
                    pacer.queued(block.done)
                    context.callback.on_progress(block.done / n_rows)
                    if not (math.isfinite(self._loss_sum) and context.has_time()):
                        self._history.was_cut_short, self._rows_reached = True, block.done
                        return

    def _blocks(self) -> Generator[BlockResult, None, None]:
        stepper, earlier = self._stepper, 0
        with closing(self._sampler.epoch(stepper.batch_size, self._stage)) as windows:
            for examples, rows in windows:
                if examples or not self._executor.is_loaded:
                    stepper.load(examples or self._problem.examples)
                yield from stepper.train(rows, earlier)
                earlier += len(rows)

    def _stage(self, window: Examples) -> Examples:
        """Preprocess a window of a stream, and start on its upload."""
        window = self._state.preprocessor.examples(window, self._problem.dtype)
        return window._replace(X=self._library.stage(window.X))

    def _add_losses(self, block: BlockResult) -> None:
        losses, batch, counts, _ = block
        if not self._state.optimizer.first_loss:
            self._state.optimizer.first_loss = max(float(losses[batch == 0].sum()), 1.0)
        self._loss_sum += float(np.add.reduce(losses * counts[batch]))
        self._rows_trained += int(np.add.reduce(counts))

    def _epoch_loss(self) -> float:
        """Wait for the results. Return the mean of the batches' losses, weighted by their rows."""
        queued, optimizer = self._queued, self._state.optimizer
        arrays = [*(block.losses for block in queued), *self._validation_results]
        results = self._context.backend.end_epoch(arrays)
        for block, losses in zip(queued, results, strict=False):
            self._add_losses(block._replace(losses=losses))
        self._validation_results, self._queued = results[len(queued) :], []
        optimizer.samples += self._rows_reached
        optimizer.epochs += 1
        # Batches of no weight were skipped, but a random batch's expected weight allows for them.
        counts_skipped = self._stepper.mean_weight and self._config.shuffle
        return self._loss_sum / (self._rows_reached if counts_skipped else self._rows_trained)

    def _evaluate(self, loss: float) -> stopping.EpochResult:
        """Record the epoch's validation, and keep its parameters if they are the best."""
        history, first_loss = self._history, self._state.optimizer.first_loss
        score, has_diverged = -loss, stopping.has_diverged(loss, first_loss, self._largest_weight)
        if self._validator:
            held_loss = held_score = math.nan
            if not has_diverged:
                results = self._validation_results
                held_loss, held_score = self._validator.finish(results, self._fetch)
            history.validation_losses.append(held_loss)
            history.scores.append(held_score)
            self._context.callback.log(f"Validation score: {held_score:f}", is_routine=True)
            if self._config.early_stopping:
                has_diverged = math.isnan(held_loss)
                score = -math.inf if math.isnan(held_score) else held_score
                if score > history.best_score:
                    history.best_score, self._best = score, self._library.keep(self._validated)
        if has_diverged:
            self._has_diverged = True
            self._fetch_best()
        parameters = self._stepper.parameters
        return stopping.EpochResult(score, has_diverged, parameters, self._first_parameters)

    def _largest_weight(self) -> float:
        extremes = self._library.fetch(self._library.extremes(self._stepper.peek()))
        return max(np.abs(array).max() for array in extremes)

    def _named(self, arrays: HostArrays) -> Parameters:
        return dict(zip(self._state.parameters, arrays, strict=True))

    def _fetch(self) -> Parameters:
        return self._named(self._stepper.parameters())

    def _fetch_best(self) -> None:
        best, self._best, self._validated = self._best, (), ()
        if best:
            self._history.best_parameters = list(
                map(np.ascontiguousarray, self._library.fetch(best))
            )

    def _measure_weights(self, batch_size: int) -> None:
        """Add this call's sample weights to those that the model has been trained with."""
        examples, group, state = self._problem.examples, self._context.group, self._state
        if examples.weight is not None:
            shuffles, sampler = self._config.shuffle, self._sampler
            preprocess = partial(state.preprocessor.examples, dtype=self._problem.dtype)
            runs = partial(sampler.weights, examples, preprocess, shuffles)
            spread = spread_of(runs, sampler.n_rows, batch_size, shuffles, group)
        elif examples.stepwise:
            spread = WeightSpread(sum(group.all_gather(examples.X.shape[0])))
        else:
            spread = WeightSpread(state.n_rows)
        earlier = WeightSpread(*state.optimizer.weight_spread)
        state.optimizer.weight_spread = tuple(earlier.merged(spread))
