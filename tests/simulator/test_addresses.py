"""Each access outside a buffer, or out of line, is a fault, and its correct twin is not."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

SOURCE = """
template <class T, int N> struct __align__(sizeof(T) * N) Vector { T at[N]; };

extern "C" __global__ void store(float* x, int i) { x[i] = 1; }
extern "C" __global__ void load(const float* __restrict__ x, float* __restrict__ out, int i) {
  *out = x[i];
}
extern "C" __global__ void store_through_table(float* const* table, int i) { table[0][i] = 1; }

extern "C" __global__ void store_in_shared(float* out, int i) {
  __shared__ __align__(16) float before[16], tile[16], after[16];
  before[0] = after[0] = 0;
  tile[i] = 1;
  *out = before[0] + tile[i] + after[0];
}

extern "C" __global__ void read_unwritten(float* out) {
  __shared__ float tile[2];
  out[blockIdx.x] = tile[1];
  tile[1] = 0;
}

template <int N> __device__ float sum_of(const float* x) {
  Vector<float, N> vector = *(const Vector<float, N>*)x;
  float total = 0;
  #pragma unroll
  for (int i = 0; i < N; i++) total += vector.at[i];
  return total;
}
template <int N> __device__ float fill_and_sum(float* x, int stored_at, int loaded_at) {
  Vector<float, N> ones;
  for (int i = 0; i < N; i++) ones.at[i] = 1;
  *(Vector<float, N>*)(x + stored_at) = ones;
  __syncthreads();
  return sum_of<N>(x + loaded_at);
}
extern "C" __global__
void vectors(float* x, float* out, int length, int is_shared, int stored_at, int loaded_at) {
  __shared__ __align__(16) float tile[16];
  if (is_shared) x = tile;
  *out = (length == 2 ? fill_and_sum<2> : fill_and_sum<4>)(x, stored_at, loaded_at);
}

extern "C" __global__ void copy(const float4* from, float4* to) {
  to[threadIdx.x] = from[threadIdx.x];
}
"""


@pytest.mark.parametrize(("length", "i"), [(3, 3), (3, -1), (1024, 1024), (1024, 5000)])
def test_an_overrun_is_a_fault_with_exact_bounds(card, gpu, exact_bounds, launch, length, i):
    _before, x, after = (gpu.zeros(length, np.float32) for _ in range(3))
    table = gpu.array([x.data.ptr])
    launch(SOURCE, "store_through_table", table, length - 1, threads=1)
    assert x.get()[-1] == 1
    place = f"at byte {4 * i} of an allocation of {4 * length} bytes"
    with card.expecting_fault(f"illegal 4-byte store {place}"):
        launch(SOURCE, "store_through_table", table, i, threads=1)
    with card.expecting_fault(f"illegal 4-byte load {place}"):
        launch(SOURCE, "load", x, after, i, threads=1)


@pytest.mark.parametrize("i", [-1, 16])
def test_an_overrun_of_a_shared_array_is_a_fault(card, gpu, launch, i):
    out = gpu.empty(1, np.float32)
    launch(SOURCE, "store_in_shared", out, 15, threads=1)
    assert out.item() == 1
    with card.expecting_fault(f"illegal .* byte {4 * i} of a shared array of 64 bytes"):
        launch(SOURCE, "store_in_shared", out, i, threads=1)


def test_a_kernel_may_touch_only_its_own_gpus_live_memory(card, gpu, exact_bounds, launch):
    on_host, freed = np.zeros(1), gpu.empty(1).data.ptr
    with gpu.cuda.Device(1):
        elsewhere = gpu.empty(1)
    places = {
        on_host.ctypes.data: "host memory",
        freed: "unallocated",
        elsewhere.data.ptr: "card 1",
    }
    for address, place in places.items():
        with card.expecting_fault(f"illegal .* {place}"):
            launch(SOURCE, "store", np.int64(address), 0, threads=1)


def test_a_misaligned_number_is_a_fault(card, gpu, launch):
    x = gpu.empty(2)
    with card.expecting_fault("misaligned"):
        launch(SOURCE, "store", np.int64(x.data.ptr + 2), 0, threads=1)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("length", [2, 4])
def test_a_vector_must_be_aligned_to_its_size(card, gpu, launch, length, is_shared):
    x, out = gpu.empty(16, np.float32), gpu.empty(1, np.float32)
    launch(SOURCE, "vectors", x, out, length, is_shared, length, length, threads=1)
    assert out.item() == length
    for places in [(length // 2, 0), (0, length // 2)]:
        with card.expecting_fault(f"misaligned .* multiple of {4 * length}"):
            launch(SOURCE, "vectors", x, out, length, is_shared, *places, threads=1)


def test_unwritten_memory_reads_as_nan(gpu, exact_bounds, launch):
    out = gpu.zeros(2, np.float32)
    launch(SOURCE, "read_unwritten", out, blocks=2, threads=1)
    assert_array_equal(out.get(), np.nan)
    assert_array_equal(gpu.empty(3).get(), np.nan)


def test_the_bytes_of_global_memory_are_counted(card, gpu, launch):
    x, out = gpu.ones((2, 256), np.float32)
    card.clear()
    launch(SOURCE, "copy", x, out)
    launch(SOURCE, "store_in_shared", out, 0, threads=1)
    card.drain()
    assert (card.counts()["loaded_bytes"], card.counts()["stored_bytes"]) == (1024, 1028)


def test_the_next_wait_reports_a_fault(card, gpu, launch):
    launch(SOURCE, "store", np.int64(0), 0, threads=1)
    with pytest.raises(gpu.cuda.runtime.CUDARuntimeError, match=r"IllegalAddress.*host memory"):
        gpu.cuda.Device().synchronize()
    assert len(card.take_faults()) == 1
