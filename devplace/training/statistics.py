"""The running means and variances of batch norm. Each rank keeps its own, and they meet only to be used or saved."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from devplace.distributed import Communicator
from devplace.tensors import Array
from devplace.training.packing import Packing
from devplace.tuning import BatchStatistics


class RunningStatistics:
    """`weight` is this rank's part in the consensus. The weights of all ranks add up to 1."""

    def __init__(self, initial: Mapping[str, Array], communicator: Communicator, weight: float) -> None:
        self.packing = Packing({name: array.shape for name, array in initial.items()})
        self.values = self.packing.pack(initial)
        self._communicator, self._weight = communicator, weight
        self._rounds: list[tuple[Array, Array]] = []

    def bind(self, norms: Sequence[BatchStatistics]) -> dict[str, Array]:
        """The memory into which a graph with these batch norms writes its batch's statistics."""
        uses: Counter[str] = Counter()
        memory = {}
        for norm in norms:
            for running, output in ((norm.running_mean, norm.mean), (norm.running_variance, norm.variance)):
                # A layer that is used several times updates its statistics once for each use, in order.
                if uses[running] == len(self._rounds):
                    self._rounds.append((np.zeros_like(self.values), np.zeros_like(self.values)))
                batch, pull = self._rounds[uses[running]]
                where = self.packing.slices[running]
                memory[output], pull[where] = batch[where], 1 - norm.momentum
                uses[running] += 1
        return memory

    def update(self) -> None:
        """Take in the batch that a bound graph has just seen."""
        for batch, pull in self._rounds:
            self.values += pull * (batch - self.values)

    def consensus(self) -> Array:
        """Collective."""
        mean = self.values.astype(np.float64) * self._weight
        if mean.size:
            self._communicator.allreduce(mean)
        return mean.astype(np.float32)

    def state(self) -> dict[str, Array]:
        """Collective, and complete on rank 0."""
        state = {"statistics": self.consensus()}
        if self.values.size and (rows := self._communicator.gather(self.values)) is not None:
            state["replicas/statistics"] = rows
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        """Collective. Rank 0's `state` is read. With another number of ranks, each starts from the consensus."""
        ranks, rows = self._communicator, None
        if not self.values.size:
            return
        if ranks.rank == 0:
            rows = state.get("replicas/statistics")
            if rows is None or len(rows) != ranks.size:
                rows = np.tile(state["statistics"], (ranks.size, 1))
        ranks.scatter(rows, self.values)
