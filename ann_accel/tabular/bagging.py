"""Trains a table's networks, each of which holds out another fold of the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ann_accel.backends import Backend
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.cost import Model
from ann_accel.core.losses import Loss
from ann_accel.core.multilayer import Multilayer
from ann_accel.core.readouts import largest
from ann_accel.tabular.recipe import Recipe
from ann_accel.training.descent import Descent
from ann_accel.training.epochs import Settings
from ann_accel.training.examples import Examples
from ann_accel.training.members import seeds, train_members
from ann_accel.training.order import RowOrder
from ann_accel.training.problem import Problem, initial_parameters
from ann_accel.training.record import Record
from ann_accel.training.rules import Adam, Rule, Schedule
from ann_accel.training.split import Split
from ann_accel.training.validation import Validation

WIRING = Multilayer(ACTIVATIONS["relu"])


def _folds(strata: Any, n_rows: int, count: int, random: np.random.RandomState) -> Any:
    """Deal the rows out in turn, class by class. The only row of a class is never held out."""
    order = random.permutation(n_rows)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    folds = np.empty(n_rows, np.int64)
    folds[order] = np.arange(n_rows) % count
    if strata is not None:
        folds[np.bincount(strata)[strata] == 1] = -1
    return folds


def train(
    examples: Examples,
    given: Examples | None,
    loss: Loss,
    prior: Any,
    recipe: Recipe,
    backend: Backend,
    random: np.random.RandomState,
    watchers: Sequence[Any],
) -> list[Record]:
    """`given` is a validation set, if there is one. `prior` is the best constant logits.

    If time runs out, only the networks that got furthest are returned.
    """
    wiring, dtype = Multilayer(ACTIVATIONS[recipe.activation]), np.dtype(recipe.dtype)
    model = Model(wiring, loss, capped=True, drops_out=recipe.dropout > 0)
    sizes = [examples.expansion[0].shape[1], *recipe.hidden, len(prior)]
    strata = examples.y[:, 0] if loss.logarithmic else None
    folds = (
        _folds(strata, examples.n_rows, recipe.folds, random)
        if recipe.folds and not given
        else None
    )
    own_seeds = seeds(random, len(watchers))

    def member(number: int, backend: Backend, watcher: Any) -> Record | None:
        if number and not watcher.has_time():
            return None
        random = np.random.RandomState(own_seeds[number])
        record = Record(initial_parameters(sizes, wiring, random, dtype, "hidden_layer_sizes"))
        record.parameters[0] *= recipe.init
        record.parameters[-2][:], record.parameters[-1][:] = 0.0, prior
        held = None if folds is None else folds == number % recipe.folds
        order, validation = RowOrder(Split(examples.n_rows, held=held), random), None
        if given or len(order.validation):
            rows = None if given else order.validation
            validation = Validation(
                given or examples, rows, largest, lambda _, loss, __: -loss, True
            )
        schedule = Schedule(recipe.rate, recipe.schedule, period=recipe.epochs)
        batch_size = min(recipe.batch, order.n_rows)
        rule = Rule(Adam(0.9, recipe.beta_2, 1e-8), schedule, batch_size, recipe.weight_decay)
        problem = Problem(
            model, examples, backend, 0.0, dropout=recipe.dropout, copies=len(watchers)
        )
        watcher.follow(record)
        Descent(
            problem, rule, Settings(recipe.epochs, True), order, record, watcher, validation
        ).run()
        record.memory.moments = []
        return record

    records = train_members(member, list(watchers), backend, shares_time=False)
    longest = max(len(record.losses) - record.was_cut for record in records if record)
    return [r for r in records if r and len(r.losses) - r.was_cut == longest]
