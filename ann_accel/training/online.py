"""The perceptron's training: one sample at a time, with each unit stopping on its own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends import Backend
from ann_accel.backends.interface import Shuffle
from ann_accel.backends.per_sample import PerSampleJob
from ann_accel.core.perceptron import Learn, Rates, Units, norms
from ann_accel.training.batches import table
from ann_accel.training.epochs import Settings, Watcher, run_epochs, tally
from ann_accel.training.examples import Examples
from ann_accel.training.order import RowOrder
from ann_accel.training.pacing import LEAD_SECONDS, Pacer
from ann_accel.training.problem import Parameters, all_finite

Floats = NDArray[np.float64]

SPARSE_BIAS_RATE = 0.01  # scikit-learn's: the bias is updated far more often than a sparse weight
SMALLEST_SCALE = 1e-50  # of the weights, at which it is multiplied into them
BLOCK_ROWS, BLOCK_WORK = 16_384, 1 << 26  # in one native call; the work is units times entries
CARD_ENTRY = 20e-9  # the seconds that a card takes for each of a row's entries, by estimate


class Penalties(NamedTuple):
    rate: float
    fits_bias: bool
    l2: float
    l1: float


class Start(NamedTuple):
    """One entry, or one row, for each unit. See `Units`."""

    weights: Floats
    bias: Floats
    label: Any
    inside: Any
    outside: Any


def used_columns(X: Any) -> tuple[Any, Any] | None:
    """If X is sparse and most columns are empty, return the others, and X with those plus one."""
    if not (hasattr(X, "nnz") and X.nnz < X.shape[1]):
        return None
    indices = X.indices[: X.nnz]
    is_used = np.zeros(X.shape[1], bool)
    is_used[indices] = True
    columns = np.flatnonzero(is_used)
    numbers = np.empty(X.shape[1], indices.dtype)
    numbers[columns] = np.arange(len(columns))
    parts = X.data[: X.nnz], numbers.take(indices), X.indptr
    return columns, type(X)(parts, (X.shape[0], len(columns) + 1))


def narrowed(weights: NDArray[Any], columns: Any) -> tuple[Floats, Callable[[Floats], Any]]:
    """Return the weights of `used_columns`, and what turns those into all weights again.

    The extra column starts at one, and so records how far the L2 penalty shrinks the others.
    """
    is_blank = not any(weights.strides)

    def widen(trained: Floats) -> NDArray[Any]:
        shrink = trained[:, -1:].astype(weights.dtype)
        whole = np.zeros(weights.shape, weights.dtype) if is_blank else weights * shrink
        whole[:, columns] = trained[:, :-1]
        return whole

    return np.column_stack([weights[:, columns], np.full(len(weights), float(not is_blank))]), widen


class Online:
    """After `run`, `weights` are the result, and `mistakes` has a row for each epoch.

    During `run`, the state and what `weights` returns are on the backend's device.
    """

    def __init__(
        self,
        backend: Backend,
        examples: Examples,
        start: Start,
        penalties: Penalties,
        settings: Settings,
        verbose: bool,
        score: Callable[[Parameters], Floats] | None = None,
    ) -> None:
        self._backend, self._examples, self._penalties = backend, examples, penalties
        self._settings, self._verbose, self._score = settings, verbose, score
        self._library = backend.library
        n = len(start.bias)
        self._wide = np.zeros((2 if penalties.l1 > 0 else 1, *start.weights.shape))
        self._wide[0] = start.weights
        self._narrow = np.zeros((len(Units._fields), n, 1))
        units = Units(*self._narrow[..., 0])
        units.bias[:], units.label[:] = start.bias, start.label
        units.inside[:], units.outside[:] = start.inside, start.outside
        self._penalized = bool(penalties.l1 or penalties.l2)
        if self._penalized:
            units.squares[:], units.sizes[:] = (norm[:, 0] for norm in norms(np, self._wide[0]))
        self._active = np.arange(n)
        self._stale, self._reference = np.zeros(n), np.full(n, -np.inf)
        self._scale, self._owed = 1.0, 0.0
        self.mistakes: list[NDArray[np.int64]] = []

    def run(self, order: RowOrder) -> bool:
        """Train, and return whether some unit had not stopped by the last epoch."""
        job = PerSampleJob(Learn(self._penalized), self._examples.data)
        self._order, library = order, self._library
        with self._backend.per_sample_loader()(job) as self._runner:
            self._wide, self._narrow = library.upload(self._wide), library.upload(self._narrow)
            was_cut = run_epochs(self, self._settings, Watcher()) is not None
            self._wide, self._narrow = library.fetch([self._wide, self._narrow])
        return was_cut

    def _shuffler(self) -> Shuffle:
        return self._backend.shuffler(self._backend.compiles(would_pay=True))

    def shuffle(self) -> None:
        self._order.shuffle(self._shuffler())

    def weights(self) -> Parameters:
        return [self._wide[0].T, Units(*self._narrow).bias[:, 0]]

    def train(self) -> None:
        is_last = len(self.mistakes) + 1 == self._settings.max_epochs
        if self._library.is_asynchronous and self._settings.shuffle and not is_last:
            with self._order.preparing(self._shuffler()):
                self._take_rows()
        else:
            self._take_rows()

    def _take_rows(self) -> None:
        rows = self._order.training
        X = self._examples.X
        rate, fits_bias, l2, l1 = self._penalties
        sparse = hasattr(X, "nnz")
        entries = X.nnz // X.shape[0] + 1 if sparse else X.shape[1]
        size = min(BLOCK_ROWS, BLOCK_WORK // (entries * len(self._active)))
        shrink = max(1.0 - rate * l2, SMALLEST_SCALE)
        if shrink < 1:
            size = min(size, int(math.log(SMALLEST_SCALE) / math.log(shrink)))
        size = max(size, 1)
        bias_rate = 0.0
        if fits_bias:
            bias_rate = SPARSE_BIAS_RATE if sparse else 1.0
        units = Units(*self._narrow)
        units.cost[self._which()] = units.mistakes[self._which()] = 0.0
        self._write()
        pacer = Pacer(self._library, LEAD_SECONDS / CARD_ENTRY / entries)
        for first in range(0, len(rows), size):
            block = rows[first : first + size]
            changing: tuple[Any, ...] = (1.0, 1.0, 0.0)
            if self._penalized:
                scales = np.append(self._scale, np.full(len(block), shrink)).cumprod()
                owed = np.append(self._owed, np.full(len(block), rate * l1)).cumsum()
                changing = scales[:-1], scales[1:], owed[1:]
                self._scale, self._owed = scales[-1], owed[-1]
            self._runner.run(block, table(len(block), Rates(rate, bias_rate, l2, l1, *changing)))
            if first + size < len(rows):
                pacer.queued(first + size)
            if self._scale < SMALLEST_SCALE:
                self._read()
                self._write()
        self._read()

    def _write(self) -> None:
        which = self._which()
        self._runner.write(self._wide[:, which], self._narrow[:, which])

    def _read(self) -> None:
        """Take the active units back, with the scale multiplied in."""
        wide, narrow = self._runner.read()
        if self._scale != 1:
            units = Units(*narrow)
            for array, power in ((wide[0], 1), (units.squares, 2), (units.sizes, 1)):
                array *= self._scale**power
        self._wide[:, self._which()], self._narrow[:, self._which()] = wide, narrow
        self._scale = 1.0

    def _which(self) -> Any:
        return slice(None) if len(self._active) == len(self._stale) else self._active

    def review(self) -> bool:
        units, active = Units(*self._narrow[..., 0]), self._active
        extremes = self._library.extremes([self._wide[0], units.bias])
        mistakes, cost, *extremes = self._library.fetch([units.mistakes, units.cost, *extremes])
        self.mistakes.append(mistakes.astype(np.int64))
        if not all_finite([cost, *extremes]):
            raise ValueError(
                f"Floating-point under-/overflow occurred at epoch #{len(self.mistakes)}. "
                "Scale the inputs, or lower eta0."
            )
        costs = cost / len(self._order.training)
        scores = self._score(self.weights()) if self._score else -costs
        if self._verbose:
            line = f"{self.mistakes[-1].sum()} mistakes, objective = {costs.mean():.6f}"
            validation = f", validation score = {scores.mean():.6f}" if self._score else ""
            print(f"Epoch {len(self.mistakes)}: {line}{validation}")
        self._stale, self._reference = tally(
            self._stale, self._reference, scores, self._settings.tol
        )
        self._active = active[self._stale[active] <= self._settings.patience]
        return not len(self._active)
