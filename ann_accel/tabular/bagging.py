"""Trains a table's networks, each of which holds out another fold of the rows.

Two short trials come first. They tell how much each column matters, and how soon networks overfit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ann_accel.backends import blas
from ann_accel.core import Arrays
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.objective import Objective
from ann_accel.core.schedules import Schedule
from ann_accel.core.sequential import Sequential, multilayer
from ann_accel.core.transforms import PiecewiseEncoding
from ann_accel.datasets.dataset import ArrayDataset
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.preprocessor import Preprocessor
from ann_accel.datasets.split import Rows
from ann_accel.tabular import relevance
from ann_accel.tabular.folds import assign_folds
from ann_accel.tabular.recipe import FEWEST_EPOCHS, within_budget
from ann_accel.tabular.table_reader import TrainingTable
from ann_accel.training.callbacks import Callback, ProgressLog
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.ensemble import Task, check_ensemble_size, draw_seeds, train_many
from ann_accel.training.fit import place
from ann_accel.training.predictor import FittedNetwork
from ann_accel.training.state import HostArrays, TrainState

ADAM_HYPERPARAMETERS = (0.9, 0.95, 1e-8)
TRIALS, TRIAL_EPOCHS = 2, 12
# Trials that peak within this share of their epochs are overfitting. The networks then train for a
# multiple of the trials' best epoch, with more weight decay.
EARLY, STRETCH, STRONG_DECAY = 0.6, 6, 1.2


def _network(sizes: Sequence[int], dropout: bool = False) -> Sequential:
    return multilayer(tuple(sizes), ACTIVATIONS["relu"], dropout)


def fitted_networks(networks: Sequence[HostArrays], encoding: Arrays) -> list[FittedNetwork]:
    """Return the members of a fitted model, from its `networks_` and its encoding's arrays."""
    weights = networks[0][::2]  # That attribute lists each layer's weights, and then its bias.
    network = _network([len(weights[0]), *[matrix.shape[1] for matrix in weights]])
    shared, names = Preprocessor(encoding=PiecewiseEncoding(*encoding)), network.parameters
    return [FittedNetwork(network, dict(zip(names, own, strict=True)), shared) for own in networks]


def _mean_score(states: list[TrainState]) -> float:
    return float(np.mean([state.history.best_score for state in states]))


def _whole_epochs(state: TrainState) -> int:
    return len(state.history.losses) - state.history.was_cut_short


