"""Products of bfloat16 operands, with float32 sums.

The instruction takes two neighbours along the product's depth from each 32-bit lane. Such a pair is
moved about as if it were one float32, so a rounded product is an ordinary one of half the depth.
A number that has no neighbour is paired with zero.
"""

import numpy as np

from ann_accel.backends.cpu.values import FLOAT, Type, Value

LANES = 16
PAIR_OF_ONES = float(np.uint32(0x3F803F80).view(np.float32))

_BFLOAT, _HALF_WORD = Type("bfloat"), Type("i16")


def _viewed(vector: Value, element: Type, lanes: int) -> Value:
    return vector.cast("bitcast", element.times(lanes))


def _rounded(vector: Value) -> Value:
    name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
    return _viewed(vector.emit.call(name, [vector], vector.shaped(_BFLOAT)), _HALF_WORD, LANES)


def pair_lanes(vector: Value) -> Value:
    """Return half a vector, with a pair for each two neighbouring lanes."""
    return _viewed(_rounded(vector), FLOAT, LANES // 2)


def pair_vectors(first: Value, second: Value) -> Value:
    """Return a vector that pairs each lane of the first with that of the second."""
    picks = [lane + half for lane in range(LANES) for half in (0, LANES)]
    return _viewed(_rounded(first).shuffle(picks, _rounded(second)), FLOAT, LANES)


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    operands = [_viewed(pairs, _BFLOAT, 2 * LANES) for pairs in (a, b)]
    return total.emit.call("llvm.x86.avx512bf16.dpbf16ps.512", [total, *operands], total.type)
