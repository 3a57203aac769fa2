"""Networks for raw tables, with defaults that need no tuning."""

import time
import warnings
from abc import ABCMeta, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from ann_accel.core import readouts
from ann_accel.core.activations import identity
from ann_accel.core.losses import LOSSES
from ann_accel.core.steps import Averaged, Predict, Readout
from ann_accel.data import statistics
from ann_accel.data.labels import encode, find_classes
from ann_accel.data.matrices import check_finite
from ann_accel.data.tables import Table
from ann_accel.data.targets import as_target_array, as_targets, check_weights
from ann_accel.estimators.base import BaseModel
from ann_accel.estimators.calls import Call, in_validation_set
from ann_accel.estimators.metrics import accuracy, r2
from ann_accel.estimators.parameters import CONSTRAINTS, documented, hidden_sizes
from ann_accel.estimators.progress import Progress
from ann_accel.estimators.saving import saveable
from ann_accel.tabular import features, targets
from ann_accel.tabular.bagging import TRIALS, WIRING, Bagging, Task
from ann_accel.tabular.folds import duplicate_groups
from ann_accel.tabular.reader import Reader
from ann_accel.tabular.recipe import Recipe, recipe_for, within_budget
from ann_accel.tabular.schema import listed_categories
from ann_accel.tabular.schema_builder import SchemaBuilder
from ann_accel.training import passes
from ann_accel.training.examples import Examples
from ann_accel.training.ranks import ALONE

MOST_COLUMNS = 2048  # The fixed layer grows with their square.
MEAN_TARGETS = 32  # The most classes or outputs whose means become features.
TRAINED_ROWS = 1_000_000  # about what a fit goes through, which counts towards compiling
# Each of these parameters, unless it is None, replaces an entry of the recipe.
_OVERRIDES = {
    "n_ensemble": "members",
    "hidden_layer_sizes": "hidden",
    "max_iter": "epochs",
    "learning_rate_init": "rate",
    "dropout": "dropout",
    "weight_decay": "weight_decay",
}
_AS_FOR_AN_MLP = ("max_time", "random_state", "verbose", "backend", "jit", "n_threads")


