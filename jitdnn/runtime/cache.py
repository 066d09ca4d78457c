"""The in-memory caches: whatever can be called, and the machine code that they share."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar, cast
from weakref import WeakSet

from jitdnn.core.system import after_fork
from jitdnn.runtime.settings import checked_integer

DEFAULT_CAPACITY = 1024
_MISSING = object()

T = TypeVar("T")


@dataclass
class _Creation:
    """Where the threads that want one missing value take turns, so that only the first makes it."""

    turn: threading.RLock = field(default_factory=threading.RLock)
    value: Any = None
    done: bool = False


class LruCache:
    """A bounded map that drops what was used least recently, and is safe under threads and fork.

    Its locks are re-entrant, because a signal handler may call jitdnn while one is held.
    """

    def __init__(self, capacity: int = DEFAULT_CAPACITY) -> None:
        self.capacity = capacity
        self.counts: Counter[str] = Counter()
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._forget_other_threads()
        _caches.add(self)

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: Hashable) -> Any:
        """The value, or None. It is for the path of every call, and so takes no lock if it can."""
        value = self._entries.get(key)
        if value is None:
            return None
        if 2 * len(self._entries) > self.capacity:  # Until then the order of use hardly matters.
            return self.get_or_create(key, lambda: value)
        self.counts["hits"] += 1
        return value

    def get_or_create(self, key: Hashable, create: Callable[[], T]) -> T:
        """The value for `key`, from `create()` if it is missing. Other keys do not wait for it."""
        with self._lock:
            if (value := self._entries.get(key, _MISSING)) is not _MISSING:
                self._entries.move_to_end(key)
                self.counts["hits"] += 1
                return cast(T, value)
            creation = self._creations.setdefault(key, _Creation())
        try:
            with creation.turn:
                self.count("hits" if creation.done else "misses")
                if not creation.done:
                    creation.value, creation.done = create(), True
                    with self._lock:
                        self._entries[key] = creation.value
                    self._shrink_to(self.capacity)
                return cast(T, creation.value)
        finally:
            self._creations.pop(key, None)

    def add(self, key: Hashable, value: T) -> T:
        """Keeps a value that was missing, and is so quick to make that threads need not wait."""
        with self._lock:
            self.counts["misses"] += 1
            self._entries[key] = value
            while len(self._entries) > self.capacity:
                self._entries.popitem(last=False)
        return value

    def count(self, event: str) -> None:
        """Add one to a counter."""
        with self._lock:
            self.counts[event] += 1

    def resize(self, capacity: int) -> None:
        """Keep at most `capacity` entries from now on."""
        self.capacity = capacity
        self._shrink_to(capacity)

    def clear(self) -> None:
        """Drop every entry and reset the counters."""
        self._shrink_to(0)
        with self._lock:
            self.counts.clear()

    def _shrink_to(self, size: int) -> None:
        with self._lock:
            while len(self) > size:
                self._entries.popitem(last=False)

    def _forget_other_threads(self) -> None:
        # A forked child has none of the threads that held these locks.
        self._lock = threading.RLock()
        self._creations: dict[Hashable, _Creation] = {}


def _forget_other_threads() -> None:
    for each in list(_caches):
        each._forget_other_threads()


# A hook for each cache would keep it alive for ever, and with it a jitted function's weights.
_caches: WeakSet[LruCache] = WeakSet()
after_fork(_forget_other_threads)

primitives = LruCache()
kernels = LruCache()
# The sizes at which each layer was first seen.
first_sizes = LruCache()
# For an operator and its tensors' outlines: the `Family`, and what `any` means for the weights.
families = LruCache()
weights_layouts = LruCache()
# The general plan of each size class.
plans = LruCache()
# Each empties the cache of a function that is `remembered`.
_clearers: list[Callable[[], None]] = []


def remembered(capacity: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """As `lru_cache`, for a function whose results hold plans, which `cache_clear` must drop."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        cached = lru_cache(capacity)(function)
        _clearers.append(cached.cache_clear)
        return cached

    return decorate


@dataclass(frozen=True)
class CacheInfo:
    """What the caches have done since the start, or since `cache_clear()`.

    Attributes:
        hits: Primitives that were found in memory.
        misses: Primitives that had to be made, though perhaps from code that was at hand.
        disk_hits: Code objects that were loaded from disk.
        compiles: Code objects that LLVM compiled.
        size: Primitives that are in memory now.
        capacity: The most primitives, and the most code objects, that are kept.
    """

    hits: int
    misses: int
    disk_hits: int
    compiles: int
    size: int
    capacity: int


def cache_info() -> CacheInfo:
    """The hits, misses, disk hits, compiles and size of the caches."""
    return CacheInfo(
        hits=primitives.counts["hits"],
        misses=primitives.counts["misses"],
        disk_hits=kernels.counts["disk_hits"],
        compiles=kernels.counts["compiles"],
        size=len(primitives),
        capacity=primitives.capacity,
    )


def cache_clear() -> None:
    """Empty the in-memory caches and reset their counters. Existing primitives keep working."""
    for each in primitives, kernels, first_sizes, families, weights_layouts, plans:
        each.clear()
    for clear in _clearers:
        clear()


def set_primitive_cache_capacity(n: int) -> None:
    """Keep at most `n` primitives and `n` code objects in memory. The default is 1024."""
    capacity = checked_integer("set_primitive_cache_capacity: n", n, range(2**63))
    primitives.resize(capacity)
    kernels.resize(capacity)
