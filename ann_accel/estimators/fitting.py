"""The life cycle that the networks share: fresh, warm and partial fits."""

import warnings
from abc import ABCMeta, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from ann_accel.backends import Backend
from ann_accel.core.cost import Model
from ann_accel.core.losses import Loss
from ann_accel.core.steps import Readout
from ann_accel.data.matrices import for_precision
from ann_accel.data.targets import as_weights
from ann_accel.estimators import history, preparation
from ann_accel.estimators.base import Continuation
from ann_accel.estimators.predicting import Predicting
from ann_accel.estimators.progress import Progress
from ann_accel.estimators.scoring import validation_for
from ann_accel.training import lbfgs
from ann_accel.training.descent import Descent
from ann_accel.training.examples import Examples
from ann_accel.training.order import RowOrder
from ann_accel.training.problem import Parameters, Problem, initial_parameters
from ann_accel.training.record import Record
from ann_accel.training.split import Rows, Split
from ann_accel.training.validation import Validation


class Targets(NamedTuple):
    y: NDArray[Any]  # as `core` takes them
    n_outputs: int
    loss: Loss
    strata: NDArray[Any] | None = None


class Call(NamedTuple):
    """The arguments of `fit` or `partial_fit`."""

    data: tuple[Any, Any, Any]  # X, y, sample_weight
    validation: tuple[Any, Any, Any] = (None, None, None)
    partial: bool = False
    classes: Any = None


