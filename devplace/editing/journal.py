"""The record of changes that lets a refused edit leave no trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class UndoLog:
    def __init__(self) -> None:
        self.changes = 0
        """How many changes stand."""
        self.revision = 0
        """Grows with each change, and with each undoing."""
        self._undo: list[Callable[[], object]] = []
        self._depth = 0

    def record(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)
        self.changes += 1
        self.revision += 1

    def put(self, mapping: dict[K, V], key: K, value: V) -> None:
        self._remember(mapping, key)
        mapping[key] = value

    def drop(self, mapping: dict[K, V], key: K) -> None:
        if key in mapping:
            self._remember(mapping, key)
            del mapping[key]

    def assign(self, owner: object, attribute: str, value: object) -> None:
        old = getattr(owner, attribute)
        self.record(lambda: setattr(owner, attribute, old))
        setattr(owner, attribute, value)

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Undo the block's changes if it raises. Blocks nest."""
        mark = len(self._undo)
        self._depth += 1
        try:
            yield
        except BaseException:
            while len(self._undo) > mark:
                self._undo.pop()()
                self.changes -= 1
                self.revision += 1
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                self._undo.clear()

    def _remember(self, mapping: dict[K, V], key: K) -> None:
        if key in mapping:
            old = mapping[key]
            self.record(lambda: mapping.__setitem__(key, old))
        else:
            self.record(lambda: mapping.pop(key))
