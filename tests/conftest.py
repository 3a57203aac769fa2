import gc
import os
import tempfile

import array_api_strict
import numpy as np
import pytest

from ann_accel import MLPClassifier, MLPRegressor, available_backends
from ann_accel.backends import eager, select
from ann_accel.backends.cuda import device

try:
    import host_gpu
except ImportError:  # Only the environment of `tests/run --simulate-gpu` has the simulator.
    host_gpu = None
else:
    select("cuda")  # A broken simulator must stop the run, and not skip its tests.

pytest_plugins = ["model_fixtures"]

HAS_GPU = "cuda" in available_backends()


def pytest_configure(config):
    """Keep compiled code out of the user's cache. Workers and subprocesses inherit the folder."""
    if not (hasattr(config, "workerinput") and "ANN_ACCEL_CACHE_DIR" in os.environ):
        folder = tempfile.TemporaryDirectory(prefix="ann_accel-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["ANN_ACCEL_CACHE_DIR"] = folder.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use the `gpu` fixture, directly or through another fixture."""
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("no usable CUDA GPU: `tests/run --simulate-gpu` runs this on a simulated one")


@pytest.fixture(autouse=host_gpu is not None)
def no_faults():
    """Fails a test in which a kernel had a fault, even if nothing reported the error."""
    yield
    host_gpu.card.restore_settings()
    if faults := host_gpu.card.take_faults():
        pytest.fail("\n".join(["The simulated GPU had a fault:", *faults[:10]]), pytrace=False)


@pytest.fixture
def gpu():
    """CuPy, on a real card or on the simulator."""
    import cupy

    return cupy


@pytest.fixture
def card(gpu):
    """The simulator's record and settings, starting afresh: a `host_gpu.Card`."""
    if host_gpu is None:
        pytest.skip("this observes the simulated GPU: use `tests/run --simulate-gpu`")
    for name in ("cuda", "cuda:0", "cuda:1"):
        select(name)  # A card's first use runs a probe, which must stay out of the record.
    gc.collect()
    host_gpu.card.empty_pools()
    host_gpu.card.clear()
    return host_gpu.card


@pytest.fixture
def exact_bounds(gpu):
    """Turns CuPy's pool off, so that the simulator or compute-sanitizer sees any overrun."""
    allocator = gpu.cuda.get_allocator()
    gpu.cuda.set_allocator(None)
    yield
    gpu.cuda.set_allocator(allocator)


def on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


# Arrays on this device refuse to turn into NumPy arrays, as CuPy's do.
_DEVICE = array_api_strict.Device("device1")
STRICT = eager.ArrayLibrary(
    array_api_strict,
    upload=lambda array: array_api_strict.asarray(array, device=_DEVICE, copy=True),
    download=lambda array: np.asarray(array.to_device(array_api_strict.Device("CPU_DEVICE"))),
    take=lambda array, rows: (
        array[rows, :] if isinstance(rows, slice) else array_api_strict.take(array, rows, axis=0)
    ),
)


@pytest.fixture(params=["numpy", "strict", on_gpu("cupy")])
def library(request):
    """Each array library that the maths must run on."""
    if request.param == "cupy":
        return device.library()
    return STRICT if request.param == "strict" else eager.NUMPY


EXECUTIONS = {
    "eager": {"jit": False},
    "compiled": {"jit": True},
    "cuda-eager": {"backend": "cuda", "jit": False},
    "cuda-compiled": {"backend": "cuda", "jit": True},
}


@pytest.fixture(params=[on_gpu(name) if "cuda" in name else name for name in EXECUTIONS])
def execution(request):
    """Keyword arguments for each way in which a model can run."""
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
