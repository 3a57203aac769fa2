import array_api_strict
import numpy as np
import pytest

from ann_accel import available_backends
from ann_accel.backends import cuda, eager

needs_gpu = pytest.mark.skipif("cuda" not in available_backends(), reason="no usable CUDA GPU")

# Arrays on this device refuse to turn into NumPy arrays, as CuPy's do.
_DEVICE = array_api_strict.Device("device1")
STRICT = eager.Library(
    array_api_strict,
    upload=lambda array: array_api_strict.asarray(array, device=_DEVICE, copy=True),
    download=lambda array: np.asarray(array.to_device(array_api_strict.Device("CPU_DEVICE"))),
    take=lambda array, rows: (
        array[rows, :] if isinstance(rows, slice) else array_api_strict.take(array, rows, axis=0)
    ),
)


@pytest.fixture(params=["numpy", "strict", pytest.param("cupy", marks=needs_gpu)])
def library(request):
    """Each array library that the maths must run on."""
    return (
        cuda.library()
        if request.param == "cupy"
        else {"strict": STRICT}.get(request.param, eager.NUMPY)
    )


@pytest.fixture
def strict_library():
    return STRICT


@pytest.fixture(
    params=[
        pytest.param({"jit": False}, id="eager"),
        pytest.param({"jit": True}, id="compiled"),
        pytest.param({"backend": "cuda"}, id="cuda", marks=needs_gpu),
    ]
)
def execution(request):
    """Keyword arguments for each way in which a model can run."""
    return request.param
