"""The base of strategies in which each rank trains a model of its own."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np

from devplace.distributed.strategy import Strategy, squared_norm
from devplace.tensors import Array


class ReplicaStrategy(Strategy):
    """The model that is evaluated and saved is the replicas' mean. A checkpoint also holds every replica."""

    in_step = False
    _set_aside: Array | None = None

    def apply_own_gradient(self) -> None:
        """Update this replica from its own samples, weighted so that the replicas' mean step is the batch's."""
        self.gradient *= self.communicator.size
        self.apply(self.gradient)

    def state(self) -> dict[str, Array]:
        """Take all that is needed to go on.

        Returns:
            What `Strategy.state` gives, as means over the replicas, and every replica under "replicas/NAME".
        """
        state = super().state()
        for name, array in self._own_arrays().items():
            if (rows := self.communicator.gather(array)) is not None:
                state[name], state[f"replicas/{name}"] = rows.mean(axis=0), rows
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        """Go on from a saved state. With another number of ranks, every replica starts from the mean.

        Args:
            state: As for `Strategy.restore`.

        Raises:
            TrainingError: It is that of a model of another size.
        """
        super().restore(state)
        ranks = self.communicator
        for name, array in self._arrays().items():
            rows = state.get(f"replicas/{name}") if ranks.rank == 0 else None
            if ranks.allgather(rows is not None and rows.shape == (ranks.size, len(array)))[0]:
                ranks.scatter(rows, array)

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        """Inside the block, `parameters` is the replicas' mean, on every rank.

        Yields:
            Nothing.
        """
        earlier, own = self._set_aside, self._own_arrays()["parameters"].copy()
        self.parameters[:] = self._mean(own)
        self._set_aside = own
        try:
            yield
        finally:
            self._set_aside = earlier
            if earlier is None:
                self.parameters[:] = own

    def spread(self) -> float:
        """Measure how far the replicas have drifted apart.

        Returns:
            Their root-mean-square distance from their mean, over its norm.
        """
        own = self._own_arrays()["parameters"]
        mean = self._mean(own)
        squares = np.array([squared_norm(own - mean) / self.communicator.size])
        self.communicator.allreduce(squares)
        return math.sqrt(squares[0] / (squared_norm(mean) or 1))

    def _own_arrays(self) -> dict[str, Array]:
        return self._arrays() | ({} if self._set_aside is None else {"parameters": self._set_aside})

    def _mean(self, own: Array) -> Array:
        mean = own.copy()
        self.communicator.allreduce(mean)
        mean /= self.communicator.size
        return mean
