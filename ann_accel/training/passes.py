"""Passes over the data that leave the weights as they are: prediction, and the full gradient."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends import Backend
from ann_accel.backends.interface import Job, Steps
from ann_accel.core.steps import Accumulate, Predict
from ann_accel.training.problem import Parameters, Problem, zeros_like
from ann_accel.training.sizing import PREDICTING, TRAINING, size_job


def consecutive(n_rows: int, size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the starts and the counts that cut so many rows into runs of one size."""
    starts = np.arange(0, n_rows, size)
    return starts, np.minimum(size, n_rows - starts)


@contextmanager
def predictor(
    backend: Backend,
    function: Predict,
    parameters: Parameters,
    X: Any,
    rows: NDArray[np.int64] | None = None,
    calls: int = 1,
    trained_rows: int = 0,
) -> Iterator[Callable[..., Any]]:
    """Yield a function that predicts rows of X on the device, with new parameters if given any."""
    n_rows = X.shape[0] if rows is None else len(rows)
    load, step_rows, *_ = size_job(
        backend, PREDICTING, parameters, X, n_rows * calls, trained_rows * TRAINING.products
    )
    starts, counts = consecutive(n_rows, step_rows)
    with load(Job(function, parameters, [X], 0, step_rows)) as runner:

        def outputs(new_parameters: Parameters | None = None) -> Any:
            if new_parameters is not None:
                runner.write(new_parameters)
            return runner.run(Steps(rows, starts, counts, np.empty((len(starts), 0))))

        yield outputs


def predict(
    backend: Backend,
    function: Predict,
    parameters: Parameters,
    X: Any,
    trained_rows: int = 0,
    resident: bool = False,
) -> Any:
    """Return the outputs for all of X: on the host, or left on the device if `resident`."""
    with predictor(backend, function, parameters, X, trained_rows=trained_rows) as outputs:
        return outputs() if resident else backend.library.download(outputs())


class Objective:
    """A function from parameters to the cost over all rows and its gradient.

    It runs eagerly unless `calls` calls would repay compiling, and until its actual calls have.
    """

    def __init__(self, problem: Problem, parameters: Parameters, calls: int = 1) -> None:
        self._problem, self._zeros, self._stack = problem, zeros_like(parameters), ExitStack()
        self._load(parameters, calls)

    def _load(self, parameters: Parameters, calls: int) -> None:
        problem, n_rows = self._problem, len(self._problem.y)
        sizing = size_job(problem.backend, TRAINING, parameters, problem.X, n_rows * calls)
        starts, counts = consecutive(n_rows, sizing.step_rows)
        total = n_rows if problem.weight is None else problem.weight.sum(dtype=np.float64)
        scalars = np.zeros((len(starts), 2))
        scalars[:, 0], scalars[0, 1] = 1 / total, problem.alpha / total
        self._steps, self._calls_left = (
            Steps(None, starts, counts, scalars),
            sizing.break_even / n_rows,
        )
        job = Job(
            Accumulate(problem.model), parameters + self._zeros, problem.data, 2, sizing.step_rows
        )
        self._runner = self._stack.enter_context(sizing.load(job))

    def __call__(self, parameters: Parameters) -> tuple[float, Parameters]:
        self._calls_left -= 1
        if self._calls_left < 0:
            self._stack.close()
            self._problem = self._problem.compiled()
            self._load(parameters, 1)
        self._runner.write(parameters + self._zeros)
        costs = self._problem.backend.library.download(self._runner.run(self._steps))
        return float(costs.sum(dtype=np.float64)), self._runner.read(slice(len(parameters), None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)
