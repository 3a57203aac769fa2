"""The part of cuBLASLt that the package calls, with its column-major conventions."""

import ctypes
import itertools
from functools import partial

import numpy as np

from .arrays import CARD
from .execution import STREAMS

DTYPES = {0: np.float32, 1: np.float64, 14: np.uint16}  # the last holds bfloat16's bits
TRANSPOSE_A, TRANSPOSE_B = 3, 4


def plain(value):
    return getattr(getattr(value, "_obj", value), "value", value)


def column_major(address, kind, rows, columns, stride):
    assert address % 256 == 0
    assert stride >= rows
    dtype = np.dtype(DTYPES[kind])
    memory = (ctypes.c_char * (columns * stride * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(columns, stride)[:, :rows].T


class Library:
    def __init__(self):
        self.objects, self.numbers = {}, itertools.count(1)

    def __getattr__(self, name):
        verb = next(v for v in ("Create", "Destroy", "SetAttribute") if name.endswith(v))
        return lambda handle, *rest: getattr(self, verb.lower())(handle, *map(plain, rest)) or 0

    def create(self, reference, *arguments):
        assert not CARD.capturing
        reference._obj.value = next(self.numbers)
        self.objects[reference._obj.value] = {"arguments": arguments}

    def destroy(self, handle):
        del self.objects[handle.value]

    def setattribute(self, handle, attribute, value, size):
        self.objects[handle.value][attribute] = value

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        assert not CARD.capturing
        arguments[-1]._obj.value = 1
        return 0

    def cublasLtMatmul(self, *arguments):
        _, product, alpha, a, a_layout, b, b_layout, beta, _, _, d, d_layout, *_, stream = map(
            plain, arguments
        )
        assert (alpha, beta) == (1, 0)
        layouts = [self.objects[layout]["arguments"] for layout in (a_layout, b_layout, d_layout)]
        matrices = [column_major(m, *layout) for m, layout in zip((a, b, d), layouts, strict=True)]
        CARD.library_calls.append((self.objects[product]["arguments"][0], layouts[0][0]))
        STREAMS[stream].submit(partial(multiply, self.objects[product], *matrices))
        return 0


def multiply(product, a, b, result):
    if a.dtype == np.uint16:
        a, b = ((m.astype(np.uint32) << 16).view(np.float32) for m in (a, b))
    with np.errstate(all="ignore"):
        result[...] = (a.T if product[TRANSPOSE_A] else a) @ (b.T if product[TRANSPOSE_B] else b)
