"""The future that streams and batchers give."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class AwaitableFuture(Future[T]):
    """A `concurrent.futures.Future` that asyncio code can also await."""

    @classmethod
    def failed(cls, error: BaseException) -> "AwaitableFuture[T]":
        future = cls()
        future.set_exception(error)
        return future

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()
