"""A dataset, before and after it is fitted to the model."""

import contextlib
import os
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from devplace.arguments import wrong_type
from devplace.data import Dataset, ImageOptions, open_dataset, read_arrays
from devplace.data.dataset import column_for
from devplace.errors import DataError, FileError
from devplace.files import PathLike
from devplace.tensors import Array, TensorSpec
from devplace.training.losses import Classes

Data = Dataset | Mapping[str, Array] | PathLike

_UNNAMED_COLUMNS = ("data", "label")
_LABELS_AT_A_TIME = 1 << 22


class Samples:
    """Data as the user gave it. Images and records are opened only once the model has said what it takes."""

    def __init__(self, data: Data, images: ImageOptions, complete: Callable[[ImageOptions], ImageOptions]) -> None:
        """`complete` adds the image options that the model implies."""
        self._data, self._images = data, images
        self._arrays: Mapping[str, Array] | None = None
        if isinstance(data, Dataset):
            self.name, self.columns = data.name, tuple(data.specs)
            return
        if isinstance(data, Mapping):
            self.name, self._arrays = "the dataset", data
        elif isinstance(data, str | os.PathLike):
            self.name = str(data)
            with contextlib.suppress(FileError):  # It is of another kind, or `open_dataset` says what is wrong.
                self._arrays = read_arrays(data)
        else:
            raise wrong_type("a dataset", data, "a path, or arrays by name")
        self.columns = _UNNAMED_COLUMNS if self._arrays is None else tuple(self._arrays)
        if self._arrays is None:
            self._images = complete(images)

    def has(self, blob: str) -> bool:
        return blob in self.columns or blob.rpartition("/")[2] in self.columns

    def stored(self, blob: str, position: int, *, decode: bool) -> TensorSpec | None:
        """The column that would feed the input at `position`, as stored. Images are looked at only to `decode`."""
        if self._arrays is not None:
            if not self.has(blob):
                return None
            array = np.asarray(self._arrays[column_for(blob, self.columns, self.name)])
            return TensorSpec(array.dtype.newbyteorder("="), ("N", *array.shape[1:]))
        if isinstance(self._data, Dataset):
            return self._data.specs[column_for(blob, self.columns, self.name)] if self.has(blob) else None
        if not decode or isinstance(self._data, Mapping):
            return None
        specs = open_dataset(self._data, images=self._images).specs
        return specs.get(blob.rpartition("/")[2]) or next(iter(list(specs.values())[position:]), None)

    def fit(self, inputs: Mapping[str, TensorSpec]) -> Dataset:
        if isinstance(self._data, Dataset):
            dataset = self._data.fit(inputs)
        elif isinstance(self._data, Mapping):
            names = [column_for(blob, self.columns, self.name) for blob in inputs]
            dataset = Dataset.of({name: self._data[name] for name in names}).fit(inputs)
        else:
            dataset = open_dataset(self._data, inputs=inputs, images=self._images)
        if not len(dataset):
            raise DataError(f"{self.name} is empty: it has no samples.")
        return dataset


class Feed:
    """Columns that have the names and types of the graph's inputs, and labels that are in range."""

    def __init__(self, dataset: Dataset, classes: Classes | None) -> None:
        self.dataset, self._classes = dataset, classes
        self.take = dataset.take
        self.sample_bytes = sum(
            TensorSpec(dtype, (shape or ())[1:]).nbytes or 0 for dtype, shape in dataset.specs.values()
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def check_labels(self, rows: range) -> None:
        """Raise if one of these samples has a label that is not a class of the net."""
        if (classes := self._classes) is None:
            return
        labels = self.dataset.select([classes.labels])
        stride = max(1, _LABELS_AT_A_TIME // labels.take([0])[classes.labels].size)
        for start in range(rows.start, rows.stop, stride):
            values = labels.take(np.arange(start, min(start + stride, rows.stop)))[classes.labels]
            if (wrong := ((values < 0) | (values >= classes.count)) & (values != classes.ignored)).any():
                place = tuple(np.argwhere(wrong)[0])
                raise DataError(
                    f"{self.dataset.name}: the label {values[place]} of sample {start + place[0]} is out of "
                    f"range: the net has {classes.count} classes, so labels run from 0 to "
                    f"{classes.count - 1}. Renumber the labels, or give the net a new head with `devplace edit`."
                )

    def fingerprint(self) -> str:
        """Enough to tell most datasets apart, without reading them."""
        ends = self.take([0, len(self) - 1])
        checksum = zlib.crc32(b"".join(ends[name].tobytes() for name in sorted(ends)))
        return f"{len(self)} samples, checksum {checksum:08x}"