class Bagging:
    """A `validation` set takes the place of the folds. `chosen` is what the user has fixed."""

    def __init__(
        self,
        table: TrainingTable,
        validation: Examples | None,
        chosen: dict[str, Any],
        context: Context,
        random: np.random.RandomState,
    ) -> None:
        self._table, self._validation, self._chosen, self._random = (
            table,
            validation,
            chosen,
            random,
        )
        self._encoder = encoder = table.encoder
        self._encoding = encoding = PiecewiseEncoding(*table.features.encoding)
        shape = table.examples.n_rows, encoding.slopes.shape, len(table.prior)
        self.recipe = recipe = within_budget(table.recipe, *shape, chosen)
        sizes = encoding.slopes.shape[1], *recipe.hidden, len(table.prior)
        self._network = network = _network(sizes, recipe.dropout > 0)
        dataset, config = ArrayDataset(table.examples), self._config(recipe.epochs, False)
        context = context._replace(copies=recipe.members)
        self._context, _ = place(network, dataset, config, TrainState(random), context)
        check_ensemble_size(int(recipe.members), network, dataset, config, self._context)
        self._folds = None
        if recipe.folds and not validation:
            strata = table.examples.y[:, 0] if encoder.loss.logarithmic else None
            self._folds = assign_folds(table.groups, strata, recipe.folds, random)

    def run(self, verbose: bool) -> list[TrainState]:
        """Train the trials and the final networks, and return those to keep."""
        n_trials, context = TRIALS if self.recipe.folds else 0, self._context
        log = ProgressLog(verbose, n_trials + self.recipe.members, context.deadline.elapsed_share)
        with log, context.backend.library.scope():  # All the networks share one upload.
            callbacks = log.for_members(self.recipe.epochs)
            trials, finals = callbacks[:n_trials], callbacks[n_trials:]
            tried = self._try_out(trials) if trials else []
            if tried and not self._context.has_time():
                return tried
            states = self._train(finals, self.recipe.epochs)
        was_cut_short = len(states[0].history.losses) < self.recipe.epochs
        is_worse = tried and was_cut_short and _mean_score(tried) > _mean_score(states)
        return tried if is_worse else states

    def warnings(self, states: list[TrainState]) -> list[Warning]:
        """Warn if the networks that are kept are fewer than planned, or less trained."""
        epochs = len(states[0].history.losses)
        if len(states) == self.recipe.members and epochs == self.recipe.epochs:
            return []
        cause = "A network diverged" if self._context.has_time() else "max_time was reached"
        return [ConvergenceWarning(f"{cause}. Networks kept: {len(states)}. Epochs: {epochs}.")]

    def _try_out(self, callbacks: Sequence[Callback]) -> list[TrainState]:
        epochs = max(min(TRIAL_EPOCHS, self.recipe.epochs // 2), 1)
        states = self._train(callbacks, epochs)
        histories = [state.history for state in states]
        if (
            sum(bool(h.best_parameters) for h in histories) < TRIALS
            or len(histories[0].losses) < epochs
        ):
            return states
        objective = Objective(self._network, self._encoder.loss, capped=True)
        held = self._validation or self._table.examples
        with blas.limited(1), np.errstate(all="ignore"):  # Idle BLAS threads would spin.
            found = [
                relevance.importances(
                    objective, state.parameters, self._encoding, held, self._held_out(n)
                )
                for n, state in enumerate(states)
            ]
        best = np.mean([np.argmax(history.scores) + 1 for history in histories])
        if best < EARLY * epochs:
            shorter = int(np.clip(STRETCH * best, FEWEST_EPOCHS, self.recipe.epochs))
            self.recipe = self.recipe._replace(epochs=shorter, weight_decay=STRONG_DECAY)
            self.recipe = self.recipe._replace(**self._chosen)
        self._encoding = relevance.reweighted(self._encoding, np.sum(found, axis=0))
        return states

    def _held_out(self, number: int) -> Rows:
        """Return the rows that a network is validated on."""
        if self._validation:
            return np.arange(self._validation.n_rows)
        return np.flatnonzero(
            [] if self._folds is None else self._folds == number % self.recipe.folds
        )

    def _config(self, epochs: int, validates: bool) -> TrainConfig:
        recipe = self.recipe
        return TrainConfig(
            loss=self._encoder.loss,
            caps_loss=True,
            dropout=recipe.dropout,
            dtype=np.dtype(recipe.dtype),
            output_bias=self._table.prior,
            hyperparameters=ADAM_HYPERPARAMETERS,
            schedule=Schedule(recipe.rate, "cosine", period=epochs),
            batch_size=recipe.batch,
            shuffle=True,
            weight_decay=recipe.weight_decay,
            max_iter=epochs,
            early_stopping=validates,
            scoring="loss",
            is_resumable=False,
            advice="Lower learning_rate_init.",
        )

    def _train(self, callbacks: Sequence[Callback], epochs: int) -> list[TrainState]:
        """If time runs out, only the networks that got furthest are returned."""
        tasks = []
        for number, seed in enumerate(draw_seeds(self._random, len(callbacks))):
            rows = self._held_out(number)
            held_out = None if self._validation else rows
            dataset = ArrayDataset(self._table.examples, self._encoder, held_out=held_out)
            dataset.validation = self._validation
            preprocessor = Preprocessor(encoding=self._encoding)
            state = TrainState(np.random.RandomState(seed), preprocessor=preprocessor)
            tasks.append(
                Task(dataset, self._config(epochs, len(rows) > 0), state, callbacks[number])
            )
        states = train_many(self._network, tasks, self._context, shares_time=False)
        started = [state for state in states if state.parameters]
        longest = max(map(_whole_epochs, started))
        return [state for state in started if _whole_epochs(state) == longest]
