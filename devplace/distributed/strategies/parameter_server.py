"""Reduce to rank 0, update there, broadcast."""

from collections.abc import Sequence

from devplace.distributed.strategy import Outcome, Plan, Strategy, piece_bytes


class ParameterServer(Strategy):
    """Rank 0 computes like the others, and alone keeps the optimizer's state. The result is that of allreduce."""

    def exchange(self, loss: float, stop: bool) -> Outcome:
        up, down = self.gradient_message, self.parameters_message
        up.header[:2] = loss, stop
        self.communicator.reduce(up.whole)
        if self.communicator.rank == 0:
            self.apply(self.gradient)
            down.header[:] = up.header
        self.communicator.broadcast(down.whole)
        return Outcome(float(down.header[0]), bool(down.header[1]))

    def plan(self, size: int, hosts: Sequence[int]) -> Plan:
        tree_depth = (sum(hosts) - 1).bit_length()
        summary = "parameter-server: gradients are reduced to rank 0, which broadcasts the parameters"
        return Plan(summary, piece_bytes(size), 4 * size * tree_depth)
