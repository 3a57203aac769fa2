"""Products of bfloat16 operands, with float32 sums.

The instruction takes two neighbours along the product's depth from each 32-bit lane. Such a pair is
moved about as if it were one float32, so a rounded product is an ordinary one of half the depth.
A number that has no neighbour is paired with zero.
"""

import numpy as np
from llvmlite import ir

from ann_accel.backends.cpu.emit import Value

LANES = 16
PAIR_OF_ONES = float(np.uint32(0x3F803F80).view(np.float32))

_FLOAT, _HALF_WORD = ir.FloatType(), ir.IntType(16)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def _viewed(vector: Value, element: ir.Type, lanes: int) -> Value:
    return vector.wrap(vector.emit.builder.bitcast(vector.ir, ir.VectorType(element, lanes)))


def _rounded(vector: Value) -> Value:
    name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
    return _viewed(vector.emit.call(name, [vector], vector.shaped(_BFLOAT)), _HALF_WORD, LANES)


def pair_lanes(vector: Value) -> Value:
    """Return half a vector, with a pair for each two neighbouring lanes."""
    return _viewed(_rounded(vector), _FLOAT, LANES // 2)


def pair_vectors(first: Value, second: Value) -> Value:
    """Return a vector that pairs each lane of the first with that of the second."""
    picks = [lane + half for lane in range(LANES) for half in (0, LANES)]
    return _viewed(_rounded(first).shuffle(picks, _rounded(second)), _FLOAT, LANES)


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    operands = [_viewed(pairs, _BFLOAT, 2 * LANES) for pairs in (a, b)]
    return total.emit.call("llvm.x86.avx512bf16.dpbf16ps.512", [total, *operands], total.type)
