"""What a call and a cached creation cost, on a layer so small that its kernel takes no time."""

import numpy as np
import pytest

import jitdnn
from jitdnn import BIAS, DST, SRC, WEIGHTS, memory

KIND, ENGINE = jitdnn.inner_product_forward, jitdnn.engine()
DIMS = {SRC: (1, 4), WEIGHTS: (4, 4), BIAS: (4,), DST: (1, 4)}


def describe():
    tensors = (memory.desc(dims, "f32") for dims in DIMS.values())
    return KIND.desc(jitdnn.prop_kind.forward_inference, *tensors)


def create(desc):
    return KIND(KIND.primitive_desc(desc, ENGINE))


@pytest.mark.benchmark(group="call", warmup=True, warmup_iterations=100)
@pytest.mark.parametrize("wrap", [np.asarray, memory.from_numpy], ids=["arrays", "memories"])
def test_call(benchmark, wrap):
    args = {key: wrap(np.ones(dims, np.float32)) for key, dims in DIMS.items()}
    benchmark(create(describe()), args)
    assert (np.asarray(args[DST]) == 5).all()


@pytest.mark.benchmark(group="call", warmup=True, warmup_iterations=100)
def test_pytorch_linear(benchmark):
    torch = pytest.importorskip("torch")
    tensors = [torch.ones(DIMS[key]) for key in (SRC, WEIGHTS, BIAS)]
    assert (benchmark(torch.nn.functional.linear, *tensors) == 5).all()


@pytest.mark.benchmark(group="creation")
def test_cached_primitive(benchmark):
    desc = describe()
    create(desc)
    misses = jitdnn.cache_info().misses
    benchmark(create, desc)
    assert jitdnn.cache_info().misses == misses


@pytest.mark.benchmark(group="creation")
def test_descriptors(benchmark):
    assert benchmark(describe) == describe()
