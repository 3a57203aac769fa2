"""Full-batch training with SciPy's L-BFGS, on the backend's gradient."""

import math
from contextlib import nullcontext
from itertools import accumulate, pairwise

import numpy as np
import scipy.optimize

from ann_accel.backends import blas
from ann_accel.data.statistics import Floats
from ann_accel.training.gradient import FullGradient
from ann_accel.training.problem import Problem
from ann_accel.training.state import HostArrays, Parameters, TrainState, all_finite
from ann_accel.training.stopping import divergence_message

LIKELY_ITERATIONS = 20  # at the least
THREADED_MULTIPLY_ADDS = 250_000  # A smaller forward pass runs on one thread anyway.


def minimize(problem: Problem, state: TrainState) -> None:
    """Train `state.parameters`. They are replaced after every iteration."""
    network, examples, dtype, config, context = problem
    history, callback = state.history, context.callback
    if config.dtype is None:  # A float32 cost can be too coarse for the line search.
        problem = problem._replace(examples=examples.in_float64(), dtype=np.dtype(np.float64))
    bounds = list(pairwise(accumulate(map(math.prod, network.shapes), initial=0)))

    def packed(arrays: HostArrays) -> Floats:
        return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)

    def unpacked(vector: Floats, dtype: np.dtype[np.floating]) -> Parameters:
        own = vector.astype(dtype)  # SciPy reuses its vector.
        each = zip(network.parameters, bounds, network.shapes, strict=True)
        return {name: own[i:j].reshape(shape) for name, (i, j), shape in each}

    def evaluate(vector: Floats) -> tuple[float, Floats]:
        cost, gradient = full_gradient(list(unpacked(vector, problem.dtype).values()))
        return cost, packed(gradient)

    def accept(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        callback.on_epoch_begin()
        state.parameters, history.has_updated = unpacked(intermediate_result.x, dtype), True
        history.losses.append(loss := float(intermediate_result.fun))
        callback.log(f"Iteration {len(history.losses)}, loss = {loss:.8f}", is_routine=True)
        asks_to_stop = callback.on_epoch_end(state, lambda: state.parameters)
        history.was_stopped = context.group.any(asks_to_stop)
        if history.was_stopped or not context.has_time():
            raise StopIteration

    # SciPy ships a BLAS of its own, whose idle threads would spin on the gradient's cores.
    is_threaded = network.size * examples.X.shape[0] > THREADED_MULTIPLY_ADDS
    calls = min(config.max_iter, config.max_fun, LIKELY_ITERATIONS)
    with (
        blas.limited(1, "scipy") if is_threaded else nullcontext(),
        FullGradient(problem, calls) as full_gradient,
    ):
        start = packed(list(state.parameters.values()))
        options = {"maxiter": config.max_iter, "maxfun": config.max_fun, "gtol": config.tol}
        result = scipy.optimize.minimize(
            evaluate, start, method="L-BFGS-B", jac=True, callback=accept, options=options
        )
        state.parameters, cost = unpacked(result.x, dtype), float(result.fun)
        if not math.isfinite(cost):  # A failed line search reports the last point that it tried.
            cost = evaluate(result.x)[0]
    history.final_loss, arrays = cost, list(state.parameters.values())
    if not (math.isfinite(cost) and all_finite(arrays)):
        raise ValueError(divergence_message("under L-BFGS", cost, arrays, config.advice))
    if result.status and not history.was_stopped:
        cause = result.message if context.has_time() else "max_time was reached"
        history.warning = (
            f"lbfgs failed to converge after {len(history.losses)} iteration(s): {cause}. "
            "Allow more iterations, or scale the data."
        )
