"""A stand-in for CuPy and cuBLASLt that runs on the host.

It checks this package's own logic and generated kernels. It cannot check that CuPy behaves as
assumed here, nor anything about speed.
"""

import sys
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np

from ann_accel import backends
from ann_accel.backends.cuda import cublas

from . import arrays, execution, products
from .arrays import CARD


def module(name, **attributes):
    result = ModuleType(name)
    vars(result).update(attributes)
    return result


cupy = module(
    "cupy",
    __getattr__=arrays.numpy_function,
    ndarray=arrays.ndarray,
    empty=arrays.empty,
    asarray=arrays.asarray,
    asnumpy=lambda array: array.get(),
    from_dlpack=lambda foreign: foreign.array,
    RawModule=execution.RawModule,
    get_default_memory_pool=lambda: SimpleNamespace(
        free_all_blocks=lambda: None, free_bytes=lambda: 0
    ),
    cuda=SimpleNamespace(
        Device=arrays.Device,
        Stream=execution.Stream,
        get_current_stream=lambda: execution.THREAD.stream,
        runtime=SimpleNamespace(getDeviceCount=lambda: 2),
    ),
)


def install(monkeypatch):
    """Put the stand-in in CuPy's place, and return its fresh record of what happens."""
    import array_api_compat

    CARD.__init__()
    sparse = module("cupyx.scipy.sparse", csr_matrix=lambda matrix: arrays.wrap(matrix.copy()))
    modules = {"cupy": cupy, "array_api_compat.cupy": cupy, "cupyx.scipy.sparse": sparse}
    modules["cupyx"] = module("cupyx", empty_pinned=np.empty)
    for name, stand_in in modules.items():
        monkeypatch.setitem(sys.modules, name, stand_in)
    monkeypatch.setitem(vars(array_api_compat), "cupy", cupy)
    monkeypatch.setattr(backends, "_cuda_obstacle", backends.device.obstacle)
    monkeypatch.setattr(cublas, "_library", cache(products.Library))
    return CARD
