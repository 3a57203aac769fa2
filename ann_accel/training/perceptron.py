"""Fits a perceptron around its per-sample loop, and predicts with one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ann_accel.backends import Backend
from ann_accel.core import Arrays
from ann_accel.core.activations import ACTIVATIONS, step
from ann_accel.core.readouts import Readout
from ann_accel.core.sequential import Sequential, multilayer
from ann_accel.core.steps import Predict
from ann_accel.data.labels import class_weights
from ann_accel.data.matrices import as_matrix, float_dtype, for_precision
from ann_accel.data.resident import host_array
from ann_accel.data.statistics import Floats
from ann_accel.data.targets import check_weights
from ann_accel.datasets.dataset import Dataset
from ann_accel.datasets.encoders import ClassEncoder
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.sampler import ArraySampler, RandomSource, SamplerState
from ann_accel.datasets.split import Rows, Split
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.executor import run_forward
from ann_accel.training.per_sample import FirstUnits, PerceptronRule, PerSampleTrainer
from ann_accel.training.predictor import FittedNetwork, Predictor
from ann_accel.training.usage import Fitting

# Mistakes on this share of the rows bring a warning. No line does better on XOR.
INSEPARABLE_SHARE = 0.25
FEW_MISTAKES = 10
FEW_WEIGHTS = 20_000  # Reading them all is quicker than picking those of a sparse row.


class PerceptronResult(NamedTuple):
    weights: NDArray[Any]  # a row for each unit
    bias: NDArray[Any]
    mistakes: NDArray[np.int64]  # for each epoch and unit
    is_separated: bool  # whether the units classify all the training rows rightly
    sampler: SamplerState
    warning: str | None


def linear(n_inputs: int, n_units: int) -> Sequential:
    """Return the network that a perceptron predicts with."""
    return multilayer((n_inputs, n_units), ACTIVATIONS["identity"])


def train_perceptron(
    dataset: Dataset,
    config: TrainConfig,
    rule: PerceptronRule,
    start: tuple[Any, Any],
    random: RandomSource,
    context: Context,
) -> PerceptronResult:
    """Train from the user's (weights, bias), where None is zeros. The config must have a dtype."""
    examples, backend, dtype = dataset.examples, context.backend, config.dtype
    assert isinstance(dataset.encoder, ClassEncoder)
    assert dtype is not None
    check_weights(examples.weight)
    if len(dataset.encoder.classes) < 2:
        raise ValueError("The number of classes has to be greater than one; got 1 class")
    shape = dataset.encoder.n_outputs, examples.X.shape[1]
    weights = _initial(start[0], shape, dtype, "coef_init")
    bias = _initial(start[1], shape[:1], dtype, "intercept_init")
    if not getattr(examples.X, "has_canonical_format", True):
        examples = examples._replace(X=examples.X.copy())
        examples.X.sum_duplicates()
    first, widen = (
        _first_units(dataset.encoder.classes, examples.y[:, 0], config, weights, bias),
        None,
    )
    if used := used_columns(examples.X):
        weights, widen = _narrowed(first.weights, used[0])
        examples, first = examples._replace(X=used[1]), first._replace(weights=weights)

    split, score = Split(examples.n_rows), None
    if config.early_stopping:
        split = Split(examples.n_rows, config.validation_fraction, examples.y[:, 0])
    sampler = ArraySampler(examples, split, random)
    if config.early_stopping:
        sampler.training.sort()
        score = _unit_accuracy(backend, examples, sampler.validation, first.label)
    trainer = PerSampleTrainer(examples, sampler, first, rule, config, context, score)
    with backend.library.scope(), Fitting():  # Training and the last check share one upload of X.
        was_cut_short = trainer.run()
        weights, bias = trainer.weights()
        wrong = trainer.mistakes[-1].sum()
        is_separated = not wrong
        if 0 < wrong <= FEW_MISTAKES and not config.is_partial:  # They may have been the last ones.
            accuracy = _unit_accuracy(backend, examples, np.sort(sampler.training), first.label)
            is_separated = bool((accuracy([weights, bias]) == 1).all())

    if max(abs(weights).max(), abs(bias).max()) > np.finfo(dtype).max:
        raise ValueError(f"The weights overflow {dtype}. Scale the inputs, or lower eta0.")
    mistakes, warning = np.array(trainer.mistakes), None
    worst = 0 if is_separated or len(mistakes) < 2 else mistakes[-1].max()
    if was_cut_short and config.patience < np.inf:
        warning = (
            "Maximum number of iteration reached before convergence. Consider increasing "
            "max_iter to improve the fit."
        )
    elif worst >= INSEPARABLE_SHARE * sampler.n_rows:
        warning = (
            f"The perceptron did not separate the classes: its last epoch got {worst} of "
            f"{sampler.n_rows} rows wrong. If they are not linearly separable, as XOR is not, use "
            "MLPClassifier."
        )
    weights = (widen(weights.T) if widen else weights.T).astype(dtype, copy=False)
    bias = bias.astype(dtype)
    return PerceptronResult(weights, bias, mistakes, is_separated, sampler.state(), warning)


