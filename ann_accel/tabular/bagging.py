"""Trains a table's networks, each of which holds out another fold of the rows.

Two short trials come first. They tell how much each column matters, and how soon networks overfit.
"""

from typing import Any, NamedTuple

import numpy as np

from ann_accel.backends import Backend, blas
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.cost import Model
from ann_accel.core.losses import Loss
from ann_accel.core.multilayer import Multilayer
from ann_accel.core.readouts import largest
from ann_accel.tabular import relevance
from ann_accel.tabular.folds import assign_folds
from ann_accel.tabular.recipe import FEWEST_EPOCHS, Recipe
from ann_accel.training.descent import Descent
from ann_accel.training.epochs import Settings
from ann_accel.training.examples import Examples
from ann_accel.training.members import check_ensemble_size, seeds, train_members
from ann_accel.training.order import RowOrder
from ann_accel.training.payoff import TRAINING
from ann_accel.training.placement import placed
from ann_accel.training.problem import Problem, initial_parameters
from ann_accel.training.record import Record
from ann_accel.training.rules import Adam, Rule, Schedule
from ann_accel.training.split import Split
from ann_accel.training.validation import Validation

WIRING = Multilayer(ACTIVATIONS["relu"])
ADAM = Adam(0.9, 0.95, 1e-8)
TRIALS, TRIAL_EPOCHS = 2, 12
# Trials that peak within this share of their epochs are overfitting. The networks then train for a
# multiple of the trials' best epoch, with more weight decay.
EARLY, STRETCH, STRONG_DECAY = 0.6, 6, 1.2


class Task(NamedTuple):
    loss: Loss
    prior: Any  # the best constant logits
    columns: Any  # numbers that stand for the targets, for taking their means
    sources: Any = None  # the row that each is a copy of


def _score(records: list[Record]) -> float:
    return float(np.mean([record.best_score for record in records]))


def _whole_epochs(record: Record) -> int:
    return len(record.losses) - record.was_cut


class Bagging:
    """`given` is a validation set, which takes the place of the folds."""

    def __init__(
        self,
        examples: Examples,
        given: Examples | None,
        task: Task,
        recipe: Recipe,
        backend: Backend,
        random: np.random.RandomState,
    ) -> None:
        self.examples, self.recipe = examples, recipe
        self._given, self._random, self._prior = given, random, task.prior
        self._sizes = [examples.expansion[0].shape[1], *recipe.hidden, len(task.prior)]
        zero = np.zeros((), recipe.dtype)
        like = [np.broadcast_to(zero, shape) for shape in WIRING.shapes(self._sizes)]
        work = examples.n_rows, recipe.batch, recipe.epochs * recipe.members
        self.backend = placed(backend, TRAINING, like, examples, *work)
        check_ensemble_size(int(recipe.members), self._sizes, WIRING, recipe.dtype, self.backend)
        self._model = Model(WIRING, task.loss, capped=True, drops_out=recipe.dropout > 0)
        self._folds = None
        if recipe.folds and not given:
            strata = examples.y[:, 0] if task.loss.logarithmic else None
            self._folds = assign_folds(task.sources, strata, recipe.folds, random)

    def run(self, watchers: list[Any], chosen: dict[str, Any]) -> tuple[list[Record], Any]:
        """Return the networks and their fixed layer. The first watchers are the trials'.

        `chosen` has the entries of the recipe that the user has fixed.
        """
        trials, finals = watchers[: -self.recipe.members], watchers[-self.recipe.members :]
        if not trials:
            return self._train(finals, self.recipe.epochs), self.examples.expansion
        first_expansion = self.examples.expansion
        tried = self._try_out(trials, chosen)
        if not finals[0].has_time():
            return tried, first_expansion
        records = self._train(finals, self.recipe.epochs)
        was_cut = len(records[0].losses) < self.recipe.epochs
        if was_cut and _score(tried) > _score(records):
            return tried, first_expansion
        return records, self.examples.expansion

    def _try_out(self, watchers: list[Any], chosen: dict[str, Any]) -> list[Record]:
        epochs = max(min(TRIAL_EPOCHS, self.recipe.epochs // 2), 1)
        records = self._train(watchers, epochs)
        tried = [(number, record) for number, record in enumerate(records) if record.best]
        if len(tried) < TRIALS or len(records[0].losses) < epochs:
            return records
        with blas.limited(1), np.errstate(all="ignore"):  # Idle BLAS threads would spin.
            found = [
                relevance.importances(self._model, r.parameters, *self._held(n)) for n, r in tried
            ]
        best = np.mean([np.argmax(record.scores) + 1 for record in records])
        if best < EARLY * epochs:
            shorter = int(np.clip(STRETCH * best, FEWEST_EPOCHS, self.recipe.epochs))
            self.recipe = self.recipe._replace(epochs=shorter, weight_decay=STRONG_DECAY)
            self.recipe = self.recipe._replace(**chosen)
        expansion = relevance.reweighted(self.examples.expansion, sum(found))
        self.examples = self.examples._replace(expansion=expansion)
        return records

    def _held(self, number: int) -> tuple[Examples, Any]:
        if self._given:
            given = self._given._replace(expansion=self.examples.expansion)
            return given, np.arange(given.n_rows)
        held = [] if self._folds is None else self._folds == number % self.recipe.folds
        return self.examples, np.flatnonzero(held)

    def _train(self, watchers: list[Any], epochs: int) -> list[Record]:
        """If time runs out, only the networks that got furthest are returned."""
        recipe, examples, sizes = self.recipe, self.examples, self._sizes
        own_seeds = seeds(self._random, len(watchers))

        def member(number: int, backend: Backend, watcher: Any) -> Record | None:
            if number and not watcher.has_time():
                return None
            random = np.random.RandomState(own_seeds[number])
            dtype = np.dtype(recipe.dtype)
            record = Record(initial_parameters(sizes, WIRING, random, dtype, "hidden_layer_sizes"))
            record.parameters[-2][:], record.parameters[-1][:] = 0.0, self._prior
            held, rows = self._held(number)
            validation = None
            if len(rows):
                validation = Validation(held, rows, largest, lambda _, loss, __: -loss, True)
            order = RowOrder(Split(examples.n_rows, held=None if self._given else rows), random)
            schedule = Schedule(recipe.rate, "cosine", period=epochs)
            rule = Rule(ADAM, schedule, min(recipe.batch, order.n_rows), recipe.weight_decay)
            problem = Problem(
                self._model, examples, backend, 0.0, 0.0, recipe.dropout, copies=recipe.members
            )
            watcher.follow(record, epochs=epochs)
            settings = Settings(epochs, shuffle=True)
            Descent(problem, rule, settings, order, record, watcher, validation).run()
            record.memory.moments = []
            return record

        results = train_members(member, watchers, self.backend, shares_time=False)
        records = [record for record in results if record]
        longest = max(map(_whole_epochs, records))
        return [record for record in records if _whole_epochs(record) == longest]
