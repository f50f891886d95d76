"""Joining many small calls into few large ones."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Generic, TypeVar, overload

from devplace import tracing
from devplace.arguments import require, wrong_type
from devplace.devices.forks import after_fork
from devplace.devices.futures import AwaitableFuture
from devplace.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BATCH = 64
MAX_DELAY = 0.001
MAX_PENDING = 1024
_IDLE_SECONDS = 0.1
# Callers that send their next call so soon after an answer are taken to have waited for it.
_RETURN_SECONDS = 0.005


def same_shape(item: object) -> Hashable:
    """The default grouping: arrays by dtype and shape, and everything else together."""
    return getattr(item, "dtype", None), getattr(item, "shape", None)


# The item, its future, its size and when it is due. A named tuple would take a tenth of a small call's time.
_Request = tuple[Any, Future[Any], int, float]


@dataclass(slots=True)
class _Group:
    requests: deque[_Request] = field(default_factory=deque)
    size: int = 0

    @property
    def due(self) -> float:
        return self.requests[0][3]

    def take(self, limit: int) -> list[_Request]:
        """The first requests, up to this size in all, and at least one."""
        taken: list[_Request] = []
        total = 0
        for request in self.requests:
            _, _, size, _ = request
            if taken and total + size > limit:
                break
            taken.append(request)
            total += size
        for _ in taken:
            self.requests.popleft()
        self.size -= total
        return taken


@dataclass(slots=True)
class _Regulars:
    """The callers of the last batch. If each waits for its answer they never fill one, and a delay brings no more."""

    missing: int
    until: float = 0
    """Set when they are answered."""

    @property
    def are_back(self) -> bool:
        return self.missing <= 0

    def count(self, now: float) -> bool:
        """Note a call, and tell whether it is the last that is expected."""
        if now < self.until:
            self.missing -= 1
        return self.missing == 0


class Batcher(Generic[Item, Result]):
    """Takes one item and gives a future, while one thread calls a function on lists of the waiting items.

    Args:
        function: Gives one result for each item of a list. If it raises, it is called again on each half of the list,
            so that a bad item fails alone.
        max_batch: Items are joined until their sizes add up to this.
        max_delay: Or until the first has waited so many seconds, or all who were just answered have called again.
        max_pending: A call blocks while so many items are waiting.
        key: Only items with equal keys are joined. By default, arrays of one dtype and shape.
        size: Gives an item's size. By default 1.

    Raises:
        UsageError: A limit is out of range.
    """

    def __init__(
        self,
        function: Callable[[list[Item]], Sequence[Result]],
        *,
        max_batch: int = MAX_BATCH,
        max_delay: float = MAX_DELAY,
        max_pending: int = MAX_PENDING,
        key: Callable[[Item], Hashable] = same_shape,
        size: Callable[[Item], int] | None = None,
    ) -> None:
        if not callable(function):
            raise wrong_type("the function", function, "one that takes a list of items, and the limits by keyword")
        for name, limit in (("max_batch", max_batch), ("max_delay", max_delay), ("max_pending", max_pending)):
            require(name, limit, Real, "a number")
        if max_batch < 1 or max_pending < 1 or not 0 <= max_delay < threading.TIMEOUT_MAX:
            raise UsageError(
                f"cannot batch with max_batch={max_batch}, max_pending={max_pending} and max_delay={max_delay}. "
                "Give sizes of 1 or more, and a finite delay of 0 or more seconds."
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._key, self._size = function, key, size
        self._max_batch, self._max_delay, self._max_pending = max_batch, max_delay, max_pending
        self._closed = False
        self._attribute = ""
        self._start_empty()
        after_fork(self, Batcher._start_empty)

    def _start_empty(self) -> None:
        self._groups: dict[Hashable, _Group] = {}
        self._room = self._max_pending
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._has_room = threading.Condition(self._lock)
        self._worker: threading.Thread | None = None
        self._regulars: _Regulars | None = None

    def __call__(self, item: Item) -> AwaitableFuture[Result]:
        try:
            key, size = self._key(item), 1 if self._size is None else self._size(item)
            hash(key)
        except Exception as error:
            return AwaitableFuture.failed(error)
        return self.add(item, key, size)

    def add(self, item: Item, key: Hashable, size: int) -> AwaitableFuture[Result]:
        """The same as a call, for a caller that knows the item's key and size.

        Args:
            item: What the function will get.
            key: Its key.
            size: Its size.

        Returns:
            A future of its result.

        Raises:
            UsageError: The batcher is closed.
        """
        future: AwaitableFuture[Result] = AwaitableFuture()
        with self._lock:
            # A future's callback runs on the worker, which must not wait for itself.
            while self._room <= 0 and not self._closed and threading.current_thread() is not self._worker:
                self._has_room.wait()
            if self._closed:
                raise UsageError("the batcher is closed, and takes no more calls. Make a new one.")
            is_first = not self._groups
            if (group := self._groups.get(key)) is None:
                group = self._groups[key] = _Group()
            now = time.monotonic()
            group.requests.append((item, future, size, now + self._max_delay))
            group.size += size
            self._room -= 1
            are_back = self._regulars is not None and self._regulars.count(now)
            if self._worker is None:
                worker = threading.Thread(target=self._serve, name="batcher", daemon=False)
                worker.start()
                self._worker = worker
            elif is_first or group.size - size < self._max_batch <= group.size or self._room <= 0 or are_back:
                self._has_work.notify()
        return future

    def close(self) -> None:
        """Take no more calls, and wait for those that were taken."""
        with self._lock:
            self._closed, worker = True, self._worker
            self._has_work.notify()
            self._has_room.notify_all()
        if worker is not None and worker is not threading.current_thread():
            worker.join()

    def __enter__(self) -> "Batcher[Item, Result]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> "Batcher[Item, Result]":
        """As a method, each instance has a batcher of its own."""
        if instance is None:
            return self
        limits: Any = {"max_batch": self._max_batch, "max_delay": self._max_delay, "max_pending": self._max_pending}
        own = Batcher(self._function.__get__(instance, owner), key=self._key, size=self._size, **limits)
        kept: Batcher[Item, Result] = vars(instance).setdefault(self._attribute, own)
        return kept

    def _serve(self) -> None:
        while (batch := self._next_batch()) is not None:
            if calls := [(item, future) for item, future, _, _ in batch if future.set_running_or_notify_cancel()]:
                self._answer(calls)
            del batch, calls

    def _next_batch(self) -> list[_Request] | None:
        with self._lock:
            while True:
                if not self._groups and not self._closed:
                    self._has_work.wait(_IDLE_SECONDS)
                if not self._groups:
                    self._worker = None
                    return None
                # The longest wait goes first, or a busy shape would starve a rare one.
                oldest, group = min(self._groups.items(), key=lambda pair: pair[1].due)
                delay = group.due - time.monotonic()
                are_back = self._regulars is not None and self._regulars.are_back
                if delay <= 0 or self._closed or self._room <= 0 or are_back:
                    return self._take(oldest)
                for key, group in self._groups.items():
                    if group.size >= self._max_batch:
                        return self._take(key)
                self._has_work.wait(delay)

    def _take(self, key: Hashable) -> list[_Request]:
        group = self._groups[key]
        is_full, batch = group.size >= self._max_batch, group.take(self._max_batch)
        self._regulars = None if is_full else _Regulars(len(batch))
        if not group.requests:
            del self._groups[key]
        self._room += len(batch)
        self._has_room.notify(len(batch))
        return batch

    def _answer(self, batch: list[tuple[Item, Future[Result]]]) -> None:
        try:
            with tracing.span("batch", calls=len(batch)):
                results = list(self._function([item for item, _ in batch]))
            if len(results) != len(batch):
                raise UsageError(f"the function gave {len(results)} results for {len(batch)} items. Give one for each.")
        except BaseException as error:
            if len(batch) == 1:
                ((_, future),) = batch
                future.set_exception(error)
                return
        else:
            if self._regulars is not None:
                self._regulars.until = time.monotonic() + _RETURN_SECONDS
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
            return
        # Outside the handler, so that no caller's error is chained to another's.
        self._answer(batch[: len(batch) // 2])
        self._answer(batch[len(batch) // 2 :])


@overload
def batched(function: Callable[[list[Item]], Sequence[Result]], /, **options: Any) -> Batcher[Item, Result]: ...
@overload
def batched(**options: Any) -> Callable[[Callable[[list[Item]], Sequence[Result]]], Batcher[Item, Result]]: ...
def batched(function: Any = None, /, **options: Any) -> Any:
    """Turn a function of a list of items into one that takes an item and gives a future.

    Args:
        function: The function or method. Leave it out to get a decorator with these options.
        **options: Those of `Batcher`.

    Returns:
        A Batcher, or a decorator that makes one.
    """
    return functools.partial(Batcher, **options) if function is None else Batcher(function, **options)
