"""Memory that the ranks of one host share.

It is an anonymous file that the others open through /proc. MPI's own windows live in /dev/shm, which containers
keep small, and a write past its end is a SIGBUS. This one is bounded only by memory, and cannot outlive its users.
"""

import contextlib
import mmap
import os
import platform
from pathlib import Path

import numpy as np

from devplace.distributed.communicator import Communicator
from devplace.tensors import Array

STORES_ARE_ORDERED = platform.machine() in ("x86_64", "AMD64")
"""Whoever sees a store also sees those before it, so that a `Turnstile` needs no fence."""


class Turnstile:
    """A barrier of counters in shared memory, several times quicker than MPI's. It stands in for its request."""

    SPACING = 32
    """The 4-byte values from one rank's counter to the next, which keeps them out of each other's cache lines."""

    def __init__(self, window: Array, rank: int) -> None:
        self._counters = window.view(np.int64)[:: self.SPACING // 2].data
        self._rank, self._round = rank, 0

    def arrive(self) -> "Turnstile":
        self._counters[self._rank] = self._round = self._round + 1
        return self

    def Test(self) -> bool:
        return min(self._counters) >= self._round


def open_window(host: Communicator, count: int) -> Array | None:
    """`count` float32 zeros that all of `host` see, or None on all of them if the system does not allow it."""
    size = 4 * max(count, 1)
    address = memory = None
    with contextlib.ExitStack() as stack:
        if host.rank == 0 and hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                descriptor = os.memfd_create(f"devplace-{os.urandom(8).hex()}")
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                link = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
                address = str(link), str(link.readlink())
        if address := host.allgather(address)[0]:
            link, target = map(Path, address)
            with contextlib.suppress(OSError):
                # In another container the same process number is another process.
                if link.readlink() == target:
                    with link.open("r+b") as file:
                        memory = mmap.mmap(file.fileno(), size)
        if not all(host.allgather(memory is not None)) or memory is None:
            return None
    return np.frombuffer(memory, np.float32, count)
