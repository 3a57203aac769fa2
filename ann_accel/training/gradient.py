"""The cost and the gradient over all rows, and direct calls into `core` on a backend's arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from ann_accel.backends import Backend
from ann_accel.backends.eager import EagerRunner
from ann_accel.backends.interface import Steps
from ann_accel.core import Array, Namespace
from ann_accel.core.objective import LossScalars
from ann_accel.core.steps import Accumulate
from ann_accel.datasets.examples import Examples
from ann_accel.training.batches import consecutive, scalar_table
from ann_accel.training.cost_model import TRAINING
from ann_accel.training.executor import Executor, make_job
from ann_accel.training.problem import Problem
from ann_accel.training.state import HostArrays, zeros


class FullGradient:
    """A function from parameters to the cost over all rows and its gradient.

    It is compiled if the expected `calls` would repay that, or once its actual calls have.
    """

    def __init__(self, problem: Problem, calls: int = 1) -> None:
        self._problem, self._zeros = problem, zeros(problem.network, problem.dtype)
        examples, context = problem.examples, problem.context
        self._weight = sum(context.group.all_gather(examples.total_weight()))
        if not self._weight:
            raise ValueError("sample_weight is zero for every row.")
        # Dropout's masks follow the rows' places in a step, so it takes them all at once.
        whole = (examples.n_rows, examples.n_rows) if problem.config.dropout else None
        rows, work = examples.n_rows * calls * context.copies, problem.workload(TRAINING)
        self._executor = Executor(context.backend, work, rows, step_range=whole)
        self._steps, self._rows_done = self._tabulate(), 0

    def _tabulate(self) -> Steps:
        problem = self._problem
        starts, counts = consecutive(problem.examples.n_rows, self._executor.sizes.step_rows)
        scalars = problem.loss_scalars(self._weight)
        once = (starts == 0) & (problem.context.group.rank == 0)  # for the L2 term
        table = scalar_table(len(starts), scalars._replace(decay=scalars.decay * once))
        return Steps(None, starts, counts, table)

    def __call__(self, parameters: HostArrays) -> tuple[float, HostArrays]:
        problem, executor, state = self._problem, self._executor, parameters + self._zeros
        self._rows_done += problem.examples.n_rows
        if executor.compile_if_repaid(self._rows_done):
            self._steps = self._tabulate()
        if executor.is_loaded:
            executor.runner.write(state)
        else:
            function = Accumulate(problem.objective)
            executor.load(function, state, problem.examples, len(LossScalars._fields))
        costs = problem.context.backend.library.download(executor.runner.run(self._steps))
        gradient = executor.read(slice(len(parameters), len(state)))
        cost, all_reduce = np.array([costs.sum(dtype=np.float64)]), problem.context.group.all_reduce
        return all_reduce(cost).item(), [all_reduce(array) for array in gradient]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._executor.__exit__(*exception)


@contextmanager
def on_device(
    backend: Backend, parameters: HostArrays, examples: Examples
) -> Iterator[tuple[Namespace, list[Array], list[Array]]]:
    """Yield (xp, parameters, data), with all the rows on the device as one transformed batch."""
    library = backend.library
    with library.scope(), np.errstate(all="ignore"):
        job = make_job(lambda *_: ([], None), parameters[:1], examples, 0, examples.n_rows)
        xp, data = EagerRunner(library, job).batch(slice(0, examples.n_rows))
        if transform := examples.transform:
            data[0] = type(transform)(*map(library.upload, transform)).apply(xp, data[0])
        yield xp, [library.upload(array) for array in parameters], data
