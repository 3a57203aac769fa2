"""Lets threads that train on one card have their steps launched together, and wait together."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

_MEETING = object()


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
        """Surround all that one of the threads does."""
        try:
            with self._turn:
                yield
        finally:
            self.leave()

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Let the others go on during a wait, or during long work that needs no GIL."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    def join(self, kind: Hashable, call: Any, serve: Callable[[list[Any]], list[Any]]) -> Any:
        """Return this call's answer, once some thread's `serve` has had all calls of this kind."""
        request = _Request(call, serve, Future())
        with self._lock:
            self._waiting[kind].append(request)
            self._dispatch()
        with self.standing_aside():
            return request.answer.result()

    def meet(self, call: Any, serve: Callable[[list[Any]], list[Any]]) -> Any:
        """As `join`, but only once no thread wants anything else. That puts them back in step."""
        return self.join(_MEETING, call, serve)

    def leave(self, threads: int = 1) -> None:
        with self._lock:
            self._threads -= threads
            self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting and sum(map(len, self._waiting.values())) >= self._threads:
            for kind in [k for k in self._waiting if k is not _MEETING] or [_MEETING]:
                requests = self._waiting.pop(kind)
                try:
                    answers = requests[0].serve([request.call for request in requests])
                except Exception as error:
                    for request in requests:
                        request.answer.set_exception(error)
                else:
                    for request, answer in zip(requests, answers, strict=True):
                        request.answer.set_result(answer)
