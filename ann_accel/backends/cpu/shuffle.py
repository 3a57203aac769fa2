"""`RandomState.shuffle`, with the same draws and the same result, two to three times as fast.

NumPy branches on whether it has to draw again, which the processor cannot predict. For a small
network its shuffle is a noticeable part of an epoch.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.cpu.emit import Function, Module, routine_address
from ann_accel.backends.cpu.target import host
from ann_accel.backends.cpu.values import FLAG, INT, INT32, POINTER, Pointer

FEWEST_ROWS = 20_000  # Shorter orders would not repay the set-up.
MOST_ROWS = 2**32  # NumPy takes 64-bit draws for longer ones.


def _shuffle(module: Module, name: str) -> None:
    with Function(module, name, [POINTER, INT, INT, POINTER]) as emit:
        rows = Pointer(emit.arguments[0], INT)
        count, draw, state = emit.arguments[1:]
        last = emit.variable(count - 1)
        with emit.repeat(lambda: last.load() > 0):
            i = last.load()
            zeros = emit.call("llvm.ctlz.i64", [i, emit.value(1, FLAG)], INT)
            mask = emit.value(-1).shift_unsigned(zeros)
            drawn = emit.call(draw, [state], INT32).convert("zext", INT) & mask
            j = drawn.at_most(i)  # A draw that is too large swaps nothing, and is made again.
            at_i, at_j = (rows + i).load(), (rows + j).load()
            (rows + i).store(at_j)
            (rows + j).store(at_i)
            last.store(i - (drawn <= i).convert("zext", INT))


@cache
def _compiled() -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(routine_address(host(), _shuffle))


def shuffle(random: Any, rows: NDArray[np.int64]) -> None:
    if not (FEWEST_ROWS <= len(rows) <= MOST_ROWS and rows.dtype == np.int64 and rows.flags.carray):
        random.shuffle(rows)
        return
    source, function = random._bit_generator, _compiled()
    with source.lock:
        function(rows.ctypes.data, len(rows), source.ctypes.next_uint32, source.ctypes.state)
