"""The records of a database, by position."""

from array import array
from pathlib import Path
from typing import Protocol

import numpy as np

from devplace.data.arrays import PageBudget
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
