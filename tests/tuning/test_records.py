import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import jitdnn
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.problems.options import Settings
from jitdnn.codegen.target import TARGETS
from jitdnn.runtime import disk_cache, host, plan_revision, private_files, tuning_records

posix = pytest.mark.skipif(os.name != "posix", reason="needs mode bits")


@pytest.fixture
def record(toy):
    return tuning_records.store(toy().cache_key, toy().__lowered__.kernel.target, {"block": 4})


def test_a_version_1_record_is_still_found_and_used(folder, monkeypatch):
    """If this fails, users lose their tuning: mend the code, and leave the file as it is."""
    monkeypatch.setattr(tuning_records, "cpu_model", lambda: "Example CPU")
    monkeypatch.setattr(host, "target_for", lambda isa: TARGETS["avx2"])
    folder.mkdir(mode=0o700)
    [kept] = Path(__file__).with_name("records").glob("*.v1.json")
    Path(shutil.copy(kept, folder)).chmod(0o600)
    pd = DRIVERS["ip"]("mb64ic512oc256", Settings()).primitive_desc(jitdnn.engine())
    assert "plan (tuned)" in pd.explain()
    assert pd.plan.items() >= json.loads(kept.read_text())["plan"].items()


def test_a_record_serves_any_thread_count_but_one_cpu(toy, record, monkeypatch):
    threads = jitdnn.get_num_threads()
    monkeypatch.setattr("jitdnn.runtime.settings._num_threads", threads + 1)
    assert toy().plan["block"] == 4
    monkeypatch.setattr(tuning_records, "cpu_model", lambda: "another")
    plan_revision.advance()
    assert toy().plan["block"] == 8


def test_a_record_that_another_process_adds_is_found(toy, record, folder):
    aside = record.rename(folder.parent / record.name)
    os.utime(folder, (0, 0))
    assert not tuning_records.exist()
    aside.rename(record)
    assert toy().plan["block"] == 4


def test_creating_a_descriptor_again_reads_no_file(toy, record, monkeypatch):
    toy()
    monkeypatch.delattr(private_files, "read_private")
    assert toy().plan["block"] == 4


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"cache_key": "another"},
        {"plan": {"gone": 1}},
        {"plan": {"block": 99}},
        {"plan": {"block": [4]}},
        {"plan": {"block": 4.0}},
        {"plan": None},
        b"",
        b'{"version": 1, "pl',
        b"\xff\xfe\x00",
        b"[]",
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_a_useless_record_is_passed_over_and_kept(toy, record, change):
    if isinstance(change, dict):
        change = json.dumps(json.loads(record.read_text()) | change).encode()
    record.write_bytes(change)
    assert "plan (default)" in toy().explain()
    assert record.read_bytes() == change


def test_tuning_again_sets_an_unreadable_record_aside(toy, record):
    record.write_text('{"version": 2}')
    tuning_records.store(toy().cache_key, toy().__lowered__.kernel.target, {"block": 2})
    assert toy().plan["block"] == 2
    assert record.with_suffix(".unreadable").read_text() == '{"version": 2}'


@posix
def test_records_are_private(toy, record, folder):
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, record)] == [0o700, 0o600]
    record.chmod(0o666)
    assert toy().plan["block"] == 8


def test_a_failed_write_leaves_the_old_record(toy, record, folder, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr(disk_cache.os, "replace", fail)
    with pytest.raises(OSError, match="disk full"):
        tuning_records.store(toy().cache_key, toy().__lowered__.kernel.target, {"block": 2})
    assert (list(folder.iterdir()), toy().plan["block"]) == ([record], 4)
