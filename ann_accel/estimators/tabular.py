"""Networks for raw tables, with defaults that need no tuning."""

import warnings
from abc import ABCMeta, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from ann_accel.core.activations import identity
from ann_accel.core.readouts import Readout
from ann_accel.data.metrics import accuracy, r2
from ann_accel.datasets.columns import Data
from ann_accel.datasets.encoders import ClassEncoder, Encoder, RegressionEncoder
from ann_accel.datasets.loading import is_given
from ann_accel.datasets.preprocessor import Preprocessor
from ann_accel.docstrings import documented
from ann_accel.estimators import attributes
from ann_accel.estimators.base import BaseModel
from ann_accel.estimators.parameters import CONSTRAINTS, hidden_sizes
from ann_accel.estimators.saving import saveable
from ann_accel.tabular.bagging import Bagging, fitted_networks
from ann_accel.tabular.table_reader import TableReader
from ann_accel.training.context import Context, Deadline
from ann_accel.training.predictor import Predictor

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

    _parameter_constraints: ClassVar = {
        "categorical_features": ["array-like", None],
        **{name: [*CONSTRAINTS[name], None] for name in _OVERRIDES},
        **{name: CONSTRAINTS[name] for name in _AS_FOR_AN_MLP},
    }

    @abstractmethod
    def _make_encoder(self) -> Encoder: ...

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "networks_")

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
        with self._transaction(without=attributes.LEARNED | {"_schema", "_features"}) as model:
            model._validate_params()
            notes = model._train((X, y, sample_weight), (X_val, y_val, sample_weight_val))
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return self

    def _train(self, data: Data, validation: Data) -> list[Warning]:
        """Train this copy of the model, and return the warnings to give."""
        context = Context(self._backend(), deadline=Deadline(self.max_time))
        reader, random = self._make_reader(), self._generator()
        table = reader.training_table(data, self.categorical_features, random)
        given = reader.validation_set(validation) if is_given(validation) else None
        bagging = Bagging(table, given, self._overrides(), context, random)
        states = bagging.run(self.verbose)

        self._schema, self._features = table.schema, table.features
        self._features.encoding = tuple(states[0].preprocessor.encoding or ())
        self.n_features_in_, self.column_kinds_ = table.n_columns, table.schema.kinds()
        if table.names and all(isinstance(name, str) for name in table.names):
            self.feature_names_in_ = np.array(table.names, dtype=object)
        if isinstance(reader.encoder, ClassEncoder):
            self.classes_ = reader.encoder.classes
        else:
            scaling, self._target_notations = reader.scaling, reader.notations
            self.target_mean_, self.target_scale_ = scaling.target_mean, scaling.target_scale
        losses = [-state.history.best_score for state in states if state.history.scores]
        self.validation_loss_ = float(np.mean(losses)) if losses else None
        self.n_iter_ = len(states[0].history.losses)
        self.networks_ = [list(state.parameters.values()) for state in states]
        return [*map(UserWarning, reader.notes), *bagging.warnings(states)]

    def _overrides(self) -> dict[str, Any]:
        given = {key: getattr(self, name) for name, key in _OVERRIDES.items()}
        if given["hidden"] is not None:
            given["hidden"] = tuple(hidden_sizes(given["hidden"]))
        return {key: value for key, value in given.items() if value is not None}

    def _make_reader(self) -> TableReader:
        get = self.__dict__.get
        scaling = Preprocessor(target_mean=get("target_mean_"), target_scale=get("target_scale_"))
        known = get("_schema"), get("_features"), scaling, get("_target_notations", ())
        return TableReader(type(self).__name__, self._make_encoder(), self._may_be_label, *known)

    def _outputs(self, X: Any, readout: Readout) -> NDArray[np.float64]:
        reader = self._make_reader()
        inputs = reader.inputs(X)
        for note in reader.notes:
            warnings.warn(note, stacklevel=4)
        members = fitted_networks(self.networks_, self._features.encoding)
        outputs = Predictor(members, self._backend()).predict(readout, inputs)
        return reader.scaling.unscale_targets(outputs.astype(np.float64))

    def _comparison(self, X: Any, y: Any, sample_weight: Any) -> list[Data]:
        self._check_fitted()
        reader = self._make_reader()
        comparison = reader.comparison((X, y, sample_weight), self.predict)
        for note in reader.notes:
            warnings.warn(note, stacklevel=4)
        return [comparison]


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

    def _make_encoder(self) -> ClassEncoder:
        return ClassEncoder(classes=getattr(self, "classes_", None), allows_multilabel=False)

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_`, for each row."""
        self._check_fitted()
        readout = self._make_encoder().readouts("softmax").probability
        p = np.maximum(self._outputs(X, readout), np.finfo(np.float32).smallest_normal)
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
        return accuracy(self._comparison(X, y, sample_weight))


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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _make_encoder(self) -> RegressionEncoder:
        return RegressionEncoder()

    def predict(self, X: Any) -> Any:
        """Return a number for each row, or a row of them if there are several targets."""
        self._check_fitted()
        return RegressionEncoder.decode(self._outputs(X, identity))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², averaged over the targets."""
        return r2(self._comparison(X, y, sample_weight))
