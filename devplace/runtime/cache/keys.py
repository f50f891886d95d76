"""Digests of all that changes a result: values, files, and the software and hardware that compute it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import google.protobuf
import numpy as np

import devplace
from devplace.errors import FileError, UsageError
from devplace.files import array_chunks
from devplace.runtime.cache.disk import DiskCache
from devplace.runtime.ort.engine import ort

_REMEMBERED_FROM_BYTES = 1 << 20
# File systems keep coarse times, so a file that was changed just now could change again and keep its time.
_SETTLED_SECONDS = 3


def digest(*values: object) -> str:
    """Of plain values, arrays, and dataclasses, mappings and sequences of them."""
    state = hashlib.sha256()
    _feed(state.update, values)
    return state.hexdigest()


def file_digest(path: Path, memory: DiskCache | None) -> str:
    """Of a file's content. A large file is read once, and is then known by its inode and its time of last change.

    The system sets that time on every write, and no program can set it back.
    """
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
            # Windows gives the time of creation instead.
            if memory is None or status.st_size < _REMEMBERED_FROM_BYTES or not is_settled or sys.platform == "win32":
                return hashlib.file_digest(file, "sha256").hexdigest()
            times = (status.st_mtime_ns, status.st_ctime_ns)
            identity = digest(str(path.resolve()), status.st_dev, status.st_ino, status.st_size, times)
            if (known := memory.recall(identity)) is None:
                known = hashlib.file_digest(file, "sha256").hexdigest()
                memory.note(identity, known)
            return known
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def environment() -> tuple[object, ...]:
    """The libraries, ONNX Runtime's own switches, and the processor, for which it lays out the weights."""
    switches = sorted(item for item in os.environ.items() if item[0].startswith("ORT_") and "TELEMETRY" not in item[0])
    return library_versions(), switches, hardware()


@functools.cache
def library_versions() -> tuple[object, ...]:
    # Two checkouts of devplace have one version number, so its files are stamped too.
    folders = {Path(str(resources.files(package))) for package in ("devplace", "devplace.schemas")}
    files = sorted(path for folder in folders for kind in ("*.py", "*.json") for path in folder.rglob(kind))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    others = [_version("onnx"), _version("onnx_ir"), google.protobuf.__version__]
    return devplace.__version__, digest(stamps), ort.__version__, ort.get_build_info(), np.__version__, *others


@functools.cache
def hardware() -> tuple[str, ...]:
    try:
        with Path("/proc/cpuinfo").open() as file:
            first_core = list(iter(lambda: file.readline().strip(), ""))
    except OSError:
        return platform.machine(), platform.processor(), platform.node()
    return platform.machine(), *(line for line in first_core if line.startswith(("model", "flags", "Features", "CPU ")))


def _version(module: str) -> str:
    """Without importing it, where it was installed under its usual name."""
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        return str(importlib.import_module(module).__version__)


def _feed(update: Callable[[Any], None], value: Any) -> None:
    if value is None or isinstance(value, str | int | float | np.dtype | type):
        update(f"{value!r};".encode())
    elif isinstance(value, bytes):
        update(b"bytes %d;" % len(value))
        update(value)
    elif isinstance(value, tuple | list):
        update(b"sequence %d;" % len(value))
        for item in value:
            _feed(update, item)
    elif isinstance(value, np.ndarray):
        update(f"array {value.dtype.str} {value.shape};".encode())
        for chunk in array_chunks(value):
            update(chunk)
    elif isinstance(value, Mapping):
        _feed(update, ["mapping", *value.items()])
    elif isinstance(value, np.generic):
        _feed(update, value.item())
    elif dataclasses.is_dataclass(value):
        _feed(update, [type(value).__name__, *(getattr(value, field.name) for field in dataclasses.fields(value))])
    else:
        raise UsageError(
            f"cannot read {value!r} as a name, a dtype or a shape. Give plain strings, numbers and tuples."
        )
