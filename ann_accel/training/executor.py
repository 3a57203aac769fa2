"""The executor: the one place that decides which device runs a job, and whether it is compiled."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from ann_accel.backends import Backend, eager
from ann_accel.backends.compiled import DataFormat
from ann_accel.backends.interface import Job, Runner, SequenceLayout, StepFunction
from ann_accel.core import Arrays
from ann_accel.core.architecture import Architecture
from ann_accel.core.steps import CheckFinite, Preprocessed
from ann_accel.data.matrices import is_surely_finite
from ann_accel.datasets.dataset import ArrayDataset, Dataset
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.split import Rows
from ann_accel.plan.graph import UnsupportedError
from ann_accel.process_group import SINGLE_PROCESS, ProcessGroup
from ann_accel.training.batches import consecutive_steps
from ann_accel.training.cost_model import PREDICTING, PREDICTING_LATER, Workload
from ann_accel.training.state import HostArrays
from ann_accel.training.step_sizes import FEWEST_STEP_ROWS, LIMITS, StepSizes, step_sizes
from ann_accel.training.usage import has_compiler_started, note_compiling, prediction_usage

TINY_MULTIPLY_ADDS = 250_000  # too few for BLAS to start threads
TINY_ROWS = 16  # too few to repay loading the weights into compiled code
# In compiled CUDA code, each block reads all of a recurrent network's weights at each time step.
# Beyond so many, that takes longer than eager execution's launches and cuBLAS's products.
MOST_RECURRENT_WEIGHTS = 4 << 20


def make_job(
    function: StepFunction, state: Arrays, examples: Examples, n_scalars: int, max_rows: int
) -> Job:
    """Return the job that runs a step function on some rows, behind their transform."""
    data, sequences = examples.data, None
    if examples.bounds is not None:
        sequences = SequenceLayout(examples.bounds, (True, *[examples.stepwise] * (len(data) - 1)))
    if transform := examples.transform:
        function, state = Preprocessed(type(transform), function), [*state, *transform]
    return Job(function, state, data, n_scalars, max_rows, sequences, examples.stays_sparse)


def compiles_per_sample(backend: Backend) -> bool:
    """The perceptron's code is small and serves all shapes, so compiling it always pays."""
    return backend.may_compile


def choose_device(
    backend: Backend, work: Workload, dataset: Dataset, step_rows: int, passes: int, earlier: int
) -> tuple[Backend, Dataset]:
    """Under backend="auto", move to a GPU if so many passes over the dataset will repay it.

    The rows of `earlier` calls count too. Data that the GPU has no room for is streamed to it if
    it can be, and otherwise stays on the CPU.
    """
    if backend.may_move and work.repays_gpu(dataset.n_rows, step_rows, passes, earlier):
        gpu = backend.on_gpu()
        if moved := dataset.for_device(gpu):
            return gpu, moved
    return backend._replace(may_move=False), dataset


