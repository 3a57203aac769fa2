"""The loss and the score of rows that are not trained on, after each epoch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.interface import Steps
from ann_accel.core import Array, Arrays
from ann_accel.core.objective import LossScalars
from ann_accel.core.steps import Evaluate
from ann_accel.data.resident import to_host
from ann_accel.datasets.encoders import Encoder
from ann_accel.datasets.examples import Examples, joined
from ann_accel.datasets.split import Rows
from ann_accel.training.batches import consecutive_steps
from ann_accel.training.cost_model import PREDICTING
from ann_accel.training.executor import Executor
from ann_accel.training.problem import Problem
from ann_accel.training.state import Parameters, all_finite, zeros

GPU_STEP_ROWS = 4096  # These fill a GPU, and each of an ensemble's members has buffers for them.

# A function of the decisions, the loss, and a function that fetches the parameters.
Score = Callable[[NDArray[Any], float, Callable[[], Parameters]], float]


class ValidationSet(NamedTuple):
    encoded: Examples  # as the dataset has them
    preprocessed: Examples  # the same, scaled and weighted by class
    rows: Rows | None  # None: all of them
    encoder: Encoder


class Validator:
    """Scores parameters on their device. `start` queues the work, and `finish` reads it.

    `calls` is how often it expects to be used, or infinity if it has to be compiled.
    """

    def __init__(self, problem: Problem, validation: ValidationSet, calls: float) -> None:
        _, examples, self._rows, encoder = validation
        self._problem, self._score = (
            problem._replace(examples=examples),
            _score(problem, validation),
        )
        backend, group = problem.context.backend, problem.context.group
        total = sum(group.all_gather(examples.total_weight(self._rows)))
        if not total:
            raise ValueError("sample_weight is zero for every row that early_stopping holds out.")
        self._scalars = LossScalars(1 / total, setting=problem.config.loss_setting)
        self._function = Evaluate(problem.objective, encoder.decision(problem.config.loss.output))
        self._zero = np.zeros(1, problem.dtype)  # where the running sum of the loss starts
        self._n_rows = examples.n_rows if self._rows is None else len(self._rows)
        limits = (1, min(self._n_rows, GPU_STEP_ROWS)) if backend.is_gpu else None
        work = self._problem.workload(PREDICTING)
        self._executor = Executor(backend, work, self._n_rows * calls, step_range=limits)
        self._steps = self._tabulate()

    def _tabulate(self) -> Steps:
        size = self._executor.sizes.step_rows
        return consecutive_steps(self._n_rows, size, self._rows, self._scalars)

    def __enter__(self) -> Self:
        problem = self._problem
        state = [*zeros(problem.network, problem.dtype), self._zero]
        self._executor.load(self._function, state, problem.examples, len(self._scalars))
        return self

    def __exit__(self, *exception: Any) -> None:
        self._executor.__exit__(*exception)

    def compile(self) -> None:
        if self._executor.compile_if_repaid(math.inf):
            self._steps = self._tabulate()

    def start(self, parameters: Arrays) -> list[Array]:
        """Queue a pass over the rows, and return the arrays that `finish` needs on the host."""
        runner, n = self._executor.runner, len(parameters)
        runner.write([*parameters, self._zero])
        outputs = runner.run(self._steps)
        extremes = self._problem.context.backend.library.extremes(parameters)
        return [outputs, *runner.peek(slice(n, n + 1)), *extremes]

    def finish(
        self, results: Sequence[NDArray[Any]], parameters: Callable[[], Parameters]
    ) -> tuple[float, float]:
        """Return the loss and the score, or NaNs if the parameters have diverged."""
        (outputs, total, *extremes), group = results, self._problem.context.group
        if group.any(not all_finite([outputs, *extremes])):
            return math.nan, math.nan
        loss = group.all_reduce(np.array(total)).item()
        return loss, group.broadcast(float(self._score(outputs, loss, parameters)))


def _score(problem: Problem, validation: ValidationSet) -> Score:
    """Return the score that the config asks for. Higher is better."""
    (encoded, examples, rows, encoder), scoring = validation, problem.config.scoring
    gather = problem.context.group.all_gather
    if callable(scoring):
        held = joined(gather(encoded if rows is None else encoded.subset(rows)))
        scorer = scoring(held._replace(X=to_host(held.X)))
        return lambda decisions, loss, parameters: scorer(parameters())
    # A loss with a kink aims at something other than the mean, which is what R² rewards.
    if scoring == "loss" or problem.config.loss.kink_side:
        return lambda decisions, loss, parameters: -loss
    targets = slice(None) if rows is None else examples.target_rows(rows)
    y, weight = np.concatenate(gather(examples.y[targets])), None
    if examples.weight is not None:
        weight = np.concatenate(gather(examples.weight[targets, 0]))
    return lambda decisions, *_: encoder.score(y, np.concatenate(gather(decisions)), weight)
