"""Finds the chunks that a Zarr array's store lacks, which Zarr silently reads as its fill value."""

import math
import warnings
from importlib import import_module
from itertools import islice, product
from typing import Any

LISTED_CHUNKS = 5  # A warning lists at most this many chunks.
CONCURRENT_REQUESTS = 64


def warn_of_absent_chunks(array: Any, name: str) -> None:
    """Warn of the chunks that a Zarr array's store lacks, and name their rows.

    This is not an error, because Zarr also leaves out any chunk that holds only the fill value.
    """
    if not (hasattr(array, "store_path") and array.ndim and array.size):  # Zarr 2 has no such path.
        return
    shape = array.shards or array.chunks  # A store keeps a whole shard under one key.
    grid = [math.ceil(length / step) for length, step in zip(array.shape, shape, strict=True)]
    absent = import_module("zarr.core.sync").sync(_absent_chunks(array, grid))
    if not absent:
        return
    listed = [
        f"{array.metadata.encode_chunk_key(position)} (rows {position[0] * shape[0]} to "
        f"{min((position[0] + 1) * shape[0], array.shape[0]) - 1})"
        for position in absent[:LISTED_CHUNKS]
    ]
    rest = f" and {len(absent) - len(listed)} more" if len(absent) > len(listed) else ""
    warnings.warn(
        f"{len(absent)} of the {math.prod(grid)} Zarr chunks of {name} are absent from "
        f"{array.store_path}, and are read as the fill value {array.fill_value}: "
        f"{', '.join(listed)}{rest}. If the store is incomplete, copy it again. If those chunks "
        'really hold only that value, write the array with config={"write_empty_chunks": True}.',
        stacklevel=2,
    )


async def _absent_chunks(array: Any, grid: list[int]) -> list[tuple[int, ...]]:
    """Return the absent chunks. Each is looked up, since a web server cannot be listed."""
    import asyncio  # Zarr has imported it, and other programs need not.

    absent = []
    positions = product(*map(range, grid))
    while group := list(islice(positions, CONCURRENT_REQUESTS)):
        paths = [array.store_path / array.metadata.encode_chunk_key(at) for at in group]
        found = await asyncio.gather(*(path.exists() for path in paths))
        absent += [at for at, exists in zip(group, found, strict=True) if not exists]
    return absent
