"""Training apart, and averaging now and then."""

from collections.abc import Sequence
from dataclasses import dataclass

from devplace.distributed.strategies.replicas import ReplicaStrategy
from devplace.distributed.strategy import Outcome, Plan, piece_bytes
from devplace.errors import UsageError


@dataclass
class LocalSgd(ReplicaStrategy):
    """Each rank trains alone, and keeps its own optimizer state. The models are averaged every `k` steps."""

    k: int = 4

    def __post_init__(self) -> None:
        if self.k < 1:
            raise UsageError(f"local-sgd cannot average every {self.k} steps. Set k to 1 or more.")

    def exchange(self, loss: float, stop: bool) -> Outcome:
        self.apply_own_gradient()
        message = self.parameters_message
        message.header[1] += stop
        if (self.steps + 1) % self.k:
            return Outcome(loss / (self.share or 1), False)
        message.header[0] = loss
        self.communicator.allreduce(message.whole)
        self.parameters /= self.communicator.size
        outcome = Outcome(float(message.header[0]), bool(message.header[1]))
        message.header[:] = 0
        return outcome

    def plan(self, size: int, hosts: Sequence[int]) -> Plan:
        sent = super().plan(size, hosts).bytes_per_step // self.k
        return Plan(f"local-sgd: the models are averaged every {self.k} steps", piece_bytes(size), sent)
