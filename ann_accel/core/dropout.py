"""Dropout masks, from a hash of layer, row and unit, so that every backend drops the same units."""

from typing import NamedTuple

from ann_accel.core import Array, Namespace

LAYER_STRIDE = 0x9E3779B9  # 2**32 over the golden ratio, which keeps layers' counters far apart


def hash_uint32(x: Array) -> Array:
    """Hash uint32 counters, with the multipliers of Wellons's lowbias32. The top bits are best."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    return (x ^ (x >> 15)) * 0x846CA68B


class DropoutMasks(NamedTuple):
    """Makes the masks of one training step."""

    rate: float
    first_row: float  # a whole number below 2**32, from which the batch's rows are counted

    def mask(self, xp: Namespace, like: Array, layer: int, units: int) -> Array:
        """Return 0 for each dropped unit and 1 / (1 - rate) for the others, for `like`'s rows."""
        bits = {"dtype": xp.uint32, "device": like.device}
        rows = xp.reshape(xp.arange(like.shape[0], **bits), (-1, 1))
        rows = rows + xp.full((1,), self.first_row, **bits)
        counters = rows * (units | 1) + layer * LAYER_STRIDE % 2**32 + xp.arange(units, **bits)
        kept = hash_uint32(counters) >= xp.full((1,), self.rate * 2.0**32, **bits)
        return xp.astype(kept, like.dtype) * (1.0 / (1.0 - self.rate))
