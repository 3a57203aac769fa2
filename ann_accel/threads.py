"""A thread pool of daemon threads, which neither delays exit nor stops early.

The standard library's pool is shut down when the main thread ends. It then waits for its tasks,
even those of a daemon thread, and refuses new ones, even from a thread that is not a daemon.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadPool(Executor):
    """Runs tasks on up to `size` daemon threads. Leaving its `with` block waits for them."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_cancelled = False

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if len(self._threads) < self._size:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        future: Future[T] = Future()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_cancelled |= cancel_futures
        self._tasks.put(None)
        if wait and not sys.is_finalizing():  # By then, daemon threads no longer run.
            for thread in self._threads:
                thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            self._run(*task)
            del task  # An idle thread must not keep the last result alive.
        self._tasks.put(None)  # The next thread ends too.

    def _run(self, future: Future[T], function: Callable[[], T]) -> None:
        if self._is_cancelled:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
