"""Samplers: the order in which each epoch visits the rows, from one call to the next."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.interface import Shuffle
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.split import Rows, Split, divide
from ann_accel.io.storage import generator
from ann_accel.threads import ThreadPool

THREADED_ROWS = 1 << 18  # Shuffling fewer takes only a few times as long as starting a thread.
RUN_ROWS = 1 << 14  # whose weights are looked at together; this bounds the temporary arrays

Preprocess = Callable[[Examples], Examples]
Waiting = Callable[[], AbstractContextManager[None]]  # surrounds work that lets other threads run
WeightRuns = Iterator[tuple[NDArray[Any], NDArray[Any] | None]]


class SamplerState(NamedTuple):
    """Where one call's draws ended, so that the next call goes on as a longer one would have."""

    split_key: tuple[Any, ...]
    first_state: dict[str, Any]  # of the generator, before the split
    last_state: dict[str, Any]
    shuffles: int
    rows: tuple[Rows, Rows] | None  # training and validation; None: to be drawn again
    saves_rows: bool = False  # They outweigh most models, so only one that trains on saves them.

    def for_saving(self) -> dict[str, Any]:
        return (self if self.saves_rows else self._replace(rows=None))._asdict()

    def unshuffled(self) -> "SamplerState":
        return self._replace(shuffles=0, rows=None) if self.shuffles else self


RandomSource = np.random.RandomState | SamplerState


class Sampler(Protocol):
    """Divides a dataset into training and validation rows, and orders the training rows."""

    @property
    def n_rows(self) -> int:
        """The number of training rows."""

    def shuffle(self, shuffle: Shuffle) -> None:
        """Draw the next epoch's order."""

    def prefetching(self, shuffle: Shuffle, waiting: Waiting) -> AbstractContextManager[None]:
        """Prepare the next `shuffle` while a GPU does the work that is queued within the block."""

    def epoch(
        self, batch_size: int, preprocess: Preprocess
    ) -> Generator[tuple[Examples | None, Rows], None, None]:
        """Yield windows of data, each with its rows in order. None stands for the whole dataset."""

    def training_chunks(self) -> Iterator[tuple[Examples, Rows]]:
        """Yield all the data in its stored order, each chunk with the rows that are trained on."""

    def held_out(self) -> tuple[Examples, Rows | None]:
        """Return the validation data and its rows, or None if they are all of it."""

    def weights(self, examples: Examples, preprocess: Preprocess, shuffles: bool) -> WeightRuns:
        """Yield the training rows' weights in runs, with their numbers of targets if several.

        `examples` is the dataset's, preprocessed. Unless epochs shuffle, the rows are in order.
        """

    def state(self) -> SamplerState: ...


class RowOrder:
    """Draws what scikit-learn draws: a split, then each epoch a shuffle of the last order."""

    def __init__(self, split: Split, source: RandomSource) -> None:
        self._key = split.key
        self._shuffles = 0
        # Made when first needed: that takes half as long as a one-row call, which has no draw.
        self._random: np.random.RandomState | None = None
        self._prefetched: tuple[Rows, dict[str, Any]] | None = None  # with the state before it
        if isinstance(source, np.random.RandomState):
            self._random, self._first_state = source, source.get_state(legacy=False)
            self._divide(split)
        elif source.split_key != self._key:
            self._state = self._first_state = source.last_state
            self._divide(split)
        elif source.rows is None:
            self._state = self._first_state = source.first_state
            self._divide(split)
            for _ in range(source.shuffles):
                self.shuffle()
        else:
            self._state, self._first_state = source.last_state, source.first_state
            self.training, self.validation = np.array(source.rows[0]), source.rows[1]
            self._shuffles = source.shuffles

    def _generator(self) -> np.random.RandomState:
        self._random = self._random or generator(self._state)
        return self._random

    def _divide(self, split: Split) -> None:
        if split.fraction is None and split.held_out is None:
            self.training, self.validation = np.arange(split.n_rows), np.empty(0, np.int64)
        else:
            self.training, self.validation = divide(split, self._generator())

    @property
    def n_rows(self) -> int:
        return len(self.training)

    def first_generator(self) -> np.random.RandomState:
        return generator(self._first_state)

    @contextmanager
    def prefetching(self, shuffle: Shuffle, waiting: Waiting = nullcontext) -> Iterator[None]:
        """Queueing a long epoch can take nearly as long as the work, so its order gets a thread."""
        if self.n_rows < THREADED_ROWS:
            yield
            with waiting():
                self._prefetch(shuffle)
            return
        with ThreadPool(1, "ann_accel-shuffle") as pool:
            drawn = pool.submit(self._prefetch, shuffle)
            yield
            with waiting():
                drawn.result()

    def _prefetch(self, shuffle: Shuffle) -> None:
        if not self._prefetched and self.n_rows > 1:
            rows, state = self.training.copy(), self._generator().get_state(legacy=False)
            self._prefetched = rows, state  # If the shuffle is interrupted, this gives it back.
            shuffle(self._generator(), rows)

    def shuffle(self, shuffle: Shuffle = np.random.RandomState.shuffle) -> None:
        if self._prefetched:
            self.training, self._prefetched = self._prefetched[0], None
        elif self.n_rows > 1:
            shuffle(self._generator(), self.training)
        self._shuffles += 1

    def state(self) -> SamplerState:
        if self._prefetched:  # That order was never used, so its draws are given back.
            self._generator().set_state(self._prefetched[1])
            self._prefetched = None
        state = self._random.get_state(legacy=False) if self._random else self._state
        rows = self.training, self.validation
        return SamplerState(self._key, self._first_state, state, self._shuffles, rows)


class ArraySampler(RowOrder):
    """The `Sampler` of rows in memory, which make one window."""

    def __init__(self, examples: Examples, split: Split, source: RandomSource) -> None:
        super().__init__(split, source)
        self._examples = examples

    def epoch(
        self, batch_size: int, preprocess: Preprocess
    ) -> Generator[tuple[Examples | None, Rows], None, None]:
        yield None, self.training

    def training_chunks(self) -> Iterator[tuple[Examples, Rows]]:
        yield self._examples, self.training

    def held_out(self) -> tuple[Examples, Rows | None]:
        return self._examples, self.validation

    def weights(self, examples: Examples, preprocess: Preprocess, shuffles: bool) -> WeightRuns:
        weights, counts = examples.row_weights(), examples.target_counts()
        assert weights is not None
        is_whole = shuffles and not len(self.validation)  # Then no shuffle changes the rounding.
        for first in range(0, self.n_rows, RUN_ROWS):
            part = slice(first, first + RUN_ROWS)
            rows = part if is_whole else self.training[part]
            yield weights[rows], None if counts is None else counts[rows]
