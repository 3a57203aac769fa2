"""The one epoch loop, with its rules for stopping."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends.interface import Job, Runner
from ann_accel.core.steps import Predict, Train, TrainInParts
from ann_accel.training.batches import blocks, tabulate
from ann_accel.training.order import RowOrder
from ann_accel.training.passes import predictor
from ann_accel.training.problem import Parameters, Problem, all_finite, zeros_like
from ann_accel.training.record import Record, divergence
from ann_accel.training.rules import Rule
from ann_accel.training.sizing import TRAINING, epochs_to_come, size_job

# Finite numbers have diverged once (the loss over the very first batch's, the largest weight)
# passes one of these pairs. New data can raise the loss alone, and a log-loss is capped.
DIVERGED = ((1e8, 1e4), (2.0, 1e10))


class Settings(NamedTuple):
    rule: Rule
    batch_size: int
    max_epochs: int
    shuffle: bool = False
    tol: float = 0.0
    patience: float = math.inf
    verbose: bool = False


class Scorer(NamedTuple):
    """Scores the held-out rows as score(y, outputs, weight). Higher is better."""

    predict: Predict
    score: Callable[[Any, Any, Any], float]


class EpochLoop:
    """Trains `record.parameters`. However it ends, the record holds whole steps only."""

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        order: RowOrder,
        record: Record,
        scorer: Scorer | None = None,
    ) -> None:
        self._problem, self._settings, self._order = problem, settings, order
        self._record, self._memory, self._scorer = record, record.memory, scorer
        self._likely_epochs = epochs_to_come(
            [], settings.max_epochs, settings.patience, settings.tol
        )
        self._first_parameters = record.parameters
        self._best: Parameters | None = None
        self._best_score = -math.inf
        self._part_rows: int | None = None
        self._compiling_pays_from = math.inf  # this many epochs to come

    def run(self) -> None:
        record = self._record
        try:
            while not self._stretch():
                self._problem = self._problem.compiled()
        finally:
            record.parameters = self._best or record.parameters
        if not all_finite(record.parameters):
            raise ValueError(self._divergence(record.parameters))
        if not all_finite(self._memory.moments):
            self._memory.moments = []

    def _stretch(self) -> bool:
        """Train until the end, or return False on seeing that compiling has come to pay."""
        record, n = self._record, len(self._record.parameters)
        with ExitStack() as stack:
            runner = self._load(stack)
            validate = self._validator(stack, self._scorer) if self._scorer else None
            try:
                return self._train(runner, validate)
            finally:
                state = runner.read(slice(n + len(self._memory.moments)))
                record.parameters, self._memory.moments = state[:n], state[n:]

    def _load(self, stack: ExitStack) -> Runner:
        problem, settings, memory = self._problem, self._settings, self._memory
        parameters, optimizer = self._record.parameters, settings.rule.optimizer
        if len(memory.moments) != optimizer.n_moments * len(parameters):
            memory.moments, memory.updates = zeros_like(parameters) * optimizer.n_moments, 0
        rows = len(self._order.training) * self._likely_epochs
        load, step_rows, compiled, break_even = size_job(
            problem.backend,
            TRAINING,
            parameters,
            problem.X,
            rows,
            memory.samples,
            settings.batch_size,
        )
        if compiled:  # Eager validation would leave BLAS's threads spinning on the same cores.
            self._problem = problem.compiled()
        self._compiling_pays_from = break_even / len(self._order.training)
        state, n_scalars = parameters + memory.moments, 2 + len(settings.rule.settings(1, 0, 0))
        job = Job(Train(problem.model, optimizer), state, problem.data, n_scalars, step_rows)
        if step_rows < settings.batch_size:
            self._part_rows = step_rows
            function, state = TrainInParts(problem.model, optimizer), state + zeros_like(parameters)
            job = job._replace(function=function, state=state, n_scalars=n_scalars + 1)
        return stack.enter_context(load(job))

    def _validator(self, stack: ExitStack, scorer: Scorer) -> Callable[[Parameters], float]:
        problem, rows, parameters = self._problem, self._order.validation, self._record.parameters
        y, weight = problem.y[rows], None if problem.weight is None else problem.weight[rows, 0]
        if weight is not None and not weight.any():
            raise ValueError("sample_weight is zero for every row that early_stopping holds out.")
        predict = stack.enter_context(
            predictor(
                problem.backend, scorer.predict, parameters, problem.X, rows, self._likely_epochs
            )
        )

        def validate(parameters: Parameters) -> float:
            outputs = problem.backend.library.download(predict(parameters))
            return (
                scorer.score(y, outputs, weight) if all_finite([outputs, *parameters]) else math.nan
            )

        return validate

    def _train(self, runner: Runner, validate: Callable[[Parameters], float] | None) -> bool:
        record, settings = self._record, self._settings
        weights = slice(len(record.parameters))
        for epoch in range(len(record.losses) + 1, settings.max_epochs + 1):
            record.losses.append(loss := self._epoch(runner))
            self._say(f"Iteration {epoch}, loss = {loss:.8f}")
            sound = self._is_sound(loss, runner)
            score = -loss if sound else math.nan
            if validate:
                parameters = runner.read(weights)
                record.scores.append(score := validate(parameters) if sound else math.nan)
                self._say(f"Validation score: {score:f}")
                if score > self._best_score:
                    self._best_score, self._best = score, parameters
            if math.isnan(score):
                self._diverged(runner.read(weights))
                return True
            if self._has_stalled(score):
                return True
            if self._compiling_pays_from < settings.max_epochs - epoch:
                tol = None if validate else settings.tol
                to_come = epochs_to_come(record.losses, settings.max_epochs, settings.patience, tol)
                if to_come > self._compiling_pays_from:
                    return False
        record.warning = (
            f"Stochastic Optimizer: Maximum iterations ({self._settings.max_epochs}) reached and "
            "the optimization hasn't converged yet."
        )
        return True

    def _epoch(self, runner: Runner) -> float:
        """Return the mean of the batches' losses, weighted by their row counts."""
        problem, settings, memory = self._problem, self._settings, self._memory
        if settings.shuffle:
            self._order.shuffle()
        total, n_rows, dtype = 0.0, 0, self._record.parameters[0].dtype
        for block in blocks(self._order.training, settings.batch_size, problem.weight, dtype):
            updates = np.arange(memory.updates + 1, memory.updates + 1 + len(block.starts))
            per_step = settings.rule.settings(updates, memory.samples, memory.cuts)
            steps, batch = tabulate(block, problem.alpha, per_step, self._part_rows)
            before = runner.steps_done()
            try:
                losses = runner.run(steps)
            finally:
                done = runner.steps_done() - before
                made = int(batch[done]) if done < len(batch) else len(updates)
                memory.updates += made
                self._record.has_moved |= made > 0
            if settings.shuffle and problem.backend.name == "cuda":
                self._order.prepare()  # The card is still busy with these steps.
            losses = problem.backend.library.download(losses)
            memory.opening_loss = memory.opening_loss or max(float(losses[batch == 0].sum()), 1.0)
            total += float((losses * block.counts[batch]).sum())
            n_rows += int(block.counts.sum())
            if not math.isfinite(total):
                break
        if not n_rows:
            raise ValueError("sample_weight is zero for every row that is left to train on.")
        memory.samples += len(self._order.training)
        return total / n_rows

    def _is_sound(self, loss: float, runner: Runner) -> bool:
        for growth, weight in DIVERGED:
            if loss > growth * self._memory.opening_loss:
                parameters = runner.read(slice(len(self._record.parameters)))
                if max(np.abs(array).max() for array in parameters) > weight:
                    return False
        return math.isfinite(loss)

    def _has_stalled(self, score: float) -> bool:
        settings, memory = self._settings, self._memory
        memory.stale = memory.stale + 1 if score < memory.reference + settings.tol else 0
        memory.reference = max(memory.reference, score)
        if memory.stale <= settings.patience:
            return False
        rate = settings.rule.cut_rate(memory.cuts)
        ending = "Learning rate too small. Stopping." if memory.cuts else "Stopping."
        self._say(
            f"{'Validation score' if self._scorer else 'Training loss'} did not improve more than "
            f"tol={settings.tol:f} for {settings.patience:.0f} consecutive epochs. "
            + (ending if rate is None else f"Setting learning rate to {rate:f}")
        )
        if rate is not None:
            # The reference starts again, or one lucky epoch would bring cut after cut.
            memory.cuts, memory.stale, memory.reference = memory.cuts + 1, 0, score
        return rate is None

    def _diverged(self, parameters: Parameters) -> None:
        if not self._scorer:
            raise ValueError(self._divergence(parameters))
        kept = "its best epoch's weights" if self._best else "the weights that it started with"
        self._record.warning = f"{self._divergence(parameters)} The model keeps {kept}."
        self._best, self._memory.moments = self._best or self._first_parameters, []

    def _divergence(self, parameters: Parameters) -> str:
        losses = self._record.losses
        remedy = "Otherwise, lower the learning rate."
        return divergence(f"in epoch {len(losses)}", losses[-1], parameters, remedy)

    def _say(self, line: str) -> None:
        if self._settings.verbose:
            print(line)
