"""Large products through cuBLASLt, which CuPy does not wrap and will not let into a graph."""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper

# For each precision: its cublasComputeType_t, and the cudaDataType_t of its full-width numbers.
_TYPES = {"float64": (70, 1), "float32": (68, 0), "tf32": (77, 0), "bfloat16": (68, 0)}
_BFLOAT16 = 14
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8  # attributes of a product
_ADD_BIAS, _RELU = 4, 2  # the bits of cublasLtEpilogue_t
_MAX_WORKSPACE, _REDUCTION_SCHEMES = 1, 3  # attributes of a preference
_REDUCE_IN_COMPUTE_TYPE = 2
_HEURISTIC_WORDS = 12  # cublasLtMatmulHeuristicResult_t, which starts with the algorithm
_ALLOCATION_FAILED, _NOT_SUPPORTED = 3, 15


class NoAlgorithmError(ValueError):
    """The library cannot compute a product as it was asked to."""

    def __init__(self, *_: object) -> None:
        super().__init__("cuBLASLt has no product in that precision for this GPU. Use float32.")


class Matrix(NamedTuple):
    """A row-major matrix in device memory."""

    address: int
    height: int
    width: int
    stride: int
    is_bfloat16: bool
    transposed: bool = False


class Product(NamedTuple):
    """result = a @ b + bias, and then its maximum with zero if `relu`."""

    a: Matrix
    b: Matrix
    result: Matrix
    bias: int | None  # the address of a row in the result's format
    relu: bool


@cache
def _library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        if status == _NOT_SUPPORTED:
            raise NoAlgorithmError
        cause = "CUBLAS_STATUS_ALLOC_FAILED" if status == _ALLOCATION_FAILED else f"status {status}"
        raise RuntimeError(f"cublasLt{name} failed with {cause}.")


@cache
def _handle(gpu_number: int) -> c_void_p:
    """Return a handle that is never destroyed, as that would break other threads' captures."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


class Multiplier:
    """Prepares products ahead of a capture, and queues them on a stream during it.

    What it prepares lasts until `cleanup` closes. A graph needs none of that once it is captured.
    """

    def __init__(self, precision: str, gpu_number: int, workspace: int, cleanup: ExitStack) -> None:
        self._compute, self._real = _TYPES[precision]
        scale = ctypes.c_double if precision == "float64" else ctypes.c_float
        self._one, self._zero = scale(1), scale(0)
        self._cleanup = cleanup
        self._workspace = (c_void_p(workspace), c_size_t(WORKSPACE_BYTES))
        self._handle = _handle(gpu_number)

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        _call(f"{kind}Create", byref(handle), *arguments)
        self._cleanup.callback(_call, f"{kind}Destroy", handle)
        return handle

    def _set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        _call(f"{kind}SetAttribute", handle, attribute, byref(value), size)

    def _described(self, matrix: Matrix) -> tuple[c_void_p, c_void_p]:
        """Return a matrix's address and layout."""
        kind = _BFLOAT16 if matrix.is_bfloat16 else self._real
        sizes = (c_uint64(matrix.width), c_uint64(matrix.height), c_int64(matrix.stride))
        return c_void_p(matrix.address), self._create("MatrixLayout", kind, *sizes)

    def prepare(self, product: Product) -> tuple[Any, ...]:
        """Choose an algorithm for a product, and return what `multiply` takes.

        The library is column-major, so it sees every matrix transposed, and computes b.T @ a.T.
        """
        a, b, c, bias, relu = product
        operation = self._create("MatmulDesc", self._compute, self._real)
        self._set("MatmulDesc", operation, _TRANSPOSE_A, c_int32(b.transposed))
        self._set("MatmulDesc", operation, _TRANSPOSE_B, c_int32(a.transposed))
        if bias is not None:
            epilogue = _ADD_BIAS | _RELU * relu
            self._set("MatmulDesc", operation, _EPILOGUE, c_int32(epilogue))
            self._set("MatmulDesc", operation, _BIAS_POINTER, c_void_p(bias))
        left, right, result = map(self._described, (b, a, c))
        preference = self._create("MatmulPreference")
        self._set("MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        if c.is_bfloat16:  # Otherwise the parts of a sum that is split may be added in bfloat16.
            scheme = c_int32(_REDUCE_IN_COMPUTE_TYPE)
            self._set("MatmulPreference", preference, _REDUCTION_SCHEMES, scheme)
        choice, found = (c_uint64 * _HEURISTIC_WORDS)(), c_int32()
        layouts = (left[1], right[1], result[1], result[1])
        wanted = (preference, 1, choice, byref(found))
        _call("MatmulAlgoGetHeuristic", self._handle, operation, *layouts, *wanted)
        if not found.value:
            raise NoAlgorithmError
        operands = (byref(self._one), *left, *right, byref(self._zero), *result, *result)
        return operation, *operands, choice

    def multiply(self, prepared: tuple[Any, ...], stream: int) -> None:
        _call("Matmul", self._handle, *prepared, *self._workspace, c_void_p(stream))
