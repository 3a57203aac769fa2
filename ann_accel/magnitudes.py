"""Finds the largest absolute value in CuPy arrays on their GPU, whatever their strides.

CuPy's own reductions copy a strided array or give it a single block, and compile more slowly.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

THREADS, MAX_BLOCKS = 256, 1024  # This is about what the largest GPUs run at once.
THREAD_NUMBERS = 4  # Each thread reads at least this many values.

# Without its sign, a float's bits sort as its magnitude does, and NaN sorts above infinity.
_SOURCE = """
extern "C" __global__ void largest_magnitude(
    const char* matrix, long long rows, long long columns, long long row_stride,
    long long column_stride, Bits limit, Bits* results, long long first_result) {
  __shared__ Bits largest;
  if (threadIdx.x == 0) largest = 0;
  __syncthreads();
  const long long first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  const long long row_step = step / columns, column_step = step % columns;
  Bits own = 0;
  for (long long row = first / columns, column = first % columns; row < rows;) {
    const Bits bits = *(const Bits*)(matrix + row * row_stride + column * column_stride) << 1 >> 1;
    if (bits > own && bits <= limit) own = bits;
    row += row_step, column += column_step;
    if (column >= columns) ++row, column -= columns;
  }
  atomicMax(&largest, own);
  __syncthreads();
  if (threadIdx.x == 0) results[first_result + blockIdx.x] = largest;
}
"""


@cache
def _kernel(itemsize: int) -> Any:
    import cupy

    bits = "unsigned int" if itemsize == 4 else "unsigned long long"
    return cupy.RawKernel(f"typedef {bits} Bits;{_SOURCE}", "largest_magnitude")


def magnitudes(arrays: Sequence[Any], skip_nan: bool = False) -> Any:
    """Launch the kernel without waiting, and return a GPU array of each block's maximum.

    The arrays are vectors and matrices on the current GPU, none empty, and all of float32 or all
    of float64. A NaN counts as the largest, unless it is skipped.
    """
    import cupy

    dtype = arrays[0].dtype
    bits = np.dtype(f"u{dtype.itemsize}")
    limit = dtype.type(np.inf).view(bits) if skip_nan else ~bits.type(0)
    blocks = [min(array.size // (THREADS * THREAD_NUMBERS) + 1, MAX_BLOCKS) for array in arrays]
    results, kernel, first = cupy.empty(sum(blocks), dtype), _kernel(dtype.itemsize), 0
    for array, count in zip(arrays, blocks, strict=True):
        if array.ndim == 2 and abs(array.strides[0]) < abs(array.strides[1]):
            array = array.T  # Neighbouring threads then read neighbouring numbers.
        shape, strides = (1, *array.shape)[-2:], (0, *array.strides)[-2:]
        kernel((count,), (THREADS,), (array, *shape, *strides, limit, results, first))
        first += count
    return results
