import gc
import inspect
import sys
from ctypes import addressof

import numpy as np
import pytest

import jitdnn
from jitdnn.core import heap, system
from tests.interrupts import after_each_interrupt

UNIT = heap.SMALLEST
pytestmark = pytest.mark.skipif(system.reserved_pages() is None, reason="there is no heap here")


@pytest.fixture
def own_heap(monkeypatch):
    own = heap._Heap(system.reserved_pages())
    monkeypatch.setattr(heap, "_heap", lambda: own)


def test_living_blocks_keep_their_bytes_and_dead_ones_join(own_heap):
    random, share, living = np.random.default_rng(0), heap.Share(200 * UNIT), {}
    start = addressof(share.take(UNIT))
    for mark in range(250):
        living[mark] = np.frombuffer(
            share.take(random.integers(UNIT, 3 * UNIT).item(), mark % 3 == 0), np.uint8
        )
        living[mark][:] = mark
        if len(living) > 12:
            victim = random.choice(list(living))
            assert (living.pop(victim) == victim).all()
        if mark % 50 == 0:
            heap.trim()
    living.clear()
    assert addressof(share.take(400 * UNIT)) == start


def test_lasting_blocks_gather_at_the_top(own_heap):
    share = heap.Share(10 * UNIT)
    start = addressof(share.take(4 * UNIT))
    lasting = [share.take(UNIT, lasts=True) for _ in range(2)]
    assert [addressof(each) - start for each in lasting] == [3 * UNIT, 2 * UNIT]


def test_lasting_blocks_stay_below_the_peak_where_gaps_have_raised_the_top(own_heap):
    share = heap.Share(10 * UNIT)
    first, fence = share.take(UNIT), share.take(UNIT)
    start = addressof(first)
    del first
    assert addressof(share.take(3 * UNIT)) == start + 2 * UNIT
    del fence
    assert addressof(share.take(UNIT, lasts=True)) == start + 3 * UNIT


def test_gaps_that_serve_nothing_lose_their_pages(own_heap):
    share, size = heap.Share(1 << 30), 16 << 20
    first, _fence = np.frombuffer(share.take(size), np.uint8), share.take(UNIT)
    first[:] = 1
    del first
    _larger = share.take(2 * size)
    assert heap._heap()._pages[:size].count(1) < size // 4


def test_it_holds_no_more_than_the_shares_allow(own_heap):
    share = heap.Share(UNIT)
    blocks = [share.take(UNIT) for _ in range(3)]
    assert [each is None for each in blocks] == [False, False, True]


def test_pages_go_with_a_share(own_heap):
    first, second = heap.Share(UNIT), heap.Share(UNIT)
    np.frombuffer(first.take(UNIT), np.uint8)[:] = 1
    assert np.frombuffer(first.take(UNIT), np.uint8).all()
    del second
    assert not np.frombuffer(first.take(UNIT), np.uint8).any()


def test_a_view_keeps_a_result_alive_beyond_its_function(own_heap):
    double, x = jitdnn.jit(lambda x: x + x), np.ones(UNIT, np.float32)
    address = double(x).ctypes.data
    kept = double(x)[::2].T
    assert kept.ctypes.data == address
    assert [double(n * x)[0] for n in range(4)] == [0, 2, 4, 6]
    del double
    gc.collect()
    assert (kept == 2).all()


def test_an_interrupt_anywhere_loses_no_block_and_frees_none(own_heap):
    share = heap.Share(5 * UNIT)
    dead, kept = share.take(UNIT), share.take(UNIT)
    start = addressof(dead)
    np.frombuffer(kept, np.uint8)[:] = 1
    del dead

    def work():
        share.take(UNIT), share.take(2 * UNIT)
        heap.trim()

    for _ in after_each_interrupt(work, heap.__file__):
        rest = share.take(UNIT), share.take(8 * UNIT)
        assert [addressof(each) - start for each in rest] == [0, 2 * UNIT]
        del rest
    assert np.frombuffer(kept, np.uint8).all()


def test_a_shares_finalizer_runs_no_generator_for_dynamo_to_refuse(own_heap):
    shares, codes = [heap.Share(UNIT)], []
    _block = shares[0].take(UNIT)
    sys.setprofile(lambda frame, *_: codes.append(frame.f_code))
    shares.clear()
    sys.setprofile(None)
    assert heap._Heap._trim.__code__ in codes
    assert not any(code.co_flags & inspect.CO_GENERATOR for code in codes)
