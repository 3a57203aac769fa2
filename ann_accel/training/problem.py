"""What is to be minimised, and the weights to start from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends import Backend
from ann_accel.core.activations import Activation
from ann_accel.core.layers import dense_initial
from ann_accel.core.multilayer import Model

Parameters: TypeAlias = list[NDArray[Any]]

# The weights and Adam's two moments, in the backend and again in the model, and the first weights.
COPIES_IN_TRAINING = 7
SURELY_FITS_BYTES = 256 << 20


class Problem(NamedTuple):
    model: Model
    X: Any
    y: NDArray[Any]
    weight: NDArray[Any] | None
    alpha: float
    backend: Backend

    @property
    def data(self) -> list[Any]:
        return [self.X, self.y] if self.weight is None else [self.X, self.y, self.weight]

    def compiled(self) -> "Problem":
        return self._replace(backend=self.backend._replace(jit=True))


def initial_parameters(
    sizes: Sequence[int],
    activation: Activation,
    random: np.random.RandomState,
    dtype: np.dtype[Any],
    argument: str,
) -> Parameters:
    """Draw a network's weights. `argument` is what the user called the sizes."""
    count = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))
    needed = count * dtype.itemsize * COPIES_IN_TRAINING
    if needed > SURELY_FITS_BYTES:
        import psutil  # Small networks never pay for this import.

        if needed > (memory := psutil.virtual_memory().total):
            raise ValueError(
                f"{argument} gives layers of {list(sizes)} units. Training their {count:,} weights "
                f"needs {needed >> 30:,} GiB, and this machine has {memory >> 30:,} GiB of memory."
            )
    return [
        array.astype(dtype, copy=False)
        for fan_in, fan_out in pairwise(sizes)
        for array in dense_initial(random.uniform, fan_in, fan_out, activation.gain)
    ]


def zeros_like(parameters: Parameters) -> Parameters:
    """Return read-only zeros that take no memory."""
    return [np.broadcast_to(array.dtype.type(0), array.shape) for array in parameters]


def all_finite(parameters: Parameters) -> bool:
    return all(np.isfinite(array).all() for array in parameters)
