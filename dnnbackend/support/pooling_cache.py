"""Caches max pooling's indices from `pool`, for a `pool_backward` that is given no reserve."""

import collections
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

from dnnbackend.config import Config
from dnnbackend.locks import new_lock
from dnnbackend.runtime.tensor import Tensor

_MAX_TRAINED_PROBLEMS = 1024


class PoolingCacheStats(NamedTuple):
    """The pooling cache's counters so far, and its current size."""

    hits: int
    misses: int
    evictions: int  # entries dropped to stay within the budget
    entries: int
    bytes: int


class _Entry(NamedTuple):
    indices: Tensor
    fingerprint: Hashable
    watchers: tuple[weakref.ref[object], ...]


def _fingerprint(x: Tensor, y: Tensor, pooling: Hashable) -> Hashable:
    """Changes when either tensor is written. Using ids is safe: an entry dies with its objects."""
    return id(x.memory), x.pointer, x.spec, x.memory.version, y.memory.version, pooling


class PoolingCache:
    """An LRU cache of indices, keyed by the identity of `pool`'s output `y`, not by its address."""

    def __init__(self, config: Config) -> None:
        self._max_bytes = config.pooling_cache_bytes
        self._max_entries = config.pooling_cache_entries if config.pooling_cache else 0
        self._entries: collections.OrderedDict[int, _Entry] = collections.OrderedDict()
        # The problems that had a backward pass, oldest first, and whether to save their indices.
        self._trained: dict[Hashable, bool] = {}
        self._lock = new_lock()
        self._hits = self._misses = self._evictions = self._bytes = 0

    @property
    def stats(self) -> PoolingCacheStats:
        """The numbers of hits, misses and evictions, and the entries and bytes now held."""
        with self._lock:
            counts = self._hits, self._misses, self._evictions
            return PoolingCacheStats(*counts, len(self._entries), self._bytes)

    def clear(self) -> None:
        """Drops every entry. The counters are not reset."""
        with self._lock:
            for key in list(self._entries):
                self._drop(key)

    def serves(self, x: object) -> bool:
        """Whether `x` can be cached. Host, borrowed and exported memory can be written unseen."""
        ours = isinstance(x, Tensor) and x.memory.is_private and not x.device.is_host
        return ours and self._max_entries > 0

    def wants(self, x: Tensor, pooling: Hashable) -> bool:
        """Whether to save indices: only once this problem has had a backward pass."""
        return bool(self._trained) and self._trained.get((x.spec, pooling), False)

    def store(self, x: Tensor, y: Tensor, pooling: Hashable, indices: Tensor) -> None:
        """Keeps `indices` until `y` or the memory of `x` is freed, or the entry is evicted."""
        key, cache = id(y), weakref.ref(self)

        def forget(_: object) -> None:
            if alive := cache():
                alive._drop(key)

        watchers: tuple[weakref.ref[object], ...]
        watchers = weakref.ref(y, forget), weakref.ref(x.memory, forget)
        with self._lock:
            if not self._entries:
                self._bytes = 0  # resync: Ctrl-C can strike between updating entries and bytes
            self._entries[key] = _Entry(indices, _fingerprint(x, y, pooling), watchers)
            self._bytes += indices.nbytes
            while self._entries and self._is_over_budget():
                self._bytes -= self._entries.popitem(last=False)[1].indices.nbytes
                self._evictions += 1

    def _is_over_budget(self) -> bool:
        return self._bytes > self._max_bytes or len(self._entries) > self._max_entries

    def find(self, x: Tensor, y: Tensor, pooling: Hashable) -> Tensor | None:
        """The indices saved for `y`, or None if there are none or a tensor was written since."""
        with self._lock:
            entry = self._entries.get(id(y))
            if entry is not None and entry.fingerprint == _fingerprint(x, y, pooling):
                self._hits += 1
                self._entries.move_to_end(id(y))
                return entry.indices
            self._drop(id(y))
            return None

    def note_miss(
        self, x: Tensor, y: Tensor, pooling: Hashable, may_save: Callable[[], bool]
    ) -> None:
        """Counts a miss. `pool` now saves this problem's indices, if they fit and `may_save`."""
        with self._lock:
            self._misses += 1
            fits = 4 * y.spec.size <= self._max_bytes  # at four bytes for each index
            if fits and (x.spec, pooling) not in self._trained:
                self._trained[x.spec, pooling] = may_save()
                if len(self._trained) > _MAX_TRAINED_PROBLEMS:
                    del self._trained[next(iter(self._trained))]

    def _drop(self, key: int) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._bytes -= entry.indices.nbytes
