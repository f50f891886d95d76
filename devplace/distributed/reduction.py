"""Summing a flat array over all ranks, in two levels.

The array is cut into buckets, and each bucket into one piece for each of a host's ranks. A rank sums its piece over
its host through shared memory, then over the hosts with the ranks that own the same piece there. The order of
addition is fixed by the ranks' layout alone.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from devplace.devices import CPU, Stream
from devplace.distributed.communicator import PIECE, Communicator
from devplace.distributed.compression import allreduce_in_half
from devplace.distributed.strategy import BLOCK, HEADER
from devplace.tensors import Array


class _Chunk(NamedTuple):
    total: Array
    addends: tuple[Array, ...]
    """This rank's first. It may be `total` itself."""
    has_header: bool


def plan_buckets(size: int, lanes: int, *, across_hosts: bool) -> list[tuple[int, int]]:
    """The start and end of each bucket, from the back: a backward pass finishes the last gradients first."""
    piece = PIECE if across_hosts else BLOCK
    starts = range(0, max(size, 1), lanes * piece)
    return [(start, min(start + lanes * piece, size)) for start in reversed(starts)]


class Reduction:
    """Each rank fills `addend` and `header`, runs through `pieces()`, and calls `finish()`.

    The sum is then in `total`: in the ranges that the rank has `owned`, or whole if it is wanted `everywhere`.
    """

    def __init__(self, world: Communicator, size: int, *, half: bool = False, everywhere: bool = False) -> None:
        self.host = host = world.host()
        self._half = half
        # Hosts must cut alike, so a larger host's extra ranks own nothing.
        lanes = min(world.allgather(host.size))
        self._across = world.split(host.rank) if host.size < world.size else None
        rows = [host.share(HEADER + size) for _ in range(host.size)]
        rows = rows[host.rank :] + rows[: host.rank]
        total = host.share(HEADER + size) if everywhere and host.size > 1 else rows[0]
        self.header, self.addend, self.total = rows[0][:HEADER], rows[0][HEADER:], total[HEADER:]
        self._summed_header, self._published_header = total[:HEADER], host.share(HEADER)

        self._buckets = plan_buckets(size, lanes, across_hosts=self._across is not None)
        self.owned = [_lane(start, end, host.rank, lanes) for start, end in self._buckets]
        self._pieces = []
        for (bucket_start, _), (start, end) in zip(self._buckets, self.owned, strict=True):
            has_header = bucket_start == 0 and host.rank == 0
            where = slice(0 if has_header else HEADER + start, HEADER + end)
            self._pieces.append(_Chunk(total[where], tuple(row[where] for row in rows), has_header))

        self.overlaps = self._across is not None and len(self._buckets) > 1
        if self.overlaps:
            # MPI moves data only while it is called, so a stream sends while this one computes or updates.
            self._sender = Stream(CPU, name="exchange")
            self._senders_of_host = host.split(0)
        self._under_way: list[Future[None]] = []

    def ready(self, start: int) -> None:
        """Begin on the buckets within `addend[start:]`, except the one that carries the header."""
        if self.overlaps:
            self._release(max(start, 1))

    def pieces(self) -> Iterator[int]:
        """The index of each `owned` range, once its sum is there and every rank of the host has come here."""
        if self.overlaps:
            self._release(0)
        self.host.barrier()
        for index, piece in enumerate(self._pieces):
            if self.overlaps:
                self._under_way[index].result()
            else:
                self._sum(piece)
            yield index
        self._under_way.clear()

    def finish(self) -> Array:
        """Wait until the host's ranks are done with their pieces. Returns the sum of the headers."""
        if self.host.rank == 0:
            self._published_header[:] = self._summed_header
        self.host.barrier()
        return self._published_header

    def copy_from_root(self, shared: Array) -> None:
        """Give an array that each host shares the values that it has on rank 0's host."""
        if self._across and self.host.rank == 0:
            self._across.broadcast(shared)
        self.host.barrier()

    def _release(self, start: int) -> None:
        while (index := len(self._under_way)) < len(self._buckets) and self._buckets[index][0] >= start:
            self._under_way.append(self._sender.submit(self._meet_and_sum, self._pieces[index]))

    def _meet_and_sum(self, piece: _Chunk) -> None:
        self._senders_of_host.barrier()
        self._sum(piece)

    def _sum(self, piece: _Chunk) -> None:
        total, addends, has_header = piece
        running = addends[0]
        for addend in addends[1:]:
            running = np.add(running, addend, total)
        if self._across and len(total):
            if self._half:
                allreduce_in_half(self._across, total, exact=HEADER * has_header)
            else:
                self._across.allreduce(total)


def _lane(start: int, end: int, lane: int, lanes: int) -> tuple[int, int]:
    """A lane's part of a range, cut on cache lines. Empty for a lane past the last."""
    length = -((start - end) // (lanes * HEADER)) * HEADER
    return min(start + lane * length, end), min(start + (lane + 1) * length, end)
