"""Large products through cuBLASLt, which CuPy does not wrap and will not let into a graph."""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper

# For each precision: cublasComputeType_t, then cudaDataType_t of the operands and of the result.
_TYPES = {"float64": (70, 1, 1), "float32": (68, 0, 0), "tf32": (77, 0, 0), "bfloat16": (68, 14, 0)}
_TRANSPOSE_A, _TRANSPOSE_B, _MAX_WORKSPACE = 3, 4, 1
_HEURISTIC_WORDS = 12  # cublasLtMatmulHeuristicResult_t, which starts with the algorithm
_ALLOCATION_FAILED, _NOT_SUPPORTED = 3, 15
_UNSUPPORTED = "This GPU has no product in that precision. Use float32."


class Matrix(NamedTuple):
    """A row-major matrix in device memory."""

    address: int
    height: int
    width: int
    stride: int
    transposed: bool = False


@cache
def _library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        if status == _NOT_SUPPORTED:
            raise ValueError(_UNSUPPORTED)
        cause = "CUBLAS_STATUS_ALLOC_FAILED" if status == _ALLOCATION_FAILED else f"status {status}"
        raise RuntimeError(f"cublasLt{name} failed with {cause}.")


@cache
def _handle(card: int) -> c_void_p:
    """Keep one for good: destroying it waits for the card, which breaks other threads' captures."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


class Multiplier:
    """Prepares products ahead of a capture, and queues them on a stream during it."""

    def __init__(
        self, precision: str, card: int, workspace: int, stream: int, cleanup: ExitStack
    ) -> None:
        self._compute, self._operand, self._result = _TYPES[precision]
        scale = ctypes.c_double if precision == "float64" else ctypes.c_float
        self._one, self._zero = scale(1), scale(0)
        self._cleanup = cleanup
        self._where = (c_void_p(workspace), c_size_t(WORKSPACE_BYTES), c_void_p(stream))
        self._handle = _handle(card)
        self._preference = self._create("MatmulPreference")
        self._set("MatmulPreference", self._preference, _MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        _call(f"{kind}Create", byref(handle), *arguments)
        self._cleanup.callback(_call, f"{kind}Destroy", handle)
        return handle

    def _set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        _call(f"{kind}SetAttribute", handle, attribute, byref(value), size)

    def _described(self, matrix: Matrix, kind: int) -> tuple[c_void_p, c_void_p]:
        """Return a matrix's address and layout."""
        sizes = (c_uint64(matrix.width), c_uint64(matrix.height), c_int64(matrix.stride))
        return c_void_p(matrix.address), self._create("MatrixLayout", kind, *sizes)

    def prepare(self, a: Matrix, b: Matrix, c: Matrix) -> tuple[Any, ...]:
        """Choose an algorithm for c = a @ b, and return what `multiply` takes.

        The library is column-major, so it sees every matrix transposed, and computes b.T @ a.T.
        """
        product = self._create("MatmulDesc", self._compute, self._result)
        self._set("MatmulDesc", product, _TRANSPOSE_A, c_int32(b.transposed))
        self._set("MatmulDesc", product, _TRANSPOSE_B, c_int32(a.transposed))
        left = self._described(b, self._operand)
        right = self._described(a, self._operand)
        result = self._described(c, self._result)
        choice, found = (c_uint64 * _HEURISTIC_WORDS)(), c_int32()
        layouts = (left[1], right[1], result[1], result[1])
        wanted = (self._preference, 1, choice, byref(found))
        _call("MatmulAlgoGetHeuristic", self._handle, product, *layouts, *wanted)
        if not found.value:
            raise ValueError(_UNSUPPORTED)
        return product, byref(self._one), *left, *right, byref(self._zero), *result, *result, choice

    def multiply(self, prepared: tuple[Any, ...]) -> None:
        _call("Matmul", self._handle, *prepared, *self._where)
