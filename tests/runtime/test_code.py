import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, SRC, WEIGHTS, memory
from jitdnn.runtime import code
from tests.check import inner_product_desc
from tests.targets import every_target


def layer(batch=8, outputs=5):
    kind, desc = inner_product_desc("forward", (batch, 7), outputs, ("ab", "ba", "ab"), bias=False)
    return kind(kind.primitive_desc(desc, jitdnn.engine()))


def works(primitive):
    x, w, y = np.ones((8, 7), np.float32), np.ones((7, 5), np.float32), np.empty((8, 5), np.float32)
    primitive({SRC: x, WEIGHTS: w.T, DST: y})
    return (y == 7).all()


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path))
    jitdnn.cache_clear()
    yield
    jitdnn.set_primitive_cache_capacity(1024)


def counts():
    info = jitdnn.cache_info()
    return info.hits, info.misses, info.compiles, info.disk_hits


def test_memory_then_disk_then_the_compiler():
    layer(batch=600), layer(batch=700), layer(batch=700), layer(batch=800)
    assert counts() == (1, 3, 2, 0)
    jitdnn.cache_clear()
    layer(batch=600)
    assert counts() == (0, 1, 0, 1)


def test_another_process_finds_the_code_on_disk():
    layer()
    script = "from tests.runtime.test_code import *; assert works(layer()); print(counts())"
    environment = os.environ | {"PYTHONHASHSEED": "11"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == "(0, 1, 0, 1)"


def test_damaged_code_is_rebuilt(tmp_path):
    layer()
    [entry] = (path for path in tmp_path.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-100] + bytes(100))
    jitdnn.cache_clear()
    assert works(layer())
    assert counts() == (0, 1, 1, 0)


def test_eviction_frees_code_once_no_primitive_uses_it():
    jitdnn.set_primitive_cache_capacity(1)
    first = layer()
    loaded = weakref.ref(code.kernel_code(first.get_primitive_desc().__lowered__.kernel)._loaded)
    engine = loaded()._engine
    layer(outputs=6)
    assert works(first)
    del first
    gc.collect()
    assert loaded() is None
    layer(outputs=7)
    assert engine.closed


@pytest.mark.parametrize("isa", ["sse2", "avx2", "avx512", "neon"])
@pytest.mark.parametrize("types", [("f16", "bf16"), ("f64", "f16"), ("f64", "s8"), ("f32", "f32")])
def test_code_calls_no_library(isa, types):
    engine = jitdnn.engine(isa=isa)
    src, dst = memory.desc((40, 900), types[0]), memory.desc((40, 900), types[1], "Ab16a")
    assembly = jitdnn.reorder.primitive_desc(engine, src, engine, dst).assembly()
    calls = [
        line.split() for line in assembly.splitlines() if line.split()[:1] in (["callq"], ["bl"])
    ]
    assert calls
    assert all(call[1].startswith(("reorder.", "*%")) or "(%r" in call[1] for call in calls)


@every_target
def test_batches_of_one_size_class_share_a_kernel(kernels):
    """The counts in this file rest on that. The first batch has a kernel of its own."""
    for batch in 600, 700, 800, 900:
        layer(batch)
    assert len(kernels) == 2
