"""The records of a database, by position."""

from array import array
from pathlib import Path
from typing import Protocol

import numpy as np

from devplace.data.arrays import PageBudget
from devplace.data.mapped import WatchedFile, watch
from devplace.errors import DataError
from devplace.net import minidb
from devplace.net.lmdb_files import open_lmdb
from devplace.wire import Buffer


class Database(Protocol):
    def __len__(self) -> int: ...

    def key(self, index: int) -> bytes: ...

    def value(self, index: int) -> bytes:
        """Raises ValueError if it cannot be read."""


class MiniDatabase:
    def __init__(self, content: Buffer, path: Path) -> None:
        self._content = content
        self._file = watch(content, path)
        budget = PageBudget(np.frombuffer(content, np.uint8))
        self._places = array("q")
        for record in minidb.records(content, str(path)):
            self._places.extend(record)
            budget.touch(0, record.end - record.key_start)

    def __len__(self) -> int:
        return len(self._places) // 3

    def key(self, index: int) -> bytes:
        return self._read(*self._places[3 * index : 3 * index + 2])

    def value(self, index: int) -> bytes:
        return self._read(*self._places[3 * index + 1 : 3 * index + 3])

    def _read(self, start: int, end: int) -> bytes:
        if self._file is None:
            return self._content[start:end]
        content = bytearray(end - start)
        self._file.read_into(memoryview(content), start)
        self._file.require_unchanged()
        return bytes(content)


class WatchedLmdb:
    """LMDB itself maps its file, and is opened with no lock."""

    def __init__(self, path: Path) -> None:
        self._file = WatchedFile(path)
        self._database = open_lmdb(path, DataError)

    def __len__(self) -> int:
        return len(self._database)

    def key(self, index: int) -> bytes:
        return self._database.key(index)

    def value(self, index: int) -> bytes:
        self._file.require_unchanged()
        try:
            return self._database.value(index)
        finally:
            self._file.require_unchanged()
