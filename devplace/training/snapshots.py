"""Writing tables as they were at one step, while later steps go on changing them.

A copy would double the memory. Instead, a row is set aside only if a step is about to change it before it is written.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from devplace.files import array_chunks
from devplace.tensors import Array

_CHUNK_BYTES = 2 << 20


class Snapshot:
    """Of `arrays`. Those that `by_rows` lists for a table change only in rows that `keep` is told of beforehand."""

    def __init__(self, arrays: Iterable[Array], by_rows: Mapping[str, Sequence[Array]]) -> None:
        self._of_table = {table: [_Rows(array) for array in own] for table, own in by_rows.items()}
        self._rows = {id(rows.array): rows for own in self._of_table.values() for rows in own}
        self._copies = {id(array): array.copy() for array in arrays if id(array) not in self._rows}

    def keep(self, table: str, ids: Array) -> None:
        for rows in self._of_table.get(table, ()):
            rows.keep(ids)

    def chunks(self, array: Array) -> Iterator[Array]:
        """As `array_chunks` would have given at the start. It can be asked once for each array, on any thread."""
        if id(array) in self._rows:
            return self._rows[id(array)].chunks()
        return array_chunks(self._copies.pop(id(array), array))


class _Rows:
    def __init__(self, array: Array) -> None:
        self.array, self._lock = array, threading.Lock()
        self._given = 0
        """The leading rows that are no longer needed."""
        self._kept: list[Array] = [array[:0]]
        """Rows as they were, in blocks of growing size, so that none is ever moved."""
        self._starts, self._count = [1], 1
        self._places = np.zeros(len(array), np.min_scalar_type(len(array) + 1))
        """Each row's number among those, from 1."""

    def keep(self, ids: Array) -> None:
        with self._lock:
            ids = ids[ids >= self._given]
            ids = np.unique(ids[self._places[ids] == 0]) if ids.size else ids
            if not ids.size:
                return
            used = self._count - self._starts[-1]
            if used + len(ids) > len(self._kept[-1]):
                self._kept.append(np.empty((len(ids) + self._count // 4, *self.array.shape[1:]), self.array.dtype))
                self._starts.append(self._count)
                used = 0
            self._kept[-1][used : used + len(ids)] = self.array[ids]
            self._places[ids] = np.arange(self._count, self._count + len(ids))
            self._count += len(ids)

    def chunks(self) -> Iterator[Array]:
        count = max(_CHUNK_BYTES * len(self.array) // max(self.array.nbytes, 1), 1)
        for start in range(0, len(self.array), count):
            with self._lock:
                chunk, self._given = self.array[start : start + count].copy(), start + count
            changed = np.flatnonzero(self._places[start : start + count])
            places = self._places[start + changed].astype(np.int64)
            blocks = np.searchsorted(self._starts, places, "right") - 1
            for block in np.unique(blocks).tolist():
                chunk[changed[blocks == block]] = self._kept[block][places[blocks == block] - self._starts[block]]
            yield chunk.reshape(-1)
        self._kept, self._places = [], self._places[:0].copy()