class Executor:
    """Runs one job, eagerly or compiled, and holds its state on the device in between.

    Under jit="auto" it compiles if the rows will repay that, at once or in mid-job. A function
    that cannot be compiled then runs eagerly.

    Parameters
    ----------
    backend : Backend
    work : Workload
    expected_rows : float
        The rows that the job is likely to pass through the network. Infinity insists on compiling.
    earlier_rows : int
        Those of earlier calls, which count towards the cost of compiling.
    batch_size : int, optional
        Without it, any cut of the rows into steps will do.
    step_range : tuple of int, optional
        The fewest and the most rows that a full step may have.
    group : ProcessGroup
        If any of its ranks compiles, all do.
    """

    def __init__(
        self,
        backend: Backend,
        work: Workload,
        expected_rows: float,
        earlier_rows: int = 0,
        batch_size: int | None = None,
        step_range: tuple[int, int] | None = None,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._backend, self._work = backend, work
        self._batch_size, self._step_range = batch_size, step_range
        self._stack = ExitStack()
        self._runner: Runner | None = None
        self._held: Arrays = ()  # the state, while it passes from one runner to the next
        examples = work.examples
        wanted = min(batch_size or examples.n_rows, LIMITS[backend.name].rows)
        self.rows_to_load, rows_to_compile = work.break_even_rows(wanted)
        self._break_even = max(self.rows_to_load, rows_to_compile - earlier_rows)
        if backend.is_gpu:  # CuPy compiles for eager execution too, and more.
            is_wide = examples.bounds is not None and work.weights > MOST_RECURRENT_WEIGHTS
            self._break_even = math.inf if is_wide else 0.0
        pays = group.any(backend.jit != "auto" or expected_rows >= self._break_even)
        self.is_compiled = pays and backend.may_compile
        if self.is_compiled or not backend.may_compile or group.size > 1:
            self._break_even = math.inf
        self.sizes = self._sizes()

    def _sizes(self) -> StepSizes:
        may_switch = self._break_even < math.inf
        sizes = step_sizes(
            self._backend, self._work, self._batch_size, self.is_compiled, may_switch
        )
        if self._step_range:
            fewest, most = self._step_range
            return sizes._replace(step_rows=min(max(sizes.step_rows, fewest), most))
        return sizes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._runner, self._held = None, ()
        self._stack.__exit__(*exception)

    @property
    def runner(self) -> Runner:
        assert self._runner is not None
        return self._runner

    @property
    def is_loaded(self) -> bool:
        return self._runner is not None

    def load(
        self,
        function: StepFunction,
        state: Arrays,
        examples: Examples,
        n_scalars: int,
        marks_nan: bool = False,
    ) -> None:
        """Put a job on the device. If it `marks_nan`, a row of X that is not finite gives NaN."""
        self._marks_nan = marks_nan
        self._function, self._n_state, self._n_scalars = function, len(state), n_scalars
        self._start(state, examples)

    def replace_examples(self, examples: Examples) -> None:
        """Go on with other rows of the same kind. The state stays on the device."""
        library = self._backend.library
        self._held = library.keep(self.runner.peek(slice(self._n_state)))
        library.wait()  # The last rows' memory is about to be reused.
        self._runner = None
        self._stack.close()
        self._start(self._held, examples)

    def compile_if_repaid(self, rows: float) -> bool:
        """Switch to compiled code if so many rows repay that. The `sizes` may then change."""
        if self.is_compiled or not (rows > self._break_even or rows == math.inf):
            return False
        self.is_compiled, self._break_even = self._backend.may_compile, math.inf
        self.sizes = self._sizes()
        if self.is_loaded:
            self.replace_examples(self._examples)
        return True

    def read(self, part: slice, last: bool = False) -> HostArrays:
        """Return some of the state on the host. The list is empty before the first `load`."""
        if self._runner is None:
            return [array.copy() for array in self._backend.library.fetch(self._held[part])]
        return self._runner.read(part, last)

    def _start(self, state: Arrays, examples: Examples) -> None:
        job = make_job(self._function, state, examples, self._n_scalars, self.sizes.step_rows)
        if self._marks_nan:
            job = job._replace(function=CheckFinite(job.function))
        try:
            runner = self._stack.enter_context(self._backend.loader(self.is_compiled)(job))
        except UnsupportedError:
            if self._backend.jit != "auto":
                raise
            self.is_compiled = False
            self.sizes = self._sizes()._replace(step_rows=self.sizes.step_rows)
            runner = self._stack.enter_context(self._backend.loader(False)(job))
        if self.is_compiled and not self._backend.is_gpu:
            note_compiling()
        self._runner, self._examples, self._held = runner, examples, ()


def run_forward(
    backend: Backend,
    function: StepFunction,
    network: Architecture,
    state: Sequence[Any],
    examples: Examples,
    rows: Rows | None = None,
    keep_on_device: bool = False,
) -> Any:
    """Return a function's outputs for all the rows, or for some.

    `state` holds the parameters of one such network, or of several.
    """
    members, check = len(state) // len(network.shapes), examples.check
    if rows is None and _is_tiny(backend, network.size * members, examples):
        if check:
            check()
        return eager.call(make_job(function, state, examples, 0, examples.n_rows))
    n_rows = examples.n_rows if rows is None else len(rows)
    costs = PREDICTING_LATER if has_compiler_started() else PREDICTING
    work = Workload(costs, network, examples, state[0].dtype, members)
    inputs = DataFormat.of(examples.X), examples.stays_sparse, type(examples.transform), bool(check)
    used = prediction_usage((function, state[0].dtype, inputs))  # These tell programs apart.
    if backend.may_move:
        dataset = ArrayDataset(examples)
        dataset.n_rows = n_rows
        backend, _ = choose_device(backend, work, dataset, n_rows, 1, 0)
    # The estimates are rough, so a process's first call has to promise twice what compiling costs.
    expected = n_rows / 2 if costs is PREDICTING and not used.rows else n_rows
    with Executor(backend, work, expected, used.rows, step_range=(1, n_rows)) as executor:
        # Compiled code checks each row while it is in the cache, and so reads X only once.
        is_checked_inside = bool(check) and executor.is_compiled and not backend.is_gpu
        if check and not is_checked_inside:
            check()
        executor.load(function, state, examples, 0, is_checked_inside)
        outputs = executor.runner.run(consecutive_steps(n_rows, executor.sizes.step_rows, rows))
        outputs = outputs if keep_on_device else backend.library.download(outputs)
    if check and is_checked_inside and not is_surely_finite(outputs):
        check()
    if n_rows > executor.rows_to_load:
        used.rows += n_rows
    return outputs


def _is_tiny(backend: Backend, n_parameters: int, examples: Examples) -> bool:
    """Tell whether a prediction is one eager step on the host, and quicker than planning it."""
    rows = examples.X.shape[0]
    is_plain = backend.name == "cpu" and backend.jit in ("auto", False) and examples.bounds is None
    is_unthreaded = rows <= FEWEST_STEP_ROWS and rows * n_parameters <= TINY_MULTIPLY_ADDS
    return is_plain and (is_unthreaded or (rows <= TINY_ROWS and backend.n_threads is None))
