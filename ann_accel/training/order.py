"""The order in which each epoch visits the rows, from one call to the next."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ann_accel.training.split import Rows, Split, divide

PICKLED_ROWS = 1024  # A longer order is left out of pickles, and drawn again when it is needed.


@dataclass(frozen=True)
class Bookmark:
    """Where one call's draws ended, so that the next call goes on as a longer one would have."""

    key: tuple[Any, ...]
    first_state: dict[str, Any]
    last_state: dict[str, Any]
    shuffles: int
    rows: tuple[Rows, Rows] | None  # training, validation

    def __reduce__(self) -> tuple[Any, ...]:
        light = self if self.key[0] <= PICKLED_ROWS else replace(self, rows=None)
        return Bookmark, tuple(vars(light).values())


class RowOrder:
    """Draws what scikit-learn draws: a split, then each epoch a shuffle of the last order."""

    def __init__(self, split: Split, source: np.random.RandomState | Bookmark) -> None:
        self._key, self._shuffles = split.key, 0
        self._prepared: tuple[Rows, dict[str, Any]] | None = None  # with the state before it
        if isinstance(source, np.random.RandomState):
            self._random = source
        elif source.key != self._key:
            self._random = _generator(source.last_state)
        elif source.rows is None:
            self._random, self._shuffles = _generator(source.first_state), source.shuffles
        else:
            self._random, self._first_state = _generator(source.last_state), source.first_state
            self.training, self.validation = np.array(source.rows[0]), source.rows[1]
            self._shuffles = source.shuffles
            return
        self._first_state = self._random.get_state(legacy=False)
        self.training, self.validation = divide(split, self._random)
        for _ in range(self._shuffles):
            self._random.shuffle(self.training)

    def prepare(self) -> None:
        """Draw the next order now, unless that has been done."""
        if not self._prepared:
            self._prepared = self.training.copy(), self._random.get_state(legacy=False)
            self._random.shuffle(self._prepared[0])

    def shuffle(self) -> None:
        if self._prepared:
            (self.training, _), self._prepared = self._prepared, None
        else:
            self._random.shuffle(self.training)
        self._shuffles += 1

    def bookmark(self) -> Bookmark:
        if self._prepared:  # That order was never used, so its draws are given back.
            self._random.set_state(self._prepared[1])
            self._prepared = None
        state, rows = self._random.get_state(legacy=False), (self.training, self.validation)
        return Bookmark(self._key, self._first_state, state, self._shuffles, rows)


def _generator(state: dict[str, Any]) -> np.random.RandomState:
    random = np.random.RandomState(getattr(np.random, state["bit_generator"])(0))
    random.set_state(state)
    return random
