"""Direct calls into `core` on a backend's arrays, for looking inside a network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ann_accel.backends import Backend
from ann_accel.backends.eager import EagerRunner
from ann_accel.core import Namespace
from ann_accel.core.inputs import Statistics, prepared
from ann_accel.training.examples import Examples
from ann_accel.training.problem import Parameters


@contextmanager
def inspecting(
    backend: Backend, parameters: Parameters, examples: Examples
) -> Iterator[tuple[Namespace, list[Any], list[Any], Callable[[Any], Any]]]:
    """Yield (xp, parameters, data, download), with all the rows on the device as one batch."""
    library = backend.library
    with library.scope(), np.errstate(all="ignore"):
        job = examples.job(lambda *_: ([], None), parameters[:1], 0, examples.n_rows)
        xp, data = EagerRunner(library, job).batch(slice(0, examples.n_rows))
        if examples.statistics:
            data[0] = prepared(xp, data[0], Statistics(*map(library.upload, examples.statistics)))
        yield xp, [library.upload(array) for array in parameters], data, library.download
