"""The default strategy: every step follows the mean gradient, as one process would."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from devplace.distributed.communicator import aligned_zeros
from devplace.distributed.reduction import Reduction, plan_buckets
from devplace.distributed.strategy import BLOCK, Outcome, Plan, Strategy, squared_norm
from devplace.errors import UsageError
from devplace.tensors import Array


@dataclass
class Allreduce(Strategy):
    """The ranks of a host keep one model in shared memory, and each sums and updates its own pieces of it."""

    compression: str = "none"
    """"fp16" halves what is sent between hosts."""
    transport: str | None = None
    """Between GPUs: "nccl", "mpi" for a CUDA-aware one, "host", or "auto" for the first of these that works."""

    allows_resident = True

    def __post_init__(self) -> None:
        if self.compression not in ("none", "fp16"):
            raise UsageError(f"allreduce has no compression {self.compression!r}. Choose none or fp16.")
        if self.transport is not None:
            from devplace.distributed.transports import candidates

            candidates(self.transport)

    def allocate(self) -> None:
        size, resident = self.optimizer.size, self.optimizer.resident
        self._sum = Reduction(self.communicator, size, half=self.compression == "fp16", everywhere=resident)
        zeros = aligned_zeros if resident else self._sum.host.share
        self.gradient, self.overlaps = self._sum.addend, self._sum.overlaps
        self.parameters, self.slots = zeros(size), tuple(zeros(size) for _ in self.optimizer.slots)
        self._parts = [
            [self.part(slice(start, min(start + BLOCK, end)), self._sum.total) for start in range(first, end, BLOCK)]
            for first, end in self._sum.owned
        ]

    def ready(self, start: int) -> None:
        self._sum.ready(start)

    def exchange(self, loss: float, stop: bool) -> Outcome:
        optimizer, header = self.optimizer, self._sum.header
        header[0], header[1] = loss, stop
        # Without clipping, a piece is checked and used while it is still in the cache.
        at_once = optimizer.clip_norm is None and not optimizer.resident
        squares = 0.0
        for index in self._sum.pieces():
            for part in self._parts[index]:
                squares += squared_norm(part.gradient)
                if at_once:
                    self.clip_scale(squares)
                    optimizer.update(part, self.steps, self.updates)
        if not at_once:
            self._clip_and_update(squares)
        loss, stops = self._sum.finish()[:2].tolist()
        if optimizer.resident:
            optimizer.update(self.part(slice(0, optimizer.size), self._sum.total), self.steps, self.updates)
        self.updates += 1
        return Outcome(loss, stops > 0)

    def plan(self, size: int, hosts: Sequence[int]) -> Plan:
        width = 2 if self.compression == "fp16" and len(hosts) > 1 else 4
        ranges = plan_buckets(size, min(hosts), across_hosts=len(hosts) > 1)
        buckets = tuple(width * (end - start) for start, end in ranges)
        if len(hosts) == 1:
            how = "summed in shared memory; each rank updates its slice" if hosts[0] > 1 else "nothing to exchange"
            return Plan(f"allreduce: {how}", buckets, 0)
        how = f"summed on each host, then among {len(hosts)} hosts by {min(hosts)} ranks of each, as float{8 * width}"
        return Plan(f"allreduce: {how}", buckets, 2 * sum(buckets) * (len(hosts) - 1) // len(hosts) // min(hosts))

    def _clip_and_update(self, own_squares: float) -> None:
        squares = np.array([own_squares])
        if self.optimizer.clip_norm is not None:
            self._sum.host.allreduce(squares)
        scale = self.clip_scale(float(squares[0]))
        for parts in self._parts:
            for part in parts:
                if scale != 1:
                    np.multiply(part.gradient, scale, out=part.gradient)
                if not self.optimizer.resident:
                    self.optimizer.update(part, self.steps, self.updates)

    def _copy_from_root(self, array: Array) -> None:
        if self.optimizer.resident:
            self.communicator.broadcast(array)
        else:
            self._sum.copy_from_root(array)
