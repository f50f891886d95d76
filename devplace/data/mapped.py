"""Large files of samples, which a user may save again while they are in use.

A mapping of such a file would show the new samples, and touching it past the new end kills the process. So samples are
read through a descriptor, and each read is followed by a look at the file's size and time.
"""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from devplace.errors import DataError, FileError
from devplace.tensors import Array


class WatchedFile:
    """A file as it was when this was made. One that is replaced by a rename stays readable, and unchanged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._unreadable(error) from error
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()

    def require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise DataError(
                f"{self._path} has been written to since it was opened, so its samples are no longer the same. "
                "Start again, and save new data under another name."
            )

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer`, a view of bytes. It counts only once `require_unchanged` has passed."""
        try:
            while (count := os.preadv(self._descriptor, [buffer], offset)) and count < len(buffer):
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise self._unreadable(error) from error

    def _current_stamp(self) -> tuple[int, int]:
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise self._unreadable(error) from error
        return status.st_size, status.st_mtime_ns

    def _unreadable(self, error: OSError) -> FileError:
        return FileError(f"cannot read {self._path}: {error.strerror}. Check the file and its disk.")


_watched: weakref.WeakKeyDictionary[mmap.mmap, WatchedFile] = weakref.WeakKeyDictionary()


def watch(content: object, path: Path) -> WatchedFile | None:
    """If `content`, or what it is a view of, maps the file at `path`, remember that for `locate`."""
    # Windows has no preadv, and does not let a mapped file be saved again.
    if (mapping := _mapping_of(content)) is None or not hasattr(os, "preadv"):
        return None
    if mapping not in _watched:
        _watched[mapping] = WatchedFile(path)
    return _watched[mapping]


def locate(array: Array) -> tuple[WatchedFile, int] | None:
    """The watched file that `array` is a view of, and the offset of its first element there."""
    if (mapping := _mapping_of(array)) is None or mapping not in _watched:
        return None
    return _watched[mapping], array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data


def _mapping_of(view: object) -> mmap.mmap | None:
    while (parent := getattr(view, "obj" if isinstance(view, memoryview) else "base", None)) is not None:
        view = parent
    return view if isinstance(view, mmap.mmap) else None
