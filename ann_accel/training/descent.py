"""Gradient descent in batches: its epochs, and its rules for stopping."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import numpy as np

from ann_accel.training.checkpoints import Checkpoint
from ann_accel.training.epochs import Settings, Watcher, run_epochs, tally
from ann_accel.training.examples import Examples
from ann_accel.training.order import RowOrder
from ann_accel.training.pacing import Pacer
from ann_accel.training.payoff import TRAINING, epochs_to_come
from ann_accel.training.problem import Parameters, Problem, all_finite
from ann_accel.training.record import Memory, Record, divergence
from ann_accel.training.rules import Rule
from ann_accel.training.sizing import size_job
from ann_accel.training.stepping import Outcome, SharedStepper, Stepper
from ann_accel.training.validation import Validation, Validator, validator
from ann_accel.training.weighting import WeightSpread, spread_of
from ann_accel.training.windows import WindowOrder

# Finite numbers have diverged once (the loss over the very first batch's, the largest weight)
# passes one of these pairs. New data can raise the loss alone, and a log-loss is capped.
DIVERGED = ((1e8, 1e4), (2.0, 1e10))


class _MeanLoss:
    """Adds up an epoch's losses, each weighted by its batch's rows."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.total, self.rows = 0.0, 0

    def add(self, outcome: Outcome) -> None:
        losses, batch, counts, _ = outcome
        if not self._memory.opening_loss:
            self._memory.opening_loss = max(float(losses[batch == 0].sum()), 1.0)
        self.total += float(np.add.reduce(losses * counts[batch]))
        self.rows += int(np.add.reduce(counts))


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
        self._library = problem.backend.library
        self._validator: Validator | None = None
        # On the device: this epoch's weights once they are validated, and a best epoch's that the
        # record does not have yet.
        self._validated: Sequence[Any] = ()
        self._best: Sequence[Any] = ()
        self._results: Sequence[Any] = ()  # of this epoch's validation

    def run(self, checkpoint: Checkpoint | None = None) -> None:
        record = self._record

        def after(is_over: bool, is_last: bool) -> None:
            record.is_over = is_over
            if checkpoint and not record.was_cut:
                checkpoint.offer(record, self._state_to_save, self._order.bookmark, is_last)

        done = len(record.losses)
        if not done:
            record.earlier_samples = self._memory.samples
        limit = None
        try:
            with self._stack:
                if not record.is_over:
                    if not (done and self._memory.weights_seen):  # A checkpoint has them already.
                        self._weigh()
                    self._start()
                    limit = run_epochs(self, self._settings, self._watcher, done, after)
        finally:
            record.parameters = record.best or record.parameters
        if not all_finite(record.parameters + self._memory.moments):
            if not all_finite(record.parameters):
                raise ValueError(self._divergence(record.parameters))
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

    def _weigh(self) -> None:
        """Add this call's sample weights to those that the model has been trained with."""
        examples, ranks = self._problem.examples, self._problem.ranks
        if examples.weight is not None:
            shuffles = self._settings.shuffle
            runs = self._order.weights(examples, self._ready, shuffles)
            spread = spread_of(runs, self._order.n_rows, self._rule.batch_size, shuffles, ranks)
        elif examples.stepwise:
            spread = WeightSpread(sum(ranks.gather(examples.X.shape[0])))
        else:
            spread = WeightSpread(self._n_rows)
        self._memory.weights_seen = tuple(WeightSpread(*self._memory.weights_seen).merged(spread))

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
        is_timed = self._watcher.max_seconds < math.inf
        self._lead_rows = 0.0 if is_timed else sizing.lead_rows / problem.copies
        kind = SharedStepper if ranks.size > 1 else Stepper
        self._stepper = self._stack.enter_context(
            kind(problem, self._rule, record, sizing, self._n_rows)
        )
        if self._validation:
            loaded = validator(problem, self._validation, record.parameters, epochs)
            self._validator = self._stack.enter_context(loaded)
            self._stack.callback(self._record_best)

    def _record_best(self) -> None:
        best, self._best, self._validated = self._best, (), ()
        if best:
            self._record.best = [np.ascontiguousarray(a) for a in self._library.fetch(best)]

    def _state_to_save(self) -> tuple[Parameters, Parameters]:
        self._record_best()
        return self._stepper.state()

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
        """Return the mean of the batches' losses, weighted by their row counts.

        On a card, the steps and their validation are all queued, and the next order is drawn,
        before the one wait for the results.
        """
        backend, memory, settings = self._problem.backend, self._memory, self._settings
        is_last = len(self._record.losses) + 1 == settings.max_epochs
        overlaps = self._library.is_asynchronous and settings.shuffle and not is_last
        mean = _MeanLoss(memory)
        aside = backend.batcher.standing_aside if backend.batcher else nullcontext
        with self._order.preparing(backend.shuffler(True), aside) if overlaps else nullcontext():
            queued, seen = self._take_steps(mean)
            if not (queued or mean.rows):
                raise ValueError("sample_weight is zero for every row that is left to train on.")
            validation = []
            if self._validator:
                self._validated = self._stepper.peek()
                validation = self._validator.start(self._validated)
        results = backend.end_epoch([outcome.losses for outcome in queued] + validation)
        for outcome, losses in zip(queued, results, strict=False):
            mean.add(outcome._replace(losses=losses))
        self._results = results[len(queued) :]
        memory.samples, memory.epochs = memory.samples + seen, memory.epochs + 1
        # Batches of no weight were skipped, but a random batch's expected weight allows for them.
        return mean.total / (seen if self._stepper.mean_weight and settings.shuffle else mean.rows)

    def _take_steps(self, mean: _MeanLoss) -> tuple[list[Outcome], int]:
        """Return the outcomes whose losses are still on a card, and the rows that were reached."""
        queued: list[Outcome] = []
        pacer = Pacer(self._library, self._lead_rows)
        with closing(self._outcomes()) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome.losses, np.ndarray):
                    mean.add(outcome)
                else:
                    queued.append(outcome)
                if outcome.done < self._n_rows:
                    pacer.queued(outcome.done)
                    share = outcome.done / self._n_rows
                    if not (math.isfinite(mean.total) and self._watcher.has_time(share)):
                        self._record.was_cut = True
                        return queued, outcome.done
        return queued, self._n_rows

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
        if self._validator:
            held_loss = score = math.nan
            if sound:
                held_loss, score = self._validator.finish(self._results, self.weights)
            record.validation_losses.append(held_loss)
            record.scores.append(score)
            self._watcher.report(f"Validation score: {score:f}")
            if self._stops_early:
                sound = not math.isnan(held_loss)
                merit = -math.inf if math.isnan(score) else score
                if merit > record.best_score:
                    record.best_score, self._best = score, self._library.keep(self._validated)
        if not sound:
            self._diverged(self.weights())
        return not sound or self._has_stalled(merit)

    def _is_sound(self, loss: float) -> bool:
        opening = self._memory.opening_loss
        if limits := [weight for growth, weight in DIVERGED if loss > growth * opening]:
            extremes = self._library.fetch(self._library.extremes(self._stepper.peek()))
            if max(np.abs(array).max() for array in extremes) > min(limits):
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
        self._record_best()
        kept = "its best epoch's weights" if record.best else "the weights that it started with"
        record.warning = f"{self._divergence(parameters)} The model keeps {kept}."
        record.best = record.best or self._first_parameters
        self._memory.moments = []

    def _divergence(self, parameters: Parameters) -> str:
        losses = self._record.losses
        remedy = self._watcher.remedy(has_rate=True)
        if WeightSpread(*self._memory.weights_seen).expected:
            remedy += " The sample or class weights are very uneven, which makes some steps large."
        return divergence(f"in epoch {len(losses)}", losses[-1], parameters, remedy)
