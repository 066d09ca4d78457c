"""Sizes that vary share a few general kernels, which give the bits that specialised ones do."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import jitdnn
from jitdnn import memory, ops, prop_kind
from jitdnn.operators.size_classes import image_classes, octave
from jitdnn.reference import inner_product, matmul
from tests.check import (
    DIRECTIONS,
    ISAS,
    assert_same_bits,
    check,
    convolution_desc,
    describe,
    general_kernels,
    inner_product_desc,
    run_guarded,
)
from tests.sweeps import each_value
from tests.targets import every_float_target

LAST = "acdb", (), "acdb"
every_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def general(kind, desc, isa=None):
    with general_kernels():
        return describe(kind, desc, isa)


def count_checked_kernels(made, isa=None):
    """Checks problems on their general kernels, and gives the count of those."""
    kernels = set()
    for kind, desc, reference in made:
        kernels.add(repr(check(kind, general(kind, desc, isa), reference).__lowered__.kernel))
    return len(kernels)


def matmul_desc(m, k, n, tag=(), dtypes=("f32",) * 3):
    x, w, y = map(memory.desc, [(m, k), (k, n), (m, n)], dtypes, [(), tag, ()])
    return jitdnn.matmul, jitdnn.matmul.desc(x, w, y), matmul.forward


def zeros(*shape):
    return np.zeros(shape, np.float32)


# The classes themselves


def test_every_size_lies_in_its_own_range():
    for size in range(1, 1100):
        assert size in octave(size)
        for other, dilation in (1, 1), (size // 2 + 1, 1), (3 * size, 1), (size, 6):
            sizes = {"height": size, "width": other}
            ranges = image_classes(sizes, dict.fromkeys(sizes, dilation))
            assert all(sizes[axis] in ranges[axis] for axis in sizes)


def test_the_layers_of_a_network_change_class_at_the_same_inputs():
    def classes(side):
        sizes = ({"height": -(-side // stride)} for stride in (1, 2, 4, 8, 16, 32))
        return [image_classes(each, {"height": 1}) for each in sizes]

    assert [side for side in range(130, 1100) if classes(side) != classes(side - 1)] == [
        257,
        513,
        1025,
    ]


@every_float_target
@pytest.mark.parametrize(("side", "tile"), [(12, "4x4"), (13, "5x5"), (14, "5x5"), (16, "4x4")])
def test_a_small_image_gets_the_winograd_tile_that_fits_it(kernels, side, tile):
    x, w = zeros(8, 128, side, side), zeros(128, 128, 3, 3)
    [kernel] = ops.kernels(ops.conv, x, w, padding=1)
    assert kernel.plan["tile"] == tile


# Every edge of a tile, between guard pages


@pytest.mark.parametrize("tag", ["ab", "ba"])
def test_a_product_is_right_at_every_remainder(tag):
    sizes = zip(range(33, 65), range(64, 32, -1), range(65, 129, 2), strict=True)
    assert count_checked_kernels(matmul_desc(m, k, n, tag) for m, k, n in sizes) == 1


def test_integers_are_exact_at_every_remainder_of_k():
    rng = np.random.default_rng(0)
    for k in range(1030, 1035):
        kind, desc, _ = matmul_desc(3, k, 5, dtypes=("u8", "s8", "s32"))
        a, b = rng.integers(200, 256, (3, k), np.uint8), rng.integers(-128, -99, (k, 5), np.int8)
        found = run_guarded(kind, general(kind, desc), {jitdnn.SRC: a, jitdnn.WEIGHTS: b})
        assert np.array_equal(found[jitdnn.DST], a.astype(int) @ b.astype(int))


@every_direction
@pytest.mark.parametrize(
    ("channels", "layer"),
    [
        (5, {"outputs": 20, "taps": 3, "left": 1}),
        (5, {"outputs": 2, "taps": 3, "strides": 2, "right": 1, "tags": LAST}),
        (8, {"outputs": 8, "taps": 3, "left": 1, "groups": 8, "tags": LAST}),
        (8, {"outputs": 8, "taps": 3, "left": 1, "algorithm": "winograd"}),
        (3, {"outputs": 4, "taps": 4, "strides": 2, "left": 1, "family": "deconvolution"}),
    ],
    ids=["padded", "strided", "depthwise", "winograd", "transposed"],
)
def test_a_convolution_is_right_at_every_remainder(direction, channels, layer, stress):
    sides = zip(range(17, 65), [*range(26, 65), *range(26, 35)], strict=True)
    sides = list(sides)[:: 1 if stress else 13]
    made = (convolution_desc(direction, (1, channels, *side), **layer) for side in sides)
    assert count_checked_kernels(made) == 1


def test_a_kernel_may_be_longer_than_half_of_the_image():
    made = (convolution_desc("forward", (1, 2, side, side), 3, 35) for side in (37, 41))
    assert count_checked_kernels(made) == 1


def test_softmax_is_right_at_every_remainder():
    rng = np.random.default_rng(0)
    for length in range(65, 129):
        x = rng.normal(size=(5, length)).astype(np.float32)
        expected = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(-1, keepdims=True)
        np.testing.assert_allclose(ops.softmax(x, -1), expected, rtol=1e-5)


def test_sizes_0_and_1_may_come_among_the_others():
    rng = np.random.default_rng(0)
    for m, k, n in (7, 6, 5), (6, 5, 7), (0, 5, 7), (6, 0, 7), (6, 5, 0), (1, 5, 7), (6, 1, 1):
        a, b = rng.normal(size=(m, k)), rng.normal(size=(k, n))
        np.testing.assert_allclose(ops.matmul(a, b), a @ b, atol=1e-12)
    w = rng.normal(size=(3, 2, 1))
    for batch, width in (3, 9), (3, 10), (0, 10), (3, 1):
        x = rng.normal(size=(batch, 2, width))
        np.testing.assert_allclose(ops.conv(x, w), w[:, :, 0] @ x, atol=1e-12)


# The same bits


@pytest.mark.parametrize("isa", ISAS[-2:])
@pytest.mark.parametrize(
    "problem",
    [(1, 70, 37, "ba"), (2, 70, 1, "ba"), (20, 600, 300, "ab"), (3, 2100, 5, "ab")],
    ids=["dots", "few dots", "K blocks", "parts"],
)
def test_a_product_has_the_same_bits(problem, isa):
    assert_same_bits(*matmul_desc(*problem)[:2], isa)


@every_direction
@pytest.mark.parametrize(
    "layer",
    [((3, 120, 9, 13), 20, "direct"), ((5, 2, 37, 30), 2, "direct"), ((5, 8, 37, 30), 8, "auto")],
    ids=["deep", "few channels", "auto"],
)
def test_a_convolution_has_the_same_bits(direction, layer):
    src, outputs, algorithm = layer
    assert_same_bits(*convolution_desc(direction, src, outputs, 3, left=1, algorithm=algorithm)[:2])


@pytest.mark.parametrize("dims", [(5, 3, 23), (3, 3, 2500), (40, 3, 45)])
@pytest.mark.parametrize(("name", "tag"), [("layer", "abc"), ("batch", "acb")])
def test_a_norm_has_the_same_bits(name, tag, dims):
    kind, data = getattr(jitdnn, f"{name}_normalization_forward"), memory.desc(dims, "f32", tag)
    flags = jitdnn.normalization_flags.use_scale_shift
    assert_same_bits(kind, kind.desc(prop_kind.forward_training, data, 0.1, flags))


def test_earlier_sizes_change_no_bit():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=dims).astype(np.float32) for dims in [(2, 16, 23, 23), (16, 16, 3, 3)])
    first = ops.conv(x, w, padding=1)
    jitdnn.cache_clear()
    ops.conv(x[:, :, 1:], w, padding=1)
    (kernel,) = ops.kernels(ops.conv, x, w, padding=1)
    assert kernel.sizes["height"] == 23
    assert ops.conv(x, w, padding=1).tobytes() == first.tobytes()


def test_clearing_the_caches_forgets_which_kernel_a_descriptor_got():
    def is_general(rows):
        return bool(describe(*matmul_desc(rows, 8, 8)[:2]).__lowered__.sizes)

    assert [is_general(rows) for rows in (5, 6)] == [False, True]
    jitdnn.cache_clear()
    assert [is_general(rows) for rows in (6, 5)] == [False, True]


def test_threads_may_call_with_different_sizes_at_once():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(24, 40))
    inputs = [rng.normal(size=(rows, 40)) for rows in rng.integers(33, 300, 200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(ops.linear, weight=weights), inputs))
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_allclose(y, x @ weights.T, atol=1e-12)


def test_a_general_plan_may_be_passed_back():
    kind, desc = inner_product_desc("forward", (5, 64), 256, ("any",) * 3)
    plan = general(kind, desc).plan
    assert check(kind, describe(kind, desc, plan=plan), inner_product.forward).plan == plan


# Few kernels


@every_float_target
def test_image_sizes_share_few_kernels(kernels):
    weights = zeros(32, 32, 3, 3)
    for height, width in np.random.default_rng(0).integers(20, 91, (60, 2)):
        ops.conv(zeros(1, 32, height, width), weights, padding=1)
    assert len(kernels) <= 8


@each_value
@pytest.mark.parametrize("is_view", [False, True])
@every_float_target
def test_attention_over_a_growing_cache_needs_few_kernels(kernels, is_view):
    whole = zeros(1, 4, 200, 64)
    for length in range(2, 201):
        cache = whole[:, :, :length] if is_view else zeros(1, 4, length, 64)
        ops.matmul(ops.softmax(ops.matmul(zeros(1, 4, 1, 64), cache.mT), -1), cache)
    assert len(kernels) <= 20


@every_float_target
def test_a_stride_that_varies_is_a_run_time_value(kernels):
    weights = zeros(8, 8)
    for length in range(2, 50):
        ops.linear(zeros(2, length, 8)[:, 0], weights)
    assert len(kernels) == 2
