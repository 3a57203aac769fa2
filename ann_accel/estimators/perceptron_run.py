"""One call to the perceptron's `fit` or `partial_fit`, from its data to the fitted attributes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from ann_accel.backends import Backend
from ann_accel.core.activations import ACTIVATIONS, step
from ann_accel.core.multilayer import Multilayer
from ann_accel.core.steps import Predict
from ann_accel.data.labels import class_weights, encode, find_classes, resolve_classes
from ann_accel.data.matrices import as_matrix, float_dtype, for_precision
from ann_accel.data.resident import host_array
from ann_accel.data.sources import as_row_major
from ann_accel.data.targets import check_weights
from ann_accel.training import passes
from ann_accel.training.epochs import Settings
from ann_accel.training.examples import Examples
from ann_accel.training.online import Online, Penalties, Start, narrowed, used_columns
from ann_accel.training.order import Continuation, RowOrder
from ann_accel.training.problem import Parameters
from ann_accel.training.record import Memory
from ann_accel.training.split import Rows, Split

# Mistakes on this share of the rows bring a warning. No line does better on XOR.
INSEPARABLE_SHARE = 0.25
FEW_MISTAKES = 10

LINEAR = Multilayer(ACTIVATIONS["identity"])


def train(
    model: Any,
    data: tuple[Any, Any, Any],
    start: tuple[Any, Any],
    classes: Any = None,
    partial: bool = False,
) -> str | None:
    """Train a draft from the (coef, intercept) in `start`. Return the warning to give, if any."""
    backend = model._backend(data[0])
    fresh = not model.__sklearn_is_fitted__()
    with model._whole(backend, data, by_name=not fresh, narrow=True) as (X, y, weight):
        X = as_row_major(_canonical(model._features(backend, X, fresh).X), model.max_memory)
        given = model._with_targets(Examples(X), y, weight, fresh)
    check_weights(given.weight)
    if given.y.ndim != 1:
        raise ValueError(f"y should be a 1d array of classes, not of shape {given.y.shape}.")
    found = find_classes(given.y)
    model.classes_ = resolve_classes(None if fresh else model.classes_, found, classes, partial)
    if len(model.classes_) < 2:
        raise ValueError("The number of classes has to be greater than one; got 1 class")
    examples = given._replace(y=encode(given.y, found, model.classes_))

    coef, intercept = start
    dtype = float_dtype(X.dtype if fresh else dense(intercept).dtype)
    first = _start(model, examples, coef, intercept, dtype, partial)
    widen = None
    if used := used_columns(X):
        columns, narrow_X = used
        weights, widen = narrowed(first.weights, columns)
        examples = examples._replace(X=narrow_X)
        first = first._replace(weights=weights)

    if model.early_stopping:
        split = Split(examples.n_rows, float(model.validation_fraction), examples.y[:, 0])
        order = RowOrder(split, model._random_source())
        order.training.sort()
        score = _unit_accuracy(backend, examples, order.validation, first.label)
    else:
        order = RowOrder(Split(examples.n_rows), model._random_source())
        score = None
    patience = math.inf if model.tol is None else model.n_iter_no_change - 1
    epochs = 1 if partial else int(model.max_iter)
    settings = Settings(epochs, model.shuffle and X.shape[0] > 1, float(model.tol or 0), patience)
    penalties = _penalties(model)
    learner = Online(backend, examples, first, penalties, settings, bool(model.verbose), score)
    with backend.library.scope():  # Training and the last check share one upload of X.
        cut_short = learner.run(order)
        weights, bias = learner.weights()
        wrong = learner.mistakes[-1].sum()
        model.separated_ = not wrong
        if 0 < wrong <= FEW_MISTAKES and not partial:  # They may have been the last ones needed.
            rows = np.sort(order.training)
            right = _unit_accuracy(backend, examples, rows, first.label)([weights, bias])
            model.separated_ = bool((right == 1).all())

    if max(abs(weights).max(), abs(bias).max()) > np.finfo(dtype).max:
        raise ValueError(f"The weights overflow {dtype}. Scale the inputs, or lower eta0.")
    model.mistakes_ = np.array(learner.mistakes)
    model.n_iter_ = len(model.mistakes_)
    model.t_ = getattr(model, "t_", 1.0) + model.n_iter_ * examples.n_rows
    model._continuation = Continuation(Memory(), order.bookmark(partial), model.random_state)
    coef = widen(weights.T) if widen else weights.T
    model.intercept_, model.coef_ = bias.astype(dtype), coef.astype(dtype, copy=False)
    return _warning(model, cut_short, len(order.training))


def _warning(model: Any, cut_short: bool, n_rows: int) -> str | None:
    if cut_short and model.tol is not None:
        return (
            "Maximum number of iteration reached before convergence. Consider increasing "
            "max_iter to improve the fit."
        )
    worst = model.mistakes_[-1].max()
    if worst < INSEPARABLE_SHARE * n_rows or model.n_iter_ < 2 or model.separated_:
        return None
    return (
        f"The perceptron did not separate the classes: its last epoch got {worst} of {n_rows} "
        "rows wrong. If they are not linearly separable, as XOR is not, use MLPClassifier."
    )


def _start(
    model: Any, examples: Examples, coef: Any, intercept: Any, dtype: Any, partial: bool
) -> Start:
    classes, codes = model.classes_, examples.y[:, 0]
    weights = class_weights(
        model.class_weight, classes, lambda: np.bincount(codes, None, len(classes)), partial
    )
    is_binary = len(classes) == 2
    labels = np.array([1]) if is_binary else np.arange(len(classes))
    outside = weights[0] if is_binary else 1.0
    shape = (len(labels), examples.X.shape[1])
    coef = _initial(coef, shape, dtype, "coef_init")
    bias = _initial(intercept, shape[:1], dtype, "intercept_init")
    return Start(coef, bias, labels, weights[labels], outside)


def _penalties(model: Any) -> Penalties:
    l1_share = {"l2": 0.0, "l1": 1.0}.get(model.penalty or "", float(model.l1_ratio))
    alpha = float(model.alpha) if model.penalty else 0.0
    return Penalties(
        float(model.eta0), model.fit_intercept, (1 - l1_share) * alpha, l1_share * alpha
    )


def dense(weights: Any) -> Any:
    weights = host_array(weights)
    return weights.toarray() if scipy.sparse.issparse(weights) else np.asarray(weights)


def _canonical(X: Any) -> Any:
    """Return X with each entry stored once."""
    if scipy.sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _initial(given: Any, shape: tuple[int, ...], dtype: Any, name: str) -> Any:
    if given is None:
        return np.broadcast_to(dtype.type(0), shape)
    given = dense(given)
    if given.shape != shape and (shape[0] > 1 or given.size != math.prod(shape)):
        raise ValueError(f"Provided {name} does not match dataset: {given.shape} is not {shape}.")
    matrix = as_matrix(given.reshape(shape[0], -1), name)
    return matrix.astype(float_dtype(matrix.dtype), copy=False).reshape(shape)


def _unit_accuracy(
    backend: Backend, examples: Examples, rows: Rows, labels: Any
) -> Callable[[Parameters], Any]:
    if backend.name == "cuda":  # All of X is on the card already.
        inputs, picked = Examples(examples.X), rows
    else:
        inputs, picked = (
            Examples(for_precision(examples.X, np.dtype(np.float64))).subset(rows),
            None,
        )
    inside = examples.y[rows] == labels
    weight = None if examples.weight is None else examples.weight[rows, 0]
    if weight is not None and not weight.any():
        raise ValueError("The sample weights for validation set are all zero.")

    def score(parameters: Parameters) -> Any:
        decisions = passes.predict(backend, Predict(LINEAR, step), parameters, inputs, picked)
        return np.average(decisions == inside, axis=0, weights=weight)

    return score
