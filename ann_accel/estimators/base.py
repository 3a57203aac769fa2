"""The life cycle that the multilayer estimators share: fresh, warm and partial fits."""

import math
import warnings
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ann_accel import backends
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.losses import Loss
from ann_accel.core.multilayer import Model
from ann_accel.core.steps import Predict
from ann_accel.data.matrices import as_matrix, as_weights, float_dtype, for_precision
from ann_accel.data.resident import is_cupy
from ann_accel.estimators.parameters import epoch_settings, hidden_sizes
from ann_accel.training import lbfgs, passes
from ann_accel.training.epochs import EpochLoop, Scorer
from ann_accel.training.order import Bookmark, RowOrder
from ann_accel.training.problem import Parameters, Problem, initial_parameters
from ann_accel.training.record import Memory, Record
from ann_accel.training.split import Split

PARTIAL_FIT_HISTORY = 10_000  # `partial_fit` lets `loss_curve_` grow no longer than this
# What a fresh fit must not build on. Other attributes are overwritten, or belong to a subclass.
_FORGOTTEN = {
    *("coefs_", "intercepts_", "_continuation", "loss_", "loss_curve_", "best_loss_"),
    *("validation_scores_", "best_validation_score_", "n_features_in_", "feature_names_in_"),
}


class Targets(NamedTuple):
    y: NDArray[Any]  # as `core` takes them
    n_outputs: int
    loss: Loss
    strata: NDArray[Any] | None = None


class Continuation(NamedTuple):
    """What a later call needs to go on as one longer call would have."""

    memory: Memory
    bookmark: Bookmark
    random_state: Any  # A new one starts new draws.


def has_stochastic_solver(mlp: Any) -> bool:
    if mlp.solver == "lbfgs":
        raise AttributeError('partial_fit needs solver="adam" or "sgd": L-BFGS takes all rows.')
    return True


