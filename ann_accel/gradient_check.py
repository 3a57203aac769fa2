"""Checks back-propagation against central differences."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from sklearn.utils import check_random_state, check_scalar

from ann_accel.core import Array, Namespace
from ann_accel.core.objective import Batch
from ann_accel.training.gradient import FullGradient, on_device
from ann_accel.training.problem import Problem
from ann_accel.training.state import HostArrays, Parameters

STEP = 1e-5  # near the cube root of float64's eps, where rounding and truncation errors meet
KINK_STEPS = (1.0, 0.1, 0.01)  # shorter steps, for where the full one would cross a kink


@dataclass(frozen=True)
class GradientCheck:
    """The outcome of `check_gradients`.

    Attributes
    ----------
    relative_error : float
        |numeric - analytic| / (|numeric| + |analytic|), over all the parameters checked.
    layer_errors : tuple of float
        The same for each layer with its feedback, or NaN if its parameters were all skipped.
    worst_layer : int
        The index, into `thetas` or `coefs_`, of the layer with the largest error.
    n_checked, n_skipped : int
        The parameters compared, and those left out because they sit on a kink.
    """

    relative_error: float
    layer_errors: tuple[float, ...]
    worst_layer: int
    n_checked: int
    n_skipped: int

    def __str__(self) -> str:
        return (
            f"relative error {self.relative_error:.1e} over {self.n_checked} parameters; the worst "
            f"is layer {self.worst_layer}, with {self.layer_errors[self.worst_layer]:.1e}"
        ) + (f"; {self.n_skipped} on a kink were skipped" if self.n_skipped else "")


class Differentiable(Protocol):
    def as_problem(self, X: Any, y: Any, weight: Any, /) -> tuple[Problem, Parameters]: ...


def check_gradients(
    model: Differentiable,
    X: Any,
    y: Any,
    alpha: float | None = None,
    *,
    sample_weight: Any = None,
    max_parameters: int = 100,
    step: float = STEP,
    random_state: Any = 0,
) -> GradientCheck:
    """Compare a model's gradient with central differences of its cost, in float64.

    Parameters
    ----------
    model : Network, or a fitted multilayer or recurrent estimator
        It is not changed. The gradient comes from its own backend and `jit` setting. Dropout
        is checked with one fixed mask, and clipping is left out.
    X, y
        As for the model's `fit`. A few rows are enough.
    alpha : float, optional
        The strength of the L2 term. By default, an estimator's own, and zero for a `Network`.
    sample_weight : array-like, optional
    max_parameters : int, default=100
        A matrix or bias vector with more entries than this is sampled.
    step : float, default=1e-5
        How far each parameter is moved, in each direction.
    random_state : int, RandomState or None, default=0
        Seeds the sample.
    """
    if not hasattr(model, "as_problem"):
        raise TypeError(f"model must be one of ann_accel's networks, not {type(model).__name__}.")
    check_scalar(max_parameters, "max_parameters", Integral, min_val=1)
    problem, parameters = model.as_problem(X, y, sample_weight)
    alpha = problem.config.alpha if alpha is None else float(alpha)
    if not (0 < step < np.inf and 0 <= alpha < np.inf):
        raise ValueError(f"{step=} must be positive, and {alpha=} must not be negative.")
    # The cap on reported log-losses would flatten the cost where the gradient is not flat.
    problem = problem._replace(config=problem.config._replace(alpha=alpha, caps_loss=False))
    return check_problem(problem, parameters, max_parameters, step, random_state)


def check_problem(
    problem: Problem,
    named: Parameters,
    max_parameters: int = 100,
    step: float = STEP,
    random_state: Any = 0,
) -> GradientCheck:
    """Check the gradient of any network at some parameters, as `check_gradients` does."""
    parameters, random = list(named.values()), check_random_state(random_state)
    with FullGradient(problem) as full_gradient:
        gradient = full_gradient(parameters)[1]
    entries = []
    for i, array in enumerate(gradient):
        picks = random.choice(array.size, min(array.size, max_parameters), replace=False)
        entries += [(i, pick) for pick in picks.tolist()]
    layer = np.array(problem.network.layer_numbers)[[i for i, _ in entries]]
    analytic = np.array([gradient[i].flat[pick] for i, pick in entries])
    differences = _central_differences(problem, parameters, entries, step)
    checked = np.array([value is not None for value in differences])
    numeric = np.array(differences, dtype=np.float64)

    def error(chosen: Any) -> float:
        a, b = numeric[chosen & checked], analytic[chosen & checked]
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            return math.inf
        if not a.size:
            return math.nan
        size = np.linalg.norm(a) + np.linalg.norm(b)
        return float(np.linalg.norm(a - b) / size) if size else 0.0

    errors = tuple(error(layer == j) for j in range(layer.max() + 1))
    counts = int(checked.sum()), int((~checked).sum())
    return GradientCheck(error(checked), errors, int(np.nanargmax(errors)), *counts)


def _central_differences(
    problem: Problem, parameters: HostArrays, entries: list[tuple[int, int]], step: float
) -> list[float | None]:
    """Differentiate by each (array, flat index), or give None where a kink is in the way."""
    objective, backend = problem.objective, problem.context.backend
    copies = [np.array(array, order="C") for array in parameters]
    scalars = problem.loss_scalars(problem.examples.total_weight())
    with on_device(backend, copies, problem.examples) as (xp, weights, data):
        batch = Batch(*data)

        def evaluate(i: int, index: int, shift: float) -> tuple[float, list[Array]]:
            """Return the cost, and the side of the kink that each unit is on."""
            flat = xp.reshape(weights[i], (-1,))
            old = float(parameters[i].flat[index])
            flat[index] = old + shift
            value, _, forward = objective.cost(xp, weights, batch, scalars)
            flat[index] = old
            sides = [z > 0.0 for z in problem.network.kinks(forward)]
            if kink_side := objective.loss.kink_side:
                sides.append(kink_side(forward.logits - batch.y, scalars.setting))
            return float(value), sides

        return [_difference(xp, evaluate, entry, step) for entry in entries]


def _difference(
    xp: Namespace, evaluate: Callable[..., Any], entry: tuple[int, int], step: float
) -> float | None:
    for shift in (step * factor for factor in KINK_STEPS):
        above, sides = evaluate(*entry, shift)
        below, other_sides = evaluate(*entry, -shift)
        if all(xp.all(a == b) for a, b in zip(sides, other_sides, strict=True)):
            return (above - below) / (2 * shift)
    return None
