"""Chooses a directory on disk for the temporary files of data that exceeds `max_memory`."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from ann_accel.forking import IMPORT_LOCK

_IN_MEMORY = frozenset({"tmpfs", "ramfs", "devtmpfs"})
_USUALLY_ON_DISK = ("/var/tmp", "~/.cache", "~")


def directory() -> str:
    """Return the temporary directory, or if that is in RAM, the first usual place on a disk."""
    return _on_disk(tempfile.gettempdir())


@lru_cache(maxsize=8)
def _on_disk(preferred: str) -> str:
    for path in (preferred, *map(os.path.expanduser, _USUALLY_ON_DISK)):
        if os.path.isdir(path) and os.access(path, os.W_OK) and not _is_in_memory(path):
            return path
    return preferred


@lru_cache(maxsize=8)
def _is_in_memory(path: str) -> bool:
    with IMPORT_LOCK:
        import psutil  # Small jobs never pay for this import.

    # Of two file systems that are mounted in one place, the later hides the earlier.
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = os.path.realpath(path)
    while path not in kinds and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return kinds.get(path) in _IN_MEMORY


def warn_if_in_memory() -> None:
    """Warn if temporary files have to go to a file system that is in RAM."""
    if _is_in_memory(place := directory()):
        warnings.warn(
            f"Temporary files go to {place}, which is in RAM, because no writable disk was found. "
            "They use memory beyond max_memory. Point TMPDIR to a disk.",
            stacklevel=2,
        )


@contextmanager
def writing(needed: str) -> Iterator[None]:
    """Add to the error of a failed write how much space is `needed`, where, and what to do."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror}: training needs {needed} in {directory()}. Point TMPDIR to a disk "
            "with more free space.",
        ) from None
