"""The small set of exchanges that strategies are written over, and its one-process form."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from devplace.errors import TrainingError
from devplace.tensors import Array

PIECE = 1 << 18
"""How many values travel in one message: 1 MB of float32. One huge MPI call is slower than its pieces."""

_GATHER_TAG = 1000


class Communicator:
    """A group of ranks. This class is the group of one, which needs no MPI; `connect()` gives the job's.

    Arrays are C-contiguous and are changed in place. A method is collective unless it says otherwise: every rank
    calls it, in the same order, with arrays of one size and type. A wait that outlasts the stall limit ends the job.
    """

    rank = 0
    size = 1
    local_rank = 0
    """This rank's number among those on its host: the index of its GPU."""
    local_size = 1
    hosts: tuple[int, ...] = (1,)
    """How many ranks each host has."""

    def __init__(self) -> None:
        self.threads = len(usable_cores())
        """This rank's share of its host's cores."""
        self._mail: dict[int, deque[Array]] = {}

    def barrier(self) -> None:
        """Wait until every rank is here."""

    def allreduce(self, array: Array) -> None:
        """Replace `array` by its sum over the ranks. Every rank gets the same bits."""

    def reduce(self, array: Array) -> None:
        """Replace rank 0's `array` by the sum over the ranks."""

    def broadcast(self, array: Array) -> None:
        """Replace `array` by rank 0's."""

    def alltoall(self, outgoing: Array, incoming: Array) -> None:
        """Send row r of `outgoing` to rank r, and receive row r of `incoming` from it."""
        incoming[...] = outgoing

    def allgather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in order of rank. It travels as JSON, so keep it small."""
        return [json.loads(json.dumps(value))]

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Not collective. May wait until rank `to` receives. Tags run from 0 to 999."""
        self._mail.setdefault(tag, deque()).append(array.copy())

    def receive(self, array: Array, source: int, tag: int = 0) -> None:
        """Not collective. Fill `array` with the next message that `source` sends with this tag."""
        array[...] = self._mail[tag].popleft()

    def sender(self, tag: int = 0) -> int | None:
        """Not collective, and does not wait. A rank whose message with this tag can be received, if there is one."""
        return 0 if self._mail.get(tag) else None

    def shift(self, outgoing: Array, incoming: Array, by: int) -> None:
        """Send to the rank `by` places further round the ring, and receive from the one as many places back."""
        incoming[...] = outgoing

    def split(self, group: int) -> "Communicator":
        """The ranks that give the same `group`, in their present order. Its traffic never mixes with this one's."""
        return self

    def host(self) -> "Communicator":
        """The ranks that can share memory with this one. Where the system cannot share any, this rank alone."""
        return self

    def share(self, count: int) -> Array:
        """`count` float32 zeros that all ranks of a `host()` see. A barrier makes earlier writes visible."""
        return aligned_zeros(count)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Not collective. An exception that leaves the block ends the whole job, with one message from one rank.

        The others may be waiting for this rank, so it cannot be left to the caller. In a job of one it just passes.
        """
        yield

    def require_agreement(self, settings: Mapping[str, object]) -> None:
        """Raise TrainingError on every rank, naming the setting, unless all ranks give equal `settings`."""
        everyone = self.allgather({name: str(value) for name, value in settings.items()})
        for name in dict.fromkeys(name for theirs in everyone for name in theirs):
            holders: dict[str, list[int]] = {}
            for rank, theirs in enumerate(everyone):
                holders.setdefault(theirs.get(name, "not set"), []).append(rank)
            if len(holders) > 1:
                values = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
                raise TrainingError(
                    f"the ranks disagree on {name}: {values}. Start every rank with the same files and options."
                )

    def gather(self, array: Array) -> Array | None:
        """On rank 0, every rank's `array`, stacked. None on the others."""
        if self.rank:
            self.send(array, 0, _GATHER_TAG)
            return None
        rows = np.empty((self.size, *array.shape), array.dtype)
        rows[0] = array
        for rank in range(1, self.size):
            self.receive(rows[rank], rank, _GATHER_TAG)
        return rows

    def scatter(self, rows: Array | None, array: Array) -> None:
        """Fill each rank's `array` with its row of `rows`, which rank 0 alone gives."""
        if self.rank or rows is None:
            self.receive(array, 0, _GATHER_TAG)
            return
        array[...] = rows[0]
        for rank in range(1, self.size):
            self.send(np.ascontiguousarray(rows[rank], array.dtype), rank, _GATHER_TAG)


def aligned_zeros(count: int) -> Array:
    """Float32 zeros that begin on a cache line."""
    room = np.zeros(count + 16, np.float32)
    first = -room.ctypes.data % 64 // 4
    return room[first : first + count]


def usable_cores() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 4-7"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed}"
