"""Gradient descent in batches: its epochs, and its rules for stopping."""

import math
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing

import numpy as np

from ann_accel.training.checkpoints import Checkpoint
from ann_accel.training.epochs import Settings, Watcher, run_epochs, tally
from ann_accel.training.examples import Examples
from ann_accel.training.order import RowOrder
from ann_accel.training.payoff import TRAINING, epochs_to_come
from ann_accel.training.problem import Parameters, Problem, all_finite
from ann_accel.training.record import Record, divergence
from ann_accel.training.rules import Rule
from ann_accel.training.sizing import size_job
from ann_accel.training.stepping import Outcome, SharedStepper, Stepper
from ann_accel.training.validation import Validation, Validator, validator
from ann_accel.training.windows import WindowOrder

# Finite numbers have diverged once (the loss over the very first batch's, the largest weight)
# passes one of these pairs. New data can raise the loss alone, and a log-loss is capped.
DIVERGED = ((1e8, 1e4), (2.0, 1e10))


class Descent:
    """Trains `record.parameters`. However it ends, the record holds whole steps only."""

    def __init__(
        self,
        problem: Problem,
        rule: Rule,
        settings: Settings,
        order: RowOrder | WindowOrder,
        record: Record,
        watcher: Watcher,
        validation: Validation | None = None,
        ready: Callable[[Examples], Examples] = lambda window: window,
    ) -> None:
        self._problem, self._rule, self._settings, self._order = problem, rule, settings, order
        self._record, self._memory, self._watcher = record, record.memory, watcher
        self._validation, self._ready = validation, ready
        self._stops_early = bool(validation and validation.decides)
        self._first_parameters = record.parameters if self._stops_early else []
        self._n_rows = sum(problem.ranks.gather(order.n_rows))
        self._stack = ExitStack()
        self._validate: Validator | None = None

    def run(self, checkpoint: Checkpoint | None = None) -> None:
        record = self._record

        def after(is_over: bool, is_last: bool) -> None:
            record.is_over = is_over
            if checkpoint and not record.was_cut:
                checkpoint.offer(record, self._stepper.state, self._order.bookmark, is_last)

        done = len(record.losses)
        if not done:
            record.earlier_samples = self._memory.samples
        limit = None
        try:
            with self._stack:
                if not record.is_over:
                    self._start()
                    limit = run_epochs(self, self._settings, self._watcher, done, after)
        finally:
            record.parameters = record.best or record.parameters
        if not all_finite(record.parameters):
            raise ValueError(self._divergence(record.parameters))
        if not all_finite(self._memory.moments):
            self._memory.moments = []
        if limit == "max_time":
            record.warning = (
                f"Training reached max_time in epoch {len(record.losses)}, unconverged."
            )
        elif limit and self._rule.schedule.kind != "cosine":  # That is meant to run to its end.
            record.warning = (
                f"Stochastic Optimizer: Maximum iterations ({self._settings.max_epochs}) reached "
                "and the optimization hasn't converged yet."
            )

    def _start(self) -> None:
        record = self._record
        max_epochs, _, tol, patience = self._settings
        ranks, own_rows = self._problem.ranks, self._order.n_rows
        epochs = max_epochs if ranks.size > 1 else epochs_to_come([], max_epochs, patience, tol)
        batch_size = math.ceil(self._rule.batch_size * own_rows / self._n_rows)
        rows = (own_rows * epochs * self._problem.copies, record.earlier_samples, batch_size)
        for _ in range(2):  # What one rank compiles, all do; and then so does the validation.
            if record.compiled:
                self._problem = self._problem.compiled()
            problem = self._problem
            sizing = size_job(problem.backend, TRAINING, record.parameters, problem.examples, *rows)
            compiled = ranks.any(sizing.compiled)
            if compiled == record.compiled:
                break
            record.compiled = compiled
        self._pays_from = (
            math.inf if ranks.size > 1 else sizing.break_even / own_rows / problem.copies
        )
        kind = SharedStepper if ranks.size > 1 else Stepper
        self._stepper = self._stack.enter_context(
            kind(problem, self._rule, record, sizing, self._n_rows)
        )
        if self._validation:
            loaded = validator(problem, self._validation, record.parameters, epochs)
            self._validate = self._stack.enter_context(loaded)

    def shuffle(self) -> None:
        self._order.shuffle(self._problem.backend.shuffler(self._record.compiled))

    def weights(self) -> Parameters:
        return self._stepper.weights()

    def train(self) -> None:
        losses = self._record.losses
        max_epochs, _, tol, patience = self._settings
        if losses and self._pays_from < max_epochs - len(losses):
            to_come = epochs_to_come(
                losses, max_epochs, patience, None if self._stops_early else tol
            )
            if to_come > self._pays_from:
                self._stack.close()
                self._record.compiled = True
                self._start()
        losses.append(self._epoch())

    def _epoch(self) -> float:
        """Return the mean of the batches' losses, weighted by their row counts."""
        backend, memory = self._problem.backend, self._memory
        total, counted = 0.0, 0
        seen = self._n_rows
        with closing(self._outcomes()) as outcomes:
            for losses, batch, counts, done in outcomes:
                if self._settings.shuffle and backend.name == "cuda":
                    self._order.prepare()  # The card is still busy with these steps.
                if not isinstance(losses, np.ndarray):
                    losses = backend.library.download(losses)
                if not memory.opening_loss:
                    memory.opening_loss = max(float(losses[batch == 0].sum()), 1.0)
                total += float((losses * counts[batch]).sum())
                counted += int(counts.sum())
                if done < self._n_rows and not (
                    math.isfinite(total) and self._watcher.has_time(done / self._n_rows)
                ):
                    seen = done
                    self._record.was_cut = True
                    break
        if not counted:
            raise ValueError("sample_weight is zero for every row that is left to train on.")
        memory.samples, memory.epochs = memory.samples + seen, memory.epochs + 1
        return total / counted

    def _outcomes(self) -> Generator[Outcome, None, None]:
        earlier = 0
        with closing(self._order.windows(self._rule.batch_size, self._ready)) as windows:
            for examples, rows in windows:
                if examples or not self._stepper.is_loaded:
                    self._stepper.load(examples or self._problem.examples)
                yield from self._stepper.train(rows, earlier)
                earlier += len(rows)

    def review(self) -> bool:
        record, loss = self._record, self._record.losses[-1]
        self._watcher.report(f"Iteration {len(record.losses)}, loss = {loss:.8f}")
        sound = self._is_sound(loss)
        merit = -loss
        if self._validate:
            parameters = self.weights()
            held_loss, score = self._validate(parameters) if sound else (math.nan, math.nan)
            record.validation_losses.append(held_loss)
            record.scores.append(score)
            self._watcher.report(f"Validation score: {score:f}")
            if self._stops_early:
                sound = not math.isnan(held_loss)
                merit = -math.inf if math.isnan(score) else score
                if merit > record.best_score:
                    record.best_score, record.best = score, parameters
        if not sound:
            self._diverged(self.weights())
        return not sound or self._has_stalled(merit)

    def _is_sound(self, loss: float) -> bool:
        for growth, weight in DIVERGED:
            grown = loss > growth * self._memory.opening_loss
            if grown and max(np.abs(array).max() for array in self.weights()) > weight:
                return False
        return math.isfinite(loss)

    def _has_stalled(self, score: float) -> bool:
        settings, memory = self._settings, self._memory
        stale, reference = tally(memory.stale, memory.reference, score, settings.tol)
        memory.stale, memory.reference = int(stale), float(reference)
        if memory.stale <= settings.patience:
            return False
        rate = self._rule.schedule.cut_rate(memory.cuts)
        ending = "Learning rate too small. Stopping." if memory.cuts else "Stopping."
        self._watcher.say(
            f"{'Validation score' if self._stops_early else 'Training loss'} did not improve more "
            f"than tol={settings.tol:f} for {settings.patience:.0f} consecutive epochs. "
            + (ending if rate is None else f"Setting learning rate to {rate:f}")
        )
        if rate is not None:
            # The reference starts again, or one lucky epoch would bring cut after cut.
            memory.cuts, memory.stale, memory.reference = memory.cuts + 1, 0, score
        return rate is None

    def _diverged(self, parameters: Parameters) -> None:
        record = self._record
        if not self._stops_early:
            raise ValueError(self._divergence(parameters))
        kept = "its best epoch's weights" if record.best else "the weights that it started with"
        record.warning = f"{self._divergence(parameters)} The model keeps {kept}."
        record.best = record.best or self._first_parameters
        self._memory.moments = []

    def _divergence(self, parameters: Parameters) -> str:
        losses = self._record.losses
        remedy = "Otherwise, lower the learning rate."
        return divergence(f"in epoch {len(losses)}", losses[-1], parameters, remedy)
