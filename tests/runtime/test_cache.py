import multiprocessing
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.runtime import cache
from jitdnn.runtime.cache import CacheInfo, LruCache

PATIENCE = 30  # seconds before a deadlock counts as a failure


class Code:
    """A value whose release can be seen."""


@contextmanager
def creating(lru, key):
    """Holds another thread in the middle of creating `key`."""
    started, finish = threading.Event(), threading.Event()

    def create():
        started.set()
        finish.wait(PATIENCE)
        return "first"

    with ThreadPoolExecutor(8) as pool:
        pool.submit(lru.get_or_create, key, create)
        assert started.wait(PATIENCE)
        try:
            yield pool
        finally:
            finish.set()


def test_the_least_recently_used_entry_is_freed():
    lru = LruCache(2)
    values = {key: weakref.ref(lru.get_or_create(key, Code)) for key in "abac"}
    assert [key for key, value in values.items() if value()] == ["a", "c"]
    assert lru.counts == {"hits": 1, "misses": 3}


def test_capacity_zero_keeps_nothing():
    lru = LruCache(0)
    assert lru.get_or_create("a", Code) is not lru.get_or_create("a", Code)
    assert len(lru) == 0


def test_a_signal_handler_may_ask_for_the_value_that_is_being_created():
    lru = LruCache()
    with lru._lock:
        assert lru.get_or_create("a", lambda: lru.get_or_create("a", lambda: 1)) == 1


def test_a_failure_is_not_remembered():
    lru = LruCache()
    with pytest.raises(ZeroDivisionError):
        lru.get_or_create("a", lambda: 1 / 0)
    assert lru.get_or_create("a", lambda: 1) == 1


def test_one_key_is_created_once_while_other_keys_go_ahead():
    lru = LruCache()
    with creating(lru, "a") as pool:
        waiters = [pool.submit(lru.get_or_create, "a", lambda: "again") for _ in range(4)]
        assert lru.get_or_create("b", lambda: "other") == "other"
        assert len(lru) == 1
    assert [waiter.result() for waiter in waiters] == ["first"] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    lru = LruCache()
    child = multiprocessing.get_context("fork").Process(target=lru.get_or_create, args=("a", Code))
    with creating(lru, "a"), lru._lock:
        child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


def test_library_controls(monkeypatch):
    monkeypatch.setattr(cache, "primitives", LruCache())
    monkeypatch.setattr(cache, "kernels", LruCache())
    for key in "abca":
        cache.primitives.get_or_create(key, Code)
        cache.kernels.get_or_create(key, Code)
    for event in ("compiles", "compiles", "disk_hits"):
        cache.kernels.count(event)

    cache.set_primitive_cache_capacity(2)
    assert cache.cache_info() == CacheInfo(1, misses=3, disk_hits=1, compiles=2, size=2, capacity=2)
    assert len(cache.kernels) == 2
    cache.cache_clear()
    assert (cache.cache_info(), len(cache.kernels)) == (CacheInfo(0, 0, 0, 0, 0, capacity=2), 0)
    with pytest.raises(InvalidArgumentsError, match="n is -1"):
        cache.set_primitive_cache_capacity(-1)
