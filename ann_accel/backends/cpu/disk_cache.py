"""A cache of object code on disk, which is private to the user and bounded in size.

An entry is one file, named by the hash of its key. It starts with a checksum of that name and of
the code, so a damaged or misplaced file is ignored. No failure here raises: it is a cache miss.
"""

import hashlib
import marshal
import os
import re
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

FOLDER_VARIABLE, DISABLED = "ANN_ACCEL_CACHE_DIR", "off"
MAX_BYTES = 128 << 20

# An entry, or the temporary file of a writer. Nothing else is ever deleted.
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.\w+)?")
_CHECKSUM_BYTES = 32
_FAILURES = (OSError, RuntimeError)  # The second reports that there is no home folder.


def load(key: str) -> list[bytes] | None:
    """Return the object files that were stored under this key, or None."""
    with suppress(*_FAILURES):
        path = _path(key)
        _check_private(path.parent.stat())
        with path.open("rb") as file:
            _check_private(os.fstat(file.fileno()))
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(path, content):
            with suppress(OSError):  # A read-only cache can still be used.
                os.utime(path)
            return marshal.loads(content)
    return None


def store(key: str, objects: list[bytes]) -> None:
    """Store object files under a key. Other processes see either the whole entry or none of it."""
    with suppress(*_FAILURES):
        path, content = _path(key), marshal.dumps(objects)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        _check_private(path.parent.stat())
        descriptor, temporary = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(path, content) + content)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        _evict(path.parent, path.name[0])


def _path(key: str) -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        folder = Path(chosen).expanduser().absolute()
    else:
        folder = platformdirs.user_cache_path("ann_accel", appauthor=False)
    # Without a home folder, the default can be a relative path that starts with "~".
    if chosen == DISABLED or not folder.is_absolute():
        raise FileNotFoundError("There is no cache folder.")
    return folder / "cpu" / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _check_private(status: os.stat_result) -> None:
    """Refuse a file or folder that another user could have written, since its code would be run.

    Windows has no such permission bits. The default folder is in the user's own profile there.
    """
    if sys.platform != "win32" and (
        status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError("Another user can write to the cache.")


def _evict(folder: Path, digit: str) -> None:
    """Delete the least recently used of the files whose names start with this hexadecimal digit.

    Each digit has a sixteenth of the space, so that a writer need not look at every file.
    """
    files = []
    for name in os.listdir(folder):
        if name[0] == digit and _OUR_FILE.fullmatch(name):
            with suppress(FileNotFoundError):  # Another process may have deleted it.
                status = (folder / name).stat()
                files.append((status.st_mtime_ns, status.st_size, name))
    room = MAX_BYTES // 16
    for _, size, name in sorted(files, reverse=True):
        room -= size
        if room < 0:
            (folder / name).unlink(missing_ok=True)
