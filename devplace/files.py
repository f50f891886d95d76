"""Reading users' files without changing them, and writing results that are whole or absent."""

import contextlib
import errno
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from devplace.errors import FileError

if TYPE_CHECKING:
    from devplace.tensors import Array

PathLike = str | os.PathLike[str]

ONNX_MODEL = "model.onnx"
"""What an ONNX model is called in a folder."""

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_MAP_FROM_BYTES = 16 << 20
_CHUNK_BYTES = 2 << 20


def read_bytes(path: PathLike) -> bytes | mmap.mmap:
    """A file's content: mapped read-only if it is large, so that only the pages in use take memory."""
    try:
        with Path(path).open("rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
                raise FileError(f"{path} is a device, not a file. Check the path.")
            if status.st_size < _MAP_FROM_BYTES:
                return file.read()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def find_onnx_file(path: Path) -> Path | None:
    """The ONNX model that `path` is, or that a folder holds in place of a Caffe2 net, as that of a training run may.

    It is known by name, or by content: it starts with its version number, where a Caffe2 net has its name.
    """
    with contextlib.suppress(OSError):
        if path.is_dir() and not any(path.glob("*.[pP][bB]*")):
            path /= ONNX_MODEL
        if path.is_file():
            with path.open("rb") as file:
                return path if path.suffix.lower() == ".onnx" or file.read(1) == b"\x08" else None
    return None


def decode_text(content: bytes) -> str:
    """Text as editors save it: UTF-8 or UTF-16 with or without a mark, or Windows-1252; any line ending."""
    import chardet  # Binary files are spared its import.

    encoding = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)["encoding"]
    text = content.decode(encoding or "utf-8", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_text(path: PathLike) -> str:
    return decode_text(bytes(read_bytes(path)))


def release_pages(array: "Array") -> None:
    """If `array` is a view of a file from `read_bytes`, let its pages leave memory. They come back when read."""
    owner: object = array
    while (parent := getattr(owner, "obj" if isinstance(owner, memoryview) else "base", None)) is not None:
        owner = parent
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and memoryview(owner).readonly:
        import numpy as np

        origin = np.frombuffer(owner, np.uint8).ctypes.data
        start, end = (address - origin for address in np.lib.array_utils.byte_bounds(array))
        # The system maps whole blocks around a page that is read, so the blocks on either side go too.
        start = max(start // _CHUNK_BYTES - 1, 0) * _CHUNK_BYTES
        owner.madvise(mmap.MADV_DONTNEED, start, max(end - start, 0) + _CHUNK_BYTES)


def array_chunks(array: "Array") -> Iterator["Array"]:
    """The elements in C order, as small contiguous 1-D pieces, in constant memory even for a view of a file."""
    import numpy as np

    if array.nbytes <= _CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1)
        release_pages(array)
    elif (rows := _CHUNK_BYTES * len(array) // array.nbytes) == 0:
        for row in array:
            yield from array_chunks(row)
    else:
        for start in range(0, len(array), rows):
            yield from array_chunks(array[start : start + rows])


class Outputs:
    """Files that appear together when the `with` block succeeds. Otherwise earlier files stay as they were."""

    def __init__(self) -> None:
        self._staged: dict[Path, Path] = {}
        self._made_folders: list[Path] = []

    def __enter__(self) -> "Outputs":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                for target, scratch in self._staged.items():
                    with writing_to(target):
                        scratch.replace(target)
                self._made_folders.clear()
        finally:
            for scratch in self._staged.values():
                with contextlib.suppress(OSError):
                    scratch.unlink()
            for folder in reversed(self._made_folders):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    @contextlib.contextmanager
    def open(self, path: PathLike, *, durable: bool = False) -> Iterator[IO[bytes]]:
        """A binary file that will become `path`. `durable` also waits for the disk, to survive a power cut."""
        target = Path(os.path.realpath(path))
        with writing_to(target):
            _require_file_name(Path(path))
            for folder in reversed([folder for folder in target.parents if not folder.exists()]):
                folder.mkdir(exist_ok=True)
                self._made_folders.append(folder)
            scratch = self._staged[target] = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}.part")
            with scratch.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())


@contextlib.contextmanager
def atomic_write(path: PathLike, *, durable: bool = False) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` when the block succeeds, and leaves nothing behind otherwise."""
    with Outputs() as outputs, outputs.open(path, durable=durable) as file:
        yield file


def sync_to_disk(path: Path) -> None:
    """Wait until a file and its name would survive a power cut."""
    with writing_to(path), path.open("r+b") as file:
        os.fsync(file.fileno())
    with contextlib.suppress(OSError):  # Some systems cannot open or sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def writing_to(target: PathLike) -> Iterator[None]:
    """Turn the system's errors into a FileError that names `target`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {target}: {error.strerror or error}. {remedy_for(error)}") from error


def remedy_for(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space or choose another place."
    return "Check the path and its permissions."


def scratch_beside(path: Path) -> IO[bytes]:
    """A nameless file where `path` will be written. Opening one shows early that the place can be written."""
    import tempfile

    with writing_to(path):
        _require_file_name(path)
        return tempfile.TemporaryFile(dir=next(folder for folder in path.absolute().parents if folder.exists()))


def _require_file_name(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise FileError(f"cannot write {path}: it is a folder, a pipe or a device. Give the name of a file.")
