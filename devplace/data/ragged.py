"""A column whose samples have different numbers of values, which lie end to end."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devplace.tensors import Array, Dim, TensorSpec

RAGGED = "ragged"
"""In a shape, the size that differs from sample to sample. It follows the batch."""


class Ragged:
    """It is counted, sliced and indexed by sample, so that it can stand in for an array with the samples first."""

    def __init__(self, values: Array, offsets: Array) -> None:
        self.values, self.offsets, self.dtype, self.size = values, offsets, values.dtype, values.size
        self.shape: tuple[Dim, ...] = (len(offsets) - 1, RAGGED, *values.shape[1:])
        self.ndim = len(self.shape)

    @classmethod
    def of_lengths(cls, values: Array, lengths: Array | Sequence[int]) -> Any:
        offsets = np.zeros(len(lengths) + 1, np.intp)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets)

    @classmethod
    def of_samples(cls, samples: Array | Sequence[Array]) -> Any:
        """Raises ValueError if their values differ in shape. An empty sample has no say in that, nor in the type."""
        parts = [np.atleast_1d(sample) for sample in samples]
        filled = [part for part in parts if len(part)] or parts[:1] or [np.empty(0)]
        return cls.of_lengths(np.concatenate(filled), [len(part) for part in parts])

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | Array) -> Any:
        if not isinstance(rows, slice):
            return self.gathered(rows, self.values.__getitem__)
        start, stop, _ = rows.indices(len(self))
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def gathered(self, rows: Array, read: Callable[[Array], Array]) -> Any:
        """These samples. `read` gives the values at some places."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        places = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        return Ragged.of_lengths(read(places + np.arange(len(places))), lengths)

    def copy(self) -> "Ragged":
        return Ragged(self.values.copy(), self.offsets)

    def tobytes(self) -> bytes:
        return self.values.tobytes()


def as_column(given: Any) -> Any:
    return given if isinstance(given, Ragged) else np.asarray(given)


def is_ragged(spec: TensorSpec) -> bool:
    return RAGGED in (spec.shape or ())[:2]