def predict_perceptron(
    coef: Any,
    intercept: Any,
    n_classes: int,
    readout: Readout,
    backend: Backend,
    inputs: Examples,
    keep_on_device: bool,
) -> Any:
    """Return a readout of the units' sums. The weights are the user's, and may be sparse."""
    coef, bias = host_array(coef), to_dense(intercept).ravel()
    units, width = 1 if n_classes == 2 else n_classes, inputs.X.shape[1]
    if (np.shape(coef), len(bias)) != ((units, width), units):
        raise ValueError(
            f"coef_ and intercept_ have the shapes {np.shape(coef)} and {bias.shape}, which do "
            f"not fit {width} features and {n_classes} classes."
        )
    if units * width > FEW_WEIGHTS and (used := used_columns(inputs.X)):
        coef, inputs = coef[:, np.append(used[0], np.intp(0))], Examples(used[1])
    parameters = {"0.weights": to_dense(coef).T, "0.bias": bias}
    fitted = FittedNetwork(linear(inputs.X.shape[1], units), parameters)
    return Predictor([fitted], backend).predict(readout, inputs, keep_on_device)


def to_dense(weights: Any) -> NDArray[Any]:
    if type(weights) is np.ndarray:
        return weights
    weights = host_array(weights)
    return weights.toarray() if scipy.sparse.issparse(weights) else np.asarray(weights)


def _initial(given: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    if given is None:
        return np.broadcast_to(dtype.type(0), shape)
    given = to_dense(given)
    if given.shape != shape and (shape[0] > 1 or given.size != math.prod(shape)):
        raise ValueError(f"Provided {name} does not match dataset: {given.shape} is not {shape}.")
    matrix = as_matrix(given.reshape(shape[0], -1), name)
    return matrix.astype(float_dtype(matrix.dtype), copy=False).reshape(shape)


def _first_units(
    classes: NDArray[Any], y: Rows, config: TrainConfig, weights: Floats, bias: Floats
) -> FirstUnits:
    setting, count = config.preprocessing.class_weight, lambda: np.bincount(y, None, len(classes))
    importance = class_weights(setting, classes, count, config.is_partial)
    if len(classes) == 2:
        return FirstUnits(weights, bias, np.array([1]), importance[1], importance[0])
    return FirstUnits(weights, bias, np.arange(len(classes)), importance, 1.0)


def used_columns(X: Any) -> tuple[Rows, Any] | None:
    """If X is sparse and most columns are empty, return the others, and X with those plus one."""
    if not (hasattr(X, "nnz") and X.nnz < X.shape[1]):
        return None
    indices = X.indices[: X.nnz]
    is_used = np.zeros(X.shape[1], bool)
    is_used[indices] = True
    columns = np.flatnonzero(is_used)
    numbers = np.empty(X.shape[1], indices.dtype)
    numbers[columns] = np.arange(len(columns))
    parts = X.data[: X.nnz], numbers.take(indices), X.indptr
    return columns, type(X)(parts, (X.shape[0], len(columns) + 1))


def _narrowed(weights: Floats, columns: Rows) -> tuple[Floats, Callable[[Floats], Floats]]:
    """Return the weights of `used_columns`, and what turns those into all weights again.

    The extra column starts at one, and so records how far the L2 penalty shrinks the others.
    """
    is_blank = not any(weights.strides)

    def widen(trained: Floats) -> Floats:
        shrink = trained[:, -1:].astype(weights.dtype)
        whole = np.zeros(weights.shape, weights.dtype) if is_blank else weights * shrink
        whole[:, columns] = trained[:, :-1]
        return whole

    return np.column_stack([weights[:, columns], np.full(len(weights), float(not is_blank))]), widen


def _unit_accuracy(
    backend: Backend, examples: Examples, rows: Rows, labels: Rows
) -> Callable[[Arrays], Floats]:
    """Return the function from [weights, bias] to each unit's accuracy on some rows."""
    inputs, picked = Examples(examples.X), rows if backend.is_gpu else None  # A GPU has all of X.
    if picked is None:
        inputs = Examples(for_precision(examples.X, np.dtype(np.float64))).subset(rows)
    inside = examples.y[rows] == labels
    weight = None if examples.weight is None else examples.weight[rows, 0]
    if weight is not None and not weight.any():
        raise ValueError("The sample weights for validation set are all zero.")
    network = linear(examples.X.shape[1], len(labels))

    def score(parameters: Arrays) -> Floats:
        decisions = run_forward(
            backend, Predict(network, step), network, parameters, inputs, picked
        )
        return np.average(decisions == inside, axis=0, weights=weight)

    return score
