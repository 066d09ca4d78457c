import errno
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitdnn.runtime import disk_cache, host, tuning_records
from tests.stress.service import needs_linux, run

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs mode bits")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def entry(folder):
    disk_cache.store("key", b"code")
    (path,) = folder.iterdir()
    return path


def test_an_entry_is_found_by_its_key(entry):
    assert (disk_cache.load("key"), disk_cache.load("other")) == (b"code", None)
    assert disk_cache.usage() == (1, entry.stat().st_size)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda x: x[:-1], lambda x: x[:-1] + b"!"])
def test_a_damaged_entry_misses_and_is_replaced(entry, damage):
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.load("key") is None
    disk_cache.store("key", b"code")
    assert disk_cache.load("key") == b"code"


def test_an_entry_under_another_name_misses(folder, entry):
    disk_cache.store("other", b"other code")
    (other,) = set(folder.iterdir()) - {entry}
    other.replace(entry)
    assert disk_cache.load("key") is None


def test_a_change_of_source_or_llvm_misses(monkeypatch, tmp_path):
    def start_with(source):
        (tmp_path / "helper.py").write_text(source)
        monkeypatch.setattr(disk_cache, "_FINGERPRINT", disk_cache._fingerprint(tmp_path))
        return disk_cache.load("key")

    start_with("x = 1")
    disk_cache.store("key", b"code")
    assert (start_with("x = 2"), start_with("x = 1")) == (None, b"code")
    monkeypatch.setattr(disk_cache, "llvm_version_info", (99, 0, 0))
    assert start_with("x = 1") is None


@posix_only
def test_permissions_are_private(folder, entry):
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)


@posix_only
@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_what_others_can_write_is_not_used(folder, entry, mode):
    folder.chmod(mode)
    disk_cache.store("other", b"code")
    assert (disk_cache.load("key"), list(folder.iterdir())) == (None, [entry])
    folder.chmod(0o700)
    entry.chmod(mode)
    assert disk_cache.load("key") is None


@pytest.mark.parametrize("location", ["", os.path.join(__file__, "cache")])
def test_no_usable_folder_is_silent(monkeypatch, location):
    monkeypatch.setenv("JITDNN_CACHE_DIR", location)
    disk_cache.store("key", b"code")
    disk_cache.clear()
    assert (disk_cache.load("key"), disk_cache.usage()) == (None, (0, 0))


def test_a_failed_write_leaves_the_old_entry_and_no_litter(monkeypatch, folder, entry):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full_disk)
    disk_cache.store("key", b"new code")
    assert (disk_cache.load("key"), list(folder.iterdir())) == (b"code", [entry])


def test_concurrent_writers_leave_whole_entries():
    def store_and_load(payload):
        disk_cache.store("key", payload)
        return disk_cache.load("key")

    payloads = [bytes([n]) * 50_000 for n in range(32)]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(store_and_load, payloads)) <= set(payloads)


def test_clear_removes_only_our_files(folder, entry):
    for name in ("notes.txt", "my.kernel", f"{entry.name}.x1_z.partial"):
        (folder / name).touch()
    disk_cache.clear()
    assert sorted(os.listdir(folder)) == ["my.kernel", "notes.txt"]


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setenv("JITDNN_CACHE_MEGABYTES", "1")
    disk_cache.store("favourite", b"code")
    for number in range(100):
        disk_cache.store(str(number), bytes(30_000))
        for path in folder.iterdir():  # File times are coarse, so time is made to pass.
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert disk_cache.load("favourite") == b"code"
        assert disk_cache.usage()[1] <= 2**20
    assert (disk_cache.load("0"), disk_cache.load("99")) == (None, bytes(30_000))
    assert disk_cache.usage()[0] > 25


def test_what_a_killed_writer_left_is_removed_once_it_is_old(folder):
    folder.mkdir(mode=0o700)
    old, new, other = (folder / name for name in ("0" * 64, "1" * 64, "notes"))
    for path in old, new, other:
        path.with_suffix(".kernel.x.partial").write_text("half")
        os.utime(path.with_suffix(".kernel.x.partial"), None if path is new else (0, 0))
    disk_cache.store("key", b"code")
    assert {path.name[:5] for path in folder.glob("*.partial")} == {"11111", "notes"}


@posix_only
def test_a_folder_that_is_not_used_says_why(folder, entry):
    assert disk_cache.describe_folder() == str(folder)
    entry.chmod(0o664)
    assert "others can write: 1" in disk_cache.describe_folder()
    folder.chmod(0o775)
    assert "other users can write it" in disk_cache.describe_folder()


def huge(path):
    path.touch(0o600)
    os.truncate(path, 1 << 40)


def link_to_an_endless_device(path):
    path.symlink_to("/dev/zero")


def replace_and_rebuild(intruder):
    signal.alarm(10)
    cache_key, target = "problem", host.host_target()
    disk_cache.store("key", b"code")
    record = tuning_records.store(cache_key, target, {"depth": 1})
    for path in record, disk_cache._entry_path("key"):
        path.unlink()
        intruder(path)
    assert disk_cache.load("key") is tuning_records.load(cache_key, target) is None
    disk_cache.store("key", b"code")
    tuning_records.store(cache_key, target, {"depth": 2})
    assert disk_cache.load("key") == b"code"
    assert tuning_records.load(cache_key, target) == {"depth": 2}


def fifo(path):
    os.mkfifo(path, 0o600)


@needs_linux
@pytest.mark.parametrize("intruder", [fifo, huge, link_to_an_endless_device])
def test_what_cannot_be_an_entry_or_a_record_is_not_read(intruder):
    run(replace_and_rebuild, intruder)
