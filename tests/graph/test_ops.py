"""Every function of `ops` gives the same under `jit` and `grad` as it does by itself."""

from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitdnn
from jitdnn import ops
from jitdnn.core.activations import ACTIVATIONS
from jitdnn.ops._trees import flatten, mapped
from tests.graph.movement import random

IMAGE, ROWS = random(2, 4, 6, 5), random(2, 3, 8)
IDS, LABELS = np.array([[4, 1, 4], [0, 1, 4]]), np.array([2, -100, 0, 7, 2], np.int32)
CHANNEL, POSITIVE = random(4), random(4) ** 2 + 0.5
STEPS = random(4, 2, 3)


def recurrent_weights(gates, layers=1, directions=1):
    shapes = {}
    for layer in range(layers):
        for end in ["", "_reverse"][:directions]:
            shapes[f"weight_ih_l{layer}{end}"] = 5 * gates, 5 * directions if layer else 3
            shapes[f"weight_hh_l{layer}{end}"] = 5 * gates, 5
            shapes[f"bias_ih_l{layer}{end}"] = shapes[f"bias_hh_l{layer}{end}"] = (5 * gates,)
    return {name: random(*shape) / (2 + n) for n, (name, shape) in enumerate(shapes.items())}


def case(name, *args, long=False, **options):
    """A long one runs only with --stress."""
    return SimpleNamespace(
        name=name, op=partial(getattr(ops, name), **options), args=args, long=long
    )


CASES = [
    *(case(name, ROWS, long=name != "relu") for name in ACTIVATIONS),
    case("adaptive_avg_pool", IMAGE, output_size=(2, None)),
    case("avg_pool", IMAGE[0], kernel_size=(3, 2), padding=1),
    case("batch_norm", IMAGE, None, None, CHANNEL, POSITIVE, training=True),
    case("batch_norm", IMAGE, CHANNEL, POSITIVE, POSITIVE, CHANNEL),
    case("conv", IMAGE, random(6, 2, 3, 3), random(6), groups=2, padding="same", epilogue="relu"),
    case("conv_transpose", IMAGE, random(4, 3, 2, 2), stride=2, long=True),
    case("cross_entropy", random(5, 8), LABELS),
    case(
        "cross_entropy",
        random(5, 8),
        LABELS % 8,
        random(8) ** 2,
        ignore_index=2,
        label_smoothing=0.1,
    ),
    case("cross_entropy", random(2, 5, 3), IDS.astype(np.uint8), reduction="none"),
    case("cross_entropy", random(5), np.array(3), reduction="sum", long=True),
    case("dropout", ROWS, p=0.3, rng=1),
    case("dropout", ROWS, training=False),
    case("embedding", IDS, random(5, 20)),
    case("embedding", IDS, random(5, 20), padding_idx=1, scale_grad_by_freq=True),
    case("embedding", np.array(2), random(5, 1), long=True),
    case("group_norm", IMAGE, num_groups=2, long=True),
    case("gru", STEPS[:, 0], recurrent_weights(3), random(1, 5), long=True),
    case("instance_norm", IMAGE, None, None, POSITIVE, CHANNEL, long=True),
    case("interpolate", IMAGE, scale_factor=1.5, mode="bilinear", long=True),
    case("interpolate", IMAGE, size=(12, 3)),
    case("layer_norm", ROWS.swapaxes(0, 1), normalized_shape=8, long=True),
    case("linear", ROWS, random(5, 8), random(1), long=True),
    case("local_response_norm", IMAGE, size=3, long=True),
    case("log_softmax", ROWS, dim=1, long=True),
    case(
        "lstm",
        STEPS,
        recurrent_weights(4, 2, 2),
        (random(4, 2, 5), None),
        np.array([4, 2]),
        long=True,
    ),
    case("matmul", ROWS, random(8), long=True),
    case("max_pool", IMAGE, kernel_size=2, ceil_mode=True, long=True),
    case("mse_loss", ROWS, random(3, 1)),
    case("pad", IMAGE, pad=(1, 2, 3, -1), mode="reflect"),
    case("prelu", IMAGE, CHANNEL),
    case("rms_norm", ROWS, normalized_shape=8),
    case("rnn", STEPS, recurrent_weights(1, 2), random(2, 2, 5), np.array([0, 3])),
    case("softmax", ROWS, dim=-1, long=True),
]
# These have tests of their own.
OTHERS = {"PackedWeight", "kernels", "pack", "scaled_dot_product_attention", "stop_gradient", "vjp"}
OTHERS |= {"QuantizedWeight", "dequantize_linear", "quantize", "quantize_linear"}


