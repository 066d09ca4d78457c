import functools
import gc
import itertools
import sys
from unittest import mock

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, ops
from jitdnn.core import buffers
from jitdnn.runtime import launch
from tests.stress.service import Product, check_copy, needs_linux, resident_bytes, run


def meet_new_kernels(warm_up, count):
    jitdnn.set_primitive_cache_capacity(4)
    for width in range(2, 2 + warm_up):
        check_copy(width)
    before, compiles = resident_bytes(), jitdnn.cache_info().compiles
    for width in range(1000, 1000 + count):
        check_copy(width)
    assert jitdnn.cache_info().compiles - compiles == count
    return (resident_bytes() - before) // count


@needs_linux
def test_new_kernels_through_a_small_cache_leave_little(stress):
    sizes = (40, 2000) if stress else (20, 40)
    assert run(meet_new_kernels, *sizes, JITDNN_CACHE_DIR="") < 20_000


def empty_bounded_caches():
    """Those of plans and descriptors take hundreds of shapes to fill, which is not a leak."""
    wrapper = type(functools.cache(id))
    for each in gc.get_objects():
        if type(each) is wrapper and each.cache_info().maxsize:
            each.cache_clear()
    gc.collect()


def meet_new_shapes(count):
    jitdnn.set_primitive_cache_capacity(4)

    def blocks_after(batches):
        for batch in batches:
            y, pullback = ops.vjp(ops.relu, np.ones((batch, 8), np.float32))
            assert pullback(y)[0].all()
        empty_bounded_caches()
        return sys.getallocatedblocks()

    before = blocks_after(range(100, 150))
    return (blocks_after(range(150, 150 + count)) - before) / count


def test_new_shapes_in_ops_leave_few_objects(stress):
    assert run(meet_new_shapes, 2000 if stress else 150) < 3


def caller(front_end, rows):
    """Gives a function that runs a layer at another size for each number below `rows`."""
    weights, engine = ones(8, 8), jitdnn.engine()
    filters = ops.pack(ones(4, 4, 3, 3))

    def matrix(m):
        return jitdnn.memory.desc((m, 8), "f32")

    def product(m):
        desc = jitdnn.matmul.desc(matrix(m), matrix(8), matrix(m))
        return jitdnn.matmul(jitdnn.matmul.primitive_desc(desc, engine))

    def multiply(primitive, m):
        primitive({jitdnn.SRC: ones(m, 8), jitdnn.WEIGHTS: weights, DST: ones(m, 8)})

    def image(number):
        return ones(1, 4, 65 + number // 128, 65 + number % 128)

    if front_end == "ops":

        def call(number):
            ops.conv(image(number), filters, epilogue="relu")
            y, pullback = ops.vjp(ops.linear, ones(rows + 1 + number, 8), weights)
            pullback(y)

        return call
    if front_end == "primitives":
        unsized = product(jitdnn.RUNTIME_DIM_VAL)
        return lambda n: [multiply(each, rows + 1 + n) for each in (unsized, product(rows + 1 + n))]
    import torch

    from jitdnn.torch import convert
    from jitdnn.torch.layer import LEAST_WORK

    LEAST_WORK.update(convolution=0, linear=0)  # This is a process of its own.
    layer = convert(torch.nn.Conv2d(4, 4, 3))
    return lambda number: layer(torch.from_numpy(image(number)))


def meet_new_sizes(front_end, count):
    """The objects, and the bytes of the process, that each size leaves once the caches are full."""
    filling = 1100
    call = caller(front_end, rows=1 << (filling + count).bit_length())
    # The largest come first, so that the scratch and the heap have no cause to grow later.
    numbers = iter(reversed(range(filling + count)))

    def usage_after(calls):
        for number in itertools.islice(numbers, calls):
            call(number)
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes(), jitdnn.cache_info().compiles

    before, after = usage_after(filling), usage_after(count)
    return [(late - early) / count for early, late in zip(before, after, strict=True)]


@needs_linux
@pytest.mark.parametrize("front_end", ["ops", "primitives", "torch"])
def test_memory_stays_flat_over_many_sizes(front_end, stress):
    if front_end == "torch":
        pytest.importorskip("torch")
    objects, resident, compiles = run(meet_new_sizes, front_end, 10_000 if stress else 400)
    assert objects < 0.5
    assert resident < (500 if stress else 4000)
    assert compiles == 0


def call_often(count):
    product = Product(4, 32, 16)
    primitive, args = product.primitive(), product.arguments()
    unusual = args | {jitdnn.BIAS: None}

    def usage_after(calls):
        for _ in range(calls):
            primitive(args)
            ops.linear(product.x, product.w)
        for _ in range(calls // 10):
            primitive(unusual)
        return np.array([resident_bytes(), sys.getallocatedblocks(), sys.getrefcount(product.x)])

    before = usage_after(3000)
    return usage_after(count) - before


@needs_linux
def test_calls_leave_nothing(stress):
    resident, blocks, references = run(call_often, 10**6 if stress else 20_000)
    assert resident < 256 << 10
    assert blocks < 100
    assert references == 0


def ones(*shape):
    return np.ones(shape, np.float32)


LSTM = {"weight_ih_l0": ones(16, 4), "weight_hh_l0": ones(16, 4)}
NEEDS_SCRATCH = {
    "conv": lambda: ops.conv(ones(1, 8, 9, 9), ones(8, 8, 3, 3), padding=1),
    "lstm": lambda: ops.lstm(ones(3, 2, 4), LSTM)[0],
    "linear": lambda: ops.linear(ones(96, 700), ones(200, 700)),
}


def no_memory():
    """A context in which this thread has no scratch, and the system gives none."""
    launch._scratch.space = launch._Scratch.space
    return mock.patch.multiple(
        buffers,
        HUGE_PAGE=1,
        system=mock.Mock(page_size=lambda: 1, **{"huge_pages.side_effect": OSError}),
    )


@pytest.mark.parametrize("op", NEEDS_SCRATCH.values(), ids=NEEDS_SCRATCH)
def test_an_op_without_scratch_raises_and_recovers(op):
    expected = op()
    with no_memory(), pytest.raises(jitdnn.OutOfMemoryError, match="could not allocate"):
        op()
    assert np.array_equal(op(), expected)


@pytest.mark.parametrize("unused", [{}, {jitdnn.BIAS: None}], ids=["usual", "unusual"])
def test_a_primitive_without_scratch_writes_nothing_and_recovers(unused):
    product = Product()
    primitive, args = product.primitive(), product.arguments()
    with no_memory(), pytest.raises(jitdnn.OutOfMemoryError):
        primitive(args | unused)
    assert np.isnan(args[DST]).all()
    product.check(primitive)


@pytest.mark.parametrize("size", [2**56, 2**63, 2**70])
@pytest.mark.parametrize("has_huge_pages", [True, False])
def test_no_size_gives_another_error(monkeypatch, size, has_huge_pages):
    if not has_huge_pages:
        monkeypatch.setattr(buffers.system, "huge_pages", lambda *sizes: None)
    with pytest.raises(jitdnn.OutOfMemoryError):
        buffers.allocate(size)
