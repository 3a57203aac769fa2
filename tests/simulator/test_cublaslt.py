"""The stand-in for cuBLASLt computes, and refuses, what NVIDIA's documentation says."""

import ctypes
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from numpy.testing import assert_array_equal

COMPUTE_FLOAT, FLOAT, BFLOAT16 = 68, 0, 14
DEFAULT, RELU, BIAS, RELU_BIAS, GELU = 1, 2, 4, 6, 32
EPILOGUE, BIAS_POINTER = 7, 8
INVALID_VALUE, NOT_SUPPORTED = 7, 15

A = np.array([[1, 2], [-3, 4], [5, -6]], np.float32)
B = np.array([[1, 0, 2, -1], [0, 1, 1, 3]], np.float32)
OFFSETS = np.array([-2, 1, 0.5], np.float32)


class RefusalError(Exception):
    """Holds the function's name and its status."""


class ArrayLibrary:
    def __init__(self, gpu):
        self._gpu, self._library = gpu, ctypes.CDLL("libcublasLt.so.13")

    def _call(self, name, *arguments):
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            raise RefusalError(name, status)

    def _create(self, kind, *arguments):
        self._call(f"{kind}Create", byref(handle := c_void_p()), *arguments)
        return handle

    def _upload(self, matrix, kind):
        """Return a column-major copy on the card, and its layout."""
        bits = matrix.T.copy().view(np.uint32)
        array = self._gpu.asarray((bits >> 16).astype(np.uint16) if kind == BFLOAT16 else bits)
        sizes = map(c_int64, (*matrix.shape, len(matrix)))
        return array, self._create("MatrixLayout", kind, *sizes)

    def multiply(self, a, b, operands, result, epilogue=DEFAULT, bias=OFFSETS, scale=FLOAT):
        """Return the product, or None if the heuristic succeeds without an algorithm."""
        blank = np.zeros((len(a), b.shape[1]), np.float32)
        matrices = [*map(self._upload, (a, b, blank), (operands, operands, result))]
        left, right, out = ((c_void_p(array.data.ptr), layout) for array, layout in matrices)
        bias, _ = self._upload(bias[:, None], result)
        handle, product = self._create(""), self._create("MatmulDesc", COMPUTE_FLOAT, scale)
        for name, value in [(EPILOGUE, c_int32(epilogue)), (BIAS_POINTER, c_void_p(bias.data.ptr))]:
            size = c_size_t(ctypes.sizeof(value))
            self._call("MatmulDescSetAttribute", product, name, byref(value), size)
        choice, found = (c_int64 * 12)(), c_int32()
        layouts = (left[1], right[1], out[1], out[1])
        wanted = (self._create("MatmulPreference"), 1, choice, byref(found))
        self._call("MatmulAlgoGetHeuristic", handle, product, *layouts, *wanted)
        if not found.value:
            return None
        operation = (byref(c_float(1)), *left, *right, byref(c_float(0)), *out, *out)
        self._call("Matmul", handle, product, *operation, choice, None, c_size_t(0), None)
        bits = matrices[2][0].get().astype(np.uint32)
        return (bits << 16 if result == BFLOAT16 else bits).view(np.float32).T


@pytest.fixture
def multiply(card, gpu, exact_bounds):
    return ArrayLibrary(gpu).multiply


@pytest.mark.parametrize("types", [(FLOAT, FLOAT), (BFLOAT16, FLOAT), (BFLOAT16, BFLOAT16)])
@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        (DEFAULT, A @ B),
        (RELU, np.maximum(A @ B, 0)),
        (BIAS, A @ B + OFFSETS[:, None]),
        (RELU_BIAS, np.maximum(A @ B + OFFSETS[:, None], 0)),
    ],
)
def test_each_epilogue_in_each_type(card, multiply, types, epilogue, expected):
    assert_array_equal(multiply(A, B, *types, epilogue), expected)
    assert card.library_calls == [(COMPUTE_FLOAT, *types, epilogue, False)]


def test_a_bfloat16_result_is_rounded_to_nearest_even(multiply):
    ulp = 2.0**-7
    terms = np.array([[1, ulp / 2], [1, 3 * ulp / 2], [1, 0.75 * ulp]], np.float32)
    sums = multiply(terms, np.ones((2, 1), np.float32), BFLOAT16, BFLOAT16)
    assert sums.ravel().tolist() == [1, 1 + 2 * ulp, 1 + ulp]


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ((FLOAT, BFLOAT16), ("MatmulAlgoGetHeuristic", NOT_SUPPORTED)),
        ((FLOAT, FLOAT, GELU), ("MatmulAlgoGetHeuristic", NOT_SUPPORTED)),
        (
            (BFLOAT16, BFLOAT16, DEFAULT, OFFSETS, BFLOAT16),
            ("MatmulAlgoGetHeuristic", NOT_SUPPORTED),
        ),
        ((FLOAT, FLOAT, BIAS, OFFSETS[:2]), ("Matmul", INVALID_VALUE)),
    ],
    ids=["narrower result", "other epilogue", "bfloat16 scale", "short bias"],
)
def test_what_is_refused(multiply, arguments, refusal):
    with pytest.raises(RefusalError) as caught:
        multiply(A, B, *arguments)
    assert caught.value.args == refusal


@pytest.mark.parametrize(
    ("switch", "arguments"),
    [("refuses_epilogues", (FLOAT, FLOAT, RELU)), ("refuses_bfloat16_results", (BFLOAT16,) * 2)],
)
def test_the_heuristic_can_be_made_to_find_nothing(card, multiply, switch, arguments):
    setattr(card, switch, True)
    assert_array_equal(multiply(A, B, BFLOAT16, FLOAT), A @ B)
    with pytest.raises(RefusalError, match=f"Heuristic', {NOT_SUPPORTED}"):
        multiply(A, B, *arguments)
    card.refusal_status = 0
    assert multiply(A, B, *arguments) is None
