"""Where a job runs under backend="auto": on the CPU, unless a card would finish it sooner.

The estimates come from shapes and settings alone, so that a seed gives one result. The CPU's
figures are those of two cores. The card's are a modest one's, and none has been measured.
"""

from ann_accel.backends import Backend
from ann_accel.training.examples import Examples
from ann_accel.training.payoff import COMPILED_MULTIPLY_ADD, SPARSE_FACTOR, Costs, Work
from ann_accel.training.problem import Parameters

# In seconds, for four-byte numbers.
CARD_START = 2.0  # to import CuPy, create a context, and compile and check the kernels
CARD_CALL, CARD_BYTE = 2e-3, 1e-10  # to load a job, and to move one byte of it
CARD_STEP, CARD_TIME_STEP, CARD_MULTIPLY_ADD = 8e-6, 3e-6, 0.1e-12
CPU_WEIGHT = 0.3e-9  # to update one

CARD_SHARE = 0.7  # of a card's free memory, that the data may take


def has_room(backend: Backend, examples: Examples) -> bool:
    """Tell whether all of X can be on a backend's device at once."""
    X = examples.X
    size = X.data.nbytes + X.indices.nbytes if hasattr(X, "nnz") else X.nbytes
    return size <= CARD_SHARE * backend.library.room()


def card_seconds(costs: Costs, work: Work, examples: Examples, step_rows: int) -> float:
    """Estimate the time that a card takes for each row."""
    length = examples.X.shape[0] / examples.n_rows
    latency = CARD_STEP + (0.0 if examples.bounds is None else CARD_TIME_STEP * length)
    return latency / step_rows + _multiply_adds(costs, work, examples) * CARD_MULTIPLY_ADD


def _multiply_adds(costs: Costs, work: Work, examples: Examples) -> float:
    """Count those of one row, where one of eight-byte numbers counts twice."""
    sparse = work.dense + SPARSE_FACTOR * work.scattered
    forward = (sparse if examples.stays_sparse else work.weights) * work.itemsize / 4
    return costs.products * forward * examples.X.shape[0] / examples.n_rows


def placed(
    backend: Backend,
    costs: Costs,
    parameters: Parameters,
    examples: Examples,
    n_rows: int,
    step_rows: int,
    passes: int = 1,
    earlier_rows: int = 0,
    may_stream: bool = False,
) -> Backend:
    """Return the backend for so many passes over `n_rows` rows like those in `examples`.

    The rows that a model was trained on earlier count towards starting the card, so a long series
    of calls that each gain from it gets there too. Rows that the card has no room for stay on the
    CPU, unless the caller `may_stream` them.
    """
    if not backend.may_move:
        return backend
    work, X = Work.of(parameters, examples.X), examples.X
    on_cpu = _multiply_adds(costs, work, examples) * COMPILED_MULTIPLY_ADD
    on_cpu += bool(costs.per_weight) * work.weights * CPU_WEIGHT / step_rows
    saved = on_cpu - card_seconds(costs, work, examples, step_rows)
    moved = X.size / examples.n_rows * n_rows + 2 * costs.products * work.weights
    gain = saved * n_rows * passes - CARD_CALL - moved * work.itemsize * CARD_BYTE
    if not (gain > 0 and gain + saved * earlier_rows > CARD_START):
        return backend
    card = backend.on_gpu()
    return card if may_stream or has_room(card, examples) else backend
