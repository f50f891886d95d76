"""Reading the coming steps' samples while the present step runs."""

import math
from collections.abc import Generator, Mapping
from typing import NamedTuple

import numpy as np

from devplace import tracing
from devplace.data.sampler import Sampler
from devplace.devices import CPU, Stream
from devplace.tensors import Array
from devplace.training.feed import Feed
from devplace.training.passes.dropout import Masks

# Small steps are read many at a time, since a call to the dataset or to a thread costs as much as one of them.
_CHUNK_BYTES, _MOST_STEPS = 1 << 20, 256


class Batch(NamedTuple):
    """This rank's share of one batch."""

    arrays: Mapping[str, Array]
    size: int
    weight: float


class Loader:
    def __init__(self, feed: Feed, sampler: Sampler, masks: Masks | None) -> None:
        self._feed, self._sampler, self._masks = feed, sampler, masks
        samples = sum(share.stop - share.start for share in sampler.shares(0))
        step_bytes = max(samples, 1) * (feed.sample_bytes + (masks.sample_bytes if masks else 0))
        self._chunk_steps = min(math.ceil(_CHUNK_BYTES / max(step_bytes, 1)), _MOST_STEPS)

    def steps(self, first: int, last: int) -> Generator[list[Batch], None, None]:
        """The batches of each step from `first` to before `last`. Close it to end the reading."""
        if first >= last:
            return
        with Stream(CPU, name="data") as stream:
            chunk = self._read(range(first, first + 1))
            for start in range(first + 1, last, self._chunk_steps):
                coming = stream.submit(self._read, range(start, min(start + self._chunk_steps, last)))
                try:
                    yield from chunk
                except GeneratorExit:
                    coming.cancel()
                    raise
                with tracing.span("wait for data"):
                    chunk = coming.result()
            yield from chunk

    def _read(self, steps: range) -> list[list[Batch]]:
        sampler = self._sampler
        plan = [(step, step // sampler.steps_per_epoch, sampler.shares(step)) for step in steps]
        rows = [sampler.order(epoch)[share.start : share.stop] for _, epoch, shares in plan for share in shares]
        indices = np.concatenate(rows)
        with tracing.span("read data", samples=len(indices)):
            columns = self._feed.take(indices) if len(indices) else {}
            chunk, end = [], 0
            for step, epoch, shares in plan:
                batches = []
                for share in shares:
                    size = share.stop - share.start
                    start, end = end, end + size
                    arrays = {name: column[start:end] for name, column in columns.items()}
                    if self._masks and size:
                        arrays.update(self._masks.draw(epoch * sampler.samples + share.start, size, step))
                    batches.append(Batch(arrays, size, share.weight))
                chunk.append(batches)
        return chunk
