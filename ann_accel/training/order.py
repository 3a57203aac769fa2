"""Which rows are held out, and the order in which each epoch visits the rest."""

import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import train_test_split

Rows: TypeAlias = NDArray[np.int64]
PICKLED_ROWS = 1024  # A longer order is left out of pickles, and drawn again when it is needed.


class Split(NamedTuple):
    n_rows: int
    fraction: float | None = None  # of rows to hold out
    strata: NDArray[Any] | None = None  # class numbers, whose shares both sides keep

    @property
    def key(self) -> tuple[Any, ...]:
        return (*self[:2], None if self.strata is None else zlib.crc32(self.strata.data))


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
        self.training, self.validation = _divide(split, self._random)
        for _ in range(self._shuffles):
            self._random.shuffle(self.training)

    def shuffle(self) -> None:
        self._random.shuffle(self.training)
        self._shuffles += 1

    def bookmark(self) -> Bookmark:
        state, rows = self._random.get_state(legacy=False), (self.training, self.validation)
        return Bookmark(self._key, self._first_state, state, self._shuffles, rows)


def _generator(state: dict[str, Any]) -> np.random.RandomState:
    random = np.random.RandomState(getattr(np.random, state["bit_generator"])(0))
    random.set_state(state)
    return random


def _divide(split: Split, random: np.random.RandomState) -> tuple[Rows, Rows]:
    rows, strata = np.arange(split.n_rows), split.strata
    if split.fraction is None:
        return rows, np.empty(0, np.int64)
    n_held, lone = int(np.ceil(split.fraction * split.n_rows)), rows[:0]
    if strata is not None:
        counts = np.bincount(strata)
        if len(counts) == 2 and counts.min() == 1:
            # With two classes a lone row is refused, in the words that scikit-learn's users know.
            train_test_split(rows, stratify=strata.astype(bool).astype(str), random_state=random)
        # Otherwise the only row of a class is trained on.
        is_lone = (counts == 1)[strata]
        n_classes, n_others = np.count_nonzero(counts > 1), split.n_rows - is_lone.sum()
        if n_classes <= n_held <= n_others - n_classes:
            lone, rows, strata = rows[is_lone], rows[~is_lone], strata[~is_lone]
        else:
            strata = None
    if not 2 <= n_held < split.n_rows:
        side, change = ("validation", "Increase") if n_held < 2 else ("training", "Decrease")
        raise ValueError(
            f"The {side} set is too small: early_stopping holds out {n_held} of {split.n_rows} "
            f"samples. {change} 'validation_fraction', or use more data."
        )
    kept, held = train_test_split(rows, test_size=n_held, stratify=strata, random_state=random)
    return np.concatenate([kept, lone]), held
