"""Reads a raw table and its targets into the rows that the shared trainer and predictor take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.data import statistics
from ann_accel.data.matrices import check_finite
from ann_accel.data.resident import to_host
from ann_accel.data.statistics import Floats
from ann_accel.data.tables import Table
from ann_accel.data.targets import as_target_array, check_weights
from ann_accel.datasets.columns import Data
from ann_accel.datasets.encoders import ClassEncoder, Encoder, RegressionEncoder
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.loading import in_validation_set
from ann_accel.datasets.preprocessor import Preprocessor
from ann_accel.datasets.split import Rows
from ann_accel.tabular import features, targets
from ann_accel.tabular.features import Features
from ann_accel.tabular.folds import duplicate_groups
from ann_accel.tabular.parser import TableParser
from ann_accel.tabular.recipe import Recipe, recipe_for
from ann_accel.tabular.schema import Schema, listed_categories
from ann_accel.tabular.schema_builder import SchemaBuilder

MOST_COLUMNS = 2048  # The encoding layer grows with their square.
MEAN_TARGETS = 32  # The most classes or outputs whose means become features.


class TrainingTable(NamedTuple):
    examples: Examples
    encoder: Encoder
    prior: Floats  # the best constant logits
    groups: Rows  # the row that each is a copy of
    recipe: Recipe
    schema: Schema
    features: Features
    n_columns: int
    names: list[Any] | None


@dataclass
class TableReader:
    """Reads the tables of one call. `training_table` learns the fields that a first fit lacks.

    `notes` collects the warnings to give. `scaling` and `notations` describe a regressor's targets.
    """

    model_name: str
    encoder: Encoder
    may_be_label: Callable[[str], bool]  # tells a class from a column's name
    schema: Schema | None = None
    features: Features | None = None
    scaling: Preprocessor = field(default_factory=Preprocessor)
    notations: Sequence[targets.Notation] = ()
    notes: list[str] = field(default_factory=list)

    def training_table(
        self, data: Data, categorical: Any, random: np.random.RandomState
    ) -> TrainingTable:
        table, y, weight, taken = targets.split_table(*data, self.may_be_label)
        y, weight = self._checked_targets(table, y, weight)
        table = table.without(taken + table.index_names())
        if table.shape[1] > MOST_COLUMNS:
            raise ValueError(
                f"X has {table.shape[1]} columns, and the limit is {MOST_COLUMNS}. For wider data, "
                "use an MLP with standardize=True."
            )
        y = self.encoder.fit_encode(y)
        if isinstance(self.encoder, ClassEncoder):
            prior, averaged = _class_prior(y, weight, self.encoder.n_outputs)
        else:
            y = self._fit_scaling(y, weight)
            prior, averaged = np.zeros(y.shape[1]), y[:, :MEAN_TARGETS]

        rows = slice(None) if weight.all() else weight > 0
        y, weight = y[rows], weight[rows] / weight[rows].mean()
        builder = SchemaBuilder(table, listed_categories(table, categorical), rows)
        groups = duplicate_groups(builder.parsed, y)
        parsed = builder.forget_rare_categories(groups)
        self.schema, self.notes = builder.schema, builder.notes + self.notes
        recipe = recipe_for(len(y), parsed.numbers.shape[1], parsed.codes.shape[1])
        self.features, X = features.learn(
            parsed, self.schema, averaged[rows], weight, groups, recipe, random
        )
        examples = Examples(X, y, None if weight.min() == weight.max() else weight[:, None])
        columns = self.schema, self.features, table.shape[1], table.names
        return TrainingTable(examples, self.encoder, prior, groups, recipe, *columns)

    def validation_set(self, data: Data) -> Examples:
        earlier, self.notes = self.notes, []
        with in_validation_set(data):
            table, y, weight, taken = targets.split_table(*data, self._is_class, "X_val")
            y, weight = self._checked_targets(table, y, weight)
            doubts, self.notes = self.notes, []
            X = self.inputs(self._without_targets(table, table, taken)).X
            y = self.encoder.encode(y)
            if isinstance(self.encoder, RegressionEncoder) and y.shape[1] != self.encoder.n_outputs:
                raise ValueError(f"y has {y.shape[1]} columns, and not {self.encoder.n_outputs}.")
        notes = [f"In X_val: {note}" for note in self.notes]
        self.notes = earlier + notes + [f"In y_val: {doubt}" for doubt in doubts]
        examples = Examples(X, self.scaling.scale_targets(y), weight[:, None] / weight.mean())
        return examples.subset(np.flatnonzero(weight))

    def inputs(self, X: Any) -> Examples:
        assert self.schema is not None
        assert self.features is not None
        parser = TableParser(self.schema, X if isinstance(X, Table) else Table(X), self.model_name)
        matrix = self.features.matrix(parser.read(), self.features.encoding[0].dtype)
        self.notes += parser.notes
        return Examples(matrix)

    def comparison(self, data: Data, predict: Callable[[Any], Any]) -> Data:
        """Return the targets, the predictions and the weights, as a metric takes them."""
        X, y, weight = data
        if hasattr(X, "columns") or isinstance(y, str):
            table, y, weight, taken = targets.split_table(X, y, weight, self._is_class)
            X = self._without_targets(X, table, taken)
        else:
            targets.check_chunks(y, weight)
        predicted = predict(X)
        return self._parsed_targets(to_host(y)), predicted, to_host(weight)

    def _without_targets(self, X: Any, table: Table, taken: list[Any]) -> Any:
        """A schema with names picks out its own columns. Any other needs the targets' removed."""
        return X if self.schema and self.schema.names else table.without(taken)

    def _is_class(self, word: str) -> bool:
        return isinstance(self.encoder, ClassEncoder) and word in list(self.encoder.classes)

    def _parsed_targets(self, y: Any) -> Any:
        """Read a regressor's targets that are text. A first fit learns how they are written."""
        if isinstance(self.encoder, ClassEncoder):
            return y
        y = as_target_array(y, warn=False)
        if self.schema is None:
            y, self.notations, notes = targets.learn_numbers(y)
        else:
            y, notes = targets.read_numbers(y, self.notations)
        self.notes += notes
        return y

    def _checked_targets(self, table: Table, y: Any, weight: Any) -> tuple[NDArray[Any], Floats]:
        """Return the targets, and a weight for each."""
        given = Examples(table).with_targets(y, weight)
        y = self._parsed_targets(given.y)
        check_finite(y.reshape(len(y), -1), "y")
        check_weights(given.weight)
        return y, np.ones(len(y)) if weight is None else given.weight[:, 0].astype(np.float64)

    def _fit_scaling(self, y: NDArray[Any], weight: Floats) -> Floats:
        """Standardise the targets, and note the range of each."""
        with np.errstate(over="ignore", invalid="ignore"):
            stats = statistics.column_stats(y, np.arange(len(y)), weight)
        if not np.isfinite(stats.squares).all():
            raise ValueError("y is too large to square. Scale it down.")
        self.scaling = Preprocessor(target_mean=stats.mean, target_scale=stats.scale())
        for notation, values in zip(self.notations, y.T, strict=True):
            used = values[weight > 0]
            notation["limits"] = [float(used.min()), float(used.max())]
        return self.scaling.scale_targets(y)


def _class_prior(y: Rows, weight: Floats, n_outputs: int) -> tuple[Floats, NDArray[Any]]:
    """Return the best constant logits, and columns that mark the commonest classes."""
    shares = np.bincount(y[:, 0], weight, 2) / weight.sum()
    logits = np.log(shares + 1e-9)
    if n_outputs == 1:
        return logits[1:] - logits[0], y == 1
    return logits, y == np.argsort(-shares, kind="stable")[:MEAN_TARGETS]
