import pytest

from ann_accel.backends.cpu import memory, runner
from ann_accel.backends.cpu.target import host

NARROWER = {"avx2": ("haswell", "+avx,+avx2,+fma"), "sse2": ("x86-64", "+sse2")}


@pytest.fixture(params=["host", *NARROWER])
def target(request, monkeypatch):
    """Generate code for this processor, and for the narrower ones whose code it can run."""
    chosen = host()
    if request.param != "host":
        cpu, features = NARROWER[request.param]
        if not set(features.split(",")) <= set(chosen.features.split(",")):
            pytest.skip(f"this processor has no {request.param}")
        chosen = chosen._replace(cpu=cpu, features=features)
    monkeypatch.setattr(runner, "host", lambda: chosen)
    return chosen


@pytest.fixture(autouse=True)
def threads_for_short_jobs(monkeypatch):
    monkeypatch.setattr(runner, "PARALLEL_WORK", 0)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Where this test's own disk cache keeps its files. It does not exist yet."""
    monkeypatch.setenv("ANN_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "cpu"


@pytest.fixture
def poisoned(monkeypatch):
    """Fill new buffers with NaN, so that padding or stale memory that reaches a result shows."""
    allocate = memory.allocate

    def allocate_nans(size):
        (allocated := allocate(size)).fill(0xFF)
        return allocated

    monkeypatch.setattr(memory, "allocate", allocate_nans)
