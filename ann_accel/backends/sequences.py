"""Packed sequences: how every backend lays out a batch of sequences, with no padding.

The sequences are sorted from the longest to the shortest, and their rows are stored in order of
time: every sequence's first row, then every second row, and so on. The sequences that are still
running at any time are therefore the first few.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.interface import SequenceLayout, Steps

Indices = NDArray[np.int64]


class PackedLayout(NamedTuple):
    """Where the packed rows of each batch lie. Without sequences, every field is None."""

    bounds: Any = None  # as in `SequenceLayout`
    offsets: Any = None  # batch after batch: the first packed row of each time, then the total
    marks: Any = None  # for each batch, where its entries of `offsets` start
    totals: Any = None  # for each batch, its number of packed rows
    places: Any = None  # for each sorted sequence, its first row of the output


def _starts_of(sizes: Indices) -> Indices:
    return sizes.cumsum() - sizes


def pack_sequences(
    sequences: SequenceLayout | None, steps: Steps, most_steps: float, stepwise_output: bool
) -> tuple[Steps, PackedLayout]:
    """Return the steps with each batch's sequences sorted by length, and their packed layout."""
    if not sequences:
        return steps, PackedLayout()
    order, starts, counts, scalars = steps
    positions = _starts_of(counts)
    step = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(step)) + (starts - positions)[step]
    rows = rows if order is None else order[rows]
    lengths = sequences.bounds[rows + 1] - sequences.bounds[rows]
    rank = np.argsort(step * (lengths.max() + 1) - lengths, kind="stable")
    totals = np.add.reduceat(lengths, positions)
    if totals.max() > most_steps:
        raise IndexError("The steps do not fit the job's data.")
    entries = lengths[rank[positions]] + 1  # of `offsets`, for each step
    marks = _starts_of(entries)
    changes = -np.bincount(marks[step] + lengths)
    changes[marks] += counts
    offsets = _starts_of(changes.cumsum()) - np.repeat(_starts_of(totals), entries)
    places = _starts_of(lengths)[rank] if stepwise_output else rank
    sorted_steps = Steps(rows[rank], positions, counts, scalars)
    return sorted_steps, PackedLayout(sequences.bounds, offsets, marks, totals, places)


class Packed:
    """An array namespace, with `scan` over one batch of sequences, for eager execution."""

    def __init__(self, xp: Any, bounds: Indices, rows: Indices | slice) -> None:
        rows = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        lengths = bounds[rows + 1] - bounds[rows]
        self._xp = xp
        self._rank = np.argsort(-lengths, kind="stable")
        running = len(rows) - np.bincount(lengths).cumsum()
        offsets = _starts_of(running)
        time = np.repeat(np.arange(len(running)), running)
        self._sequence = self._rank[np.arange(len(time)) - offsets[time]]
        self._spans = list(pairwise(offsets.tolist()))
        self.sequence_rows = rows[self._rank]
        self.step_rows = bounds[rows[self._sequence]] + time

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(self._xp, name))

    def unpacking(self, height: int) -> Indices:
        """Return the row indices that put a packed array back in the caller's order."""
        return np.argsort(self._sequence[:height], kind="stable")

    def scan(
        self,
        step: Callable[..., Any],
        start: Sequence[Any],
        inputs: Sequence[Sequence[Any]],
        reverse: bool = False,
    ) -> tuple[list[Any], list[list[Any]]]:
        """Call `carried, outputs = step(carried, *inputs)` at each time of each sequence.

        `start` has a row for each sequence, or a width that stands for zeros. The inputs and
        outputs are lists of lists of packed arrays, and `step` sees one time's rows of each.
        Return what each sequence carries after its own last step, and the outputs.
        """
        xp = self._xp
        height = len(self._rank)
        like = next(a for group in inputs for a in group)
        kind = {"dtype": like.dtype, "device": like.device}
        start = [xp.zeros((height, a), **kind) if isinstance(a, int) else a for a in start]
        direction = -1 if reverse else 1
        history = []
        ended: list[list[Any]] = []
        carried = [array[:0, :] for array in start]
        running = 0
        for first, last in self._spans[::direction]:
            count = last - first
            if count > running:
                pairs = zip(carried, start, strict=True)
                carried = [xp.concat([old, new[running:count, :]]) for old, new in pairs]
            elif count < running:
                ended.append([array[count:, :] for array in carried])
                carried = [array[:count, :] for array in carried]
            now = ([array[first:last, :] for array in group] for group in inputs)
            carried, outputs = step(carried, *now)
            history.append(outputs)
            running = count
        carried = [xp.concat(parts) for parts in zip(carried, *ended[::-1], strict=True)]
        groups = zip(*history[::direction], strict=True)
        return carried, [[xp.concat(a) for a in zip(*group, strict=True)] for group in groups]
