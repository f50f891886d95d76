"""The loaded models that executors share."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from devplace import tracing
from devplace.errors import UsageError
from devplace.runtime.loaded import LoadedModel


class CacheStatistics(NamedTuple):
    hits: int
    misses: int
    evictions: int
    entries: int
    bytes: int


class ExecutorCache:
    """Keeps the most recently used models, up to `max_bytes` of weights. Any thread may use it.

    Eviction only drops the cache's own reference: an executor that holds the entry goes on using it.

    Args:
        max_bytes: The most bytes of weights to keep.

    Raises:
        UsageError: The limit is negative.
    """

    def __init__(self, max_bytes: int = 1 << 30) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, LoadedModel] = OrderedDict()
        self._loading: dict[str, threading.Event] = {}
        self._hits = self._misses = self._evictions = self._bytes = 0
        self.max_bytes = max_bytes

    @property
    def max_bytes(self) -> int:
        """The most bytes of weights to keep. Lowering it evicts at once."""
        return self._max_bytes

    @max_bytes.setter
    def max_bytes(self, limit: int) -> None:
        if limit < 0:
            raise UsageError(f"a cache cannot hold {limit} bytes. Give 0 or more.")
        with self._lock:
            self._max_bytes = limit
            self._evict()

    @property
    def statistics(self) -> CacheStatistics:
        """Its `hits`, `misses` and `evictions` so far, and its present `entries` and `bytes`."""
        with self._lock:
            return CacheStatistics(self._hits, self._misses, self._evictions, len(self._entries), self._bytes)

    def get(self, key: str, load: Callable[[], LoadedModel]) -> LoadedModel:
        """Internal to devplace: the entry for `key`. Threads that miss it together wait for one `load`."""
        while True:
            with self._lock:
                if (loaded := self._entries.get(key)) is not None:
                    self._entries.move_to_end(key)
                    self._hits += 1
                    tracing.instant("memory cache hit", "cache")
                    return loaded
                if (done := self._loading.get(key)) is None:
                    done = self._loading[key] = threading.Event()
                    self._misses += 1
                    break
            done.wait()
        try:
            loaded = load()
            with self._lock:
                if loaded.facts.shareable and loaded.facts.nbytes <= self._max_bytes:
                    self._entries[key] = loaded
                    self._bytes += loaded.facts.nbytes
                    self._evict()
            return loaded
        finally:
            with self._lock:
                del self._loading[key]
            done.set()

    def invalidate(self, key: str) -> None:
        """Internal to devplace: drop one entry."""
        with self._lock:
            if (loaded := self._entries.pop(key, None)) is not None:
                self._bytes -= loaded.facts.nbytes

    def clear(self) -> None:
        """Drop every entry."""
        with self._lock:
            self._entries.clear()
            self._bytes = 0

    def _evict(self) -> None:
        while self._bytes > self._max_bytes:
            self._bytes -= self._entries.popitem(last=False)[1].facts.nbytes
            self._evictions += 1


SHARED_CACHE = ExecutorCache()
"""What executors use unless they are given another."""
