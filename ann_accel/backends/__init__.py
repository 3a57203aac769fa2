"""Where a job runs: the choice of device, and of eager or compiled execution."""

from functools import cache, partial
from importlib.util import find_spec
from numbers import Integral
from typing import NamedTuple

from ann_accel.backends import cuda, eager
from ann_accel.backends.interface import Loader

BACKENDS = ("cpu", "cuda", "auto")


class BackendUnavailableError(RuntimeError):
    """The backend that was asked for cannot run on this machine."""


_cuda_obstacle = cache(cuda.obstacle)


def available_backends() -> tuple[str, ...]:
    """Return the backends that can run on this machine: "cpu", and "cuda" with a usable GPU."""
    return ("cpu",) if _cuda_obstacle() else ("cpu", "cuda")


@cache
def _has_compiler() -> bool:
    return find_spec("llvmlite") is not None


class Backend(NamedTuple):
    """A device that is known to work, and the user's settings for it. Made by `select`."""

    name: str
    library: eager.Library
    jit: bool | str
    n_threads: int | None

    def compiles(self, would_pay: bool) -> bool:
        wanted = would_pay if self.jit == "auto" else bool(self.jit)
        return wanted and self.name == "cpu" and _has_compiler()

    def loader(self, compiled: bool) -> Loader:
        if compiled:
            from ann_accel.backends.cpu import runner  # Small jobs never pay for this import.

            return partial(runner.load, self.n_threads)
        return partial(eager.load, self.library, self.n_threads)


def select(name: str, jit: bool | str = "auto", n_threads: int | None = None) -> Backend:
    """Return the named backend, or raise an error that says what it lacks."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {name!r}.")
    if jit not in (True, False, "auto"):
        raise ValueError(f'jit must be True, False or "auto", not {jit!r}.')
    if not (n_threads is None or (isinstance(n_threads, Integral) and n_threads > 0)):
        raise ValueError(f"n_threads must be a positive whole number or None, not {n_threads!r}.")
    must_compile = jit != "auto" and bool(jit)
    if name == "cpu" or (name == "auto" and (must_compile or _cuda_obstacle())):
        if must_compile and not _has_compiler():
            raise BackendUnavailableError(
                'jit=True needs llvmlite: pip install llvmlite, or use jit="auto".'
            )
        return Backend("cpu", eager.NUMPY, jit, n_threads and int(n_threads))
    if obstacle := _cuda_obstacle():
        raise BackendUnavailableError(
            f'backend="cuda" cannot run: {obstacle} To use the CPU instead, pass backend="cpu", '
            'or call set_params(backend="cpu") on a fitted model.'
        )
    if must_compile:
        raise ValueError('backend="cuda" runs eagerly, so jit=True does not apply. Use jit="auto".')
    return Backend("cuda", cuda.library(), jit, None)
