import shutil
import sys

import array_api_strict
import numpy as np
import pytest
import simulated_gpu

from ann_accel import MLPClassifier, MLPRegressor, available_backends
from ann_accel.backends import eager
from ann_accel.backends.cuda import device

HAS_GPU = "cuda" in available_backends()


def pytest_addoption(parser):
    parser.addoption(
        "--simulate-gpu", action="store_true", help="run every CUDA test on the host (slow)"
    )


@pytest.fixture
def card(monkeypatch):
    """A simulated GPU, and its record of what happens on it."""
    if HAS_GPU or not (sys.platform == "linux" and shutil.which("g++")):
        pytest.skip("the simulated GPU needs Linux, g++, and no real GPU")
    return simulated_gpu.install(monkeypatch)


@pytest.fixture
def gpu(request):
    """CuPy, on a real GPU if there is one, and otherwise simulated."""
    if not HAS_GPU:
        request.getfixturevalue("card")
    return sys.modules["cupy"]


def require_gpu(request):
    if not (HAS_GPU or request.config.getoption("--simulate-gpu")):
        pytest.skip("no usable CUDA GPU")
    request.getfixturevalue("gpu")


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


@pytest.fixture(params=["numpy", "strict", "cupy"])
def library(request):
    """Each array library that the maths must run on."""
    if request.param == "cupy":
        require_gpu(request)
        return device.library()
    return STRICT if request.param == "strict" else eager.NUMPY


EXECUTIONS = {
    "eager": {"jit": False},
    "compiled": {"jit": True},
    "cuda-eager": {"backend": "cuda", "jit": False},
    "cuda-compiled": {"backend": "cuda", "jit": True},
}


@pytest.fixture(params=EXECUTIONS)
def execution(request):
    """Keyword arguments for each way in which a model can run."""
    if "cuda" in request.param:
        require_gpu(request)
    return dict(EXECUTIONS[request.param])


TINY = {"hidden_layer_sizes": (4,), "batch_size": 16, "max_iter": 5, "random_state": 0}


@pytest.fixture
def regressor(execution):
    """Makes tiny seeded regressors."""
    return lambda **options: MLPRegressor(**TINY | execution | options)


@pytest.fixture
def classifier(execution):
    """Makes tiny seeded classifiers."""
    return lambda **options: MLPClassifier(**TINY | execution | options)
