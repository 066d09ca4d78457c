import ctypes
import os
import re
import sys
from pathlib import Path

import pytest

from jitdnn.core import system


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Builds the files of a Linux machine with 16 CPUs."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(system, "_sysctl", lambda _: b"")
    for name, folder in {"_PROC": "proc", "_CGROUPS": "cg", "_CPU_CACHES": "cache"}.items():
        monkeypatch.setattr(system, name, tmp_path / folder)

    def build(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return build


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("", {}, 16),
        ("0::/", {"cg/cpu.max": "max 100000"}, 16),
        ("0::/", {"cg/cpu.max": "6400000 100000"}, 16),
        ("0::/", {"cg/cpu.max": "5000 100000"}, 1),
        ("0::/a/b", {"cg/a/b/cpu.max": "800000 100000", "cg/a/cpu.max": "250000 100000"}, 3),
        ("4:cpu,cpuacct:/hidden", {"cg/cpu/cpu.cfs_quota_us": 4, "cg/cpu/cpu.cfs_period_us": 2}, 2),
        ("4:cpu:/", {"cg/cpu/cpu.cfs_quota_us": -1, "cg/cpu/cpu.cfs_period_us": 100000}, 16),
        ("nonsense", {"cg/cpu.max": "1 0"}, 16),
    ],
)
def test_usable_cpus_respect_affinity_and_quotas(machine, groups, files, cpus):
    machine({"proc/self/cgroup": groups, **files})
    assert system.usable_cpus() == cpus


def test_cache_sizes(machine):
    assert system.cache_sizes.__wrapped__() == (None, None)
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "2M")]
    for index, values in enumerate(caches):
        names = (f"cache/index{index}/{name}" for name in ("level", "type", "size"))
        machine(dict(zip(names, values, strict=True)))
    assert system.cache_sizes.__wrapped__() == (48 << 10, 2 << 20)


def test_cpu_model(machine):
    assert system.cpu_model.__wrapped__()
    machine({"proc/cpuinfo": "model\t\t: 85\nmodel name\t: Fast Chip 9\nflags\t: fpu"})
    assert system.cpu_model.__wrapped__() == "Fast Chip 9"


@pytest.mark.skipif(sys.platform == "win32", reason="SwitchToThread may return anything")
def test_the_yield_function_can_be_called():
    assert ctypes.CFUNCTYPE(ctypes.c_int)(system.yield_address())() == 0


@pytest.mark.parametrize(
    ("entries", "features"),
    [
        ({16: 0x8FF}, set()),
        ({16: 1 << 20}, {"dotprod"}),
        ({16: 1 << 20, 26: 1 << 13}, {"dotprod", "i8mm"}),
        ({26: 1 << 14}, {"bf16"}),
    ],
)
def test_arm_features_on_linux(machine, monkeypatch, entries, features):
    monkeypatch.setattr(system, "_auxiliary_value", lambda entry: entries.get(entry, 0))
    assert system.arm_features() == features


def test_a_system_without_any_of_linux_still_gets_answers(machine, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system, "_sysctl", lambda name: bytes([name.endswith("DotProd"), 0, 0, 0]))
    monkeypatch.delattr(os, "sched_getaffinity")
    assert system.usable_cpus() == os.cpu_count()
    assert system.arm_features() == {"dotprod"}
    assert system.busy_seconds() is system.huge_pages(1 << 22, 1 << 22) is None
    assert not system.has_perf()
    assert not system.is_forked()


def test_no_other_module_depends_on_the_operating_system():
    stray = re.compile(
        r"""["']/(proc|sys|tmp|dev)\b|madvise|getauxval|sched_\w+|sysconf\(|sysctl|register_at_fork"""
        r"|sys\.platform|os\.(name|uname|fork|gete?uid|O_NOFOLLOW|O_NONBLOCK)\b|CDLL\(None|windll"
        r"|(import|from) (fcntl|mmap|pwd|resource|termios)\b"
    )
    own = Path(system.__file__)
    users = {path for path in own.parents[1].rglob("*.py") if stray.search(path.read_text())}
    assert users == {own}
