"""The records of a minidb or an LMDB, by position."""

import os
import threading
import weakref
from array import array
from pathlib import Path
from typing import Protocol

import numpy as np

from devplace.data.arrays import PageBudget
from devplace.errors import DataError
from devplace.net import minidb
from devplace.net.wire import Buffer


class Database(Protocol):
    def __len__(self) -> int: ...

    def key(self, index: int) -> bytes: ...

    def value(self, index: int) -> bytes:
        """Raises ValueError if it cannot be read."""


class MiniDatabase:
    def __init__(self, content: Buffer, path: Path) -> None:
        self._content = content
        self._budget = PageBudget(np.frombuffer(content, np.uint8))
        self._places = array("q")
        for record in minidb.records(content, str(path)):
            self._places.extend(record)
            self._budget.touch(0, record.end - record.key_start)

    def __len__(self) -> int:
        return len(self._places) // 3

    def key(self, index: int) -> bytes:
        return self._content[self._places[3 * index] : self._places[3 * index + 1]]

    def value(self, index: int) -> bytes:
        value = self._content[self._places[3 * index + 1] : self._places[3 * index + 2]]
        self._budget.touch(1, len(value))
        return value


class _LightningDatabase:
    def __init__(self, path: Path) -> None:
        try:
            import lmdb
        except ImportError:
            raise DataError(f"{path} is an LMDB. To read it, run `pip install 'devplace[lmdb]'`.") from None
        self._error = lmdb.Error
        try:
            # With no lock file, nothing is written beside the data, and a read-only folder will do.
            self._environment = lmdb.open(str(path), subdir=False, readonly=True, lock=False, readahead=False)
            # LMDB maps the file, and reading past its end would kill the process.
            size = (self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"]
            if (missing := size - path.stat().st_size) > 0:
                self._environment.close()
                raise DataError(f"{path} is truncated: {missing:,} bytes are missing. Copy or write it again.")
            with self._environment.begin() as transaction:
                self._keys: list[bytes] = list(transaction.cursor().iternext(values=False))
        except lmdb.Error as error:
            raise DataError(f"{path} is a truncated or damaged LMDB: {error}. Copy or write it again.") from error

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> bytes:
        return self._keys[index]

    def value(self, index: int) -> bytes:
        try:
            with self._environment.begin() as transaction:
                return bytes(transaction.get(self._keys[index], b""))
        except self._error as error:
            raise ValueError(str(error)) from error


_open_databases: weakref.WeakValueDictionary[object, _LightningDatabase] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_lmdb(path: Path) -> Database:
    """`path` is the data file. LMDB allows a process to open it only once, so datasets share it."""
    status = path.stat()
    identity = (os.path.realpath(path), status.st_mtime_ns, status.st_size)
    with _opening:
        database = _open_databases.get(identity)
        if database is None:
            database = _open_databases[identity] = _LightningDatabase(path)
        return database
