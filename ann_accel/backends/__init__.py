"""The devices that a job can run on, and the ways of loading a job onto each."""

import gc
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends import eager, per_sample
from ann_accel.backends.cuda import device
from ann_accel.backends.interface import Loader, Shuffle
from ann_accel.backends.launch_batcher import LaunchBatcher
from ann_accel.forking import IMPORT_LOCK

# Each precision's dtype. The last two let large compiled products round their operands further.
PRECISIONS = {"float64": "float64", "float32": "float32", "tf32": "float32", "bfloat16": "float32"}
DATA_SHARE = 0.7  # of a GPU's free memory, that the data may take
_NAME = re.compile(r"cpu|auto|cuda(?::(\d+))?")


class BackendUnavailableError(RuntimeError):
    """The backend that was asked for cannot run on this machine."""


_why_no_cuda = cache(device.why_unavailable)


def available_backends() -> tuple[str, ...]:
    """Return the backends that can run on this machine: "cpu", and "cuda" with a usable GPU."""
    return ("cpu",) if _why_no_cuda(None) else ("cpu", "cuda")


@cache
def _has_compiler() -> bool:
    return find_spec("llvmlite") is not None


@cache
def _import_cpu_compiler() -> None:
    """Import llvmlite and the code generators, with the garbage collector paused.

    They create enough objects to trigger a full collection, which takes longer than the import.
    """
    with IMPORT_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            import_module(f"{__name__}.cpu.runner")
        finally:
            if was_enabled:
                gc.enable()


class Backend(NamedTuple):
    """A device that is known to work, and the user's settings for it. Made by `select`."""

    name: str
    library: eager.ArrayLibrary
    jit: bool | str
    n_threads: int | None = None
    precision: str | None = None
    batcher: LaunchBatcher | None = None
    may_move: bool = False  # whether a long job should go `on_gpu` instead

    @property
    def is_gpu(self) -> bool:
        return self.name == "cuda"

    @property
    def may_compile(self) -> bool:
        """Whether the `jit` setting and this installation allow compiled code."""
        return (self.is_gpu or _has_compiler()) if self.jit == "auto" else bool(self.jit)

    def room_for_data(self) -> float:
        """Return the bytes of data that the device can hold, if it has memory of its own."""
        return DATA_SHARE * self.library.room()

    def on_gpu(self) -> "Backend":
        """Return the CUDA backend with these settings, or the CPU's if no GPU is usable."""
        return select("auto", self.jit, self.n_threads, self.precision)

    def loader(self, compiled: bool) -> Loader:
        """Import a compiler only now, so that small jobs never pay for it."""
        if not compiled:
            return partial(eager.load, self.library, self.n_threads)
        if self.name == "cpu":
            _import_cpu_compiler()
            from ann_accel.backends.cpu import runner as cpu

            return partial(cpu.load, self.n_threads, precision=self.precision)
        with IMPORT_LOCK:
            from ann_accel.backends.cuda import loading as cuda

        gpu: Any = self.library
        return partial(cuda.load, gpu, self.precision, self.batcher, self.jit != "auto")

    def shuffler(self, compiled: bool) -> Shuffle:
        """Return the shuffle to use. A slow one would keep a GPU waiting, however its work runs."""
        if not ((compiled or self.name == "cuda") and _has_compiler()):
            return np.random.RandomState.shuffle
        _import_cpu_compiler()
        with IMPORT_LOCK:
            from ann_accel.backends.cpu.shuffle import shuffle

        return shuffle

    def per_sample_loader(
        self, compiled: bool
    ) -> Callable[[per_sample.PerSampleJob], AbstractContextManager[Any]]:
        if not compiled:
            return partial(per_sample.load, self.library, per_sample.EagerRunner)
        with IMPORT_LOCK:
            native = import_module(f"{__name__}.{self.name}.per_sample")
        kind = native.Runner if self.name == "cpu" else partial(native.Runner, self.jit != "auto")
        return partial(per_sample.load, self.library, kind)

    def end_epoch(self, arrays: Sequence[Any]) -> list[NDArray[Any]]:
        """Bring an epoch's results to the host. An ensemble's threads share one wait."""
        if not self.batcher:
            return self.library.fetch(arrays)

        def fetch_all(groups: list[Sequence[Any]]) -> list[list[NDArray[Any]]]:
            copies = iter(self.library.fetch([array for group in groups for array in group]))
            return [list(islice(copies, len(group))) for group in groups]

        return self.batcher.meet(arrays, fetch_all)


_PLAIN_CPU = {jit: Backend("cpu", eager.NUMPY, jit) for jit in ("auto", False)}


def select(
    name: str,
    jit: bool | str = "auto",
    n_threads: int | None = None,
    precision: str | None = None,
    starts_on_cpu: bool = False,
) -> Backend:
    """Return the named backend, or raise an error that says what it lacks.

    If it `starts_on_cpu`, "auto" looks for no GPU until a job proves long enough to need one.
    """
    if name == "cpu" and jit in ("auto", False) and n_threads is None and precision is None:
        return _PLAIN_CPU[jit]  # The checks below would slow a one-row prediction.
    if not (match := _NAME.fullmatch(str(name))):
        raise ValueError(
            f"The 'backend' parameter must be cpu, cuda, cuda:<number> or auto: {name!r}."
        )
    if jit not in (True, False, "auto"):
        raise ValueError(f'jit must be True, False or "auto", not {jit!r}.')
    if not (n_threads is None or (isinstance(n_threads, Integral) and n_threads > 0)):
        raise ValueError(f"n_threads must be a positive whole number or None, not {n_threads!r}.")
    gpu = int(match[1]) if match[1] else None
    may_move = name == "auto" and starts_on_cpu and (jit in ("auto", False) or _has_compiler())
    if name == "cpu" or may_move or (name == "auto" and _why_no_cuda(gpu)):
        if jit not in ("auto", False) and not _has_compiler():
            raise BackendUnavailableError(
                'jit=True needs llvmlite: pip install llvmlite, or use jit="auto".'
            )
        threads = n_threads and int(n_threads)
        return Backend("cpu", eager.NUMPY, jit, threads, precision, may_move=may_move)
    if reason := _why_no_cuda(gpu):
        raise BackendUnavailableError(
            f'backend="{name}" cannot run: {reason} To use the CPU instead, pass backend="cpu", '
            'or call set_params(backend="cpu") on a fitted model.'
        )
    return Backend("cuda", device.library(gpu), jit, precision=precision)
