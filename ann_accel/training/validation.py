"""The loss and the score of rows that are not trained on, after each epoch."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ann_accel.core.cost import Terms
from ann_accel.core.steps import Evaluate, Readout
from ann_accel.training.examples import Examples
from ann_accel.training.passes import forward_steps
from ann_accel.training.payoff import PREDICTING
from ann_accel.training.problem import Parameters, Problem, all_finite
from ann_accel.training.sizing import size_job
from ann_accel.training.split import Rows

Validator = Callable[[Parameters], tuple[float, float]]
Score = Callable[[Any, float, Parameters], float]  # of the outputs, the loss and the weights


class Validation(NamedTuple):
    examples: Examples
    rows: Rows | None  # None: all of them
    readout: Readout
    score: Score  # higher is better
    decides: bool  # whether the score stops training and picks the best epoch


@contextmanager
def validator(
    problem: Problem, validation: Validation, parameters: Parameters, calls: int
) -> Iterator[Validator]:
    """Yield a function from weights to their loss and score, or to NaNs if they have diverged."""
    examples, rows, readout, score, _ = validation
    total = sum(problem.ranks.gather(examples.total_mass(rows)))
    if not total:
        raise ValueError("sample_weight is zero for every row that early_stopping holds out.")
    function = Evaluate(problem.model, readout)
    zero = [np.zeros(1, parameters[0].dtype)]
    terms = Terms(1 / total, setting=problem.setting)
    n_rows = examples.n_rows if rows is None else len(rows)
    sizing = size_job(problem.backend, PREDICTING, parameters, examples, n_rows * calls)
    steps = forward_steps(n_rows, sizing.step_rows, rows, terms)
    job = examples.job(function, parameters + zero, len(terms), sizing.step_rows)
    with sizing.load(job) as runner:

        def validate(parameters: Parameters) -> tuple[float, float]:
            runner.write(parameters + zero)
            outputs = problem.backend.library.download(runner.run(steps))
            (loss,) = runner.read(slice(len(parameters), len(parameters) + 1))
            if problem.ranks.any(not all_finite([outputs, *parameters])):
                return math.nan, math.nan
            loss = problem.ranks.add(loss).item()
            return loss, problem.ranks.first(float(score(outputs, loss, parameters)))

        yield validate
