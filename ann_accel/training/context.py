"""Where a call to the trainer runs, who follows it, and for how long it may go on."""

import math
import time
from typing import NamedTuple

from ann_accel.backends import Backend
from ann_accel.process_group import SINGLE_PROCESS, ProcessGroup
from ann_accel.training.callbacks import Callback
from ann_accel.training.checkpoint import Checkpoint


class Deadline:
    """The time, on the monotonic clock, at which training has to stop."""

    def __init__(self, seconds: float | None = None) -> None:
        self.start = time.monotonic()
        self.end = self.start + (seconds or math.inf)

    def elapsed_share(self) -> float:
        return (time.monotonic() - self.start) / (self.end - self.start)


class Context(NamedTuple):
    backend: Backend
    callback: Callback = Callback()
    deadline: Deadline = Deadline()
    checkpoint: Checkpoint | None = None
    group: ProcessGroup = SINGLE_PROCESS
    copies: int = 1  # of this job, as in an ensemble, that would share its compiled code

    def has_time(self) -> bool:
        """Tell whether training may go on. All ranks get rank 0's answer."""
        end = self.deadline.end
        return end == math.inf or self.group.broadcast(time.monotonic() < end)
