"""Keeps the host from queueing far more work than a GPU has done.

The host waits for a GPU only at the end of an epoch. But queued work cannot be taken back, so
Ctrl-C and `max_time` would have to sit out a long epoch if all of it were queued at once.
"""

import time
from collections import deque
from collections.abc import Callable

from ann_accel.backends.eager import ArrayLibrary

LEAD_SECONDS = 1.0  # of a GPU's work, by estimate
POLL_SECONDS = 1e-4


class Pacer:
    """Holds the host at most `lead` rows, and one block, ahead. The GPU never runs dry for it."""

    def __init__(self, library: ArrayLibrary, lead: float) -> None:
        self._library, self._lead = library, lead
        self._markers: deque[tuple[int, Callable[[], bool]]] = deque()

    def queued(self, rows: int) -> None:
        """Note that so many of an epoch's rows are queued, and return when more may be."""
        self._markers.append((rows, self._library.marker()))
        while self._markers[0][0] < rows - self._lead:
            _, is_done = self._markers.popleft()
            while not is_done():
                time.sleep(POLL_SECONDS)
