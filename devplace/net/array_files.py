"""NumPy's .npy and .npz files, as read-only views of the file. Nothing in them is ever unpickled."""

import io
import math
import mmap
import shutil
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from devplace import near_misses
from devplace.errors import FileError
from devplace.files import read_bytes
from devplace.tensors import Array
from devplace.wire import Buffer

_NPY_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 14
_IN_MEMORY_BYTES = 64 << 20
_ZIP_ENTRY = struct.Struct("<4s22xHH")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, struct.error)
_MOST_INFLATION = 1100
"""Deflate cannot pack tighter. An archive that unpacks to more has members that overlap."""


def is_npy(content: Buffer) -> bool:
    return content[: len(_NPY_MAGIC)] == _NPY_MAGIC


def is_npz(content: Buffer) -> bool:
    if len(content) < _ZIP_ENTRY.size:
        return False
    signature, name_size, _ = _ZIP_ENTRY.unpack_from(content)
    return bool(signature == b"PK\x03\x04" and content[_ZIP_ENTRY.size : _ZIP_ENTRY.size + name_size].endswith(b".npy"))


def parse_npy(content: Buffer | memoryview, what: str) -> Array:
    head = io.BytesIO(content[:_LONGEST_HEADER])
    try:
        old = np.lib.format.read_magic(head) == (1, 0)
        with warnings.catch_warnings(action="ignore"):  # NumPy remarks on headers from Python 2.
            header = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(head)
    except Exception as error:  # The header is a Python literal, and its parser fails in many ways.
        raise FileError(f"{what} is truncated or damaged: its header cannot be read. Save it again.") from error
    shape, fortran_order, dtype = header
    if dtype.hasobject:
        raise FileError(f"{what} holds pickled Python objects, which are never loaded. Save an array of numbers.")
    if dtype.kind not in "biufSU":
        raise FileError(f"{what} has the type {dtype}, which no net takes. Save an array of real numbers.")
    missing = math.prod(shape) * dtype.itemsize - (len(content) - head.tell())
    if missing > 0:
        raise FileError(f"{what} is truncated: {missing:,} bytes are missing. Copy or save it again.")
    try:
        flat = np.frombuffer(content, dtype, math.prod(shape), head.tell())
        if min(shape, default=0) >= 0:
            return flat.reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, OverflowError, TypeError):
        pass
    raise FileError(f"{what} is damaged: no array can have the shape {list(shape)}. Save it again.")


class NpyFiles(Mapping[str, Array]):
    """Each file is opened when first asked for."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files
        self._opened: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._opened:
            content = read_bytes(self._files[name])
            if not is_npy(content) and (mistake := near_misses.explain(content)):
                raise FileError(f"{self._files[name]} {mistake}")
            self._opened[name] = parse_npy(content, str(self._files[name]))
        return self._opened[name]

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class NpzFile(Mapping[str, Array]):
    """Each array is opened when first asked for. A large compressed one is unpacked into a temporary file."""

    def __init__(self, content: Buffer, path: Path) -> None:
        self._content = content
        self._path = path
        self._opened: dict[str, Array] = {}
        try:
            with self._archive() as archive:
                entries = archive.infolist()
        except (*_ZIP_ERRORS, OSError) as error:
            raise FileError(f"{path} is truncated or damaged: {error}. Copy or save it again.") from error
        self._entries = {entry.filename[:-4]: entry for entry in entries if entry.filename.endswith(".npy")}
        self.unpacked_bytes = sum(entry.file_size for entry in self._entries.values() if entry.compress_type)
        if self.unpacked_bytes > len(content) * _MOST_INFLATION:
            raise FileError(
                f"{path} claims to unpack to {self.unpacked_bytes:,} bytes, which it cannot. Save it again."
            )

    def __getitem__(self, name: str) -> Array:
        if name not in self._opened:
            entry, what = self._entries[name], f"the array {name!r} in {self._path}"
            try:
                self._opened[name] = parse_npy(self._member(entry), what)
            except _ZIP_ERRORS as error:
                raise FileError(f"{what} is damaged: {error}. Copy or save the file again.") from error
            except OSError as error:
                raise FileError(
                    f"cannot unpack {what}: {error.strerror or error}. Free some space, set TMPDIR, or save it with "
                    "numpy.savez, which does not compress."
                ) from error
        return self._opened[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _archive(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(io.BytesIO(self._content) if isinstance(self._content, bytes) else self._path)

    def _member(self, entry: zipfile.ZipInfo) -> Buffer | memoryview:
        if entry.compress_type == zipfile.ZIP_STORED:
            _, name_size, extra_size = _ZIP_ENTRY.unpack_from(self._content, entry.header_offset)
            start = entry.header_offset + _ZIP_ENTRY.size + name_size + extra_size
            stored = memoryview(self._content)[start : start + entry.file_size]
            # Checking a large array would mean reading all of it before the first batch.
            if len(stored) <= _IN_MEMORY_BYTES and zlib.crc32(stored) != entry.CRC:
                raise zipfile.BadZipFile("its checksum is wrong")
            return stored
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            raise zipfile.BadZipFile("NumPy does not compress in that way")
        with self._archive() as archive, archive.open(entry) as packed:
            if entry.file_size <= _IN_MEMORY_BYTES:
                return packed.read(entry.file_size + 1)
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(packed, unpacked)
                unpacked.flush()
                return mmap.mmap(unpacked.fileno(), 0, access=mmap.ACCESS_READ)
