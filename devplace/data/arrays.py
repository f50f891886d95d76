"""Samples that are the rows of arrays, in memory or mapped from files."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from devplace.data.augmentation import Draw
from devplace.data.mapped import WatchedFile, locate
from devplace.data.ragged import Ragged, as_column
from devplace.errors import DataError
from devplace.files import release_pages
from devplace.tensors import Array, TensorSpec

_RESIDENT_BYTES = 256 << 20
_BYTES_PER_FAULT = 64 << 10
_KEPT_AFTER_SHARE = 1 / 16


class PageBudget:
    """Keeps the resident part of a large mapped file small. A file that is small itself may stay."""

    def __init__(self, mapped: Array) -> None:
        self._mapped = mapped if mapped.nbytes > _RESIDENT_BYTES else None
        self._touched = 0

    def touch(self, places: int, size: int) -> None:
        """Note that `size` bytes in all were read, in so many places."""
        if self._mapped is not None:
            self._touched += places * _BYTES_PER_FAULT + size
            if self._touched > _RESIDENT_BYTES // 2:
                release_pages(self._mapped)
                self._touched = 0


class ArraySource:
    def __init__(self, arrays: Mapping[str, Array], what: str) -> None:
        self.arrays = {name: as_column(array) for name, array in arrays.items()}
        if not self.arrays:
            raise DataError(f"{what} is empty: it has no arrays. Save one for each input of the net.")
        lengths = {name: len(array) if array.ndim else None for name, array in self.arrays.items()}
        if len(set(lengths.values())) > 1 or None in lengths.values():
            counts = ", ".join(
                f"{name!r} has {'no axis' if count is None else count}" for name, count in lengths.items()
            )
            raise DataError(
                f"the arrays of {what} differ in their number of samples: {counts}. Give each one row a sample."
                + " Training takes samples along another axis with `batch_axes=`, and ragged values with `lengths=`."
            )
        self._length = len(next(iter(self.arrays.values())))
        self.specs: Mapping[str, TensorSpec] = {
            name: TensorSpec(array.dtype.newbyteorder("="), array.shape[1:]) for name, array in self.arrays.items()
        }
        self._ragged = {name: column for name, column in self.arrays.items() if isinstance(column, Ragged)}
        self._readers = {
            name: _column_reader(column.values if name in self._ragged else column)
            for name, column in self.arrays.items()
        }

    def __len__(self) -> int:
        return self._length

    def read(self, indices: Array, out: dict[str, Array], draws: Sequence[Draw] = ()) -> None:
        for name, buffer in out.items():
            if name in self._ragged:
                out[name] = self._ragged[name].gathered(indices, partial(self._values, name))
            else:
                self._readers[name](indices, buffer)

    def _values(self, name: str, places: Array) -> Array:
        buffer = np.empty((len(places), *self._ragged[name].values.shape[1:]), self.specs[name].dtype)
        if len(places):
            self._readers[name](places, buffer)
        return buffer


class _FileRows:
    """Reads the rows of an array that lies in a file in C order, without touching its mapping."""

    def __init__(self, array: Array, file: WatchedFile, offset: int) -> None:
        self._array, self._file, self._offset = array, file, offset
        self._row_bytes = array.nbytes // len(array)
        self._scattered_rows = 0
        self._kept: Array | None = None

    def __call__(self, indices: Array, buffer: Array) -> None:
        if self._kept is not None:
            _take(self._kept, indices, buffer)
        elif len(indices):
            starts = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist()]
            self._read(indices[starts].tolist(), starts, buffer)
            self._scattered_rows += len(starts) - 1
            # A call for each row is slow for the shuffled epochs of a small net, so a small array is then read whole.
            if self._array.nbytes <= _RESIDENT_BYTES and self._scattered_rows > len(self._array) * _KEPT_AFTER_SHARE:
                self._scattered_rows = 0
                kept = np.empty(self._array.shape, buffer.dtype)
                self._read([0], [0], kept)
                self._kept = kept

    def _read(self, rows: list[int], places: list[int], buffer: Array) -> None:
        """The run of rows that begins at each of `rows` fills `buffer` from its place to the next."""
        content, size = buffer.reshape(-1).view(np.uint8).data, self._row_bytes
        for row, start, end in zip(rows, places, [*places[1:], len(buffer)], strict=True):
            self._file.read_into(content[start * size : end * size], self._offset + row * size)
        self._file.require_unchanged()
        if not self._array.dtype.isnative:
            buffer.byteswap(inplace=True)


def _column_reader(array: Array) -> Callable[[Array, Array], object]:
    if not array.size or (place := locate(array)) is None:
        return _reader(array)
    if array.flags.c_contiguous:
        return _FileRows(array, *place)
    file, read = place[0], _reader(array)

    def read_while_unchanged(indices: Array, buffer: Array) -> None:
        file.require_unchanged()
        read(indices, buffer)
        file.require_unchanged()

    return read_while_unchanged


def _reader(array: Array) -> Callable[[Array, Array], object]:
    """The fastest way to copy rows of `array` into a buffer."""
    is_plain = array.flags.c_contiguous and array.dtype.isnative and array.dtype.kind in "biuf" and array.size > 0
    if is_plain and array.flags.aligned:
        read = partial(_take, array)
    elif is_plain:
        # NumPy's `take` would first copy all of an array that is not aligned, and those in an .npz rarely are.
        row = np.dtype((np.void, array.nbytes // len(array)))
        read = partial(_take_opaque, array.reshape(-1).view(row))
    else:
        read = partial(_index, array)
    if array.nbytes <= _RESIDENT_BYTES:
        return read
    budget = PageBudget(array)

    def read_within_budget(indices: Array, buffer: Array) -> None:
        read(indices, buffer)
        budget.touch(len(indices) if is_plain else buffer.size, buffer.nbytes)

    return read_within_budget


def _take(array: Array, indices: Array, buffer: Array) -> None:
    array.take(indices, 0, buffer, "clip")  # The default mode goes through a second buffer.


def _take_opaque(rows: Array, indices: Array, buffer: Array) -> None:
    rows.take(indices, 0, np.frombuffer(buffer, rows.dtype), "clip")


def _index(array: Array, indices: Array, buffer: Array) -> None:
    buffer[...] = array[indices]
