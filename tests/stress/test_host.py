"""Hosts that get in the way: a full disk, a kill, other writers, and no place for code."""

import ctypes
import errno
import mmap
import random
import signal
import sys
from unittest import mock

import numpy as np
import pytest

import jitdnn
from jitdnn.runtime import disk_cache, llvm
from tests.stress.service import Child, Product, check_copy, needs_linux, run

resource = pytest.importorskip("resource")
PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path / "cache"))
    jitdnn.cache_clear()
    return tmp_path / "cache"


def compile_with_room_for(size, is_fatal):
    """The system cuts each write off at `size` bytes, with an error or by killing the process."""
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    check_copy(5)


def test_a_kill_in_mid_write_leaves_no_entry(folder, stress):
    sizes = [0, 32, 500] if stress else [100]
    for size in sizes:
        Child(compile_with_room_for, size, True).finish(-signal.SIGXFSZ)
    assert sorted(path.stat().st_size for path in folder.glob("*.partial")) == sizes
    assert disk_cache.usage() == (0, 0)
    check_copy(5)
    jitdnn.cache_clear()
    check_copy(5)
    assert jitdnn.cache_info().disk_hits == 1


def test_a_full_disk_costs_only_time(folder):
    run(compile_with_room_for, 100, False)
    assert list(folder.iterdir()) == []


def share_the_folder(seed, rounds):
    rng = random.Random(seed)
    for _ in range(rounds):
        key = rng.randrange(40)
        payload = bytes([key]) * 50_000
        assert disk_cache.load(str(key)) in (None, payload)
        disk_cache.store(str(key), payload)
        if rng.random() < 0.03:
            jitdnn.cache_clear()
            check_copy(rng.randrange(2, 4))
        if rng.random() < 0.005:
            disk_cache.clear()


def test_processes_write_read_evict_and_clear_at_once(folder, stress):
    count, rounds = (4, 600) if stress else (2, 60)
    limit = {"JITDNN_CACHE_MEGABYTES": "1"}
    for child in [Child(share_the_folder, seed, rounds, **limit) for seed in range(count)]:
        child.finish()
    assert disk_cache.usage()[1] <= 2**20 * (1 + count / 8)
    assert not list(folder.glob("*.partial"))


def lose_executable_memory():
    product = Product()
    primitive = product.primitive()
    product.check(primitive)
    arguments = map(ctypes.c_ulong, (PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0))
    if ctypes.CDLL(None).prctl(PR_SET_MDWE, *arguments):
        return False
    product.check(primitive)
    jitdnn.cache_clear()
    jitdnn.set_num_threads(2)
    # A compile, code from disk, and the thread pool's code.
    for attempt in lambda: check_copy(77), product.primitive, lambda: product.check(primitive):
        with pytest.raises(jitdnn.error, match="forbids executable memory"):
            attempt()
    assert "run" in product.primitive_desc().assembly()
    return True


@needs_linux
def test_a_host_that_forbids_executable_memory_is_named():
    if not run(lose_executable_memory, JITDNN_NUM_THREADS="1"):
        pytest.skip("needs Linux 6.3")


@pytest.mark.parametrize(
    ("number", "status"), [(errno.EPERM, "runtime_error"), (errno.ENOMEM, "out_of_memory")]
)
def test_a_refusal_of_code_pages_has_its_status(number, status):
    jitdnn.cache_clear()
    refusing = mock.patch.object(
        llvm.binding, "check_jit_execution", side_effect=OSError(number, "")
    )
    with refusing, pytest.raises(jitdnn.error) as refusal:
        check_copy(5)
    assert refusal.value.status.name == status
    check_copy(5)


def load_code_among_distant_holes():
    """Leaves the system single pages to give, 3 GB apart, before any larger free range."""
    libc, word, gap, holes = ctypes.CDLL(None), ctypes.c_ssize_t, 3 << 30, 64
    reserve = ctypes.CFUNCTYPE(*[word] * 7)(("mmap", libc))
    release = ctypes.CFUNCTYPE(*[word] * 3)(("munmap", libc))
    inaccessible = 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0
    if (start := reserve(0, gap * holes, *inaccessible)) == -1:
        return False
    for size in 1 << 24, 1 << 18, mmap.PAGESIZE:
        while reserve(0, size, *inaccessible) > start:
            pass
    for hole in range(holes):
        release(start + hole * gap, mmap.PAGESIZE)
    x = np.linspace(-2, 2, 16, dtype=np.float32)
    assert np.allclose(jitdnn.ops.tanh(x), np.tanh(x))
    return True


@needs_linux
def test_code_and_its_constants_stay_together_in_a_crowded_address_space():
    if not run(load_code_among_distant_holes):
        pytest.skip("needs 192 GB of address space")
