import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from ann_accel import BackendUnavailableError, MLPClassifier, Network, backends
from ann_accel.backends import blas
from ann_accel.backends.cuda import device

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(120, 4))
y = X[:, :3].argmax(axis=1)


def fails(error):
    def function(*arguments):
        raise error

    return function


def cupy_with(device_count, **more):
    runtime = SimpleNamespace(getDeviceCount=device_count)
    return SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, **more))


@pytest.mark.parametrize(
    ("cupy", "message"),
    [
        (None, "CuPy cannot be imported.*pip install"),
        (cupy_with(fails(RuntimeError("cudaErrorNoDevice"))), "cudaErrorNoDevice.*driver"),
        (cupy_with(lambda: 0), "no device is visible"),
        (cupy_with(lambda: 1, Device=fails(OSError("libnvrtc.so"))), "libnvrtc.*pip install"),
    ],
)
def test_without_a_gpu_cuda_says_what_is_missing(monkeypatch, cupy, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(backends, "_why_no_cuda", device.why_unavailable)
    assert backends.available_backends() == ("cpu",)
    assert backends.select("auto").name == "cpu"
    for attempt in (
        lambda: MLPClassifier(backend="cuda").fit(X, y),
        lambda: Network([2, 1], backend="cuda"),
    ):
        with pytest.raises(BackendUnavailableError, match=message):
            attempt()


def test_auto_takes_a_usable_gpu_and_compiles_for_it(gpu):
    assert backends.available_backends() == ("cpu", "cuda")
    assert backends.select("auto").name == "cuda"
    assert backends.select("auto").may_compile


def test_an_old_or_absent_gpu_is_refused(card, gpu, monkeypatch):
    with pytest.raises(BackendUnavailableError, match="no card 2"):
        backends.select("cuda:2")

    class OldDevice(gpu.cuda.Device):
        compute_capability = "70"

    monkeypatch.setattr(gpu.cuda, "Device", OldDevice)
    monkeypatch.setattr(backends, "_why_no_cuda", device.why_unavailable)
    with pytest.raises(BackendUnavailableError, match=r"capability 7\.0"):
        backends.select("cuda")


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="'gpu'"):
        backends.select("gpu")


def test_without_llvmlite_auto_runs_eagerly(monkeypatch):
    monkeypatch.setattr(backends, "_has_compiler", lambda: False)
    assert not backends.select("cpu").may_compile
    with pytest.raises(BackendUnavailableError, match="llvmlite"):
        backends.select("cpu", jit=True)


def test_a_small_fit_imports_neither_cupy_nor_llvmlite():
    script = """
import sys
class Watch:
    def find_spec(self, name, *rest):
        assert name.partition(".")[0] != "cupy"
sys.meta_path.insert(0, Watch())
import ann_accel
print(ann_accel.MLPRegressor(max_iter=2).fit([[0], [1]], [0, 1]).n_iter_)
assert "llvmlite" not in sys.modules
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
