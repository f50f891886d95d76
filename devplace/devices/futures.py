"""The future that streams and batchers give."""

import _thread
import threading
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class _LazyCondition(_thread.RLock):  # type: ignore[misc]
    """A lock that grows into a condition when somebody waits, which for most futures nobody does."""

    _full: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        self._full = self._full or threading.Condition(self)
        return self._full.wait(timeout)

    def notify_all(self) -> None:
        if (full := self._full) is not None:
            self._full = None  # It refers back to this lock.
            full.notify_all()


class AwaitableFuture(Future[T]):
    """A `concurrent.futures.Future` that asyncio code can also await."""

    def __init__(self) -> None:
        # The base class's fields. Its own Condition would make a dozen objects, a fifth of the cost of a batched call.
        self._condition = _LazyCondition()  # type: ignore[assignment]
        self._state = "PENDING"
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[object] = []

    @classmethod
    def failed(cls, error: BaseException) -> "AwaitableFuture[T]":
        future = cls()
        future.set_exception(error)
        return future

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()
