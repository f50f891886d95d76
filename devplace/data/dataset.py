"""`Dataset`: named columns of equal length, from which batches are taken by index."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from devplace.data.arrays import ArraySource
from devplace.data.augmentation import Draw
from devplace.data.conforming import check_convertible, conform, fitted_shape
from devplace.data.images import ImageOptions
from devplace.data.ragged import RAGGED, Ragged, is_ragged
from devplace.data.workers import DecodingPool
from devplace.errors import DataError, suggestion
from devplace.tensors import Array, DType, TensorSpec

_BATCH = "N"
_CONVERT_AHEAD_BYTES = 64 << 20
_IMAGES_AT_A_TIME, _PIECES_FOR_A_WORKER = 4, 8


class SampleReader(Protocol):
    """Where samples are stored. It knows its columns by their stored names."""

    specs: Mapping[str, TensorSpec]
    """One sample's type and shape in each column."""

    def __len__(self) -> int: ...

    def read(self, indices: Array, out: dict[str, Array], draws: Sequence[Draw] = ()) -> None:
        """Write these samples of some columns into C-contiguous arrays of their type. The indices are in range.

        A ragged column has a place for one array of each sample, or is replaced by a `Ragged`. Images take `draws`.
        """


class Dataset:
    """Samples that are read when asked for. Get one from `open_dataset` or `Dataset.of`."""

    def __init__(
        self,
        source: SampleReader,
        name: str,
        *,
        ordered: bool = False,
        classes: Sequence[str] = (),
        columns: Mapping[str, tuple[str, TensorSpec]] | None = None,
    ) -> None:
        self.name = name
        """What messages call it."""
        self.classes = tuple(classes)
        """The name of each label, for a folder of images."""
        self.images: ImageOptions | None = getattr(source, "images", None)
        """How its images become arrays, with every default settled. None if it holds no images."""
        self._source = source
        self._length = len(source)
        self._ordered = ordered
        """Whether the file leaves its columns unnamed, so that they feed inputs in their order."""
        self._columns = {key: (key, spec) for key, spec in source.specs.items()} if columns is None else columns
        """The stored name, and one sample's type and shape, of each column."""
        # Worked out once, as a small net's whole step takes only a few times as long as `take`.
        listed = [(key, stored, spec) for key, (stored, spec) in self._columns.items()]
        self._ragged = [each for each in listed if is_ragged(each[2])]
        even = [each for each in listed if not is_ragged(each[2])]
        self._layouts = [(key, spec.shape or (), spec.dtype) for key, _, spec in even]
        self._stored_names = [stored for _, stored, _ in even]
        self._converted = [(key, stored, spec) for key, stored, spec in even if source.specs[stored] != spec]

    @classmethod
    def of(cls, arrays: Mapping[str, Array], name: str = "the dataset") -> "Dataset":
        """A dataset over arrays in memory, which are not copied.

        Args:
            arrays: The columns by name. The first axis of each counts the samples.
            name: What messages call the dataset.

        Returns:
            The dataset.

        Raises:
            DataError: There are no arrays, or they differ in their number of samples.
        """
        return cls(ArraySource(arrays, name), name)

    def __len__(self) -> int:
        return self._length

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """The type and shape of a batch of each column."""
        return {key: TensorSpec(spec.dtype, (_BATCH, *(spec.shape or ()))) for key, (_, spec) in self._columns.items()}

    def take(self, indices: Sequence[int] | Array, out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Read a batch.

        Args:
            indices: The positions of the samples.
            out: C-contiguous buffers for some columns, whose first rows are filled.

        Returns:
            The samples of every column, as a new array or as the filled part of its buffer.

        Raises:
            DataError: An index is out of range, a sample cannot be read, or the file was saved again meanwhile.
        """
        return self._take(self._checked(indices), out, self._source.read)

    def select(self, names: Iterable[str]) -> "Dataset":
        """Keep some columns. Taking the labels of images alone decodes no image.

        Args:
            names: The columns to keep.

        Returns:
            A dataset over the same samples.

        Raises:
            DataError: A column is missing.
        """
        return self._with(
            self._source, {name: self._columns[column_for(name, self._columns, self.name)] for name in names}
        )

    def fit(self, inputs: Mapping[str, TensorSpec]) -> "Dataset":
        """Match the columns to a model's inputs. Any batch size is accepted.

        Args:
            inputs: The type and shape of each input.

        Returns:
            A dataset of the columns that feed these inputs, under their names and with their types.

        Raises:
            DataError: An input has no column, or one of another shape or of values that its type cannot hold.
        """
        columns = {}
        for (name, wanted), key in zip(inputs.items(), self._columns_for(list(inputs)), strict=True):
            stored, have = self._columns[key]
            if is_ragged(wanted):  # A database's first record is only one of the lengths.
                have = have._replace(shape=(RAGGED, *(have.shape or ())[1:]))
            try:
                check_convertible(name, have.dtype, np.dtype(wanted.dtype))
                if wanted.shape == ():
                    raise DataError(f"the net takes one {name!r} for a whole batch. Fill it in the init net.")
                shape = fitted_shape(name, (_BATCH, *(have.shape or ())), wanted.shape)
            except DataError as error:
                raise DataError(f"{self.name}: {error}") from None
            columns[name] = stored, TensorSpec(np.dtype(wanted.dtype), shape[1:])
        if not isinstance(self._source, ArraySource):
            return self._with(self._source, columns)
        # Converting a small array now finds its bad values before the first step, and spares each batch the work.
        arrays = {stored: self._source.arrays[stored] for stored, _ in columns.values()}
        for name, (stored, spec) in columns.items():
            if is_ragged(spec):
                continue
            is_ready = arrays[stored].flags.c_contiguous and (arrays[stored].dtype, arrays[stored].shape[1:]) == spec
            if not is_ready and arrays[stored].size * spec.dtype.itemsize <= _CONVERT_AHEAD_BYTES:
                arrays[stored] = self._conform(name, arrays[stored], spec)
        return self._with(ArraySource(arrays, self.name), columns)

    def __repr__(self) -> str:
        columns = ", ".join(f"{key}: {spec}" for key, spec in self.specs.items())
        return f"<Dataset {self.name!r}: {len(self)} samples of {columns}>"

    def _take(
        self, rows: Array, out: Mapping[str, Array] | None, read: Callable[[Array, dict[str, Array]], None]
    ) -> dict[str, Array]:
        count = len(rows)
        batch = {key: _buffer(key, (count, *shape), dtype, out) for key, shape, dtype in self._layouts}
        as_stored = dict(zip(self._stored_names, batch.values(), strict=True))
        for key, stored, _ in self._converted:
            dtype, shape = self._source.specs[stored]
            as_stored[stored] = _buffer(key, (count, *(shape or ())), dtype, None)
        for _, stored, _ in self._ragged:
            as_stored[stored] = np.empty(count, object)
        read(rows, as_stored)
        for key, stored, spec in self._ragged:
            samples: Any = as_stored[stored]
            samples = samples if isinstance(samples, Ragged) else Ragged.of_samples(samples)
            batch[key] = self._conform(key, samples, spec)
        for key, stored, spec in self._converted:
            batch[key][...] = self._conform(key, as_stored[stored], spec)
        return batch

    def _with(self, source: SampleReader, columns: Mapping[str, tuple[str, TensorSpec]]) -> "Dataset":
        return Dataset(source, self.name, classes=self.classes, columns=columns)

    def _conform(self, name: str, samples: Array, spec: TensorSpec) -> Array:
        try:
            return conform(name, samples, TensorSpec(spec.dtype, (_BATCH, *(spec.shape or ()))))
        except DataError as error:
            raise DataError(f"{self.name}: {error}") from None

    def _checked(self, indices: Sequence[int] | Array) -> Array:
        rows = np.asarray(indices)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise DataError(f"cannot take samples of {self.name} by these indices. Give a list of whole numbers.")
        rows = rows.astype(np.intp, copy=False)
        # On a few elements these are several times faster than min and max.
        if rows.size and (rows.item(rows.argmin()) < 0 or rows.item(rows.argmax()) >= self._length):
            wrong = rows[(rows < 0) | (rows >= self._length)][0]
            raise DataError(f"{self.name} has {self._length:,} samples, so the index {wrong} is out of range.")
        return rows

    def _columns_for(self, names: list[str]) -> list[str]:
        if self._ordered and not all(find_column(name, self._columns) for name in names):
            if len(names) > len(self._columns):
                raise DataError(
                    f"{self.name} has {len(self._columns)} column(s), too few for the inputs "
                    f"{', '.join(map(repr, names))}. Images have labels only in a folder for each class."
                )
            return list(self._columns)[: len(names)]
        keys = [column_for(name, self._columns, self.name) for name in names]
        if len(set(keys)) < len(keys):
            raise DataError(
                f"one array of {self.name} would feed several of {', '.join(map(repr, names))}. "
                "Name an array after each, or keep one replica of the net with `devplace edit`."
            )
        return keys


def reader_of(dataset: Dataset) -> SampleReader:
    """It has every column of the file, whether the dataset reads it or not."""
    return dataset._source


def take_images(dataset: Dataset, rows: Array, draws: Sequence[Draw], pool: DecodingPool) -> dict[str, Array]:
    """A batch that a pool decodes. With `draws`, one for each sample, its images are augmented."""

    size = max(1, min(_IMAGES_AT_A_TIME, len(rows) // (_PIECES_FOR_A_WORKER * pool.workers)))

    def read(rows: Array, out: dict[str, Array]) -> None:
        def read_piece(start: int) -> None:
            piece = slice(start, start + size)
            dataset._source.read(rows[piece], {name: buffer[piece] for name, buffer in out.items()}, draws[piece])

        pool.run(read_piece, range(0, len(rows), size), len(rows))

    return dataset._take(rows, None, read)


def find_column(blob: str, columns: Collection[str]) -> str | None:
    return blob if blob in columns else short if (short := blob.rpartition("/")[2]) in columns else None


def column_for(blob: str, columns: Collection[str], what: str) -> str:
    """The column with the blob's name, or else with its name less a scope such as `gpu_0/`."""
    if (key := find_column(blob, columns)) is not None:
        return key
    held = f"has {', '.join(map(repr, list(columns)[:10]))}" if columns else "is empty"
    raise DataError(
        f"{what} has no array named {blob!r}: it {held}."
        f"{suggestion(blob, columns)} Name each array after the blob that it feeds."
    )


def _buffer(name: str, shape: tuple[Any, ...], dtype: DType, out: Mapping[str, Array] | None) -> Array:
    if out is None or name not in out:
        return np.empty(shape, dtype)
    buffer = out[name][: shape[0]]
    flags = buffer.flags
    if buffer.shape != shape or buffer.dtype != dtype or not (flags.c_contiguous and flags.writeable):
        raise DataError(
            f"the buffer for {name!r} is {TensorSpec.of(out[name])}. "
            f"Give a writable, contiguous one that can hold {TensorSpec(dtype, shape)}."
        )
    return buffer
