"""Finds the columns in which pandas stored a frame's index when it wrote Arrow or Parquet.

An index is not a feature. It often follows the order of the labels, and would leak them.
"""

import json
import re
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

# The names that pandas and Dask make up. They survive polars, which drops the schema's metadata.
_GENERATED_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__")


def pandas_index_columns(schema: "pa.Schema") -> list[str]:
    """Return the columns of a pyarrow schema that hold a stored pandas index, in its order."""
    recorded = _recorded_index((schema.metadata or {}).get(b"pandas", b"{}"))
    return [name for name in schema.names if name in recorded or is_generated_index_name(name)]


def is_generated_index_name(name: object) -> bool:
    """Return whether a column has the name under which an unnamed index is stored."""
    return isinstance(name, str) and name[:2] == "__" and bool(_GENERATED_NAME.fullmatch(name))


@lru_cache(maxsize=8)  # The metadata describes every column, and is slow to parse.
def _recorded_index(metadata: bytes) -> frozenset[str]:
    levels = json.loads(metadata).get("index_columns", [])
    # A RangeIndex is described by a dictionary, and has no column.
    return frozenset(level for level in levels if isinstance(level, str))