def has_stochastic_solver(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError('partial_fit needs solver="adam" or "sgd": L-BFGS takes all rows.')
    return True


class BaseNetwork(CallbackSupportMixin, Predicting, metaclass=ABCMeta):
    _forgotten: ClassVar = Predicting._forgotten | {*history.FITTED, *preparation.FITTED}

    @abstractmethod
    def _targets(self, y: Any, fresh: bool, partial: bool, classes: Any = None) -> Targets:
        """Check and encode y. On a fresh fit, also record what describes it."""

    @abstractmethod
    def _decision(self) -> Readout:
        """Return what turns logits into encoded predictions."""

    @abstractmethod
    def _metric(self, y: Any, decisions: Any, weight: Any) -> float:
        """Return `score`, from encoded targets and predictions."""

    @abstractmethod
    def _for_metrics(self, y: Any) -> Any:
        """Return y as scikit-learn's metrics take it."""

    def _learn_targets(self, examples: Examples, rows: Rows | None, loss: Loss) -> None:
        """Take what `_balanced` needs from the training rows of a fresh fit."""

    @abstractmethod
    def _balanced(self, examples: Examples, training: Examples, partial: bool) -> Examples:
        """Scale or weigh encoded targets."""

    def _suspicion(self, problem: Problem, parameters: Parameters) -> str | None:
        """Say what looks wrong with a fit that seems to have converged."""
        return None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train the network. If this raises an error, the model is as it was before.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            Or sequences, for a recurrent network.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
        X_val, y_val, sample_weight_val : optional
            Rows that are scored after each epoch. `early_stopping` then holds no others out.

        Returns
        -------
        self
        """
        return self._fit(Call((X, y, sample_weight), (X_val, y_val, sample_weight_val)))

    @with_callbacks
    def _fit(self, call: Call) -> Self:
        self._validate_params()
        X_val, y_val, _ = call.validation
        if (X_val is None or y_val is None) and any(part is not None for part in call.validation):
            raise ValueError("A validation set needs both X_val and y_val.")
        self._check_combination(call.partial, validates=X_val is not None)
        fresh = not (self.__sklearn_is_fitted__() and (self.warm_start or call.partial))
        with Progress(self, call.data, call.partial) as progress, self._draft(fresh) as draft:
            notes = draft._train(call, fresh, progress)
        for note in notes:
            warnings.warn(note, stacklevel=4)
        return self

    def _train(self, call: Call, fresh: bool, progress: Progress) -> list[Warning]:
        hidden, backend, notes = self._hidden_sizes(), self._backend(), list[Warning]()
        given, dropped = self._examples(backend, call.data, fresh)
        if self.missing == "drop":
            self.n_dropped_ = dropped
        if dropped:
            counts = f"{dropped} of {dropped + given.n_rows}"
            notes.append(UserWarning(f'missing="drop" left out {counts} rows as incomplete.'))
        if not given.n_rows:
            if fresh or not call.partial:
                raise ValueError('Every row lacks a value. Use missing="mean" or "median".')
            self._keep_parameters(self._listed_parameters())
            return notes
        targets = self._targets(given.y, fresh, call.partial, call.classes)
        encoded, sizes = given._replace(y=targets.y), [given.X.shape[1], *hidden, targets.n_outputs]
        dtype = self._dtype(given.X.dtype if fresh else np.asarray(self.coefs_[0]).dtype)
        self.out_activation_, random = targets.loss.output, self._random_source()
        if fresh:
            assert isinstance(random, np.random.RandomState)
            first = initial_parameters(sizes, self._wiring(), random, dtype, "hidden_layer_sizes")
            record, self.t_ = Record(first), 0
        else:
            record = Record(self._parameters(dtype, sizes))
        self.n_layers_, self.n_outputs_ = len(sizes), targets.n_outputs

        order = None
        if self.solver != "lbfgs":
            splits = self.early_stopping and call.validation[0] is None
            strata = None if given.stepwise else targets.strata
            held_out = (float(self.validation_fraction), strata) if splits else ()
            order = RowOrder(Split(given.n_rows, *held_out), random)
        notes += self._learn(encoded, order.training if order else None, targets.loss, fresh)
        problem = self._problem(backend, encoded, targets.loss, dtype, call.partial)
        if order is None:
            self._run_lbfgs(problem, record, progress)
        else:
            if not isinstance(self.batch_size, str) and self.batch_size > len(order.training):
                text = f"`batch_size` is larger than the {len(order.training)} rows."
                notes.append(UserWarning(f"{text} It is going to be clipped."))
            validation = self._validation(call, given, encoded, problem, order, dtype)
            self._run_epochs(problem, record, order, validation, progress, call.partial)
        if not (call.partial or progress.was_stopped):
            text = record.warning or self._suspicion(problem, record.parameters) or ""
            notes += [ConvergenceWarning(text)] * bool(text)
        return notes

    def _examples(
        self, backend: Backend, data: tuple[Any, Any, Any], reset: bool, name: str = "X"
    ) -> tuple[Examples, int]:
        """Return the rows to use, with y not yet encoded, and the number of those left out."""
        X, y, weight = data
        examples = self._with_targets(self._inputs(backend, X, reset, name), y, weight, reset)
        if self.missing == "drop":  # Validation rows are filled, as in prediction.
            kept = preparation.complete(examples, inputs_too=name == "X")
            if dropped := examples.n_rows - len(kept):
                return examples.subset(kept), dropped
        return examples, 0

    def _learn(
        self, encoded: Examples, rows: Rows | None, loss: Loss, fresh: bool
    ) -> list[Warning]:
        """Take the statistics on a fresh fit. Later, the weights depend on their staying put."""
        if not fresh:
            if self.standardize != getattr(self, "_standardized", False):
                raise ValueError(
                    "Training cannot carry on with another value of standardize. To start again, "
                    "call fit with warm_start=False."
                )
            return []
        self._standardized = self.standardize
        self._learn_targets(encoded, rows, loss)
        names = getattr(self, "feature_names_in_", range(encoded.X.shape[1]))
        empty = [names[column] for column in preparation.learn_inputs(self, encoded, rows)]
        text = f"The columns {empty} have no value in any training row, so the model ignores them."
        return [UserWarning(text)] * bool(empty)

    def _ready(
        self, encoded: Examples, training: Examples, dtype: np.dtype[Any], partial: bool = False
    ) -> Examples:
        ready = preparation.with_statistics(self, self._balanced(encoded, training, partial), dtype)
        weight = (
            None if ready.weight is None else as_weights(ready.weight[:, 0], len(ready.y), dtype)
        )
        return ready._replace(y=for_precision(ready.y, dtype, "y"), weight=weight)

    def _problem(
        self, backend: Backend, encoded: Examples, loss: Loss, dtype: np.dtype[Any], partial: bool
    ) -> Problem:
        model = Model(self._wiring(), loss, capped=True, drops_out=self.dropout > 0)
        setting = float(getattr(self, *loss.setting)) if loss.setting else 0.0
        examples = self._ready(encoded, encoded, dtype, partial)
        return Problem(model, examples, backend, float(self.alpha), setting, float(self.dropout))

    def _validation(
        self,
        call: Call,
        given: Examples,
        encoded: Examples,
        problem: Problem,
        order: RowOrder,
        dtype: np.dtype[Any],
    ) -> Validation | None:
        if call.validation[0] is None:
            held = (given, problem.examples, order.validation)
            return validation_for(self, problem, *held) if self.early_stopping else None
        try:
            given, _ = self._examples(problem.backend, call.validation, False, "X_val")
            y = self._targets(given.y, fresh=False, partial=True).y
            if y.shape[1] != encoded.y.shape[1]:
                raise ValueError(f"y_val has {y.shape[1]} columns, and y has {encoded.y.shape[1]}.")
            ready = self._ready(given._replace(y=y), encoded, dtype)
        except ValueError as error:
            raise ValueError(f"In the validation set: {error}") from error
        return validation_for(self, problem, given, ready, None)

    def _run_lbfgs(self, problem: Problem, record: Record, progress: Progress) -> None:
        dtype = record.parameters[0].dtype
        if not self.precision:  # A float32 cost can be too coarse for the line search.
            record.parameters = [array.astype(np.float64) for array in record.parameters]
            problem = problem._replace(examples=problem.examples.widened())

        def keep(model: Self, parameters: Parameters, loss: float | None = None) -> Self:
            model.loss_ = record.losses[-1] if loss is None else loss
            model.n_iter_, model._continuation = len(record.losses), None
            model._keep_parameters([array.astype(dtype) for array in parameters])
            return model

        progress.follow(record, lambda parameters: keep(self._copy(), parameters))
        settings = (int(self.max_iter), int(self.max_fun), float(self.tol))
        try:
            loss = lbfgs.minimize(problem, record, *settings, progress)
        except KeyboardInterrupt:
            if record.losses:
                keep(self, record.parameters)
            raise
        keep(self, record.parameters, loss)

    def _run_epochs(
        self,
        problem: Problem,
        record: Record,
        order: RowOrder,
        validation: Validation | None,
        progress: Progress,
        partial: bool,
    ) -> None:
        record.memory = history.memory_for(self, record.parameters, partial)

        def keep(model: Self, parameters: Parameters) -> Self:
            history.keep(model, record, partial)
            model._keep_parameters(parameters)
            return model

        def finish() -> None:
            bookmark = order.bookmark(pickles_rows=partial or self.warm_start)
            self._continuation = Continuation(record.memory, bookmark, self.random_state)
            keep(self, record.parameters)

        progress.follow(record, lambda parameters: keep(self._copy(), parameters))
        rule, settings = self._rule(len(order.training)), self._settings(partial)
        try:
            Descent(problem, rule, settings, order, record, progress, validation).run()
        except KeyboardInterrupt:
            if record.has_moved:
                finish()
            raise
        finish()

    def as_problem(self, X: Any, y: Any, sample_weight: Any = None) -> tuple[Problem, Parameters]:
        """Return the cost that training on X and y would minimise, and the weights, in float64."""
        check_is_fitted(self)
        backend, dtype = self._backend(), np.dtype(np.float64)
        given, _ = self._examples(backend, (X, y, sample_weight), reset=False)
        targets = self._targets(given.y, fresh=False, partial=True)
        sizes = [given.X.shape[1], *map(np.size, self.intercepts_[:-1]), targets.n_outputs]
        problem = self._problem(backend, given._replace(y=targets.y), targets.loss, dtype, False)
        return problem, self._parameters(dtype, sizes)
