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
from ann_accel.backends.cuda.card import Card
from ann_accel.backends.cuda.cublas import NoAlgorithmError
from ann_accel.backends.cuda.program import Program, Variant, generate
from ann_accel.backends.cuda.runner import GraphRunner
from ann_accel.backends.interface import Job, Runner, SequenceLayout, Steps
from ann_accel.backends.launch_batcher import LaunchBatcher
from ann_accel.forking import held_across_fork
from ann_accel.plan.graph import STEPS

# Threads must get one cached program, to be launched together.
_GENERATING = held_across_fork(threading.RLock())
_LENGTHS = [2, 3, 1, 3, 2]  # of the sequences in a check
OUTPUT_SHARE = 0.25  # of the tolerance, for the output, which kinks disturb less than a gradient


def _trial_error(card: Card, program: Program, job: Job, random: np.random.Generator) -> float:
    """Take one step of a small job like this one, compiled and on NumPy, and compare the two."""
    sequences = job.sequences and SequenceLayout(np.cumsum([0, *_LENGTHS]), job.sequences.stepwise)
    data = [
        checks.made_up_data(
            random, each, sum(_LENGTHS) if each.height == STEPS else checks.ROWS, each.width
        )
        for each in program.variant.signature.sources
    ]
    state = checks.made_up_state(random, card.fetch(job.state))
    trial = job._replace(state=state, data=data, max_rows=checks.ROWS, sequences=sequences)
    scalars = random.uniform(0.25, 0.75, (1, job.n_scalars))
    order = random.permutation(checks.ROWS)
    steps = Steps(np.append(order[0], order), np.array([1]), np.array([checks.ROWS]), scalars)
    expected = _on_numpy(trial, steps)
    # A gradient can be a tiny part of the new state. It shows against a step that has one row.
    baselines = _on_numpy(trial, steps._replace(counts=np.array([1])))
    baselines[0] = (1 - OUTPUT_SHARE) * expected[0]
    uploaded = trial._replace(data=[card.upload(array) for array in data])
    with closing(GraphRunner(card, program, uploaded, None)) as runner:
        results = map(card.download, [runner.run(steps), *runner.peek(slice(None))])
        return checks.relative_error(results, expected, baselines)


def _on_numpy(job: Job, steps: Steps) -> list[Any]:
    """Return the output of some steps, and then the new state."""
    with eager.load(eager.NUMPY, None, job) as runner:
        return [runner.run(steps), *runner.peek(slice(None))]


def _checked(card: Card, variant: Variant, job: Job) -> Program:
    """Return a program that works on this card, if need be with less asked of cuBLASLt."""
    with _GENERATING:
        program = generate(variant)
    try:
        trial = partial(_trial_error, card, program, job)
        checks.verify(
            (hash(program.source), variant.precision, card.number), variant.precision, trial
        )
    except NoAlgorithmError:
        if not variant.fuses:
            raise
        return _checked(card, variant._replace(fuses=False), job)
    return program


class _Fallible:
    """A compiled runner that hands over to an eager one if a graph cannot be captured."""

    def __init__(self, card: Card, job: Job, runner: Runner, cleanup: ExitStack) -> None:
        self._card, self._job, self._runner, self._cleanup = card, job, runner, cleanup
        self._earlier_steps = 0

    def run(self, steps: Steps) -> Any:
        try:
            return self._runner.run(steps)
        except (checks.CaptureError, NoAlgorithmError) as error:
            checks.warn_of(error)
        self._earlier_steps = self._runner.steps_done()
        job = self._job._replace(state=self._runner.peek(slice(None)))
        self._runner = self._cleanup.enter_context(eager.load(self._card, None, job))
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
    card: Card, precision: str | None, batcher: LaunchBatcher | None, is_required: bool, job: Job
) -> Iterator[Runner]:
    """Unless compiled code `is_required`, any failure to get it is a warning."""
    with card.scope(), ExitStack() as cleanup:
        resident = job._replace(data=[card.share(array) for array in job.data])
        program = None
        with checks.tolerating(not is_required):
            program = _checked(card, Variant.of(resident, precision), job)
        if not program:
            yield cleanup.enter_context(eager.load(card, None, job))
            return
        runner = cleanup.enter_context(closing(GraphRunner(card, program, resident, batcher)))
        del resident  # An error's traceback would keep the data on the card.
        yield runner if is_required else _Fallible(card, job, runner, cleanup)
