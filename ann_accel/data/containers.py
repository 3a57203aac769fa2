"""Identifies the type of a tabular input, without importing the library that defines it."""

import sys
from enum import Enum, auto
from functools import lru_cache


class Container(Enum):
    PANDAS = auto()
    POLARS = auto()
    ARROW = auto()  # a table or a record batch, in memory
    DATASET = auto()  # Arrow's, which can be read many times
    STREAM = auto()  # gives its rows in batches, perhaps only once
    ZARR = auto()


FRAMES = (Container.PANDAS, Container.POLARS, Container.ARROW)

_CLASSES = (
    ("pandas", "DataFrame", Container.PANDAS),
    ("polars", "DataFrame", Container.POLARS),
    ("polars", "LazyFrame", Container.STREAM),
    ("pyarrow", "Table", Container.ARROW),
    ("pyarrow", "RecordBatch", Container.ARROW),
    ("pyarrow", "RecordBatchReader", Container.STREAM),
    ("pyarrow.dataset", "Dataset", Container.DATASET),
    ("pyarrow.dataset", "Scanner", Container.STREAM),
    ("zarr", "Array", Container.ZARR),
)


def container_of(values: object) -> Container | None:
    """Return what kind of container this is, or None for an array, a list or anything else."""
    cls: type = type(values)
    return _container(cls)


@lru_cache(maxsize=64)
def _container(cls: type) -> Container | None:
    for module, name, container in _CLASSES:
        if issubclass(cls, getattr(sys.modules.get(module), name, ())):
            return container
    return None