class BaseMLP(BaseEstimator, metaclass=ABCMeta):
    _continuation: Continuation | None = None

    @abstractmethod
    def _targets(self, y: Any, fresh: bool, partial: bool, classes: Any = None) -> Targets:
        """Check and encode y. On a fresh fit, also record what describes it."""

    @abstractmethod
    def _scorer(self) -> Scorer:
        """Return what computes `score` on encoded targets."""

    def _suspicion(self, problem: Problem) -> str | None:
        """Say what looks wrong with a fit that seems to have converged."""
        return None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the network. If this raises an error, the model is as it was before.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self
        """
        return self._fit(X, y, sample_weight, partial=False)

    def _fit(self, X: Any, y: Any, weight: Any, partial: bool, classes: Any = None) -> Self:
        self._validate_params()
        if partial and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        fresh = not (self.__sklearn_is_fitted__() and (self.warm_start or partial))
        hidden, backend = hidden_sizes(self.hidden_layer_sizes), self._backend()

        with self._draft(fresh) as draft:
            X = draft._features(backend, X, reset=fresh)
            targets = draft._targets(y, fresh, partial, classes)
            dtype = self._dtype(X.dtype if fresh else np.asarray(self.coefs_[0]).dtype)
            problem = self._problem(backend, X, targets, weight, dtype)
            sizes, random = [X.shape[1], *hidden, targets.n_outputs], draft._random_source()
            draft.n_layers_, draft.n_outputs_ = len(sizes), targets.n_outputs
            draft.out_activation_ = targets.loss.output
            if fresh:
                activation = problem.model.activation
                assert isinstance(random, np.random.RandomState)
                record = Record(
                    initial_parameters(sizes, activation, random, dtype, "hidden_layer_sizes")
                )
                draft.t_ = 0
            else:
                record = Record(self._parameters(dtype, sizes))
            if self.solver == "lbfgs":
                draft._run_lbfgs(problem, record)
            else:
                draft._run_epochs(problem, record, random, targets.strata, partial)
        if not partial and (warning := record.warning or self._suspicion(problem)):
            warnings.warn(warning, ConvergenceWarning, stacklevel=3)
        return self

    @contextmanager
    def _draft(self, fresh: bool) -> Iterator[Self]:
        """Yield a shallow copy to work on. It replaces this model only once it has new weights."""
        draft = object.__new__(type(self))
        draft.__dict__.update(
            (name, value)
            for name, value in vars(self).items()
            if not (fresh and name in _FORGOTTEN)
        )
        before = getattr(draft, "coefs_", None)
        try:
            yield draft
        finally:
            if getattr(draft, "coefs_", None) is not before:
                self.__dict__ = draft.__dict__

    def _run_lbfgs(self, problem: Problem, record: Record) -> None:
        dtype = record.parameters[0].dtype
        if not self.precision:  # A float32 cost can be too coarse for the line search.
            record.parameters = [array.astype(np.float64) for array in record.parameters]
            problem = problem._replace(X=for_precision(problem.X, np.dtype(np.float64)))

        def keep(loss: float) -> None:
            self.loss_, self.n_iter_, self._continuation = loss, len(record.losses), None
            self._keep_parameters([array.astype(dtype) for array in record.parameters])

        settings = (int(self.max_iter), int(self.max_fun), float(self.tol), self.verbose)
        try:
            keep(lbfgs.minimize(problem, record, *settings))
        except KeyboardInterrupt:
            if record.losses:
                keep(record.losses[-1])
            raise

    def _run_epochs(
        self, problem: Problem, record: Record, random: Any, strata: Any, partial: bool
    ) -> None:
        held_out = (float(self.validation_fraction), strata) if self.early_stopping else ()
        order = RowOrder(Split(len(problem.y), *held_out), random)
        settings = epoch_settings(self, len(order.training), 1 if partial else self.max_iter)
        record.memory = self._memory(record.parameters, partial)

        def keep() -> None:
            self.n_iter_, self.t_ = len(record.losses), record.memory.samples
            bookmark = order.bookmark(pickles_rows=partial or self.warm_start)
            self._continuation = Continuation(record.memory, bookmark, self.random_state)
            self._keep_history(record, partial)
            self._keep_parameters(record.parameters)

        try:
            scorer = self._scorer() if self.early_stopping else None
            EpochLoop(problem, settings, order, record, scorer).run()
        except KeyboardInterrupt:
            if record.has_moved:
                keep()
            raise
        keep()

    def _random_source(self) -> np.random.RandomState | Bookmark:
        if self._continuation and self._continuation.random_state == self.random_state:
            bookmark = self._continuation.bookmark
            return bookmark if self.shuffle else bookmark.unshuffled()
        return check_random_state(self.random_state)

    def _memory(self, parameters: Parameters, partial: bool) -> Memory:
        """Carry the optimiser on. Only `partial_fit` carries on the count of stale epochs too."""
        old = self._continuation.memory if self._continuation else Memory()
        fits = [m.shape for m in old.moments[: len(parameters)]] == [p.shape for p in parameters]
        moments = [np.asarray(moment, parameters[0].dtype) for moment in old.moments if fits]
        same_measure = partial and getattr(self, "best_loss_", None) is not None
        kept = old if same_measure else Memory(updates=old.updates, opening_loss=old.opening_loss)
        return replace(kept, moments=moments, samples=getattr(self, "t_", 0))

    def _keep_history(self, record: Record, partial: bool) -> None:
        curve = getattr(self, "loss_curve_", [])
        dropped = len(record.losses) if partial and len(curve) >= PARTIAL_FIT_HISTORY else 0
        self.loss_curve_ = curve[dropped:] + record.losses
        if record.losses:
            self.loss_ = record.losses[-1]
        if self.early_stopping:
            scores = getattr(self, "validation_scores_", None) or []
            self.validation_scores_: list[float] | None = scores + record.scores
            self.best_validation_score_: float | None = max([-math.inf, *record.scores])
            self.best_loss_: float | None = None
        else:
            earlier = getattr(self, "best_loss_", None) if partial else None
            self.best_loss_ = min([math.inf if earlier is None else earlier, *record.losses])
            self.validation_scores_ = getattr(self, "validation_scores_", None)
            self.best_validation_score_ = None

    def _keep_parameters(self, parameters: Parameters) -> None:
        self.__dict__.update(coefs_=parameters[::2], intercepts_=parameters[1::2])

    def _parameters(self, dtype: np.dtype[Any], sizes: list[int] | None = None) -> Parameters:
        """Return the current weights, which users may have edited, after checking their shapes."""
        pairs = zip(self.coefs_, self.intercepts_, strict=False)
        parameters = [np.asarray(array, dtype) for pair in pairs for array in pair]
        own = [len(self.coefs_[0]), *(np.size(bias) for bias in self.intercepts_)]
        shapes = [array.shape for array in parameters]
        expected = [
            shape for i in range(len(own) - 1) for shape in (tuple(own[i : i + 2]), (own[i + 1],))
        ]
        ends = (getattr(self, "n_features_in_", own[0]), getattr(self, "n_outputs_", own[-1]))
        if shapes != expected or len(self.coefs_) != len(own) - 1 or ends != (own[0], own[-1]):
            raise ValueError(
                f"coefs_ and intercepts_ have the shapes {shapes}, which do not make a network "
                f"from {ends[0]} features to {ends[1]} outputs."
            )
        if sizes and sizes != own:
            cause = "y's columns" if sizes[:-1] == own[:-1] else "hidden_layer_sizes"
            raise ValueError(
                f"Training cannot carry on: the model has layers of {own} units, but {cause} would "
                f"make that {sizes}. To start again, call fit with warm_start=False."
            )
        return parameters

    def _backend(self) -> backends.Backend:
        return backends.select(self.backend, self.jit, self.n_threads, self.precision)

    def _dtype(self, natural: np.dtype[Any]) -> np.dtype[Any]:
        return (
            np.dtype(backends.PRECISIONS[self.precision])
            if self.precision
            else float_dtype(natural)
        )

    def _features(self, backend: backends.Backend, X: Any, reset: bool) -> Any:
        matrix = as_matrix(X, resident=backend.name == "cuda")
        plain = isinstance(X, np.ndarray) and not hasattr(self, "feature_names_in_")
        if reset or not plain or matrix.shape[1] != getattr(self, "n_features_in_", None):
            validate_data(self, X, skip_check_array=True, reset=reset)
        return matrix

    def _problem(
        self, backend: backends.Backend, X: Any, targets: Targets, weight: Any, dtype: np.dtype[Any]
    ) -> Problem:
        if X.shape[0] != len(targets.y):
            raise ValueError(
                f"X and y have inconsistent numbers of samples: [{X.shape[0]}, {len(targets.y)}]."
            )
        model = Model(ACTIVATIONS[self.activation], targets.loss, capped=True)
        X, y = for_precision(X, dtype), for_precision(targets.y, dtype, "y")
        return Problem(model, X, y, as_weights(weight, len(y), dtype), float(self.alpha), backend)

    def _output_function(self) -> Callable[..., Any]:
        """Users of scikit-learn also set `out_activation_` to a hidden layer's activation."""
        return OUTPUTS.get(self.out_activation_) or ACTIVATIONS[self.out_activation_].function

    def _outputs(self, X: Any, readout: Callable[..., Any]) -> Any:
        """Predict from X as the user gave it. The outputs for a CuPy array stay on the card."""
        backend = self._backend()
        matrix = self._features(backend, X, reset=False)
        return self._checked_outputs(backend, matrix, readout, is_cupy(X))

    def _checked_outputs(
        self, backend: backends.Backend, X: Any, readout: Callable[..., Any], resident: bool = False
    ) -> Any:
        dtype = self._dtype(np.result_type(X.dtype, np.asarray(self.coefs_[0]).dtype))
        function = Predict(ACTIVATIONS[self.activation], readout)
        parameters, X = self._parameters(dtype), for_precision(X, dtype)
        return passes.predict(backend, function, parameters, X, getattr(self, "t_", 0), resident)

    def as_problem(self, X: Any, y: Any, sample_weight: Any = None) -> tuple[Problem, Parameters]:
        """Return the cost that training on X and y would minimise, and the weights, in float64."""
        check_is_fitted(self)
        backend = self._backend()
        X, dtype = self._features(backend, X, reset=False), np.dtype(np.float64)
        targets = self._targets(y, fresh=False, partial=True)
        sizes = [X.shape[1], *map(np.size, self.intercepts_[:-1]), targets.n_outputs]
        problem = self._problem(backend, X, targets, sample_weight, dtype)
        return problem, self._parameters(dtype, sizes)
