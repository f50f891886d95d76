"""Streams: queues whose work runs in order, while other streams and the caller go on."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar

from devplace.devices.device import CPU, Device
from devplace.devices.forks import after_fork
from devplace.devices.futures import AwaitableFuture
from devplace.devices.scopes import chosen_device, device_scope
from devplace.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")

_CURRENT: ContextVar["Stream | None"] = ContextVar("devplace.stream", default=None)
_IDLE_SECONDS = 0.1


class Event:
    """A point in a stream, reached when all the work queued before it has ended. `Stream.record_event` makes one."""

    def __init__(self) -> None:
        self._reached = threading.Event()

    def query(self) -> bool:
        """Look without waiting.

        Returns:
            Whether it has been reached.
        """
        return self._reached.is_set()

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until it is reached.

        Args:
            timeout: The most seconds to wait.

        Raises:
            TimeoutError: It was not reached in time.
        """
        if not self._reached.wait(timeout):
            raise TimeoutError(f"the event was not reached in {timeout} s")


class Stream:
    """An ordered queue of work on a device, with a thread of its own while it has work.

    Args:
        device: By default that of the scope, or the CPU.
        name: What its thread is called, on a timeline too.
        cuda_stream: An existing CUDA stream, on which models then launch their kernels: its address, or a stream of
            PyTorch or CuPy.
        max_pending: `submit` blocks while so many pieces of work are waiting.

    Raises:
        UsageError: `cuda_stream` is no CUDA stream, or `max_pending` is below 1.
    """

    def __init__(
        self,
        device: str | Device | None = None,
        *,
        name: str = "stream",
        cuda_stream: object = None,
        max_pending: int = 1024,
    ) -> None:
        self.device = chosen_device(device) or CPU
        self.name = name
        self.cuda_stream = None if cuda_stream is None else _cuda_address(cuda_stream, self.device)
        self._source = cuda_stream  # Its owner may destroy the CUDA stream with the last reference.
        if max_pending < 1:
            raise UsageError(f"a stream cannot hold {max_pending} pieces of work. Set `max_pending=` to 1 or more.")
        self._max_pending = max_pending
        self._closed = False
        self._start_empty()
        after_fork(self, Stream._start_empty)

    def _start_empty(self) -> None:
        self._queue: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self._worker: threading.Thread | None = None
        self._unfinished = 0
        self._failure: BaseException | None = None

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> AwaitableFuture[T]:
        """Queue a call. If it fails, later work still runs, and the future and the next `synchronize` both raise.

        Args:
            work: What to call.
            *args: Its arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A future of its result, which can also be awaited.

        Raises:
            UsageError: The stream is closed.
        """
        future: AwaitableFuture[T] = AwaitableFuture()
        self._enqueue(partial(self._perform, future, partial(work, *args, **kwargs), report=True))
        return future

    def call(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Make a call in its turn, and wait for it. A failure is raised here alone.

        Args:
            work: What to call.
            *args: Its arguments.
            **kwargs: Its keyword arguments.

        Returns:
            Its result.

        Raises:
            UsageError: The stream is closed.
        """
        future: Future[T] = Future()
        self._enqueue(partial(self._perform, future, partial(work, *args, **kwargs), report=False))
        return future.result()

    def record_event(self) -> Event:
        """Mark the present end of the queue.

        Returns:
            An event that is reached when the work queued so far has ended.
        """
        event = Event()
        self._enqueue(event._reached.set)
        return event

    def wait_event(self, event: Event) -> None:
        """Hold back later work on this stream until `event` is reached. The caller does not wait.

        Args:
            event: An event, usually of another stream.
        """
        self._enqueue(event.synchronize)

    def wait_stream(self, other: "Stream") -> None:
        """Hold back later work on this stream until the work now on `other` has ended.

        Args:
            other: The stream to wait for.
        """
        self.wait_event(other.record_event())

    def query(self) -> bool:
        """Look without waiting.

        Returns:
            Whether all the work has ended.
        """
        return not self._unfinished

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work queued so far, then raise the first failure since the last synchronisation.

        Args:
            timeout: The most seconds to wait.

        Raises:
            TimeoutError: The work did not end in time.
        """
        reached = Event()
        self._enqueue(reached._reached.set, always=True)
        reached.synchronize(timeout)
        with self._changed:
            failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        """Take no more work, and synchronise."""
        self._closed = True
        self.synchronize()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The block's own error comes first.
        with contextlib.suppress(*([] if kind is None else [Exception])):
            self.close()

    def __repr__(self) -> str:
        return f"<Stream {self.name!r} on {self.device}>"

    def _enqueue(self, task: Callable[[], object], *, always: bool = False) -> None:
        if threading.current_thread() is self._worker:
            # It is part of the work in hand. In the queue it would wait for itself.
            task()
            return
        with self._changed:
            if not always:
                self._changed.wait_for(lambda: len(self._queue) < self._max_pending)
                if self._closed:
                    raise UsageError(f"{self!r} is closed. Make a new stream.")
                self._unfinished += 1
                task = partial(self._counted, task)
            self._queue.append(task)
            self._changed.notify_all()
            if self._worker is None:
                # Not a daemon, so that work such as writing a file ends before the process does.
                self._worker = threading.Thread(target=Context().run, args=(self._serve,), name=self.name, daemon=False)
                self._worker.start()

    def _serve(self) -> None:
        with stream(self):
            while True:
                with self._changed:
                    if not self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                        self._worker = None
                        return
                    task = self._queue.popleft()
                    self._changed.notify_all()
                task()
                del task

    def _counted(self, task: Callable[[], object]) -> None:
        task()
        with self._changed:
            self._unfinished -= 1

    def _perform(self, future: Future[T], work: Callable[[], T], *, report: bool) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            result = work()
        except BaseException as error:
            with self._changed:
                if report and self._failure is None:
                    self._failure = error
            future.set_exception(error)
        else:
            future.set_result(result)


def current_stream() -> Stream | None:
    """The stream of the innermost scope.

    Returns:
        That stream. Outside every scope there is none, and work runs where it is called.
    """
    return _CURRENT.get()


@contextlib.contextmanager
def stream(chosen: Stream) -> Iterator[Stream]:
    """Make `chosen` the current stream, and its device the current device. Leaving the block does not wait.

    Args:
        chosen: The stream.

    Yields:
        That stream.
    """
    token = _CURRENT.set(chosen)
    try:
        with device_scope(chosen.device):
            yield chosen
    finally:
        _CURRENT.reset(token)


def _cuda_address(given: Any, device: Device) -> int:
    if device.kind != "cuda":
        raise UsageError(f"a stream on {device} cannot wrap a CUDA stream. Give a device such as cuda:0.")
    if hasattr(given, "__cuda_stream__"):
        given = given.__cuda_stream__()[1]
    address = getattr(given, "cuda_stream", getattr(given, "ptr", given))
    if not isinstance(address, int) or address < 0:
        raise UsageError(f"{given!r} is not a CUDA stream. Give its address, or a stream of PyTorch or CuPy.")
    return address
