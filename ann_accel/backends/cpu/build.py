"""Gets the machine code for a module: from the disk cache, or by emitting and compiling its IR.

A cache key describes everything that the IR is generated from, so a hit needs no IR at all.
"""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ann_accel.backends.compiled import IMPORT_TIME
from ann_accel.backends.cpu import disk_cache
from ann_accel.backends.cpu.emit import Module
from ann_accel.backends.cpu.target import LLVM_VERSION, LOCK, MachineCode, Target
from ann_accel.backends.cpu.thread_tuner import allowed_threads
from ann_accel.threads import ThreadPool

MOST_THREADS = 4  # With more, the largest function alone decides how long compiling takes.

# The source files that decide what IR a description gives. The first holds the package's version.
_PACKAGE = Path(__file__).parents[2]
_SOURCES = (
    _PACKAGE / "__init__.py",
    *(
        path
        for folder in ("plan", "backends", "backends/cpu")
        for path in sorted((_PACKAGE / folder).glob("*.py"))
    ),
)

_routines: dict[tuple[Target, str], list[bytes]] = {}  # object code, by the routine's name


def build(
    target: Target, description: object, write: Callable[[Module], None], n_threads: int | None = 1
) -> MachineCode:
    """Return the code of the functions that `write` emits, and of the routines that they call.

    The `repr` of `description` must differ whenever `write` would emit something else.
    """
    with LOCK:
        key = _cache_key(target, description)
        objects = disk_cache.load(key) if key else None
        if not objects:
            write(module := Module(target))
            objects = _compile_with_routines(module, n_threads)
            if key:
                disk_cache.store(key, objects)
        return MachineCode(target, objects)


@cache
def _source_digest() -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in _SOURCES)).hexdigest()


def _cache_key(target: Target, description: object) -> str | None:
    """Return None if the source is missing, or is no longer the source that this process runs."""
    with suppress(OSError):
        digest = _source_digest()
        statuses = map(Path.stat, _SOURCES)
        if all(max(status.st_mtime, status.st_ctime) < IMPORT_TIME for status in statuses):
            return repr((digest, sys.implementation.cache_tag, LLVM_VERSION, target, description))
    return None


def _compile_with_routines(module: Module, n_threads: int | None) -> list[bytes]:
    """Compile a module. Each routine is cached on its own too, since other modules call it."""
    target = module.target
    keys = {name: _cache_key(target, name) for name in module.routines}
    missing = {}
    for name, key in keys.items():
        if known := _routines.get((target, name)) or (key and disk_cache.load(key)):
            _routines[target, name] = known
        else:
            module.routines[name](routine := Module(target))
            missing[name] = str(routine)
    parts = module.parts()
    compiled = _compile_all(target, [*parts, *missing.values()], n_threads)
    for name, text in missing.items():
        _routines[target, name] = [compiled[text]]
        if key := keys[name]:
            disk_cache.store(key, _routines[target, name])
    return [*map(compiled.__getitem__, parts), *(_routines[target, name][0] for name in keys)]


def _compile_all(target: Target, texts: list[str], n_threads: int | None) -> dict[str, bytes]:
    """Return the object code of each text. The longest goes first, so that threads end together."""
    texts = sorted(texts, key=len, reverse=True)
    threads = min(len(texts), allowed_threads(n_threads), MOST_THREADS)
    with ThreadPool(threads, "ann_accel compiler") as pool:
        each = pool.map if threads > 1 else map
        return dict(zip(texts, each(target.compile, texts), strict=True))