def leaves(tree):
    found = []
    flatten(tree, found)
    return found


def assert_same(found, expected, tolerance=2e-5):
    for own, other in zip(leaves(found), leaves(expected), strict=True):
        assert own.dtype == other.dtype
        own, other = own.astype(np.float64), other.astype(np.float64)
        assert_allclose(own, other, rtol=tolerance, atol=tolerance, strict=True)


def compare(op, args, tolerance=2e-5, jitted=None):
    y, pullback = ops.vjp(op.func, *args, **op.keywords)
    dy = mapped(lambda each: random(*each.shape, dtype=each.dtype), y)
    expected = pullback(dy)
    wrt = tuple(position for position, each in enumerate(expected) if each is not None)

    def both(args, dy):
        y, pullback = ops.vjp(op, *args, wrt=wrt)
        return y, pullback(dy)

    jitted = jitted or jitdnn.jit(both)
    assert_same(jitted(args, dy), (y, expected), tolerance)
    return jitted


def test_the_cases_cover_every_op():
    assert {each.name for each in CASES} | OTHERS >= set(ops.__all__)


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = [each for each in CASES if metafunc.config.getoption("--stress") or not each.long]
        metafunc.parametrize("case", cases, ids=[each.name for each in cases])


def test_an_op_and_its_gradients_are_the_same_under_jit(case, stress):
    op, args = case.op, case.args
    jitted = compare(op, args)
    if not stress:
        return
    assert_same(jitdnn.jit(op)(*args), op(*args))
    assert_same(jitdnn.jit(lambda first: op(first, *args[1:]))(args[0]), op(*args))
    for dtype, tolerance in (np.float64, 1e-11), (ml_dtypes.bfloat16, 0.03):
        compare(op, mapped(partial(as_type, dtype), args), tolerance)
    count = 2 if case.name == "cross_entropy" else 1
    for copies in (2, 3, 5) if args[count - 1].ndim else ():
        grown = [np.concatenate([each] * copies) for each in args[:count]]
        compare(op, (*grown, *args[count:]), 1e-4, jitted)


def as_type(dtype, array):
    return array.astype(dtype) if array.dtype.kind == "f" else array


@pytest.mark.parametrize("norm", [partial(ops.batch_norm, training=True), ops.instance_norm])
@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("compiled", [jitdnn.jit, lambda f: f], ids=["jit", "grad alone"])
def test_running_statistics_move_in_each_call(norm, is_argument, compiled):
    own, expected = ([CHANNEL.copy(), POSITIVE.copy()] for _ in range(2))

    def loss(x, statistics):
        statistics = statistics or own
        return norm(norm(x, *statistics) * 2, *statistics, momentum=0.3).max()

    step = compiled(jitdnn.grad(loss))
    for x in IMAGE, IMAGE + 1, random(3, 4, 6, 5):
        step(x, own if is_argument else None)
        loss(x, expected)
        assert_same(own, expected)


def test_statistics_among_the_parameters_move_and_get_no_gradient():
    def loss(params, x):
        return ops.batch_norm(
            x, params["mean"], params["var"], params["weight"], training=True
        ).max()

    params = {"mean": CHANNEL.copy(), "var": POSITIVE.copy(), "weight": POSITIVE}
    expected = mapped(np.copy, params)
    gradients = jitdnn.jit(jitdnn.grad(loss))(params, IMAGE)
    loss(expected, IMAGE)
    assert_same(params, expected)
    assert gradients["weight"].any()
    assert not gradients["mean"].any()


