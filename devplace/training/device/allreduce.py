"""Allreduce for gradients that stay on the device."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from devplace.distributed import Outcome, Plan, Strategy
from devplace.distributed.compression import allreduce_in_half
from devplace.distributed.strategies.allreduce import Allreduce
from devplace.graph import Builder
from devplace.runtime.ort.cuda_queue import CudaQueue
from devplace.training.device.memory import GRADIENT, PARAMETERS, DeviceMemory
from devplace.training.device.pipeline import DevicePipeline
from devplace.training.device.updates import DeviceUpdate
from devplace.training.scaling import LossScale

if TYPE_CHECKING:
    from devplace.distributed.transports import Transport

THROUGH_THE_HOST = "the host and MPI"

_NORM = "training/norm"
_OVERLAPS_FROM_VALUES = 1 << 20


class DeviceAllreduce(Strategy):
    """Every rank sums, checks, clips and applies the gradient on its device. The host's arrays are only copies."""

    def __init__(self, asked: Allreduce, memory: DeviceMemory, update: DeviceUpdate, scale: LossScale | None) -> None:
        self._asked, self._memory, self.update, self._loss_scale = asked, memory, update, scale
        self.bucket_starts: Sequence[int] = (0,)
        """In the order in which the backward pass finishes them, which is from the back."""
        self._transport: Transport | None = None
        self._measure: DevicePipeline | None = None

    def allocate(self) -> None:
        super().allocate()
        ranks, queue, self._begun = self.communicator, self._memory.queue, 0
        hosts = ranks.hosts
        self._in_half = self._asked.compression == "fp16" and len(hosts) > 1
        if self._has_transport(hosts):
            from devplace.distributed.transports import open_transport

            assert isinstance(queue, CudaQueue)
            self._transport = open_transport(ranks, queue.gpu, queue.stream, self._asked.transport)
        self.overlaps = self.would_overlap(self.optimizer.size, hosts)

    def would_overlap(self, size: int, hosts: Sequence[int]) -> bool:
        return self._has_transport(hosts) and size >= _OVERLAPS_FROM_VALUES

    def ready(self, start: int) -> None:
        starts = self.bucket_starts
        while self._transport and self._begun < len(starts) and (first := starts[self._begun]) >= start:
            end = starts[self._begun - 1] if self._begun else self.optimizer.size
            self._transport.allreduce(self._memory[GRADIENT].address + 4 * first, end - first)
            self._begun += 1

    def exchange(self, loss: float, stop: bool) -> Outcome:
        self._sum()
        norm = self._norm()
        # Rank 0's norm holds for all, so GPUs that round it differently still make one update.
        told = np.array([loss, stop, 0 if self.communicator.rank else norm], np.float64)
        self.communicator.allreduce(told)
        loss, stops, norm = told.tolist()
        scale = self._loss_scale.value if self._loss_scale else 1
        if not self._loss_scale or self._loss_scale.accepts(math.isfinite(norm), self.steps):
            self.update.apply(self._memory, self.clip_scale((norm / scale) ** 2) / scale)
            self.updates += 1
        return Outcome(loss, stops > 0)

    def plan(self, size: int, hosts: Sequence[int]) -> Plan:
        ranks, ends = sum(hosts), (size, *self.bucket_starts)
        width = 2 if self._asked.compression == "fp16" and len(hosts) > 1 else 4
        buckets = tuple(width * (end - start) for start, end in zip(self.bucket_starts, ends, strict=False))
        if ranks == 1:
            return Plan("allreduce: nothing to exchange", buckets, 0)
        return Plan(
            "allreduce: summed in buckets; each rank makes the whole update",
            buckets,
            2 * width * size * (ranks - 1) // ranks,
        )

    def transport(self, hosts: Sequence[int]) -> str:
        """The one in use, or else the one that would be tried first."""
        if not self._has_transport(hosts):
            return THROUGH_THE_HOST
        from devplace.distributed.transports import plan_transport

        return self._transport.summary if self._transport else plan_transport(self._asked.transport)

    def passes_through_host(self, hosts: Sequence[int]) -> bool:
        from devplace.distributed.transports import TRANSPORTS

        return sum(hosts) > 1 and self.transport(hosts).startswith((THROUGH_THE_HOST, TRANSPORTS["host"].summary))

    def upload(self) -> None:
        self._memory.upload(PARAMETERS, self.parameters)
        self.update.upload(self._memory, self)

    def download(self) -> None:
        self._memory.download(PARAMETERS, self.parameters)
        self.update.download(self._memory, self)

    def close(self) -> None:
        transport, self._transport, self._measure = self._transport, None, None
        self.update.close()
        if transport is not None:
            transport.close()

    def _has_transport(self, hosts: Sequence[int]) -> bool:
        is_compressed = self._asked.compression != "none" and len(hosts) > 1
        return sum(hosts) > 1 and self._memory.device.kind == "cuda" and not is_compressed

    def _sum(self) -> None:
        if self._transport is not None:
            self.ready(0)
            self._begun = 0
            self._transport.finish()
        elif self.communicator.size > 1:
            self._memory.download(GRADIENT, self.gradient)
            if self._in_half:
                allreduce_in_half(self.communicator, self.gradient)
            else:
                self.communicator.allreduce(self.gradient)
            self._memory.upload(GRADIENT, self.gradient)

    def _norm(self) -> float:
        if self._measure is None:
            g, size = Builder("norm"), self.optimizer.size
            g.output(_NORM, g.input(GRADIENT, np.float32, [size]).reduce("L2", keepdims=True))
            self._measure = self._memory.load(g.finish(), {GRADIENT: size, _NORM: 1})
        self._measure.run({})
        return float(self._memory.queue.read(self._memory[_NORM])[0])
