"""A dataset, before it is fitted to the model."""

import contextlib
import os
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from devplace.arguments import wrong_type
from devplace.data.dataset import Dataset, column_for, find_column, reader_of
from devplace.data.images import ImageOptions
from devplace.data.layouts import Layouts
from devplace.data.opening import open_dataset, read_arrays
from devplace.data.ragged import as_column
from devplace.data.records import RecordSource
from devplace.errors import DataError, DevplaceError, FileError
from devplace.files import PathLike
from devplace.tensors import Array, TensorSpec

Data = Dataset | Mapping[str, Array] | PathLike

_UNNAMED_COLUMNS = ("data", "label")


class Samples:
    """Data as the user gave it. Images and records are opened only once the model has said what it takes."""

    varies = False
    """Whether later batches may have other sizes on any axis."""

    @classmethod
    def like(cls, example: Mapping[str, Array], name: str, layouts: Layouts) -> "Samples":
        """A few samples, which stand for batches that are still to come."""
        samples = cls(example, ImageOptions(), lambda images: images, layouts)
        samples.varies, samples.name = True, name
        return samples

    def __init__(
        self, data: Data, images: ImageOptions, complete: Callable[[ImageOptions], ImageOptions], layouts: Layouts
    ) -> None:
        """`complete` adds the image options that the model implies. Arrays are as the model takes them."""
        self._data, self._images, self.layouts = data, images, layouts
        self._arrays: Mapping[str, Array] | None = None
        if isinstance(data, Dataset):
            self.name, self.columns = data.name, tuple(data.specs)
            layouts.settle_by_sample({name: spec.shape or () for name, spec in data.specs.items()})
            return
        if isinstance(data, Mapping):
            self.name, self._arrays = "the dataset", data
        elif isinstance(data, str | os.PathLike):
            self.name = str(data)
            with contextlib.suppress(FileError):  # It is of another kind, or `open_dataset` says what is wrong.
                self._arrays = read_arrays(data)
        else:
            raise wrong_type(
                "a dataset", data, "a path, arrays by name, a sequence of samples or an iterable of batches"
            )
        self.columns = _UNNAMED_COLUMNS if self._arrays is None else tuple(self._arrays)
        if self._arrays is None:
            self._images = complete(images)
        if layouts.is_plain:
            return
        if self._arrays is None:
            self._arrays = self._joined_records(open_dataset(self.name, images=self._images))
        if self._arrays is None:
            return
        arrays = {}
        for name in self._arrays:
            with contextlib.suppress(*() if name in layouts.known else (DevplaceError, ValueError)):
                arrays[name] = np.asarray(self._arrays[name])
        self._data = self._arrays = layouts.by_sample(arrays, self.name)
        self.columns = tuple(arrays)

    def has(self, blob: str) -> bool:
        return blob in self.columns or blob.rpartition("/")[2] in self.columns

    def stored(self, blob: str, position: int, *, decode: bool) -> TensorSpec | None:
        """The column for the input at `position`, as it would be fed. Images are looked at only to `decode`."""
        layout = self.layouts[blob]
        spec = self._stored(blob, position, decode=decode or not layout.is_plain)
        return spec and layout.fed_spec(spec)

    def _joined_records(self, dataset: Dataset) -> dict[str, Array] | None:
        """The columns of a database whose records are whole batches. Otherwise it only settles the layouts."""
        reader, inputs = reader_of(dataset), list(self.layouts.inputs)
        names = list(reader.specs)
        if not all(find_column(name, names) for name in inputs):
            names = [*inputs, *(name for name in ("label", *names[len(inputs) + 1 :]) if name not in inputs)]
        shapes = {name: spec.shape or () for name, spec in zip(names, reader.specs.values(), strict=False)}
        if not isinstance(reader, RecordSource) or reader.images or not self.layouts.is_batch(shapes):
            self.layouts.settle_by_sample({name: ("N", *shape) for name, shape in shapes.items()})
            return None
        batches = (dict(zip(names, record, strict=False)) for record in reader.whole_records())
        return self.layouts.joined(batches, self.name)

    def _stored(self, blob: str, position: int, *, decode: bool) -> TensorSpec | None:
        if self._arrays is not None:
            if not self.has(blob):
                return None
            array = as_column(self._arrays[column_for(blob, self.columns, self.name)])
            return TensorSpec(array.dtype.newbyteorder("="), ("N", *array.shape[1:]))
        if isinstance(self._data, Dataset):
            return self._data.specs[column_for(blob, self.columns, self.name)] if self.has(blob) else None
        if not decode or isinstance(self._data, Mapping):
            return None
        specs = open_dataset(self._data, images=self._images).specs
        return specs.get(blob.rpartition("/")[2]) or next(iter(list(specs.values())[position:]), None)

    def fit(self, inputs: Mapping[str, TensorSpec]) -> Dataset:
        """`inputs` have their samples first."""
        if isinstance(self._data, Dataset):
            dataset = self._data.fit(inputs)
        elif isinstance(self._data, Mapping):
            names = [column_for(blob, self.columns, self.name) for blob in inputs]
            dataset = Dataset.of({name: self._data[name] for name in names}, self.name).fit(inputs)
        else:
            dataset = open_dataset(self._data, inputs=inputs, images=self._images)
        if not len(dataset):
            raise DataError(f"{self.name} is empty: it has no samples.")
        return dataset


def fingerprint(dataset: Dataset) -> str:
    """Enough to tell most datasets apart, without reading them."""
    ends = dataset.take([0, len(dataset) - 1])
    checksum = zlib.crc32(b"".join(ends[name].tobytes() for name in sorted(ends)))
    return f"{len(dataset)} samples, checksum {checksum:08x}"
