"""Prepared models on disk, shared by processes. The cache is only ever a short cut: no fault in it fails a run.

An entry is a folder named after its key. It is filled under another name and renamed, and is renamed again before it
is removed, so that nobody sees part of one. Its manifest has a checksum of itself and of each file.
"""

import contextlib
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from devplace.errors import FileError, UsageError
from devplace.files import PathLike, atomic_write

FORMAT_VERSION = 1
MODEL_FILE = "model.onnx"
_MANIFEST = "entry.json"
_DEFAULT_MAX_BYTES = 5_000_000_000
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_ENTRY = re.compile("[0-9a-f]{64}")
_SCRATCH = re.compile(r"[0-9a-f]{32}\.part")
_NOTE = re.compile(r"[0-9a-f]{64}\.note")
_ABANDONED_SECONDS = 24 * 3600
_MAX_NOTES = 1000


class StoredEntry(NamedTuple):
    key: str
    model: str
    device: str
    bytes: int
    last_used: float


class DiskCache:
    """Prepared models in a folder, which processes can share.

    Args:
        folder: By default DEVPLACE_CACHE_DIR, or the platform's cache folder.
        max_bytes: By default DEVPLACE_CACHE_SIZE, or 5 GB.

    Raises:
        UsageError: DEVPLACE_CACHE_SIZE is no size.
    """

    def __init__(self, folder: PathLike | None = None, max_bytes: int | None = None) -> None:
        chosen = folder or os.environ.get("DEVPLACE_CACHE_DIR") or platformdirs.user_cache_dir("devplace", False)
        self.folder = Path(chosen).expanduser().absolute()
        self.max_bytes = _configured_size() if max_bytes is None else max_bytes

    def entries(self) -> list[StoredEntry]:
        """List what is stored.

        Returns:
            The key, model, device, bytes and time of last use of each entry, the most recently used first.
        """
        found = []
        for folder in self._named(_ENTRY):
            with contextlib.suppress(OSError):
                about = (_read_manifest(folder) or {}).get("about", {"model": "(damaged)", "device": ""})
                size = sum(file.stat().st_size for file in folder.iterdir())
                found.append(StoredEntry(folder.name, about["model"], about["device"], size, folder.stat().st_mtime))
        return sorted(found, key=lambda entry: -entry.last_used)

    def clear(self) -> None:
        """Remove all that devplace put in the folder, and nothing else.

        Raises:
            FileError: Something cannot be removed.
        """
        for pattern in (_ENTRY, _SCRATCH, _NOTE):
            for path in self._named(pattern):
                try:
                    self._remove(path)
                except OSError as error:
                    raise FileError(f"cannot remove {path}: {error.strerror}. Check its permissions.") from error

    def invalidate(self, key: str) -> None:
        """Remove an entry, if it is there.

        Args:
            key: Its key, as `entries` gives it.
        """
        with contextlib.suppress(OSError):
            self._remove(self.folder / key)

    def find(self, key: str) -> tuple[Path, dict[str, Any]] | None:
        """Internal to devplace: the model file and the details stored with it. A damaged entry is removed."""
        folder = self.folder / key
        if not os.path.lexists(folder):
            return None
        manifest = _read_manifest(folder)
        with contextlib.suppress(OSError):
            if manifest and manifest["key"] == key and manifest["files"] == _checksums(folder):
                with contextlib.suppress(OSError):  # A read-only cache still serves.
                    os.utime(folder)
                return folder / MODEL_FILE, manifest["details"]
        self.invalidate(key)
        return None

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path | None]:
        """Internal to devplace: a folder to fill and then `store`; None where the cache cannot be written."""
        folder = self._scratch_name()
        try:
            with contextlib.suppress(OSError, UnicodeError):
                str(folder).encode()  # ONNX Runtime takes paths only in UTF-8.
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir()
            yield folder if os.path.isdir(folder) else None  # noqa: PTH112 (Path.is_dir raises without permission)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def store(self, key: str, scratch: Path, about: Mapping[str, str], details: Mapping[str, Any]) -> None:
        """Internal to devplace: make `scratch` the entry, unless another process was first, and keep to the limit."""
        with contextlib.suppress(OSError):
            body = {"key": key, "about": about, "files": _checksums(scratch), "details": details}
            manifest = {"format": FORMAT_VERSION, "checksum": _checksum_of(body), "body": body}
            (scratch / _MANIFEST).write_text(json.dumps(manifest))
            if sum(file.stat().st_size for file in scratch.iterdir()) <= self.max_bytes:
                scratch.rename(self.folder / key)
        self._trim()

    def recall(self, key: str) -> str | None:
        """Internal to devplace: what `note` was given for this key."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            text, checksum = json.loads((self.folder / f"{key}.note").read_bytes())
            if checksum == _checksum_of([key, text]):
                return str(text)
        return None

    def note(self, key: str, text: str) -> None:
        """Internal to devplace: keep a small fact that was costly to find, such as the digest of a large file."""
        with contextlib.suppress(OSError, FileError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with atomic_write(self.folder / f"{key}.note") as file:
                file.write(json.dumps([text, _checksum_of([key, text])]).encode())

    def _trim(self) -> None:
        total = 0
        for entry in self.entries():
            total += entry.bytes
            if total > self.max_bytes:
                self.invalidate(entry.key)
        with contextlib.suppress(OSError):
            for path in sorted(self._named(_NOTE), key=os.path.getmtime)[:-_MAX_NOTES]:
                self._remove(path)
            for path in self._named(_SCRATCH):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    self._remove(path)

    def _named(self, pattern: re.Pattern[str]) -> list[Path]:
        try:
            return [path for path in self.folder.iterdir() if pattern.fullmatch(path.name)]
        except OSError:
            return []

    def _scratch_name(self) -> Path:
        return self.folder / f"{os.urandom(16).hex()}.part"

    def _remove(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another process was first.
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path.rename(self._scratch_name()))
            else:
                path.unlink()


def is_enabled() -> bool:
    """Whether executors use the disk cache unless they are told otherwise."""
    return os.environ.get("DEVPLACE_NO_CACHE", "") in ("", "0")


def _configured_size() -> int:
    text = os.environ.get("DEVPLACE_CACHE_SIZE")
    if not text:
        return _DEFAULT_MAX_BYTES
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?) ?([kmgt]?)b?\s*", text.lower())
    if match is None:
        raise UsageError(f"cannot read DEVPLACE_CACHE_SIZE={text!r}. Write a size such as 500MB or 20GB.")
    return int(float(match[1]) * _UNITS[match[2]])


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format"] == FORMAT_VERSION and manifest["checksum"] == _checksum_of(manifest["body"]):
            return dict(manifest["body"])
    return None


def _checksum_of(body: object) -> int:
    return zlib.crc32(json.dumps(body).encode())


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    buffer = memoryview(bytearray(1 << 18))
    for path in folder.iterdir():
        if path.name != _MANIFEST:
            sums[path.name] = 0
            with path.open("rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    sums[path.name] = zlib.crc32(buffer[:count], sums[path.name])
    return sums