def test_a_later_use_sees_the_moved_statistics_even_of_a_constant_input():
    def f(mean, variance):
        ops.batch_norm(IMAGE, mean, variance, training=True)
        return ops.batch_norm(IMAGE, mean, variance)

    own, expected = ([CHANNEL.copy(), POSITIVE.copy()] for _ in range(2))
    jitted = jitdnn.jit(lambda: f(*own))
    for _ in range(2):
        assert_same(jitted(), f(*expected))


def test_dropout_draws_from_its_generator_in_each_call():
    own, other = np.random.default_rng(0), np.random.default_rng(0)
    step = jitdnn.jit(jitdnn.value_and_grad(lambda x: ops.dropout(x, 0.5, rng=own).sum()))
    for rows in 4, 4, 6, 7:
        x = random(rows, 9)
        value, gradient = step(x)
        expected = ops.dropout(x, 0.5, rng=other)
        assert_allclose(value, expected.sum(), rtol=1e-5)
        assert_array_equal(gradient, 2 * (expected != 0))


def test_packed_weights_may_be_closed_over_passed_or_differentiated():
    w, filters = random(5, 8), random(3, 4, 3, 3)
    packed = {"w": ops.pack(w), "filters": ops.pack(filters), "other": ops.pack(w.T)}

    def f(weights, rows, image):
        products = ops.linear(rows, weights["w"]) + ops.matmul(rows, weights["other"])
        return products.sum() + ops.conv(image, weights["filters"]).sum()

    expected = f(packed, ROWS, IMAGE)
    assert_same(jitdnn.jit(partial(f, packed))(ROWS, IMAGE), expected, 1e-4)
    assert_same(jitdnn.jit(f)(packed, ROWS, IMAGE), expected, 1e-4)
    gradient = jitdnn.grad(lambda w: ops.linear(ROWS, w).sum())(packed["w"])
    assert_allclose(gradient, np.tile(ROWS.sum((0, 1)), (5, 1)), atol=1e-5)


def test_stop_gradient():
    def f(x):
        fixed = ops.stop_gradient({"x": x, "scale": 2})
        return (x * fixed["x"] * fixed["scale"]).sum()

    assert_array_equal(jitdnn.grad(f)(ROWS), 2 * ROWS)
    assert ops.stop_gradient(ROWS) is ROWS
    assert not ops.vjp(ops.stop_gradient, ROWS)[1](ROWS)[0].any()


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (
            lambda ids: ops.embedding(ids, random(5, 3)),
            "input has the value {}, but there are 5 rows",
        ),
        (
            lambda ids: ops.cross_entropy(random(2, 5), ids),
            "target has the value {}, but there are 5",
        ),
        (
            lambda ids: ops.rnn(STEPS, recurrent_weights(1), lengths=ids),
            "lengths has the value {}, but must be from 0 to 4",
        ),
    ],
)
def test_a_traced_index_out_of_range_is_an_error(f, message):
    jitted = jitdnn.jit(f)
    for wrong in 5, -1, 2**32 + 1, -(2**63):
        with pytest.raises(ValueError, match=message.format(wrong)):
            jitted(np.array([1, wrong]))
    assert_same(jitted(np.array([4, 0])), f(np.array([4, 0])))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: ops.relu(x, inplace=True),
        lambda x: ops.pad(x, (1, 1), out=np.empty((4, 2, 5), np.float32)),
        lambda x: ops.rnn(x, recurrent_weights(1), out=(np.empty((4, 2, 5), np.float32), None)),
    ],
)
def test_out_is_refused_in_a_traced_function(f):
    with pytest.raises(NotImplementedError, match="with out"):
        jitdnn.jit(f)(STEPS)
