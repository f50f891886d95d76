"""A timeline of where the time goes, in the Trace Event format that Perfetto opens.

Code marks its work with `span`, which costs next to nothing unless `record` is under way.
"""

import contextlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from devplace.errors import UsageError

__all__ = ["Total", "Trace", "active", "instant", "record", "span"]

FORMAT_VERSION = 1
MAX_EVENTS = 1_000_000
"""A process keeps its first so many events, which is about what a viewer can open."""

Event = dict[str, Any]


class Total(NamedTuple):
    """The time in all the spans of one name, less the time in the spans inside them."""

    category: str
    name: str
    calls: int
    seconds: float


class Trace:
    """The events of one process, to which those of other ranks can be added. `events` is plain JSON data.

    Args:
        rank: The rank that its events belong to.
    """

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.started_ns = time.time_ns()
        self.events: list[Event] = [self._label("process_name", 0, f"rank {rank}")]
        self._threads: set[int] = set()
        self._collectors: list[Callable[[], None]] = []

    def add(
        self, name: str, category: str, start_ns: int, end_ns: int | None, args: Event, thread: int | None = None
    ) -> None:
        """Add a span or an instant. Times are `time.time_ns()`, which all ranks share.

        Args:
            name: What the timeline calls it.
            category: The kind of work, by which viewers filter.
            start_ns: When it began.
            end_ns: When it ended, or None for an instant.
            args: Details to show with it.
            thread: The native id of its thread. By default the caller's.
        """
        if len(self.events) >= MAX_EVENTS:
            return
        if thread is None:
            thread = threading.get_native_id()
            if thread not in self._threads:
                self._threads.add(thread)
                self.events.append(self._label("thread_name", thread, threading.current_thread().name))
        start = start_ns // 1000
        kind = {"ph": "i", "s": "t"} if end_ns is None else {"ph": "X", "dur": max(end_ns // 1000 - start, 0)}
        plain = {key: value if isinstance(value, int | str) else str(value) for key, value in args.items()}
        self.events.append(
            {"name": name, "cat": category, "ts": start, "pid": self.rank, "tid": thread, "args": plain, **kind}
        )

    def collect_at_end(self, collector: Callable[[], None]) -> None:
        """Have `collector` add events that it gathered elsewhere, when the recording ends.

        Args:
            collector: Is called once, with no arguments.
        """
        self._collectors.append(collector)

    def merge(self, events: Iterable[Event]) -> None:
        """Add another rank's `events`.

        Args:
            events: The `events` of another trace.
        """
        self.events.extend(events)

    def to_json(self) -> bytes:
        """The trace as a file.

        Returns:
            JSON in the Trace Event format, with times that count from the first event.
        """
        origin = min((event["ts"] for event in self.events if "ts" in event), default=0)
        events = [{**event, "ts": event["ts"] - origin} if "ts" in event else event for event in self.events]
        about = {"format": "devplace trace", "version": FORMAT_VERSION}
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}).encode()

    def totals(self) -> list[Total]:
        """Say where the time went, summed over threads and ranks.

        Returns:
            A total for each name of span, or type of operator, the largest first.
        """
        calls: dict[tuple[str, str], int] = defaultdict(int)
        own_time: dict[tuple[str, str], int] = defaultdict(int)
        open_spans: dict[tuple[int, int], list[tuple[int, tuple[str, str]]]] = defaultdict(list)
        spans = (event for event in self.events if event["ph"] == "X")
        for event in sorted(spans, key=lambda event: (event["ts"], -event["dur"])):
            key = (event["cat"], event["args"].get("type", event["name"]))
            end = event["ts"] + event["dur"]
            enclosing = open_spans[event["pid"], event["tid"]]
            while enclosing and enclosing[-1][0] <= event["ts"]:
                enclosing.pop()
            if enclosing:
                parent_end, parent = enclosing[-1]
                own_time[parent] -= min(end, parent_end) - event["ts"]
            enclosing.append((end, key))
            calls[key] += 1
            own_time[key] += event["dur"]
        totals = (Total(*key, calls[key], max(own_time[key], 0) / 1e6) for key in calls)
        return sorted(totals, key=lambda total: -total.seconds)

    def _label(self, kind: str, thread: int, name: str) -> Event:
        return {"name": kind, "ph": "M", "pid": self.rank, "tid": thread, "args": {"name": name}}


_active: Trace | None = None
_NOTHING = contextlib.nullcontext()


def active() -> Trace | None:
    """Find the trace that is being recorded.

    Returns:
        That trace, or None.
    """
    return _active


@contextlib.contextmanager
def record(rank: int = 0) -> Iterator[Trace]:
    """Record every thread of this process. The trace is complete once the block has ended.

    Args:
        rank: The rank that this process has in its job.

    Yields:
        The trace.

    Raises:
        UsageError: A trace is being recorded already.
    """
    global _active
    if _active is not None:
        raise UsageError("a trace is already being recorded. Use that one, from devplace.tracing.active().")
    trace = _active = Trace(rank)
    try:
        yield trace
    finally:
        _active = None
        while trace._collectors:
            trace._collectors.pop()()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keep the work of a block off the timeline."""
    global _active
    trace, _active = _active, None
    try:
        yield
    finally:
        _active = trace


def span(name: str, /, category: str = "devplace", **args: object) -> contextlib.AbstractContextManager[None]:
    """Mark the work of a `with` block on the timeline.

    Args:
        name: What the timeline calls it.
        category: The kind of work, by which viewers filter.
        **args: Details to show with it.

    Returns:
        A context manager, which does nothing unless a trace is being recorded.
    """
    return _NOTHING if _active is None else _timed(_active, name, category, args)


def instant(name: str, /, category: str = "devplace", **args: object) -> None:
    """Mark a moment on the timeline.

    Args:
        name: What the timeline calls it.
        category: The kind of work, by which viewers filter.
        **args: Details to show with it.
    """
    if (trace := _active) is not None:
        trace.add(name, category, time.time_ns(), None, args)


@contextlib.contextmanager
def _timed(trace: Trace, name: str, category: str, args: Event) -> Iterator[None]:
    start = time.time_ns()
    try:
        yield
    finally:
        trace.add(name, category, start, time.time_ns(), args)
