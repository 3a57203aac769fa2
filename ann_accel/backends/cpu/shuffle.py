"""`RandomState.shuffle`, with the same draws and the same result, two to three times as fast.

NumPy branches on whether it has to draw again, which the processor cannot predict. For a small
network its shuffle is a noticeable part of an epoch.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.cpu.build import build
from ann_accel.backends.cpu.emit import Function, Module
from ann_accel.backends.cpu.target import MachineCode, host
from ann_accel.backends.cpu.values import FLAG, INT, INT32, POINTER, Pointer

FEWEST_ROWS = 20_000  # Shorter orders would not repay the set-up.
MOST_ROWS = 2**32  # NumPy takes 64-bit draws for longer ones.
RUN_ROWS = 128  # the number of swaps whose rows are prefetched together


def _emit_shuffle(module: Module) -> None:
    """Draw the partners of a run of rows and prefetch them, and only then make the swaps."""
    with Function(module, "shuffle", [POINTER, INT, INT, POINTER, POINTER]) as emit:
        rows, partners = Pointer(emit.arguments[0], INT), Pointer(emit.arguments[4], INT)
        count, draw, state = emit.arguments[1:4]
        last = emit.variable(count - 1)
        with emit.repeat(lambda: last.load() > 0):
            first = last.load()
            end = first - first.at_most(RUN_ROWS)
            with emit.repeat(lambda: last.load() > end):
                i = last.load()
                zeros = emit.call("llvm.ctlz.i64", [i, emit.value(1, FLAG)], INT)
                mask = emit.value(-1).shift_unsigned(zeros)
                drawn = emit.call(draw, [state], INT32).convert("zext", INT) & mask
                (partners + (first - i)).store(drawn)  # A draw that is too large is overwritten.
                (rows + drawn.at_most(i)).prefetch(write=True)
                last.store(i - (drawn <= i).convert("zext", INT))
            with emit.loop(0, first - end) as turn:
                own, other = rows + (first - turn), rows + (partners + turn).load()
                at_own, at_other = own.load(), other.load()
                own.store(at_other)
                other.store(at_own)


@cache
def _compiled() -> MachineCode:
    return build(host(), "shuffle", _emit_shuffle)


def shuffle(random: Any, rows: NDArray[np.int64]) -> None:
    if not (FEWEST_ROWS <= len(rows) <= MOST_ROWS and rows.dtype == np.int64 and rows.flags.carray):
        random.shuffle(rows)
        return
    source, code = random._bit_generator, _compiled()
    partners, draws = (ctypes.c_int64 * RUN_ROWS)(), source.ctypes
    with source.lock:
        function = code.function("shuffle", 5)
        function(rows.ctypes.data, len(rows), draws.next_uint32, draws.state, partners)
