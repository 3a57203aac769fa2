"""Replaces a file atomically, with the permission checks and ownership of an ordinary write.

The new content goes to a hidden partial file beside the old one, which is then renamed. Its writer
holds a lock on it, so a partial file without a lock was left by a process that died.
"""

import os
import re
import shutil
import sys
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":  # Windows needs no lock, since it refuses to delete an open file.
    import fcntl

PARTIAL = ".{}.{}.partial"  # takes the file's name and eight hexadecimal digits


def replace(path: Path, content: bytes) -> None:
    """Write a file, or a symbolic link's target. After a failure, a complete version remains."""
    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        path.write_bytes(content)
        return
    path, old = path.resolve(), _writable_status(path)
    remove_leftovers(path)
    with _new_partial(path, 0o600 if old else 0o666) as file:
        staged = Path(file.name)
        try:
            can_rename = old is None or _copy_permissions(staged, path, old)
            _write(file, content)
            if sys.platform == "win32":
                file.close()
            if can_rename:
                staged.replace(path)
                return
        except BaseException:
            staged.unlink(missing_ok=True)
            raise
        _overwrite(path, content, staged)


def remove_leftovers(path: Path) -> None:
    """Delete the partial files that crashed writers of this path left, if permitted."""
    pattern = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}\.partial")
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(path.parent)):
            with suppress(OSError):
                _remove_unless_locked(path.with_name(name))


def _remove_unless_locked(path: Path) -> None:
    if sys.platform == "win32":
        path.unlink()
    else:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()


def _writable_status(path: Path) -> os.stat_result | None:
    """Return the file's status if it exists. Raise what `open` would if it may not be written."""
    with suppress(FileNotFoundError):
        os.close(os.open(path, os.O_WRONLY))
        return path.stat()
    return None


def _new_partial(path: Path, mode: int) -> BinaryIO:
    while True:
        name = path.with_name(PARTIAL.format(path.name, uuid.uuid4().hex[:8]))
        file = open(name, "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
        if sys.platform != "win32":
            with suppress(OSError):  # Where files cannot be locked, none is taken for a leftover.
                fcntl.flock(file, fcntl.LOCK_EX)
        if name.exists():  # Until it was locked, another writer could take it for a leftover.
            return file
        file.close()


def _copy_permissions(staged: Path, path: Path, old: os.stat_result) -> bool:
    """Give the new file the old one's owner, group and permissions. Return False if forbidden."""
    new = staged.stat()
    try:
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            shutil.chown(staged, old.st_uid, old.st_gid)
        shutil.copystat(path, staged)  # It includes access control lists.
    except OSError:
        return False
    return True


def _overwrite(path: Path, content: bytes, staged: Path) -> None:
    """Overwrite a file in place, to keep its owner. If that fails, the staged copy is kept."""
    try:
        with open(os.open(path, os.O_WRONLY), "wb") as file:
            if sys.platform != "win32":
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
            _write(file, content)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror} (a complete copy is in {staged})") from error
    staged.unlink()


def _write(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.truncate()
    os.fsync(file.fileno())
