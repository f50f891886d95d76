"""The records of an LMDB, which holds a dataset or a checkpoint."""

import os
import threading
import weakref
from pathlib import Path

from devplace.errors import DevplaceError
from devplace.wire import Buffer

DATA_FILE = "data.mdb"


def is_lmdb(content: Buffer) -> bool:
    return content[16:20] == b"\xde\xc0\xef\xbe"


class LightningDatabase:
    def __init__(self, path: Path, failure: type[DevplaceError]) -> None:
        try:
            import lmdb
        except ImportError:
            raise failure(f"{path} is an LMDB. To read it, run `pip install lmdb`.") from None
        self._error = lmdb.Error
        try:
            # With no lock file, nothing is written beside the data, and a read-only folder will do.
            self._environment = lmdb.open(str(path), subdir=False, readonly=True, lock=False, readahead=False)
            # LMDB maps the file, and reading past its end would kill the process.
            size = (self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"]
            if (missing := size - path.stat().st_size) > 0:
                self._environment.close()
                raise failure(f"{path} is truncated: {missing:,} bytes are missing. Copy or write it again.")
            with self._environment.begin() as transaction:
                self._keys: list[bytes] = list(transaction.cursor().iternext(values=False))
        except lmdb.Error as error:
            raise failure(f"{path} is a truncated or damaged LMDB: {error}. Copy or write it again.") from error

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> bytes:
        return self._keys[index]

    def value(self, index: int) -> bytes:
        """Raises ValueError if it cannot be read."""
        try:
            with self._environment.begin() as transaction:
                return bytes(transaction.get(self._keys[index], b""))
        except self._error as error:
            raise ValueError(str(error)) from error


_open_databases: weakref.WeakValueDictionary[object, LightningDatabase] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_lmdb(path: Path, failure: type[DevplaceError]) -> LightningDatabase:
    """`path` is the data file. LMDB allows a process to open it only once, so all its readers share it."""
    status = path.stat()
    identity = (os.path.realpath(path), status.st_mtime_ns, status.st_size)
    with _opening:
        database = _open_databases.get(identity)
        if database is None:
            database = _open_databases[identity] = LightningDatabase(path, failure)
        return database
