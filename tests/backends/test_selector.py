import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

from ann_accel import BackendUnavailableError, MLPClassifier, Network, backends, check_gradients
from ann_accel.backends import blas, cuda

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(120, 4))
y = X[:, :3].argmax(axis=1)


def fails(error):
    def function(*arguments):
        raise error

    return function


def cupy_with(device_count, **more):
    runtime = SimpleNamespace(getDeviceCount=device_count)
    return SimpleNamespace(cuda=SimpleNamespace(runtime=runtime), **more)


@pytest.mark.parametrize(
    ("cupy", "message"),
    [
        (None, "CuPy cannot be imported.*pip install"),
        (cupy_with(fails(RuntimeError("cudaErrorNoDevice"))), "cudaErrorNoDevice.*driver"),
        (cupy_with(lambda: 0), "no device is visible"),
        (cupy_with(lambda: 1, ones=fails(OSError("libnvrtc.so"))), "libnvrtc.*pip install"),
    ],
)
def test_without_a_gpu_cuda_says_what_is_missing(monkeypatch, cupy, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(backends, "_cuda_obstacle", cuda.obstacle)
    assert backends.available_backends() == ("cpu",)
    assert backends.select("auto").name == "cpu"
    for attempt in (
        lambda: MLPClassifier(backend="cuda").fit(X, y),
        lambda: Network([2, 1], backend="cuda"),
    ):
        with pytest.raises(BackendUnavailableError, match=message):
            attempt()


@pytest.fixture
def transfers(monkeypatch, strict_library):
    """Put a device that NumPy cannot read in CUDA's place, and list what crosses to and from it."""
    log = []

    def logged(name):
        return lambda array: log.append(name) or getattr(strict_library, name)(array)

    library = strict_library._replace(upload=logged("upload"), download=logged("download"))
    monkeypatch.setattr(backends, "_cuda_obstacle", lambda: None)
    monkeypatch.setattr(cuda, "library", lambda: library)
    return log


def test_auto_takes_a_usable_gpu(transfers):
    assert backends.available_backends() == ("cpu", "cuda")
    assert backends.select("auto").name == "cuda"
    assert backends.select("auto", jit=True).name == "cpu"
    with pytest.raises(ValueError, match="eagerly"):
        backends.select("cuda", jit=True)


@pytest.mark.parametrize("settings", [{}, {"solver": "lbfgs"}, {"early_stopping": True}])
def test_a_device_trains_the_same_model(transfers, settings):
    on_host, on_device = (
        MLPClassifier(
            8, max_iter=4, batch_size=16, random_state=0, backend=backend, **settings
        ).fit(X, y, sample_weight=y + 1)
        for backend in ("cpu", "cuda")
    )
    assert transfers
    assert type(on_device.coefs_[0]) is np.ndarray
    assert_allclose(on_device.predict_proba(X), on_host.predict_proba(X), rtol=1e-10)


def test_transfers_do_not_grow_with_the_steps(transfers):
    counts = []
    for batch_size in (120, 3):
        MLPClassifier(8, max_iter=2, batch_size=batch_size, backend="cuda").fit(X, y)
        counts.append(len(transfers) - sum(counts))
    assert counts[0] == counts[1]


def test_the_textbook_view_works_on_a_device(transfers):
    on_host, on_device = (Network([4, 5, 3], backend=b, random_state=0) for b in ("cpu", "cuda"))
    Y = np.eye(3)[y]
    assert_allclose(on_device.deltas(X, Y)[0], on_host.deltas(X, Y)[0])
    assert_allclose(on_device.activations(X)[1], on_host.activations(X)[1])
    assert check_gradients(on_device, X, Y).relative_error < 1e-8


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="'gpu'"):
        backends.select("gpu")


def test_without_llvmlite_auto_runs_eagerly(monkeypatch):
    monkeypatch.setattr(backends, "_has_compiler", lambda: False)
    assert not backends.select("cpu").compiles(would_pay=True)
    with pytest.raises(BackendUnavailableError, match="llvmlite"):
        backends.select("cpu", jit=True)


def test_a_small_fit_imports_neither_cupy_nor_llvmlite():
    script = """
import sys
class Watch:
    def find_spec(self, name, *rest):
        assert name.partition(".")[0] not in ("cupy", "llvmlite"), name
sys.meta_path.insert(0, Watch())
import ann_accel
print(ann_accel.MLPRegressor(max_iter=2).fit([[0], [1]], [0, 1]).n_iter_)
"""
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", script]).strip() == b"2"


def test_overlapping_blas_limits_are_undone_in_any_order():
    def sizes():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    before, first, second = sizes(), blas.limited(1), blas.limited(1)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert set(sizes()) <= {1}
    second.__exit__(None, None, None)
    assert sizes() == before
