"""What a training loop asks of its data, and the loader that reads the coming steps while the present one runs."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from devplace import tracing
from devplace.data.dataset import Dataset
from devplace.data.sampler import Sampler
from devplace.devices import CPU, Stream
from devplace.tensors import Array, TensorSpec

# Small steps are read many at a time, since a call to the dataset or to a thread costs as much as one of them.
_CHUNK_BYTES, _MOST_STEPS = 1 << 20, 256


class Batch(NamedTuple):
    """This rank's share of one batch, fitted to the model. It may be empty."""

    arrays: Mapping[str, Array]
    size: int
    offset: int
    """How many of the batch's samples the ranks before this one have."""
    total: int
    """The samples of the batch, on all ranks."""


class Portion(NamedTuple):
    """What one step takes."""

    batches: Sequence[Batch]
    epoch: int
    """From 0."""
    ends_epoch: bool


class Loader(Protocol):
    steps_per_epoch: int

    def portions(self, first: int, last: int) -> Generator[Portion, None, None]:
        """Those of the steps from `first` to before `last`. Close it to end the reading."""


class SampledLoader:
    def __init__(self, dataset: Dataset, sampler: Sampler) -> None:
        self._dataset, self._sampler, self.steps_per_epoch = dataset, sampler, sampler.steps_per_epoch
        sample_bytes = sum(TensorSpec(dtype, (shape or ())[1:]).nbytes or 0 for dtype, shape in dataset.specs.values())
        samples = sum(share.stop - share.start for share in sampler.shares(0))
        self._chunk_steps = min(math.ceil(_CHUNK_BYTES / max(samples * sample_bytes, 1)), _MOST_STEPS)

    def portions(self, first: int, last: int) -> Generator[Portion, None, None]:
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

    def _read(self, steps: range) -> list[Portion]:
        sampler = self._sampler
        plan = [(*divmod(step, self.steps_per_epoch), sampler.shares(step)) for step in steps]
        rows = [sampler.order(epoch)[share.start : share.stop] for epoch, _, shares in plan for share in shares]
        indices = np.concatenate(rows)
        with tracing.span("read data", samples=len(indices)):
            columns = self._dataset.take(indices) if len(indices) else {}
            chunk, end = [], 0
            for epoch, place, shares in plan:
                batches = []
                for share in shares:
                    start, end = end, end + share.stop - share.start
                    arrays = {name: column[start:end] for name, column in columns.items()}
                    batches.append(Batch(arrays, end - start, share.offset, share.total))
                chunk.append(Portion(batches, epoch, place + 1 == self.steps_per_epoch))
        return chunk
