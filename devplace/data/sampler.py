"""Which samples each rank takes at each step. It depends on the step alone, so there is no state to save."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from devplace.devices import Generator
from devplace.tensors import Array


class Share(NamedTuple):
    """One rank's part of one batch, as places in the epoch's order. It may be empty."""

    start: int
    stop: int
    offset: int
    """How many of the batch's samples the ranks before this one have."""
    total: int
    """The samples of the batch, on all ranks."""


def share_of(count: int, rank: int, ranks: int) -> range:
    """A rank's run of `count` things. The first ranks take one more where it does not divide."""
    each, left_over = divmod(count, ranks)
    start = rank * each + min(rank, left_over)
    return range(start, start + each + (rank < left_over))


class Sampler:
    """An epoch is one pass over every sample, so its last step may be short. With no generator, the order is kept."""

    def __init__(
        self, samples: int, batch_size: int, accumulate: int, rank: int, ranks: int, generator: Generator | None
    ) -> None:
        self.samples = samples
        self.step_size = batch_size * accumulate
        self.steps_per_epoch = math.ceil(samples / self.step_size)
        self._batch_size, self._rank, self._ranks, self._generator = batch_size, rank, ranks, generator
        self.order = lru_cache(maxsize=1)(self._order)

    def _order(self, epoch: int) -> Array:
        if self._generator is None:
            return np.arange(self.samples)
        return self._generator.derive("shuffle", epoch).numpy().permutation(self.samples)

    def shares(self, step: int) -> list[Share]:
        """This rank's share of each batch of a step, which counts from 0."""
        first = step % self.steps_per_epoch * self.step_size
        last = min(first + self.step_size, self.samples)
        shares = []
        for start in range(first, last, self._batch_size):
            total = min(self._batch_size, last - start)
            mine = share_of(total, self._rank, self._ranks)
            shares.append(Share(start + mine.start, start + mine.stop, mine.start, total))
        return shares

    def share_sizes(self, steps: int) -> list[int]:
        """The sizes that this rank's shares have in a run of this length, the usual one first."""
        shares = self.shares(0) + self.shares(min(steps, self.steps_per_epoch) - 1)
        return list(dict.fromkeys(share.stop - share.start for share in shares))
