"""Finds out whether a GPU works, and compiles for it. CuPy is imported only on demand."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ann_accel.backends.compiled import CACHED_PROGRAMS

if TYPE_CHECKING:
    from ann_accel.backends.cuda.gpu import GPU

OLDEST_CAPABILITY = 75

_INSTALL = (
    "Install the extra that matches the CUDA version shown by nvidia-smi: in a checkout of "
    'ann_accel, pip install ".[cuda13]" or pip install ".[cuda12]".'
)


def why_unavailable(number: int | None = None) -> str | None:
    """Return why a GPU is unavailable and how to fix that, or None if it works.

    Without a number, check CuPy's current GPU.
    """
    try:
        import cupy
    except ImportError as error:
        return f"CuPy cannot be imported ({error}). {_INSTALL}"
    try:
        if not (visible := count()):
            raise RuntimeError("no device is visible")
    except RuntimeError as error:
        return (
            f"CuPy finds no usable GPU ({error}). It needs an NVIDIA GPU and a current NVIDIA "
            "driver: install the driver, then check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if number is not None and number >= visible:
        return f"The visible GPUs are numbered 0 to {visible - 1}, so there is no card {number}."
    try:
        with cupy.cuda.Device(number) as device:
            if (capability := int(device.compute_capability)) < OLDEST_CAPABILITY:
                return f"The GPU has compute capability {capability / 10}, and 7.5 is needed."
            cupy.RawKernel('extern "C" __global__ void probe() {}', "probe")((1,), (1,), ())
            probe = cupy.asarray([[1.0, 0.0], [0.0, 1.0]])
            (probe @ probe).get()
    except Exception as error:  # Each missing CUDA library fails with a type of its own.
        if not is_out_of_memory(error):  # A full GPU may have room by the time that it is used.
            return f"CuPy finds a GPU but cannot compute on it ({error}). {_INSTALL}"
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """CuPy's pool, the runtime, the driver and cuBLAS each report it in their own way."""
    report = f"{type(error).__name__} {error}"
    marks = ("OutOfMemoryError", "cudaErrorMemoryAllocation", "OUT_OF_MEMORY", "ALLOC_FAILED")
    return any(mark in report for mark in marks)


def is_passing(error: BaseException) -> bool:
    """Return whether an error is transient: a lack of memory, on the GPU or on the host."""
    return isinstance(error, MemoryError) or is_out_of_memory(error)


def library(number: int | None = None) -> "GPU":
    from ann_accel.backends.cuda.gpu import GPU

    return GPU(number)


def count() -> int:
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


@lru_cache(CACHED_PROGRAMS)
def module(source: str, *options: str) -> Any:
    import cupy

    return cupy.RawModule(code=source, options=options)
