"""Decides which data is read in chunks, and joins the predictions for such data."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import scipy.sparse

from ann_accel.backends import Backend
from ann_accel.data import memory
from ann_accel.data.array_builder import ArrayBuilder
from ann_accel.data.batch_streams import BatchStream
from ann_accel.data.containers import Container, container_of
from ann_accel.data.sources import ArraySource, Chunk, Source, check_mapping, is_on_disk
from ann_accel.datasets.columns import Data
from ann_accel.forking import IMPORT_LOCK


def open_source(
    data: Data,
    backend: Backend,
    names: Sequence[str] | None,
    max_memory: float | None,
    reads_once: bool,
) -> tuple[Source | None, int]:
    """Return the data as a `Source` with its memory budget, or None if X can be used as it is.

    `names` are the columns to read, if a fitted model has any.
    """
    X, y, weight = data
    if type(X) is np.ndarray and not backend.is_gpu:
        return None, 0
    if isinstance(X, BatchStream):
        with IMPORT_LOCK:
            from ann_accel.data.arrow_sources import StreamSource

        budget = memory.budget(max_memory)
        return StreamSource(X, y, weight, names, None if reads_once else budget), budget
    if container_of(X) is Container.DATASET:
        with IMPORT_LOCK:
            from ann_accel.data.arrow_datasets import DatasetSource

        return DatasetSource(X, y, weight, names), memory.budget(max_memory)
    room = math.inf  # on the device
    if isinstance(X, np.ndarray):
        check_mapping(X, "X")
        limit = max_memory
        if X.nbytes > memory.SMALL_BYTES:
            room = backend.room_for_data()
        elif not limit:
            limit = math.inf
        if X.nbytes <= room and not (is_on_disk(X) and X.nbytes > (limit or memory.data_limit())):
            return None, 0
    elif not is_on_disk(X):
        return None, 0
    source = ArraySource(X, y, weight) if X.ndim > 1 else None
    return source, int(min(memory.budget(max_memory), room))


def map_chunks(source: Source, budget: int, predict: Callable[[Chunk], Any]) -> Any:
    """Return the predictions for all of a source's chunks, joined."""
    builder = ArrayBuilder(source.n_rows, on_disk=False)
    parts = []  # the predictions that cannot be written into an array of known size
    with closing(source.prefetched(budget)) as chunks:
        for chunk in chunks:
            with chunk.locating_errors():
                predicted = predict(chunk)
            if source.is_counted and not scipy.sparse.issparse(predicted):
                builder.add(predicted)
            else:
                parts.append(predicted)
    if parts and scipy.sparse.issparse(parts[0]):
        return scipy.sparse.vstack(parts, "csr")
    return np.concatenate(parts) if parts else builder.result()
