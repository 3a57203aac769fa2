"""Direct calls into `core` on a backend's arrays, for looking inside a network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ann_accel.backends import Backend
from ann_accel.core import Namespace
from ann_accel.core.layers import Dense, dense_layers
from ann_accel.training.problem import Parameters


@contextmanager
def inspecting(
    backend: Backend, parameters: Parameters, data: Sequence[Any]
) -> Iterator[tuple[Namespace, list[Dense], list[Any], Callable[[Any], Any]]]:
    """Yield (xp, layers, data, download), with the layers and the data on the device."""
    xp, upload, download, *_ = backend.library
    with backend.library.scope(), np.errstate(all="ignore"):
        layers = dense_layers([upload(array) for array in parameters])
        yield (
            xp,
            layers,
            [upload(a.astype(parameters[0].dtype, copy=False)) for a in data],
            download,
        )
