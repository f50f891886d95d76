"""Gossip on a ring."""

import math
from collections.abc import Sequence

from devplace.distributed.strategies.replicas import ReplicaStrategy
from devplace.distributed.strategy import Message, Outcome, Plan, piece_bytes


class Neighbors(ReplicaStrategy):
    """Each rank takes its own step, then averages its parameters with its two neighbours'.

    Averaging their gradients instead would let the replicas drift apart without bound.
    """

    def allocate(self) -> None:
        super().allocate()
        self._inbox = {by: Message(self.optimizer.size) for by in (1, -1)[: self.communicator.size - 1]}
        self._steps_to_stop = math.inf

    def exchange(self, loss: float, stop: bool) -> Outcome:
        self.apply_own_gradient()
        if stop:
            # The request moves one rank a step, so all stop when it has gone half way round.
            self._steps_to_stop = min(self._steps_to_stop, self.communicator.size // 2)
        mine = self.parameters_message
        mine.header[:3] = loss, self.share, self._steps_to_stop
        for by, theirs in self._inbox.items():
            self.communicator.shift(mine.whole, theirs.whole, by)
        for theirs in self._inbox.values():
            self._steps_to_stop = min(self._steps_to_stop, float(theirs.header[2]))
            mine.whole += theirs.whole
        self.parameters /= 1 + len(self._inbox)
        stop = self._steps_to_stop <= 1
        self._steps_to_stop = math.inf if stop else self._steps_to_stop - 1
        return Outcome(float(mine.header[0]) / (float(mine.header[1]) or 1), stop)

    def plan(self, size: int, hosts: Sequence[int]) -> Plan:
        summary = "neighbors: each rank averages its parameters with its neighbours' on a ring"
        return Plan(summary, piece_bytes(size), 4 * size * min(2, sum(hosts) - 1))
