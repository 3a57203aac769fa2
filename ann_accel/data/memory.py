"""Finds how much memory the process has, and how much of it data may take."""

import math
from functools import cache
from pathlib import Path

from ann_accel.forking import IMPORT_LOCK

SMALL_BYTES = 64 << 20  # Less data than this fits any machine, and any GPU.
DEFAULT_BUDGET = 512 << 20  # More would not make a stream faster or better shuffled.

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _container_limit() -> float:
    """Return the tightest limit on this process's control group or its parents."""
    if not _MEMBERSHIP.exists():
        return math.inf
    limits = [math.inf]
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(f".{group}"), *Path(f".{group}").parents):
            if (file := _CGROUPS / controller / folder / name).exists():
                limits.append(float(file.read_text().replace("max", "inf")))
    return min(limits)


@cache
def usable() -> int:
    """Return the bytes of physical memory, or the container's limit if that is lower."""
    with IMPORT_LOCK:
        import psutil  # Small jobs never pay for this import.

    return int(min(psutil.virtual_memory().total, _container_limit()))


def data_limit() -> int:
    """Return the bytes that data may safely take, which is a quarter of the usable memory."""
    return usable() // 4


def budget(max_memory: float | None) -> int:
    """Return the bytes that streamed data may take: `max_memory`, or else a default."""
    return int(max_memory or min(DEFAULT_BUDGET, data_limit()))
