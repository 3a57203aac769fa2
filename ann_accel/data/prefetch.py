"""Overlaps the reading of data with its use."""

from collections.abc import Generator, Iterable
from typing import TypeVar

from ann_accel.threads import ThreadPool

T = TypeVar("T")


def prefetch(items: Iterable[T]) -> Generator[T, None, None]:
    """Yield the items, producing each on a background thread while the previous one is in use."""
    iterator = iter(items)
    with ThreadPool(1, "ann_accel-reader") as reader:
        coming = reader.submit(next, iterator, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, iterator, None)
            yield item
