"""Lets threads that run the same program on one card have their steps launched together."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple


class _Request(NamedTuple):
    call: Any
    launch: Callable[[list[Any]], None]
    done: Future[None]


class Convoy:
    """Each thread's request waits until every other thread has made one, or has left."""

    def __init__(self, threads: int) -> None:
        self._lock = threading.Lock()
        self._threads = threads
        self._waiting: dict[Hashable, list[_Request]] = defaultdict(list)
        self._uploads: dict[int, tuple[Any, Any]] = {}

    def shared(self, array: Any, upload: Callable[[Any], Any]) -> Any:
        """Upload an array once for all threads."""
        with self._lock:
            if id(array) not in self._uploads:
                self._uploads[id(array)] = array, upload(array)
            return self._uploads[id(array)][1]

    def join(self, kind: Hashable, call: Any, launch: Callable[[list[Any]], None]) -> None:
        """Return once some thread's `launch` has been given the calls of this kind."""
        request = _Request(call, launch, Future())
        with self._lock:
            self._waiting[kind].append(request)
            self._dispatch()
        request.done.result()

    def leave(self, threads: int = 1) -> None:
        with self._lock:
            self._threads -= threads
            self._dispatch()
            if self._threads <= 0:
                self._uploads.clear()

    def _dispatch(self) -> None:
        if sum(map(len, self._waiting.values())) < self._threads:
            return
        while self._waiting:
            _, requests = self._waiting.popitem()
            try:
                requests[0].launch([request.call for request in requests])
            except Exception as error:
                for request in requests:
                    request.done.set_exception(error)
            else:
                for request in requests:
                    request.done.set_result(None)
