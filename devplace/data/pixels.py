"""Reading pixels as the bytes that they are, which are a quarter as much to send to a GPU as their floats."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from devplace.data.augmentation import Draw
from devplace.data.dataset import Dataset, SampleReader
from devplace.data.images import ImageOptions
from devplace.data.ragged import is_ragged
from devplace.tensors import Array, TensorSpec

_BYTE = np.dtype(np.uint8)


class Normalization(NamedTuple):
    """A batch of bytes stands for `(bytes - mean) * scale`, in float32."""

    mean: Array = np.zeros((), np.float32)
    scale: Array = np.ones((), np.float32)

    @classmethod
    def of(cls, images: ImageOptions) -> "Normalization":
        shape = (-1,) if images.layout == "NHWC" else (-1, 1, 1)
        return cls(*(np.array(each, np.float32).reshape(shape) for each in (images.mean, images.scale)))

    def __call__(self, pixels: Array) -> Array:
        return np.asarray((pixels - self.mean) * self.scale)


class _ByteReader:
    """Images, which are the first column, are not normalized when their buffer is of bytes."""

    def __init__(self, source: SampleReader, images: ImageOptions) -> None:
        first, spec = next(iter(source.specs.items()))
        self.specs: Mapping[str, TensorSpec] = {**source.specs, first: spec._replace(dtype=_BYTE)}
        self.images, self._source = images, source

    def __len__(self) -> int:
        return len(self._source)

    def read(self, indices: Array, out: dict[str, Array], draws: Sequence[Draw] = ()) -> None:
        self._source.read(indices, out, draws)


def as_bytes(dataset: Dataset, names: Sequence[str]) -> tuple[Dataset, dict[str, Normalization]]:
    """The dataset with bytes in those of these float32 columns that are images or are stored as bytes, and these."""
    source, columns, found = dataset._source, dict(dataset._columns), {}
    for name in names:
        stored, spec = columns[name]
        if spec.dtype != np.float32 or is_ragged(spec):
            continue
        if dataset.images is not None and stored == next(iter(source.specs)):
            source, found[name] = _ByteReader(source, dataset.images), Normalization.of(dataset.images)
        elif source.specs[stored].dtype == _BYTE:
            found[name] = Normalization()
    columns |= {name: (columns[name][0], columns[name][1]._replace(dtype=_BYTE)) for name in found}
    return dataset._with(source, columns), found
