"""Dropout, with masks that are fed from outside so that a run can be repeated exactly."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from devplace.devices import Generator
from devplace.tensors import Array

_LEVELS = 1 << 16
_DRAWS_PER_WORD = 4


class MaskInput(NamedTuple):
    """A boolean input of the training graph, true where a value is kept."""

    name: str
    ratio: float
    shape: tuple[int, ...]
    """For one sample."""
    batch_axis: int | None
    """The axis that grows with the batch. None if the value does not depend on the samples."""


class Masks:
    """A sample's mask depends on its place in the run alone: not on the rank that takes it, nor on earlier draws."""

    def __init__(self, inputs: Sequence[MaskInput], generator: Generator) -> None:
        self._streams = {
            mask: np.random.PCG64(generator.derive("dropout", index).initial_seed) for index, mask in enumerate(inputs)
        }
        self._starts = {mask: stream.state for mask, stream in self._streams.items()}
        self.sample_bytes = sum(math.prod(mask.shape) for mask in inputs)

    def draw(self, first: int, count: int, step: int) -> Mapping[str, Array]:
        """The masks of `count` samples, of which the run has seen `first` before."""
        return {
            mask.name: self._draw(mask, step, 1) if mask.batch_axis is None else self._draw(mask, first, count)
            for mask in self._streams
        }

    def _draw(self, mask: MaskInput, first: int, count: int) -> Array:
        size = math.prod(mask.shape)
        words = math.ceil(size / _DRAWS_PER_WORD)
        stream = self._streams[mask]
        stream.state = self._starts[mask]
        stream.advance(first * words)
        draws = stream.random_raw(count * words).view(np.uint16).reshape(count, -1)[:, :size]
        kept: Array = (draws >= round(mask.ratio * _LEVELS)).reshape(count, *mask.shape)
        if (axis := mask.batch_axis) is None:
            return kept.reshape(mask.shape)
        # Where the batch shares its axis, as with attention heads, each sample's rows lie together.
        return np.moveaxis(kept, 0, axis).reshape(*mask.shape[:axis], -1, *mask.shape[axis + 1 :])
