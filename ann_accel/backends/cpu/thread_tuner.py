"""Chooses the number of threads for a job. Results never depend on it, so timings may decide."""

import os
from functools import cache

import joblib

from ann_accel.backends.cpu.layout import Layout

# Work is counted in vector operations, of which a core does a few billion a second.
WORK_PER_THREAD = 12_000  # in a step; with less, a thread costs more in barriers than it saves
FEWEST_SHARD_ROWS = 16
# Shards pay while their sums are not much larger than their rows, and the layers are so narrow
# that moving rows between cores is a real part of the cost.
SHARD_ADVANTAGE, NARROW_ROWS = 1.6, 128

WINDOW_SECONDS = 0.002  # the shortest time that is measured
FIRST_TRIAL_SECONDS = 0.01
TRIAL_SHARE = 0.005  # the share of time that may be lost to trying a worse number of threads
LONG_STEP_SECONDS = 0.002  # In a step this long, waiting at barriers is negligible.
CLEAR_GAIN = 1.05


@cache
def _cores(physical: bool) -> int:
    """Count the cores that affinity and container quotas leave to this process."""
    return joblib.cpu_count(only_physical_cores=physical)


def most_threads(layout: Layout, rows: int, n_threads: int | None) -> int:
    """Return the most threads that are both useful and allowed for steps of so many rows."""
    useful = layout.shards or layout.step_work(rows) // WORK_PER_THREAD
    return 1 if useful < 2 else min(useful, allowed_threads(n_threads))


def allowed_threads(n_threads: int | None) -> int:
    """Return `n_threads`, or else the process's limit, but never more than its cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "")  # how joblib shares cores among its workers
    allowed = n_threads or (int(limit) if limit.isdecimal() else 0) or _cores(physical=True)
    return min(allowed, _cores(physical=False))


def shards_for(layout: Layout, rows: int) -> int:
    """Return how many shards of a batch to sum separately, or 0 for no sharding.

    This changes the rounding, so it depends on the shapes and the machine, but not on n_threads.
    """
    shards = min(layout.step_work(rows) // WORK_PER_THREAD, rows // FEWEST_SHARD_ROWS)
    if shards < 2 or layout.rows_per_shard > NARROW_ROWS:
        return 0
    shards = min(shards, max(2, _cores(physical=True)))
    return shards if rows * SHARD_ADVANTAGE >= shards * layout.rows_per_shard else 0


class ThreadTuner:
    """Periodically tries half or twice as many threads, and keeps whichever is faster.

    Short steps run faster on fewer threads when the machine is busy or its cores are far apart.
    """

    def __init__(self, most: int) -> None:
        self.threads = self._most = most
        self._seconds, self._rows = 0.0, 0
        self._until_trial = FIRST_TRIAL_SECONDS
        self._try_more = False
        self._incumbent: tuple[int, float] | None = None  # during a trial: threads, seconds a row

    def report(self, seconds: float, rows: int, steps: int) -> None:
        """Note how long a call took. This may change `threads`."""
        if self._most == 1:
            return
        self._seconds += seconds
        self._rows += rows
        if self._seconds < WINDOW_SECONDS:
            return
        pace = self._seconds / self._rows
        self._until_trial -= self._seconds
        if self._incumbent:
            threads, old_pace = self._incumbent
            if pace * CLEAR_GAIN > old_pace:
                self.threads = threads
                self._try_more = not self._try_more
            lost = max(pace - old_pace, 0.0) * self._rows
            self._until_trial = max(lost / TRIAL_SHARE, FIRST_TRIAL_SECONDS)
            self._incumbent = None
        elif self._until_trial <= 0 and (seconds < steps * LONG_STEP_SECONDS or self.threads == 1):
            self._incumbent = self.threads, pace
            self._try_more = self.threads == 1 or (self._try_more and self.threads < self._most)
            self.threads = (
                min(2 * self.threads, self._most) if self._try_more else self.threads // 2
            )
        self._seconds, self._rows = 0.0, 0
