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
_UNWATCHED_SECONDS = 300.0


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

    @property
    def stall_seconds(self) -> float:
        """Internal to devplace: the stall limit, from which other time limits follow."""
        return _UNWATCHED_SECONDS

    @contextlib.contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        """Internal to devplace: puts a block that waits for other ranks by other means under the stall limit."""
        yield

    def allreduce_at(self, address: int, count: int) -> None:
        """Internal to devplace: `allreduce` of float32 values at a GPU's address, which MPI must be able to reach."""

    def barrier(self) -> None:
        """Wait until every rank is here."""

    def allreduce(self, array: Array) -> None:
        """Replace `array` by its sum over the ranks. Every rank gets the same bits.

        Args:
            array: This rank's values.
        """

    def reduce(self, array: Array) -> None:
        """Replace rank 0's `array` by the sum over the ranks.

        Args:
            array: This rank's values.
        """

    def broadcast(self, array: Array) -> None:
        """Replace `array` by rank 0's.

        Args:
            array: The values on rank 0, and the buffer on the others.
        """

    def alltoall(self, outgoing: Array, incoming: Array) -> None:
        """Send row r of `outgoing` to rank r, and receive row r of `incoming` from it.

        Args:
            outgoing: A row for each rank.
            incoming: A buffer of the same shape.
        """
        incoming[...] = outgoing

    def allgather(self, value: Any) -> list[Any]:
        """Tell every rank a value.

        Args:
            value: It travels as JSON, so keep it small.

        Returns:
            Every rank's value, in order of rank.
        """
        return [json.loads(json.dumps(value))]

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Send an array. Not collective, and may wait until it is received.

        Args:
            array: What to send.
            to: The receiving rank.
            tag: From 0 to 999.
        """
        self._mail.setdefault(tag, deque()).append(array.copy())

    def receive(self, array: Array, source: int, tag: int = 0) -> None:
        """Receive the next message that a rank sends with a tag. Not collective.

        Args:
            array: A buffer of the message's size.
            source: The sending rank.
            tag: From 0 to 999.
        """
        array[...] = self._mail[tag].popleft()

    def sender(self, tag: int = 0) -> int | None:
        """Look for a message. Not collective, and does not wait.

        Args:
            tag: From 0 to 999.

        Returns:
            A rank whose message with this tag can be received, or None.
        """
        return 0 if self._mail.get(tag) else None

    def shift(self, outgoing: Array, incoming: Array, by: int) -> None:
        """Send to the rank `by` places further round the ring, and receive from the one as many places back.

        Args:
            outgoing: What to send.
            incoming: A buffer of the same size.
            by: How many places round the ring.
        """
        incoming[...] = outgoing

    def split(self, group: int) -> "Communicator":
        """Divide the ranks into groups, whose traffic never mixes with this one's.

        Args:
            group: This rank's group.

        Returns:
            The ranks that give the same group, in their present order.
        """
        return self

    def host(self) -> "Communicator":
        """Find the ranks that can share memory with this one.

        Returns:
            Their group. Where the system cannot share any, this rank alone.
        """
        return self

    def share(self, count: int) -> Array:
        """Allocate memory that all ranks of a `host()` see. A barrier makes earlier writes visible.

        Args:
            count: How many values.

        Returns:
            Zeros of float32.

        Raises:
            TrainingError: The system refuses so much.
        """
        return aligned_zeros(count)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Not collective. An exception that leaves the block ends the whole job, with one message from one rank.

        The others may be waiting for this rank, so it cannot be left to the caller. In a job of one it just passes.

        Yields:
            Nothing.
        """
        yield

    def require_agreement(self, settings: Mapping[str, object]) -> None:
        """Check that all ranks have equal settings.

        Args:
            settings: Values by name, which are compared as text.

        Raises:
            TrainingError: They differ. Every rank raises it, and it names the setting.
        """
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
        """Collect an array from every rank on rank 0.

        Args:
            array: This rank's values.

        Returns:
            On rank 0, the arrays stacked in order of rank. None on the others.
        """
        if self.rank:
            self.send(array, 0, _GATHER_TAG)
            return None
        rows = np.empty((self.size, *array.shape), array.dtype)
        rows[0] = array
        for rank in range(1, self.size):
            self.receive(rows[rank], rank, _GATHER_TAG)
        return rows

    def scatter(self, rows: Array | None, array: Array) -> None:
        """Deal out the rows of an array of rank 0.

        Args:
            rows: On rank 0, a row for each rank.
            array: The buffer for this rank's row.
        """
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
