"""Unique names."""

from collections import Counter
from typing import Generic, TypeVar

Holder = TypeVar("Holder")


class Names(Generic[Holder]):
    def __init__(self) -> None:
        self.holders: dict[str, Holder] = {}
        self._suffixes: Counter[str] = Counter()

    def take(self, wanted: str, holder: Holder) -> str:
        """`wanted`, with a number appended if another has it."""
        name = wanted
        while self.holders.setdefault(name, holder) is not holder:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        return name
