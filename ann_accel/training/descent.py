"""Gradient descent in batches: its steps, and its rules for stopping."""

import math
import zlib
from contextlib import ExitStack
from typing import Any

import numpy as np

from ann_accel.backends.interface import Steps
from ann_accel.core.cost import Terms
from ann_accel.core.dropout import scrambled
from ann_accel.core.steps import Controls, Train, TrainInParts
from ann_accel.training.batches import Block, blocks, tabulate
from ann_accel.training.epochs import Settings, Watcher, run_epochs, tally
from ann_accel.training.order import RowOrder
from ann_accel.training.problem import Parameters, Problem, all_finite, zeros_like
from ann_accel.training.record import Record, divergence
from ann_accel.training.rules import Rule
from ann_accel.training.sizing import TRAINING, epochs_to_come, size_job
from ann_accel.training.split import Rows
from ann_accel.training.validation import Validation, Validator, validator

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
        order: RowOrder,
        record: Record,
        watcher: Watcher,
        validation: Validation | None = None,
    ) -> None:
        self._problem, self._rule, self._settings, self._order = problem, rule, settings, order
        self._record, self._memory, self._watcher = record, record.memory, watcher
        self._validation, self._stops_early = validation, bool(validation and validation.decides)
        self._masses, self._first_parameters = problem.examples.masses(), record.parameters
        self._stack = ExitStack()
        self._validate: Validator | None = None

    def run(self) -> None:
        record = self._record
        try:
            with self._stack:
                self._load()
                limit = run_epochs(self, self._settings, self._order, self._watcher)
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

    def _load(self) -> None:
        problem, rule, memory, settings = self._problem, self._rule, self._memory, self._settings
        parameters, optimizer = self._record.parameters, rule.method.optimizer
        if len(memory.moments) != optimizer.n_moments * len(parameters):
            memory.moments, memory.updates = zeros_like(parameters) * optimizer.n_moments, 0
        if problem.dropout and not memory.seed:  # A draw would change scikit-learn's shuffles.
            memory.seed = zlib.crc32(parameters[1].astype(np.float32).tobytes())
        n_rows = len(self._order.training)
        epochs = epochs_to_come([], settings.max_epochs, settings.patience, settings.tol)
        self._sizing = sizing = size_job(
            problem.backend,
            TRAINING,
            parameters,
            problem.examples,
            n_rows * epochs,
            memory.samples,
            rule.batch_size,
        )
        if sizing.compiled:  # Eager validation would leave BLAS's threads spinning on our cores.
            self._problem = problem = problem.compiled()
        in_parts = sizing.step_rows < rule.batch_size
        self._part_rows = sizing.step_rows if in_parts else None
        kind = TrainInParts if in_parts else Train
        function = kind(problem.model, optimizer, rule.weight_decay > 0, bool(rule.clip_norm))
        state = parameters + memory.moments + (zeros_like(parameters) if in_parts else [])
        n_scalars = len((*Terms._fields, *Controls._fields, *rule.method.settings(1.0, 1)))
        job = problem.examples.job(function, state, n_scalars, sizing.step_rows)
        self._runner = self._stack.enter_context(sizing.load(job))
        self._stack.callback(self._unload)
        if self._validation:
            loaded = validator(problem, self._validation, parameters, epochs)
            self._validate = self._stack.enter_context(loaded)

    def _unload(self) -> None:
        n = len(self._record.parameters)
        state = self._runner.read(slice(n + len(self._memory.moments)))
        self._record.parameters, self._memory.moments = state[:n], state[n:]

    def weights(self) -> Parameters:
        return self._runner.read(slice(len(self._record.parameters)))

    def train(self, rows: Rows) -> None:
        self._compile_if_it_now_pays()
        self._record.losses.append(self._epoch(rows))

    def _compile_if_it_now_pays(self) -> None:
        losses, (max_epochs, _, tol, patience) = self._record.losses, self._settings
        pays_from = self._sizing.break_even / len(self._order.training)
        if losses and pays_from < max_epochs - len(losses):
            to_come = epochs_to_come(
                losses, max_epochs, patience, None if self._stops_early else tol
            )
            if to_come > pays_from:
                self._stack.close()
                self._problem = self._problem.compiled()
                self._load()

    def _epoch(self, rows: Rows) -> float:
        """Return the mean of the batches' losses, weighted by their row counts."""
        backend, memory, size = self._problem.backend, self._memory, self._rule.batch_size
        total, counted, seen, dtype = 0.0, 0, len(rows), self._record.parameters[0].dtype
        for block in blocks(rows, size, self._masses, dtype, self._sizing.block_rows):
            losses, batch = self._run(*self._steps(block, len(rows)))
            if self._settings.shuffle and backend.name == "cuda":
                self._order.prepare()  # The card is still busy with these steps.
            losses = backend.library.download(losses)
            memory.opening_loss = memory.opening_loss or max(float(losses[batch == 0].sum()), 1.0)
            total += float((losses * block.counts[batch]).sum())
            counted, done = counted + int(block.counts.sum()), block.first + len(block.rows)
            if not (math.isfinite(total) and self._watcher.has_time(done / len(rows))):
                seen = done
                break
        if not counted:
            raise ValueError("sample_weight is zero for every row that is left to train on.")
        memory.samples, memory.epochs = memory.samples + seen, memory.epochs + 1
        return total / counted

    def _steps(self, block: Block, n_rows: int) -> tuple[Steps, Rows]:
        rule, memory = self._rule, self._memory
        updates = np.arange(memory.updates + 1, memory.updates + 1 + len(block.starts))
        rates = rule.schedule.rates(memory, block.first + block.starts, n_rows)
        terms = self._problem.terms(block.weights)
        if terms.dropout:
            terms = terms._replace(first_row=scrambled((updates + memory.seed).astype(np.uint32)))
        controls = Controls(1.0 - rates * rule.weight_decay, rule.clip_norm or 1.0)
        settings = rule.method.settings(rates, updates)
        return tabulate(block, terms, controls, settings, self._part_rows)

    def _run(self, steps: Steps, batch: Rows) -> tuple[Any, Rows]:
        """Run steps, and count the updates that they made even if they were interrupted."""
        before = self._runner.steps_done()
        try:
            return self._runner.run(steps), batch
        finally:
            done = self._runner.steps_done() - before
            made = int(batch[done] if done < len(batch) else batch[-1] + 1)
            self._memory.updates += made
            self._record.has_moved |= made > 0

    def review(self) -> bool:
        record, loss = self._record, self._record.losses[-1]
        self._watcher.report(f"Iteration {len(record.losses)}, loss = {loss:.8f}")
        sound, merit = self._is_sound(loss), -loss
        if self._validate:
            parameters = self.weights()
            held_loss, score = self._validate(parameters) if sound else (math.nan, math.nan)
            record.validation_losses.append(held_loss)
            record.scores.append(score)
            self._watcher.report(f"Validation score: {score:f}")
            if self._stops_early:
                sound, merit = not math.isnan(held_loss), -math.inf if math.isnan(score) else score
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
        record.best, self._memory.moments = record.best or self._first_parameters, []

    def _divergence(self, parameters: Parameters) -> str:
        losses = self._record.losses
        remedy = "Otherwise, lower the learning rate."
        return divergence(f"in epoch {len(losses)}", losses[-1], parameters, remedy)
