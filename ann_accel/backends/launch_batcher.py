"""Batches the GPU launches and waits of several threads, each of which trains one model."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

_BARRIER = object()


class _Request(NamedTuple):
    call: Any
    serve: Callable[[list[Any]], list[Any]]
    answer: Future[Any]


class LaunchBatcher:
    """Each thread's request waits until every other thread has made one, or has left.

    Between requests the threads take turns. Their work is many short calls that each release the
    GIL, so side by side they would spend much of their time handing it over.
    """

    def __init__(self, threads: int) -> None:
        self._lock = threading.Lock()
        self._turn = threading.Lock()
        self._threads = threads
        self._waiting: dict[Hashable, list[_Request]] = defaultdict(list)

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """Return the context in which one of the threads does all of its work."""
        try:
            with self._turn:
                yield
        finally:
            self.leave()

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Let the other threads run during a wait, or during long work that needs no GIL."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    def join(self, kind: Hashable, call: Any, serve: Callable[[list[Any]], list[Any]]) -> Any:
        """Submit a call, and wait for its result.

        One thread passes all waiting calls of this `kind` to `serve`, which returns their results.
        """
        request = _Request(call, serve, Future())
        with self._lock:
            self._waiting[kind].append(request)
            self._dispatch()
        with self.standing_aside():
            return request.answer.result()

    def meet(self, call: Any, serve: Callable[[list[Any]], list[Any]]) -> Any:
        """Like `join`, but also a barrier: it is served only once every thread has called it."""
        return self.join(_BARRIER, call, serve)

    def leave(self, threads: int = 1) -> None:
        """Stop waiting for this many threads, which have finished or will never start."""
        with self._lock:
            self._threads -= threads
            self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting and sum(map(len, self._waiting.values())) >= self._threads:
            for kind in [k for k in self._waiting if k is not _BARRIER] or [_BARRIER]:
                requests = self._waiting.pop(kind)
                try:
                    answers = requests[0].serve([request.call for request in requests])
                except Exception as error:
                    for request in requests:
                        request.answer.set_exception(error)
                else:
                    for request, answer in zip(requests, answers, strict=True):
                        request.answer.set_result(answer)
