"""Pooling, norms, activations, losses and dropout, without PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import ops
from jitdnn.operators import eager
from jitdnn.operators.lookups import Gather
from jitdnn.reference import normalization, pooling, softmax
from tests.check import general_kernels
from tests.sweeps import each_value
from tests.targets import every_float_target

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def is_channels_last(array):
    return np.moveaxis(array, 1, -1).flags.c_contiguous


X = normal(2, 6, 6, 4).transpose(0, 3, 1, 2)
CHANNELS = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("op", "algorithm"),
    [(ops.max_pool, "pooling_max"), (ops.avg_pool, "pooling_avg_include_padding")],
)
def test_pooling_matches_the_reference(op, algorithm):
    y, pullback = ops.vjp(op, X, 3, 2, 1)
    geometry = {"kernel": (3, 3), "strides": (2, 2), "dilates": (0, 0), "padding_l": (1, 1)}
    geometry |= {"algorithm": algorithm, "dst_dims": y.shape}
    dy = normal(*y.shape)
    dx = pullback(dy)[0]
    assert_allclose(y, pooling.forward(X, **geometry), **CLOSE)
    assert_allclose(dx, pooling.backward(X, dy, **geometry), **CLOSE)
    assert is_channels_last(y)
    assert is_channels_last(dx)


RESIZINGS = [
    (ops.max_pool, {"kernel_size": 3, "stride": 2, "ceil_mode": True}),
    (ops.avg_pool, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    (ops.adaptive_avg_pool, {"output_size": 1}),
    (ops.adaptive_avg_pool, {"output_size": 7}),
    (ops.interpolate, {"scale_factor": 1.5}),
    (ops.interpolate, {"size": 48, "mode": "bilinear"}),
    (ops.local_response_norm, {"size": 5}),
]


def both_directions(op, x, options):
    y, pullback = ops.vjp(op, x, **options)
    return y, pullback(y)[0]


@each_value
@every_float_target
@pytest.mark.parametrize(("op", "options"), RESIZINGS)
def test_many_image_sizes_share_a_few_kernels(kernels, op, options):
    for size in np.random.default_rng(0).integers(20, 91, (60, 2)):
        both_directions(op, np.empty((1, 16, *size), np.float32), options)
    assert len(kernels) <= 2 * 4


@every_float_target
def test_a_window_that_is_the_whole_image_needs_no_kernel_of_its_own(kernels):
    for size in np.random.default_rng(0).integers(20, 91, (20, 2)).tolist():
        both_directions(ops.avg_pool, np.empty((1, 16, *size), np.float32), {"kernel_size": size})
    assert len(kernels) <= 2 * 4


@pytest.mark.parametrize(("op", "options"), RESIZINGS[1:6])
def test_bits_do_not_depend_on_the_sizes_that_came_before(op, options):
    """The two images are in one size class, and only the second needs a global sum in f64."""
    rng = np.random.default_rng(0)
    images = [rng.normal(size=(1, h, w, 4)).astype(np.float32) for h, w in [(34, 20), (63, 31)]]
    images = [image.transpose(0, 3, 1, 2) for image in images]
    with general_kernels():
        general = [both_directions(op, image, options) for image in images]
    for image, results in zip(images, general, strict=True):
        jitdnn.cache_clear()
        for one, other in zip(both_directions(op, image, options), results, strict=True):
            assert one.tobytes() == other.tobytes()


def test_batch_norm_matches_the_reference_and_updates_statistics():
    mean, variance, weight, bias = 0 * CHANNELS, CHANNELS.copy(), normal(4), normal(4, seed=1)
    y = ops.batch_norm(X, mean, variance, weight, bias, training=True, momentum=0.25)
    pair = np.stack([weight, bias])
    expected = normalization.forward(X, None, None, pair, kind="batch", epsilon=1e-5)[0]
    assert_allclose(y, expected, **CLOSE)
    assert_allclose(mean, 0.25 * X.mean((0, 2, 3)), **CLOSE)
    assert_allclose(variance, 0.75 + 0.25 * X.var((0, 2, 3), ddof=1), **CLOSE)


def test_cross_entropy_matches_the_reference():
    x, target = 50 * normal(4, 7), np.array([6, -100, 0, 3])
    loss, pullback = ops.vjp(ops.cross_entropy, x, target)
    logs, kept = softmax.forward(x, axis=1, is_log=True), target >= 0
    assert_allclose(loss, -logs[kept, target[kept]].mean(), **CLOSE)
    expected = (np.exp(logs) - (target[:, None] == np.arange(7))) * kept[:, None] / 3
    assert_allclose(pullback(1.0)[0], expected, **CLOSE)
    assert np.isnan(ops.cross_entropy(x, np.full(4, -100)))


def test_cross_entropy_of_masked_and_of_no_logits():
    x = np.array([[0, -np.inf, 0]], np.float32)
    assert_allclose(ops.cross_entropy(x, [2]), np.log(2), **CLOSE)
    assert np.isnan(ops.cross_entropy(x[:0], np.zeros(0, int)))
    assert ops.cross_entropy(x[:0], np.zeros(0, int), reduction="sum") == 0


def test_embedding_keeps_its_own_indices():
    weight, indices = normal(5, 3), np.array([4, 1, 4], np.int32)
    y, pullback = ops.vjp(ops.embedding, indices, weight, padding_idx=1)
    assert_array_equal(y, weight[indices])
    indices[:] = 2**30
    assert_array_equal(pullback(np.ones_like(y))[1][:, 0], [0, 0, 0, 0, 2])


def test_the_embedding_kernel_stays_inside_its_table():
    weight, y = normal(5, 3), np.empty((3, 3), np.float32)
    indices = np.array([[-7], [2], [2**31 - 1]], np.int32)
    eager.apply(Gather((0,)), {"src": weight, "indices_0": indices, "dst": y})
    assert_array_equal(y, weight[[0, 2, 4]])


def test_dropout_has_one_mask_for_a_seed():
    x, threads = np.ones((400, 500), np.float32), jitdnn.get_num_threads()
    y, pullback = ops.vjp(ops.dropout, x, 0.2, rng=5)
    assert set(np.unique(y)) == {0, 1.25}
    assert abs(y.mean() - 1) < 0.01
    assert_array_equal(pullback(x)[0], y)
    try:
        jitdnn.set_num_threads(3)
        assert_array_equal(ops.dropout(np.asfortranarray(x), 0.2, rng=np.random.default_rng(5)), y)
    finally:
        jitdnn.set_num_threads(threads)
    assert_array_equal(ops.dropout(x, training=False), x)
    assert not ops.dropout(x, 1).any()


CALLS = {
    "max_pool": lambda x, **out: ops.max_pool(x, 2, **out),
    "adaptive_avg_pool": lambda x, **out: ops.adaptive_avg_pool(x, 2, **out),
    "interpolate": lambda x, **out: ops.interpolate(x, scale_factor=2, **out),
    "batch_norm": lambda x, **out: ops.batch_norm(x, CHANNELS, CHANNELS, **out),
    "layer_norm": lambda x, **out: ops.layer_norm(x, 6, **out),
    "layer_norm of images": lambda x, **out: ops.layer_norm(x, (4, 6, 6), **out),
    "group_norm": lambda x, **out: ops.group_norm(x, 2, **out),
    "softmax": lambda x, **out: ops.softmax(x, 1, **out),
    "relu": ops.relu,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_layouts_and_out(call):
    y = call(X)
    assert is_channels_last(y)
    out = np.empty_like(y)[::-1]
    assert call(X, out=out) is out
    assert_allclose(out, y, **CLOSE)
    assert_allclose(call(X[::-1]), y[::-1], **CLOSE)
    assert call(X[:0]).shape == (0, *y.shape[1:])
    if y.shape == X.shape:
        x = X.copy("K")
        assert_allclose(call(x, out=x), y, **CLOSE)


def test_activations_take_any_rank_and_work_in_place():
    assert ops.relu(np.float32(-2)).shape == ()
    x = X.copy("K")
    assert ops.relu(x, inplace=True) is x
    assert_array_equal(x, np.maximum(X, 0))
    with pytest.raises(ValueError, match="inplace"):
        ops.vjp(ops.relu, x, inplace=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.max_pool(X, 7), "kernel_size"),
        (lambda: ops.max_pool(X, 2, padding=2), "padding"),
        (lambda: ops.max_pool(X, 2, 0), "stride"),
        (lambda: ops.max_pool(X, (2,)), "input"),
        (lambda: ops.max_pool(X, 2, return_indices=True), "return_indices"),
        (lambda: ops.avg_pool(X, 2, divisor_override=0), "divisor_override"),
        (lambda: ops.adaptive_avg_pool(X[:, :, :0], 1), "input"),
        (lambda: ops.interpolate(X), "size"),
        (lambda: ops.interpolate(X, 3, mode="bicubic"), "bicubic"),
        (lambda: ops.interpolate(X, 3, mode="linear"), "bilinear"),
        (lambda: ops.batch_norm(X, None, None), "running_mean"),
        (lambda: ops.batch_norm(X, [0.0] * 4, CHANNELS, training=True), "running_mean"),
        (lambda: ops.batch_norm(X, CHANNELS, CHANNELS, CHANNELS[:3]), "weight"),
        (lambda: ops.batch_norm(X[:1, :, 0, 0], None, None, training=True), "more than one"),
        (lambda: ops.layer_norm(X, (4,)), "normalized_shape"),
        (lambda: ops.group_norm(X, 3), "num_groups"),
        (lambda: ops.softmax(X, 4), "dim"),
        (lambda: ops.gelu(X, approximate="fast"), "approximate"),
        (lambda: ops.relu(X, out=CHANNELS), "out"),
        (lambda: ops.dropout(X, 1.5), "p "),
        (lambda: ops.dropout(X, rng="seed"), "rng"),
        (lambda: ops.cross_entropy(normal(2, 3), [0, 3]), "target has the value 3"),
        (lambda: ops.cross_entropy(normal(2, 3), [0, 2**32]), "target has the value"),
        (lambda: ops.cross_entropy(normal(2, 3), normal(2, 3)), "target"),
        (lambda: ops.embedding([-1], normal(2, 3)), "input has the value -1"),
        (lambda: ops.embedding([0], normal(2, 3), padding_idx=2), "padding_idx"),
    ],
)
def test_bad_input_is_refused_in_the_callers_terms(call, message):
    with pytest.raises(jitdnn.error, match=message):
        call()


def test_cross_entropy_tells_classes_apart_past_the_integers_that_f32_holds():
    logits = np.full(2**24 + 2, -np.inf, np.float16)
    logits[-2:] = 0, 1
    assert_allclose(ops.cross_entropy(logits, 2**24 + 1), np.log1p(np.exp(-1)), rtol=1e-3)


def test_log_softmax_keeps_the_digits_of_a_near_certainty():
    found = ops.log_softmax(np.float32([[0, -18, -18], [5, 5, -np.inf]]), 1)
    assert_allclose(found[:, 0], [-2 * np.exp(-18), -np.log(2)], rtol=1e-6)
