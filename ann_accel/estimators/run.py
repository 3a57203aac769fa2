"""One call to `fit` or `partial_fit`, from its arguments to the fitted attributes."""

import copy
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ann_accel.backends import Backend
from ann_accel.core.cost import Model
from ann_accel.data.matrices import for_precision
from ann_accel.data.targets import check_weights
from ann_accel.estimators import history, preparation
from ann_accel.estimators.calls import Call
from ann_accel.estimators.progress import Progress
from ann_accel.estimators.saving import is_fitted_attribute
from ann_accel.estimators.scoring import validation_for
from ann_accel.estimators.supplies import InMemory, add_to_digest, supply_for
from ann_accel.training import lbfgs
from ann_accel.training.checkpoints import Checkpoint
from ann_accel.training.descent import Descent
from ann_accel.training.examples import Examples
from ann_accel.training.order import Continuation
from ann_accel.training.problem import Parameters, Problem, initial_parameters
from ann_accel.training.ranks import Ranks
from ann_accel.training.record import Record

_WITHOUT_EFFECT = ("verbose", "n_threads", "max_time", "max_memory")  # on any step that is taken
_OWN_TO_A_RANK = ("verbose", "n_threads", "max_memory", "backend", "random_state")


class Run:
    """Works on a draft of the model. `notes` are the warnings to give once it has been kept."""

    def __init__(self, model: Any, call: Call, fresh: bool, ranks: Ranks) -> None:
        self.model, self.call, self.fresh, self.ranks = model, call, fresh, ranks
        self.notes: list[Warning] = []
        self._copies = 1

    def read(self) -> bool:
        """Check and encode the data, and return whether any row is left to train on."""
        model, call, ranks = self.model, self.call, self.ranks
        self._hidden = model._hidden_sizes()
        if ranks.size > 1:
            given = {"sample_weight": call.data[2], "X_val": call.validation[0]}
            given |= {"sample_weight_val": call.validation[2], "checkpoint": call.checkpoint}
            having = {f"having {name}": value is not None for name, value in given.items()}
            kind = {"their class": type(model).__name__, "being new": self.fresh}
            ranks.agree(kind | model._described(_OWN_TO_A_RANK) | having)
            if not self.fresh:  # All go on from rank 0's model.
                fitted = {
                    name: value for name, value in vars(model).items() if is_fitted_attribute(name)
                }
                vars(model).update(ranks.first(fitted))
        self.backend = ranks.share(model._backend(), model.backend)
        self.supply = supply_for(model, self.backend, call, self.fresh, ranks)
        if not self._has_rows():
            return False
        self._given_validation = self._validation_set() if call.validates else None
        return True

    def member_seeds(self, drawn: list[int]) -> list[int]:
        """Return an ensemble's seeds. Its checkpoint holds them, and names its members' files."""
        if self.call.checkpoint is None:
            return self.ranks.first(drawn)
        checkpoint = Checkpoint(self.call.checkpoint, 0.0, self.ranks)
        starts = (
            []
            if self.fresh
            else [a for m in self.model.estimators_ for a in m._listed_parameters()]
        )
        identity = self.model._described(_WITHOUT_EFFECT), self._digest(starts)
        seeds, self._token = checkpoint.fixed(*identity, [drawn, uuid.uuid4().hex[:8]])
        return seeds

    def for_member(self, member: Any, number: int, backend: Backend) -> "Run":
        """Return the run of one of an ensemble's networks, on the same data."""
        run = copy.copy(self)
        run.model, run.backend, run.notes, run._copies = member, backend, [], self.model.n_ensemble
        if self.call.checkpoint is not None:
            path = f"{os.fsdecode(self.call.checkpoint)}.{self._token}.{number}"
            run.call = self.call._replace(checkpoint=path)
        return run

    def train(self, progress: Progress) -> None:
        model, call, ranks, checkpoint = self.model, self.call, self.ranks, None
        if call.checkpoint is not None:
            checkpoint = Checkpoint(call.checkpoint, call.checkpoint_seconds, ranks)
        settings = model._described(_WITHOUT_EFFECT) if checkpoint else {}
        random = model._random_source()
        record = self._first_record(self._hidden, random)
        if model.solver == "lbfgs":
            problem = self._problem(None)
            self._run_lbfgs(problem, record, progress)
        else:
            record.memory = history.memory_for(model, record.parameters, call.partial)
            record.memory = record.memory if self.fresh else ranks.first(record.memory)
            if checkpoint:
                starts = [] if self.fresh else record.parameters + record.memory.moments
                saved = checkpoint.resume(settings, self._digest(starts))
                record, random = saved or (record, random)
            splits = model.early_stopping and not call.validates
            order = self.supply.order(float(model.validation_fraction) if splits else None, random)
            problem = self._problem(order)
            self._run_epochs(problem, record, order, progress, checkpoint)
        if not progress.was_stopped:
            self._note_ending(problem, record)

    def _has_rows(self) -> bool:
        model, supply = self.model, self.supply
        if model.missing == "drop":
            model.n_dropped_, kept = np.sum(
                self.ranks.gather((supply.dropped, supply.n_rows)), 0
            ).tolist()
            if model.n_dropped_:
                text = (
                    f'missing="drop" left out {model.n_dropped_} of {model.n_dropped_ + kept} rows'
                )
                self.notes.append(UserWarning(f"{text} as incomplete{supply.remark}."))
        if not supply.n_rows:
            if self.fresh or not self.call.partial:
                raise ValueError(f'Every row lacks a value{supply.remark}. Use missing="mean".')
            weights = model._weights_name  # New ones make the draft, with its count, the model.
            setattr(model, weights, list(getattr(model, weights)))
        return supply.n_rows > 0

    def _first_record(self, hidden: list[int], random: Any) -> Record:
        model, ranks = self.model, self.ranks
        X, targets = self.supply.encoded.X, self.supply.targets
        sizes = [X.shape[1], *hidden, targets.n_outputs]
        if ranks.size > 1:
            names = list(getattr(model, "feature_names_in_", ()))
            kind = (targets.loss.output, self.supply.encoded.stepwise, targets.y.shape[1])
            ranks.agree({"their layers": sizes, "their columns": names, "their targets": kind})
        natural = X.dtype if self.fresh else np.asarray(model.coefs_[0]).dtype
        self._dtype = np.result_type(*ranks.gather(model._dtype(natural)))
        model.out_activation_ = targets.loss.output
        if self.fresh:
            first = initial_parameters(
                sizes, model._wiring(), random, self._dtype, "hidden_layer_sizes"
            )
            model.t_ = 0
        else:
            first = model._parameters(self._dtype, sizes)
        model.n_layers_, model.n_outputs_ = len(sizes), targets.n_outputs
        return Record(ranks.first(first))

    def _problem(self, order: Any) -> Problem:
        """Take the statistics on a fresh fit. Later, the weights depend on their staying put."""
        model, supply, loss = self.model, self.supply, self.supply.targets.loss
        training = preparation.Training(supply.training_parts(order), self.ranks, supply.sampling)
        if self.fresh:
            model._standardized = model.standardize
            names = getattr(model, "feature_names_in_", range(supply.encoded.X.shape[1]))
            if empty := [names[column] for column in preparation.learn_inputs(model, training)]:
                text = (
                    f"The columns {empty} have no value in any training row, so they are ignored."
                )
                self.notes.append(UserWarning(text))
        elif model.standardize != getattr(model, "_standardized", False):
            raise ValueError(
                "Training cannot carry on with another value of standardize. To start again, call "
                "fit with warm_start=False."
            )
        self._adjust = model._adjustment(training, loss, self.fresh, self.call.partial)
        examples = self._ready(supply.encoded)
        if self._is_whole():
            check_weights(examples.weight, self._dtype)
        kind = Model(model._wiring(), loss, capped=True, drops_out=model.dropout > 0)
        setting = float(getattr(model, *loss.setting)) if loss.setting else 0.0
        numbers = (float(model.alpha), setting, float(model.dropout))
        return Problem(kind, examples, self.backend, *numbers, self.ranks, self._copies)

    def _is_whole(self) -> bool:
        return isinstance(self.supply, InMemory) and self.ranks.size == 1

    def _ready(self, encoded: Examples) -> Examples:
        """Return rows as steps take them."""
        ready, dtype = (
            preparation.with_statistics(self.model, self._adjust(encoded), self._dtype),
            self._dtype,
        )
        weight = (
            None if ready.weight is None else for_precision(ready.weight, dtype, "sample_weight")
        )
        return ready._replace(y=for_precision(ready.y, dtype, "y"), weight=weight)

    def _validation_set(self) -> Examples:
        model = self.model
        try:
            with model._whole(self.backend, self.call.validation, by_name=True) as data:
                given, kept = model._examples(self.backend, data, reset=False, validation=True)
                given = given if kept is None or len(kept) == given.n_rows else given.subset(kept)
                y, width = model._targets(given.y, False, True).y, self.supply.targets.y.shape[1]
            if y.shape[1] != width:
                raise ValueError(f"y_val has {y.shape[1]} columns, and y has {width}.")
            if self.ranks.size == 1:
                check_weights(given.weight)
        except ValueError as error:
            raise ValueError(f"In the validation set: {error}") from error
        return given._replace(y=y)

    def _digest(self, starts: Parameters) -> str:
        """Hash what the fit depends on besides its settings. `starts` is a warm fit's state."""
        digest, model = self.supply.digest(), self.model
        if self._given_validation:
            add_to_digest(digest, self._given_validation)
        for array in starts:
            digest.update(hashlib.sha256(array.tobytes()).digest())
        names = [
            np.asarray(getattr(model, name, ())).tolist()
            for name in ("classes_", "feature_names_in_")
        ]
        digest.update(json.dumps([type(model).__name__, names], default=str).encode())
        return digest.hexdigest()

    @contextmanager
    def _keeping(
        self, record: Record, progress: Progress, keep: Callable[[Any, Parameters], None]
    ) -> Iterator[None]:
        """Give the model what the solver has achieved, also after Ctrl-C."""

        def snapshot(parameters: Parameters) -> Any:
            keep(model := self.model._copy(), parameters)
            return model

        progress.follow(record, snapshot)
        try:
            yield
        except KeyboardInterrupt:
            # A warm fit from new weights would be another fit than its checkpoint's.
            if record.has_moved and not (self.model.warm_start and self.call.checkpoint):
                keep(self.model, record.parameters)
            raise
        finally:
            progress.follow(record)  # The snapshot would keep a stream's buffers alive.
        # Ranks on unlike processors round differently.
        keep(self.model, self.ranks.first(record.parameters))

    def _run_lbfgs(self, problem: Problem, record: Record, progress: Progress) -> None:
        model, final = self.model, list[float]()
        if not model.precision:  # A float32 cost can be too coarse for the line search.
            record.parameters = [array.astype(np.float64) for array in record.parameters]
            problem = problem._replace(examples=problem.examples.widened())

        def keep(model: Any, parameters: Parameters) -> None:
            model.loss_, model.n_iter_ = (final or record.losses)[-1], len(record.losses)
            model._continuation = None
            model._keep_parameters([array.astype(self._dtype) for array in parameters])

        with self._keeping(record, progress, keep):
            settings = (int(model.max_iter), int(model.max_fun), float(model.tol))
            final.append(lbfgs.minimize(problem, record, *settings, progress))
        record.parameters = model._parameters(self._dtype)

    def _run_epochs(
        self,
        problem: Problem,
        record: Record,
        order: Any,
        progress: Progress,
        checkpoint: Checkpoint | None,
    ) -> None:
        model, partial, validation = self.model, self.call.partial, None
        n_rows = sum(self.ranks.gather(order.n_rows))
        if not isinstance(model.batch_size, str) and model.batch_size > n_rows:
            text = f"`batch_size` is larger than the {n_rows} rows. It is going to be clipped."
            self.notes.append(UserWarning(text))
        if self._given_validation or model.early_stopping:
            given = self._given_validation
            encoded, rows = (given, None) if given else self.supply.held_out(order)
            ready = problem.examples if encoded is self.supply.encoded else self._ready(encoded)
            validation = validation_for(model, problem, encoded, ready, rows)

        def keep(kept: Any, parameters: Parameters) -> None:
            if kept is model:
                bookmark = order.bookmark(pickles_rows=partial or model.warm_start)
                model._continuation = Continuation(record.memory, bookmark, model.random_state)
            history.keep(kept, record, partial)
            kept._keep_parameters(parameters)

        def staged(encoded: Examples) -> Examples:
            ready = self._ready(encoded)
            return ready._replace(X=problem.backend.library.stage(ready.X))

        rule, settings = model._rule(n_rows), model._settings(partial)
        with self._keeping(record, progress, keep):
            Descent(problem, rule, settings, order, record, progress, validation, staged).run(
                checkpoint
            )

    def _note_ending(self, problem: Problem, record: Record) -> None:
        text = record.warning
        if self.call.partial:  # One epoch is all that it is meant to run.
            text = text if record.was_cut else None
        elif not text and self._is_whole():
            text = self.model._suspicion(problem, record.parameters)
        if text:
            self.notes.append(ConvergenceWarning(text))

    def as_problem(self) -> tuple[Problem, Parameters]:
        model, self._dtype, self.backend = (
            self.model,
            np.dtype(np.float64),
            self.model._backend(),
        )
        self.supply = InMemory(
            model, self.backend, self.call._replace(partial=True), False, self.ranks
        )
        if not self.supply.n_rows:
            raise ValueError("Every row lacks a value.")
        hidden = [np.size(bias) for bias in model.intercepts_[:-1]]
        sizes = [self.supply.encoded.X.shape[1], *hidden, self.supply.targets.n_outputs]
        return self._problem(None), model._parameters(self._dtype, sizes)