@dataclass(kw_only=True, eq=False, repr=False)
class BaseTabular(BaseModel, metaclass=ABCMeta):
    """What the two estimators share.

    Parameters
    ----------
    categorical_features : sequence of str, int or bool, default=None
        Columns to read as categories, whatever they hold: by name, by position, or as a mask.
        Text and categorical columns need no listing.
    n_ensemble : int or None, default=None
        How many networks are averaged. Each holds out another fold of the rows.
    hidden_layer_sizes : sequence of int or None, default=None
    max_iter : int or None, default=None
        The epochs of each network. It keeps the one with the least validation loss.
    learning_rate_init : float or None, default=None
    dropout : float or None, default=None
    weight_decay : float or None, default=None
        These six are as for `MLPClassifier`. None chooses by the size of the table.
    max_time : float or None, default=None
        The seconds after which training stops. The networks that are finished by then are kept.
    random_state : int, RandomState or None, default=None
    verbose : bool, default=False
        Whether to show a progress bar on a terminal, or print each epoch's loss elsewhere.
    backend, jit, n_threads
        As for `MLPClassifier`.

    Attributes
    ----------
    column_kinds_ : dict
        What each column was read as: "number", "time", "category", or "ignored" if it is constant
        or none of its categories occurs in enough rows.
    networks_ : list of list of ndarray
        Each network's weights and biases.
    validation_loss_ : float or None
        The networks' mean loss on the rows that they held out, or on `X_val`.
    n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    categorical_features: Any = None
    n_ensemble: int | None = None
    hidden_layer_sizes: Any = None
    max_iter: int | None = None
    learning_rate_init: float | None = None
    dropout: float | None = None
    weight_decay: float | None = None
    max_time: float | None = None
    random_state: Any = None
    verbose: bool = False
    backend: str = "cpu"
    jit: bool | str = "auto"
    n_threads: int | None = None

    _weights_name = "networks_"
    _parameter_constraints: ClassVar = {
        "categorical_features": ["array-like", None],
        **{name: [*CONSTRAINTS[name], None] for name in _OVERRIDES},
        **{name: CONSTRAINTS[name] for name in _AS_FOR_AN_MLP},
    }

    @abstractmethod
    def _task(self, y: Any, weight: Any) -> Task:
        """Record what describes the targets. `weight` may be zero for some of them."""

    @abstractmethod
    def _encoded(self, y: Any) -> Any: ...

    def _as_given(self, y: Any, fresh: bool = False) -> tuple[Any, list[str]]:
        """Return the targets as the user means them, and what there is to warn of.

        A `fresh` fit records how they are written.
        """
        return y, []

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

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
        """Train on a pandas, polars or Arrow table, or a 2-D array, as it is.

        `y` and `sample_weight` may be names of columns of `X`, which are then not features. The
        same holds for the validation set.

        With `X_val` and `y_val`, those rows choose each network's best epoch, and no others are
        held out. If this raises an error, the model is as it was before.
        """
        self._validate_params()
        call = Call((X, y, sample_weight), (X_val, y_val, sample_weight_val))
        call.check_validation()
        with self._draft(fresh=True) as draft:
            notes = draft._train(call)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return self

    def _train(self, call: Call) -> list[Warning]:
        started = time.monotonic()
        backend, random = self._backend(), self._generator()
        examples, task, recipe, texts = self._learn_features(*call.data, random)
        chosen = self._overrides()
        shape = examples.expansion[0].shape
        recipe = within_budget(recipe, examples.n_rows, shape, len(task.prior), chosen)
        given, more = self._validation_set(*call.validation) if call.validates else (None, [])
        notes: list[Warning] = [UserWarning(text) for text in texts + more]
        bagging = Bagging(examples, given, task, recipe, backend, random)
        networks = recipe.members + (TRIALS if recipe.folds else 0)
        with Progress(self, call, ALONE, recipe.epochs, networks) as progress:
            progress.started = started
            with bagging.backend.library.scope():  # All the networks share one upload.
                records, expansion = bagging.run(progress.members(), chosen)
        self._features.expansion = tuple(expansion)
        losses = [-record.best_score for record in records if record.scores]
        self.validation_loss_ = float(np.mean(losses)) if losses else None
        self.n_iter_ = len(records[0].losses)
        self.networks_ = [record.parameters for record in records]
        if len(records) != recipe.members or self.n_iter_ != bagging.recipe.epochs:
            cause = "A network diverged" if progress.has_time() else "max_time was reached"
            text = f"{cause}. Networks kept: {len(records)}. Epochs: {self.n_iter_}."
            notes.append(ConvergenceWarning(text))
        return notes

    def _learn_features(
        self, X: Any, y: Any, weight: Any, random: Any
    ) -> tuple[Examples, Task, Recipe, list[str]]:
        is_classifier = isinstance(self, ClassifierMixin)
        table, y, weight, taken = targets.split_table(X, y, weight, lambda _: is_classifier)
        y, weight, notes = self._checked_targets(table, y, weight, fresh=True)
        table = table.without(taken + table.index_names())
        if table.shape[1] > MOST_COLUMNS:
            raise ValueError(
                f"X has {table.shape[1]} columns, and the limit is {MOST_COLUMNS}. For wider data, "
                "use an MLP with standardize=True."
            )
        task = self._task(y, weight)
        rows = slice(None) if weight.all() else weight > 0
        categorical = listed_categories(table, self.categorical_features)
        builder = SchemaBuilder(table, categorical, rows)
        y = self._encoded(y)[rows]
        task = task._replace(sources=duplicate_groups(builder.parsed, y))
        readings = builder.forget_rare_categories(task.sources)
        self._schema = builder.schema
        self.n_features_in_ = table.shape[1]
        self.column_kinds_ = self._schema.kinds()
        if table.names and all(isinstance(name, str) for name in table.names):
            self.feature_names_in_ = np.array(table.names, dtype=object)
        weight = weight[rows] / weight[rows].mean()
        recipe = recipe_for(len(weight), readings.numbers.shape[1], readings.codes.shape[1])
        self._features, X = features.learn(
            readings, self._schema, task.columns[rows], weight, task.sources, recipe, random
        )
        column = None if weight.min() == weight.max() else weight[:, None]
        examples = Examples(X, y, column, expansion=self._features.expansion)
        return examples, task, recipe, builder.notes + notes

    def _validation_set(self, X: Any, y: Any, weight: Any) -> tuple[Examples, list[str]]:
        with in_validation_set():
            table, y, weight, taken = targets.split_table(X, y, weight, self._is_class, "X_val")
            y, weight, doubts = self._checked_targets(table, y, weight, fresh=False)
            matrix, notes = self._matrix(table if self._schema.names else table.without(taken))
            examples = Examples(matrix, self._encoded(y), weight[:, None] / weight.mean())
            notes = [f"In X_val: {note}" for note in notes] + [f"In y_val: {d}" for d in doubts]
            return examples.subset(np.flatnonzero(weight)), notes

    def _is_class(self, word: str) -> bool:
        return word in list(getattr(self, "classes_", ()))

    def _checked_targets(
        self, table: Table, y: Any, weight: Any, fresh: bool
    ) -> tuple[Any, Any, list[str]]:
        """Return the targets, a weight for each, and what there is to warn of."""
        given = self._with_targets(Examples(table), y, weight, reset=True)
        y, notes = self._as_given(given.y, fresh)
        check_finite(y.reshape(len(y), -1), "y")
        check_weights(given.weight)
        if weight is None:
            return y, np.ones(len(y)), notes
        return y, given.weight[:, 0].astype(np.float64), notes

    def _scored(self, X: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
        """Return the targets, the predictions and the weights, as a metric takes them."""
        self._check_fitted()
        if hasattr(X, "columns") or isinstance(y, str):
            table, y, weight, taken = targets.split_table(X, y, weight, self._is_class)
            if not self._schema.names:
                X = table.without(taken)
        else:
            targets.check_chunks(y, weight)
        y, predicted, weight = self._compared(X, y, weight)
        y, notes = self._as_given(y)
        for note in notes:
            warnings.warn(note, stacklevel=4)
        return y, predicted, weight

    def _overrides(self) -> dict[str, Any]:
        given = {key: getattr(self, name) for name, key in _OVERRIDES.items()}
        if given["hidden"] is not None:
            given["hidden"] = tuple(hidden_sizes(given["hidden"]))
        return {key: value for key, value in given.items() if value is not None}

    def _matrix(self, table: Table) -> tuple[Any, list[str]]:
        reader = Reader(self._schema, table, type(self).__name__)
        return self._features.matrix(reader.read(), self._features.expansion[0].dtype), reader.notes

    def _outputs(self, X: Any, readout: Readout) -> Any:
        matrix, notes = self._matrix(X if isinstance(X, Table) else Table(X))
        for note in notes:
            warnings.warn(note, stacklevel=4)
        function = Averaged(Predict(WIRING, readout), len(self.networks_))
        parameters = [array for network in self.networks_ for array in network]
        inputs = Examples(matrix, expansion=self._features.expansion)
        outputs = passes.predict(self._backend(), function, parameters, inputs, None, TRAINED_ROWS)
        return outputs.astype(np.float64)


@saveable
@documented
@dataclass(kw_only=True, eq=False, repr=False)
class TabularClassifier(ClassifierMixin, BaseTabular):
    """Classifies the rows of a raw table, with an ensemble of networks.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels.
    """

    def _task(self, y: Any, weight: Any) -> Task:
        if y.ndim != 1:
            raise ValueError(f"y should be a 1d array of classes, not of shape {y.shape}.")
        self.classes_ = find_classes(y)
        codes = self._encoded(y)
        shares = np.bincount(codes[:, 0], weight, 2) / weight.sum()
        logits = np.log(shares + 1e-9)
        if len(self.classes_) <= 2:
            return Task(LOSSES["one_vs_all"], logits[1:] - logits[0], codes == 1)
        commonest = np.argsort(-shares, kind="stable")
        return Task(LOSSES["log_loss"], logits, codes == commonest[:MEAN_TARGETS])

    def _encoded(self, y: Any) -> Any:
        return encode(y, find_classes(y), self.classes_)

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_`, for each row."""
        self._check_fitted()
        readout = readouts.BINARY if len(self.classes_) == 2 else readouts.SOFTMAX
        p = np.maximum(self._outputs(X, readout.probability), np.finfo(np.float32).smallest_normal)
        return p / p.sum(axis=1, keepdims=True)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> Any:
        """Return each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of rows whose class is predicted."""
        return accuracy([self._scored(X, y, sample_weight)])


