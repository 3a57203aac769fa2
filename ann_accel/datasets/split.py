"""Which rows early stopping holds out.

From one random state these are the rows of scikit-learn's `train_test_split`, which would take
five times the memory.
"""

import math
import zlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Rows: TypeAlias = NDArray[np.int64]


class Split(NamedTuple):
    """How rows are divided into a training set and a validation set."""

    n_rows: int
    fraction: float | None = None  # of rows to hold out
    strata: NDArray[Any] | None = None  # class numbers, whose shares both sides keep
    held_out: Rows | None = None  # these very rows, in place of a draw

    @property
    def key(self) -> tuple[Any, ...]:
        """What tells this split from others, in a saved state."""
        rows = self.strata if self.held_out is None else self.held_out
        return (*self[:2], None if rows is None else zlib.crc32(np.ascontiguousarray(rows).data))


def held_out_count(n_rows: int, fraction: float) -> int:
    n_held = math.ceil(fraction * n_rows)
    if not 2 <= n_held < n_rows:
        side, change = ("validation", "Increase") if n_held < 2 else ("training", "Decrease")
        raise ValueError(
            f"The {side} set is too small: early_stopping holds out {n_held} of {n_rows} "
            f"samples. {change} 'validation_fraction', or use more data."
        )
    return n_held


def divide(split: Split, random: np.random.RandomState) -> tuple[Rows, Rows]:
    """Return the rows to train on and the rows to hold out."""
    n_rows, fraction, strata, held = split
    if held is not None:
        return np.delete(np.arange(n_rows), held), held
    assert fraction is not None
    counts = np.zeros(0, np.int64) if strata is None else np.bincount(strata)
    if len(counts) == 2 and counts.min() == 1:
        # The first two sentences are the ones that scikit-learn's users and tests match on.
        raise ValueError(
            "The least populated classes in y have only 1 member. Classes with too few members "
            f"are: ['{counts[1] == 1}'], where True is the later of the two sorted labels. "
            "early_stopping needs two rows of each."
        )
    n_held = held_out_count(n_rows, fraction)
    divisible = np.where(counts > 1, counts, 0)  # The only row of a class is trained on.
    if strata is None or n_held >= divisible.sum():
        rows = random.permutation(n_rows)
        return rows[n_held:], rows[:n_held]

    kept = counts - divisible + _apportion(divisible, divisible.sum() - n_held, random)
    classes = np.split(np.argsort(strata, kind="stable"), counts.cumsum()[:-1])
    for members in classes:
        random.shuffle(members)
    training = np.concatenate([members[:n] for members, n in zip(classes, kept, strict=True)])
    validation = np.concatenate([members[n:] for members, n in zip(classes, kept, strict=True)])
    random.shuffle(training)
    random.shuffle(validation)
    return training, validation


def _apportion(counts: Rows, seats: int, random: np.random.RandomState) -> Rows:
    """Share out seats by the largest remainders, drawing lots among equal ones."""
    quotas = counts / counts.sum() * seats
    shares = quotas.astype(np.int64)
    remainders = quotas - shares
    for remainder in np.unique(remainders)[::-1]:
        left = seats - shares.sum()
        if not left:
            break
        shares[random.permutation(np.flatnonzero(remainders == remainder))[:left]] += 1
    return shares
