"""Who waits for whom. In each step, the rank that waits least came last, and the others' longer waits were for it.

That needs no common clock, and no message before the end.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

import numpy as np

from devplace import tracing
from devplace.distributed.communicator import Communicator

_MOST_PERIODS = 4096
_SHORTEST_SPAN_NS = 100_000

# The nanoseconds waited in a period, and the length and the start of its longest wait.
_Period = tuple[int, int, int]
_NO_WAIT = (0, 0, 0)


class _WaitClock:
    """The time in which any thread of this process waited for another rank."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting = self._since = 0
        self._period: _Period = _NO_WAIT

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._lock:
            self._since = self._since if self._waiting else time.time_ns()
            self._waiting += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiting -= 1
                if not self._waiting:
                    length = max(time.time_ns() - self._since, 0)
                    self._period = _joined(self._period, (length, length, self._since))

    def take(self) -> _Period:
        with self._lock:
            period, self._period = self._period, _NO_WAIT
        return period


CLOCK = _WaitClock()


class WaitLedger:
    """Every rank calls `note_step` after each step. In a long run, neighbouring steps are joined to bound its size."""

    def __init__(self) -> None:
        self._periods: list[_Period] = []
        self._steps, self._steps_in_a_period = 0, 1
        CLOCK.take()

    def note_step(self) -> None:
        self._steps += 1
        if self._steps % self._steps_in_a_period == 0:
            self._periods.append(CLOCK.take())
            if len(self._periods) == _MOST_PERIODS:
                self._periods = list(map(_joined, self._periods[::2], self._periods[1::2]))
                self._steps_in_a_period *= 2

    def settle(self, communicator: Communicator) -> tuple[tuple[float, ...], ...]:
        """Collective. The seconds that each rank waited for each. This rank's waits also go on the timeline."""
        waited = np.zeros((communicator.size, len(self._periods)), np.int64)
        waited[communicator.rank] = [total for total, _, _ in self._periods]
        if waited.size:
            communicator.allreduce(waited)
        last, longer = waited.argmin(0), waited - waited.min(0)
        if trace := tracing.active():
            for (_, longest, start), rank, own in zip(self._periods, last, longer[communicator.rank], strict=True):
                if (length := min(longest, int(own))) >= _SHORTEST_SPAN_NS:
                    trace.add(f"wait for rank {rank}", "wait", start, start + length, {})
        return tuple(tuple((np.bincount(last, row, communicator.size) / 1e9).tolist()) for row in longer)


def _joined(first: _Period, second: _Period) -> _Period:
    return first[0] + second[0], *max(first[1:], second[1:])
