"""Loads a job as compiled CUDA code that has passed its check, or eagerly where that fails."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends import eager
from ann_accel.backends.cuda import checks
from ann_accel.backends.cuda.cublas import NoAlgorithmError
from ann_accel.backends.cuda.gpu import GPU
from ann_accel.backends.cuda.program import Program, Variant, generate
from ann_accel.backends.cuda.runner import GraphRunner
from ann_accel.backends.interface import Job, Runner, SequenceLayout, Steps
from ann_accel.backends.launch_batcher import LaunchBatcher
from ann_accel.forking import held_across_fork
from ann_accel.plan.graph import STEPS

# Threads can be launched together only if they get the same Program object from the cache.
_GENERATING = held_across_fork(threading.RLock())
_LENGTHS = [2, 3, 1, 3, 2]  # of the sequences in a check
OUTPUT_SHARE = 0.25  # of the tolerance, for the output, which rounding upsets less than a gradient


def _trial_error(gpu: GPU, program: Program, job: Job, random: np.random.Generator) -> float:
    """Take one step of a small job like this one, compiled and on NumPy, and compare the two."""
    sequences = job.sequences and SequenceLayout(np.cumsum([0, *_LENGTHS]), job.sequences.stepwise)
    data = [
        checks.synthetic_data(
            random, each, sum(_LENGTHS) if each.height == STEPS else checks.ROWS, each.width
        )
        for each in program.variant.signature.sources
    ]
    state = checks.synthetic_state(random, gpu.fetch(job.state))
    trial = job._replace(state=state, data=data, max_rows=checks.ROWS, sequences=sequences)
    scalars = random.uniform(0.25, 0.75, (1, job.n_scalars))
    order = random.permutation(checks.ROWS)
    steps = Steps(np.append(order[0], order), np.array([1]), np.array([checks.ROWS]), scalars)
    expected = _on_numpy(trial, steps)
    # A gradient can be a tiny part of the new state. It shows against a step that has one row.
    baselines = _on_numpy(trial, steps._replace(counts=np.array([1])))
    baselines[0] = (1 - OUTPUT_SHARE) * expected[0]
    uploaded = trial._replace(data=[gpu.upload(array) for array in data])
    with closing(GraphRunner(gpu, program, uploaded, None)) as runner:
        results = map(gpu.download, [runner.run(steps), *runner.peek(slice(None))])
        return checks.relative_error(results, expected, baselines)


def _on_numpy(job: Job, steps: Steps) -> list[Any]:
    """Return the output of some steps, and then the new state."""
    with eager.load(eager.NUMPY, None, job) as runner:
        return [runner.run(steps), *runner.peek(slice(None))]


def _checked(gpu: GPU, variant: Variant, job: Job) -> Program:
    """Return a program that has passed its check, without epilogues if cuBLASLt lacks them."""
    with _GENERATING:
        program = generate(variant)
    try:
        trial = partial(_trial_error, gpu, program, job)
        checks.verify(
            (hash(program.source), variant.precision, gpu.number), variant.precision, trial
        )
    except NoAlgorithmError:
        if not variant.fuses:
            raise
        return _checked(gpu, variant._replace(fuses=False), job)
    return program


class _RunnerWithFallback:
    """A compiled runner that falls back to eager execution if a graph cannot be captured."""

    def __init__(self, gpu: GPU, job: Job, runner: Runner, cleanup: ExitStack) -> None:
        self._gpu, self._job, self._runner, self._cleanup = gpu, job, runner, cleanup
        self._earlier_steps = 0

    def run(self, steps: Steps) -> Any:
        try:
            return self._runner.run(steps)
        except (checks.CaptureError, NoAlgorithmError) as error:
            checks.warn_of(error)
        self._earlier_steps = self._runner.steps_done()
        job = self._job._replace(state=self._runner.peek(slice(None)))
        self._runner = self._cleanup.enter_context(eager.load(self._gpu, None, job))
        return self._runner.run(steps)

    def steps_done(self) -> int:
        return self._earlier_steps + self._runner.steps_done()

    def read(self, part: slice, last: bool = False) -> list[NDArray[Any]]:
        return self._runner.read(part, last)

    def peek(self, part: slice) -> Sequence[Any]:
        return self._runner.peek(part)

    def write(self, state: Sequence[Any], first: int = 0) -> None:
        self._runner.write(state, first)


@contextmanager
def load(
    gpu: GPU, precision: str | None, batcher: LaunchBatcher | None, is_required: bool, job: Job
) -> Iterator[Runner]:
    """Load a job. Unless compiled code `is_required`, a failure of CUDA is only a warning."""
    with gpu.scope(), ExitStack() as cleanup:
        resident = job._replace(data=[gpu.share(array) for array in job.data])
        program = None
        with checks.tolerating(not is_required):
            program = _checked(gpu, Variant.of(resident, precision), job)
        if not program:
            yield cleanup.enter_context(eager.load(gpu, None, job))
            return
        runner = cleanup.enter_context(closing(GraphRunner(gpu, program, resident, batcher)))
        del resident  # An error's traceback would keep the data on the GPU.
        yield runner if is_required else _RunnerWithFallback(gpu, job, runner, cleanup)
