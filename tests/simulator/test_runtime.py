"""Streams, graphs and the compiler behave as a card's may, and `card` reports what happened."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ann_accel import MLPRegressor


def pinned(gpu, values):
    array = np.frombuffer(gpu.cuda.alloc_pinned_memory(8 * len(values)), np.float64, len(values))
    array[:] = values
    return array


def test_cupy_computes_what_numpy_does(card, gpu):
    host = np.random.default_rng(0).normal(size=(30, 20))
    x = gpu.asarray(host)
    assert_allclose((gpu.tanh(x) @ x.T).sum(axis=0).get(), (np.tanh(host) @ host.T).sum(axis=0))
    assert card.counts()["routines"] >= 1


def test_work_on_another_stream_is_not_done_until_something_waits(card, gpu):
    x = gpu.asarray([1.0])
    with gpu.cuda.Stream(non_blocking=True) as side:
        x.fill(7)
        filled = side.record()
    assert (x.item(), filled.done) == (1, False)
    gpu.cuda.get_current_stream().wait_event(filled)
    assert (x.item(), filled.done) == (7, True)


def test_pinned_memory_is_read_and_written_only_when_the_copy_runs(card, gpu):
    source, result, x = pinned(gpu, [1]), pinned(gpu, [0]), gpu.empty(1)
    stream = gpu.cuda.Stream(non_blocking=True)
    x.set(source, stream)
    x.get(stream, out=result, blocking=False)
    source[0], event = 2, stream.record()
    assert result[0] == 0
    assert any(event.done for _ in range(1000))
    assert (result[0], card.counts()["waits"]) == (2, 0)


def test_transfers_waits_and_allocations_are_recorded(card, gpu, exact_bounds):
    in_use = card.bytes_in_use
    with gpu.cuda.Device(1):
        x, y = gpu.empty(5), gpu.empty(5)
        x.set(np.ones(5))
        x[:2].set(np.zeros(2))
        y.data.copy_from_device_async(x.data, x.nbytes)
        assert_array_equal(y[:3].get(), [0, 0, 1])
    assert (card.uploads, card.downloads, card.cards_used) == ([40, 16], [24], {1})
    happened = {name: count for name, count in card.counts().items() if count}
    assert happened == {"uploads": 2, "downloads": 1, "copies": 1, "waits": 1, "allocations": 2}
    assert card.bytes_in_use == in_use + 80


def test_a_gpu_is_full_at_its_capacity(card, gpu):
    card.capacity, in_use = card.bytes_allocated + (1 << 20), card.bytes_in_use
    assert gpu.empty(1 << 20, np.uint8).size
    assert card.bytes_in_use == in_use < card.bytes_allocated
    with pytest.raises(gpu.cuda.memory.OutOfMemoryError):
        gpu.empty(2 << 20, np.uint8)


def captured(gpu, work):
    with gpu.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


def test_a_graph_runs_its_work_at_each_launch(card, gpu):
    x = gpu.zeros(1)
    graph = captured(gpu, lambda: gpu.add(x, 1, out=x))
    graph.launch()
    graph.launch()
    assert (x.item(), card.counts()["kernels"], card.counts()["graphs"]) == (2, 1, 2)


def test_a_capture_can_be_made_to_fail(card, gpu):
    x, card.captures_fail = gpu.zeros(1), True
    with pytest.raises(gpu.cuda.runtime.CUDARuntimeError, match="CaptureInvalidated"):
        captured(gpu, lambda: x.fill(1))
    assert (x + 2).item() == 2


def test_a_graph_that_outlives_its_memory_is_a_fault(card, gpu, exact_bounds):
    arrays = [gpu.empty(1)]
    graph = captured(gpu, lambda: arrays[0].data.memset_async(0, 8))
    arrays.clear()
    with card.expecting_fault("freed"):
        graph.launch()


def test_skipped_work_is_counted_and_downloads_zeros(card, gpu):
    x, result = gpu.ones(2), pinned(gpu, [5, 5])
    card.clear()
    with card.skipping_work():
        x += 1
        x.get(out=result, blocking=False)
        assert (x.get().tolist(), result.tolist()) == ([0, 0], [0, 0])
    assert (card.counts()["kernels"], card.downloads) == (1, [16, 16])
    assert x.get().tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_fit_runs_on_while_work_is_skipped(card):
    X = np.random.default_rng(0).normal(size=(30, 2))
    model = MLPRegressor(hidden_layer_sizes=4, max_iter=3, backend="cuda", jit=True).fit(X, X[:, 0])
    with card.skipping_work():
        assert model.fit(X, X[:, 0]).loss_curve_ == [0, 0, 0]


def with_shared(n_floats):
    return f"""extern "C" __global__ void large(float* x) {{
      __shared__ float tile[{n_floats}];
      tile[threadIdx.x] = 1;
      __syncthreads();
      x[threadIdx.x] = tile[threadIdx.x ^ 1];
    }}"""


def test_nvrtc_is_timed_on_request(card, gpu):
    with card.using_nvrtc():
        gpu.RawKernel(with_shared(12 * 1024), "large").compile()
    ((kernels, seconds),) = card.compiled
    assert (kernels, seconds != 0) == (["large"], True)


@pytest.mark.parametrize(
    ("source", "message"),
    [(with_shared(12 * 1024 + 1), "too much shared data"), (with_shared("n"), "undefined")],
    ids=["too much shared memory", "not C"],
)
def test_what_cannot_compile_raises_nvrtcs_error(card, gpu, source, message):
    with pytest.raises(gpu.cuda.compiler.CompileException, match=message):
        gpu.RawKernel(source, "large").compile()


def test_a_fault_that_is_expected_must_happen(card):
    with pytest.raises(AssertionError, match="No kernel had a fault"), card.expecting_fault():
        pass


UNNOTICED_FAULT = """
import numpy as np
def test_faulty(gpu):
    kernel = gpu.RawKernel('extern "C" __global__ void store(int* x) { *x = 1; }', "store")
    kernel((1,), (1,), (np.int64(0),))
def test_the_next(gpu):
    gpu.cuda.Device().synchronize()
"""


def test_a_fault_that_nothing_waits_for_fails_its_own_test(card, tmp_path):
    tests = Path(__file__).parents[1]
    shutil.copy(tests / "conftest.py", tmp_path)
    (tmp_path / "test_inner.py").write_text(UNNOTICED_FAULT)
    shutil.copy(tests / "support/model_fixtures.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", tmp_path]
    output = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True).stdout
    assert "ERROR at teardown of test_faulty" in output
    assert " 1 error" in output
