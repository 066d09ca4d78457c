import ctypes
import gc
import os
import re
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import jitdnn
from jitdnn.core import system
from jitdnn.runtime import code, perf_map, threads
from tests.runtime.test_code import layer, works

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="perf is Linux's")
real_path = system.perf_map_path


@pytest.fixture(autouse=True)
def map_file(tmp_path, monkeypatch):
    monkeypatch.setenv("JITDNN_PERF_MAP", "1")
    monkeypatch.setattr(perf_map, "_listed", [])
    monkeypatch.setattr(system, "perf_map_path", lambda: str(tmp_path / Path(real_path()).name))
    jitdnn.cache_clear()
    return Path(system.perf_map_path())


def entries(path):
    lines = (line.split(" ", 2) for line in path.read_text().splitlines())
    return [(int(start, 16), int(size, 16), name) for start, size, name in lines]


def test_the_map_is_where_perf_looks():
    assert real_path() == f"/tmp/perf-{os.getpid()}.map"


def test_every_function_is_listed_under_the_name_of_its_dump(map_file, tmp_path, monkeypatch):
    monkeypatch.setenv("JITDNN_DUMP", str(tmp_path))
    pd = layer().get_primitive_desc()
    [dumped] = tmp_path.glob("*.ll")
    label = dumped.stem.removeprefix("inner_product_forward_")
    starts = {name: start for start, _, name in entries(map_file)}
    defined = re.findall(r"define .*?@([\w.]+)", pd.llvm_ir())
    assert starts.keys() == {f"jitdnn:{function} [{label}]" for function in defined}
    loaded = code.kernel_code(pd.__lowered__.kernel)
    for name, function in ("run", loaded.address), ("scratch_bytes", loaded.scratch_bytes):
        address = ctypes.cast(function, ctypes.c_void_p).value
        assert starts[f"jitdnn:{name} [{label}]"] == address


def test_names_and_addresses_are_never_shared(map_file):
    for outputs in 5, 6:
        layer(outputs=outputs)
        jitdnn.cache_clear()
        gc.collect()
    listed = sorted(entries(map_file))
    assert len({name for *_, name in listed}) == len(listed)
    for (start, size, _), (following, *_) in pairwise(listed):
        assert start < start + size <= following


def test_code_from_disk_is_listed(map_file):
    layer()
    names = [name for *_, name in entries(map_file)]
    jitdnn.cache_clear()
    layer()
    assert jitdnn.cache_info().disk_hits == 1
    assert [name for *_, name in entries(map_file)] == names * 2


def test_the_pool_is_listed(map_file):
    addresses = tuple(map(threads._code.__wrapped__().address, ["parallel", "serve"]))
    starts = {name.split()[0]: start for start, _, name in entries(map_file)}
    assert (starts["jitdnn:parallel"], starts["jitdnn:serve"]) == addresses


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_map_of_its_own(map_file):
    layer()
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    assert entries(map_file.with_name(f"perf-{child}.map")) == entries(map_file)


def test_lines_of_other_compilers_stay(map_file):
    map_file.write_text("10 8 py::main\n")
    layer()
    assert entries(map_file)[0] == (16, 8, "py::main")


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
def test_only_a_plain_file_is_written(map_file, tmp_path, plant):
    (other := tmp_path / "other").write_text("kept")
    plant(other, map_file)
    with pytest.warns(RuntimeWarning, match="JITDNN_PERF_MAP: cannot write"):
        assert works(layer())
    assert other.read_text() == "kept"


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_is_written_unless_asked(map_file, monkeypatch, value):
    monkeypatch.setenv("JITDNN_PERF_MAP", value)
    layer()
    assert not map_file.exists()


def test_a_bad_value_is_named(monkeypatch):
    monkeypatch.setenv("JITDNN_PERF_MAP", "yes")
    with pytest.raises(jitdnn.error, match="JITDNN_PERF_MAP is 'yes', but must be 0 or 1"):
        layer()
