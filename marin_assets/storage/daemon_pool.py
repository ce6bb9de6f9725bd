"""Threads for work that may be abandoned, such as reading data that a stopped run will never use."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Value = TypeVar("Value")


class DaemonPool:
    """Starts calls in order, several at once. Unlike a `ThreadPoolExecutor`, it never holds up Python's exit."""

    def __init__(self, threads: int) -> None:
        self._most, self._started, self._is_closed = threads, 0, False
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()

    def submit(self, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        self._calls.put((future := Future[Value](), lambda: function(*arguments)))
        if self._started < self._most:
            self._started += 1
            threading.Thread(target=self._work, name="daemon-pool", daemon=True).start()
        return future

    def close(self) -> None:
        """Returns at once. Calls that have begun go on, and the others are cancelled."""
        self._is_closed = True
        for _ in range(self._started):
            self._calls.put(None)

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            if self._is_closed:
                future.cancel()
                continue
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del future, call  # An idle thread would keep its last result alive.
