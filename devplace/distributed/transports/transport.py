"""What a device-resident step asks of a transport."""

import contextlib
from abc import ABC, abstractmethod
from typing import ClassVar

from devplace.devices.cuda import CudaGpu
from devplace.distributed.communicator import Communicator


class Transport(ABC):
    """Sums float32 values in GPU memory over the ranks, on a stream of its own, beside the work that makes the next.

    In each step, every rank calls `allreduce` for the same buckets in the same order, and then `finish`. The stall
    limit runs from the first of these calls to the end of the last.
    """

    name: ClassVar[str]
    summary: ClassVar[str]
    """How it moves the values, for a plan: it follows the word "through"."""
    remedy: ClassVar[str]
    """What to try if it is there but does not work."""

    def __init__(self, communicator: Communicator, gpu: CudaGpu, stream: int) -> None:
        self.communicator, self.gpu = communicator, gpu
        self._computing = stream
        self._stream, self._event = gpu.new_stream(), gpu.new_event()
        self._watched: contextlib.ExitStack | None = None

    @classmethod
    def obstacle(cls) -> str:
        """Why this process cannot use it, as far as that shows without other ranks. Empty if it can."""
        return ""

    @classmethod
    def invitation(cls) -> str:
        """Made by rank 0, and given to every rank's `connect`."""
        return ""

    def connect(self, invitation: str) -> None:  # noqa: B027
        """Collective, and may block for ever."""

    def allreduce(self, address: int, count: int) -> None:
        """Begin to replace `count` values by their sums, once the work that is now on the step's stream has ended."""
        if self._watched is None:
            self._watched = contextlib.ExitStack()
            self._watched.enter_context(self.communicator.waiting(f"an allreduce through {self.summary}"))
        if count:
            self.begin(address, count)

    def finish(self) -> None:
        """Wait until every sum that was begun is in the GPU's memory."""
        watched, self._watched = self._watched, None
        if watched is not None:
            with watched:
                self.wait()

    @abstractmethod
    def begin(self, address: int, count: int) -> None:
        """`allreduce`, with no stall limit."""

    @abstractmethod
    def wait(self) -> None:
        """`finish`, with no stall limit."""

    def close(self) -> None:
        """Free what it holds, and give up what is under way. It needs no other rank."""
        if self._watched is not None:
            self._watched.close()
        self.gpu.call("cudaEventDestroy", self._event)
        self.gpu.call("cudaStreamDestroy", self._stream)