@saveable
@documented
@dataclass(kw_only=True, eq=False, repr=False)
class TabularRegressor(RegressorMixin, BaseTabular):
    """Predicts numbers for the rows of a raw table, with an ensemble of networks.

    Attributes
    ----------
    target_mean_, target_scale_ : ndarray
        What each target is standardised with. Losses are those of the scaled targets.
    """

    # An annotation would make this a parameter. Models from earlier versions have no notations.
    _target_notations = cast(Sequence[targets.Notation], ())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _as_given(self, y: Any, fresh: bool = False) -> tuple[Any, list[str]]:
        y = as_target_array(y, warn=False)
        if not fresh:
            return targets.read_numbers(y, self._target_notations)
        y, self._target_notations, notes = targets.learn_numbers(y)
        return y, notes

    def _task(self, y: Any, weight: Any) -> Task:
        with np.errstate(over="ignore", invalid="ignore"):
            moments = statistics.column_stats(as_targets(y), np.arange(len(y)), weight)
        if not np.isfinite(moments.squares).all():
            raise ValueError("y is too large to square. Scale it down.")
        self.target_mean_, self.target_scale_ = moments.mean, moments.scale()
        for notation, values in zip(self._target_notations, as_targets(y).T, strict=True):
            used = values[weight > 0]
            notation["limits"] = [float(used.min()), float(used.max())]
        return Task(LOSSES["squared_error"], 0 * moments.mean, self._encoded(y)[:, :MEAN_TARGETS])

    def _encoded(self, y: Any) -> Any:
        y = as_targets(y)
        if y.shape[1] != len(self.target_mean_):
            raise ValueError(f"y has {y.shape[1]} columns, and not {len(self.target_mean_)}.")
        return (y - self.target_mean_) / self.target_scale_

    def predict(self, X: Any) -> Any:
        """Return a number for each row, or a row of them if there are several targets."""
        self._check_fitted()
        outputs = self._outputs(X, identity) * self.target_scale_ + self.target_mean_
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², averaged over the targets."""
        return r2([self._scored(X, y, sample_weight)])
