"""bf16 and f16: every result and gradient is that of f64, rounded once."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitdnn import InvalidArgumentsError, ops
from jitdnn.math import tanh

BF16, F16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
IMAGE, CHANNELS = (2, 4, 5, 6), (4,)


def random(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def mapped(function, value):
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return tuple(mapped(function, each) for each in value)
    return function(value) if isinstance(value, np.ndarray) else value


def leaves(value):
    found = []
    mapped(found.append, value)
    return found


def widened(value):
    return mapped(lambda a: a if a.dtype.kind == "i" else a.astype(np.float64), value)


def assert_rounded_once(found, exact):
    for ours, theirs in zip(leaves(found), leaves(exact), strict=True):
        half_step = float(ml_dtypes.finfo(ours.dtype).eps) / 2
        # f32's own error in the sums may tip a value over a tie.
        slack = 2e-6 * np.abs(theirs).max(initial=1)
        assert_allclose(ours.astype(np.float64), theirs, half_step, slack)


def check(op, arguments, dtype, **options):
    exact_arguments = widened(arguments)
    y, pullback = ops.vjp(op, *arguments, **options)
    exact, exact_pullback = ops.vjp(op, *exact_arguments, **widened(options))
    assert {each.dtype for each in leaves(y)} == {dtype}
    assert_rounded_once(y, exact)
    dy = mapped(lambda each: random(dtype, each.shape)[0], y)
    gradients = pullback(dy)
    assert_rounded_once(gradients, exact_pullback(widened(dy)))
    for argument, gradient in zip(arguments, gradients, strict=True):
        if gradient is not None:
            assert [a.dtype for a in leaves(gradient)] == [a.dtype for a in leaves(argument)]
    return exact_arguments


# The op, the shapes of its arrays, and its options.
CASES = {
    "linear": (ops.linear, [(2, 3, 70), (5, 70), (5,)], {"epilogue": "gelu"}),
    "matmul": (ops.matmul, [(2, 3, 40), (40, 5)], {"epilogue": "leaky_relu"}),
    "conv": (ops.conv, [IMAGE, (3, 4, 3, 3), (3,)], {"padding": 1, "epilogue": "tanh"}),
    "conv_transpose": (ops.conv_transpose, [(2, 4, 7), (4, 3, 3)], {"stride": 2}),
    "max_pool": (ops.max_pool, [IMAGE], {"kernel_size": 3, "stride": 1}),
    "avg_pool": (ops.avg_pool, [IMAGE], {"kernel_size": 3, "stride": 1}),
    "interpolate": (ops.interpolate, [IMAGE], {"size": (7, 8), "mode": "bilinear"}),
    "local_response_norm": (ops.local_response_norm, [IMAGE], {"size": 3, "alpha": 1.0}),
    "silu": (ops.silu, [(37,)], {}),
    "softmax": (ops.softmax, [(3, 37)], {"dim": 1}),
    "log_softmax": (ops.log_softmax, [(37, 3)], {"dim": 0}),
    "dropout": (ops.dropout, [(37,)], {"p": 0.3, "rng": 1}),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, BF16) for name in CASES), ("softmax", F16)],
    ids=str,
)
def test_results_and_gradients(name, dtype):
    op, shapes, options = CASES[name]
    check(op, random(dtype, *shapes), dtype, **options)


def test_packed_weights_and_an_epilogue_with_an_array():
    x, w, scale = random(BF16, (3, 40), (5, 40), (5,))
    epilogue, out = (lambda y, scale: tanh(y * scale), scale), np.empty((3, 5), BF16)
    check(ops.linear, [x, w], BF16, epilogue=epilogue)
    assert ops.linear(x, ops.pack(w), epilogue=epilogue, out=out) is out
    assert_rounded_once(out, np.tanh(widened(x) @ widened(w).T * widened(scale)))


@pytest.mark.parametrize(
    ("dtype", "parameters", "training"), [(BF16, np.float32, False), (F16, F16, True)], ids=str
)
def test_batch_norm_and_its_running_statistics(dtype, parameters, training):
    mean, variance, weight, bias = random(parameters, *[CHANNELS] * 4)
    arguments = [*random(dtype, IMAGE), mean, abs(variance), weight, bias]
    exact = check(ops.batch_norm, arguments, dtype, training=training)
    assert_rounded_once(arguments[1:3], exact[1:3])


def test_layer_and_group_norms():
    x, weight, bias = random(BF16, (3, 4, 4), CHANNELS, CHANNELS)
    check(ops.layer_norm, [x, 4, weight, bias], BF16)
    check(ops.group_norm, [x, 2, weight.astype(np.float32), bias], BF16)


def test_cross_entropy_and_embedding():
    # More classes and targets than bf16 can count.
    logits, weight = random(BF16, (301, 300), (300,))
    target = np.arange(301) % 300
    check(ops.cross_entropy, [logits, target, abs(weight)], BF16, label_smoothing=0.1)
    check(ops.embedding, [target % 3, logits[:4, :9]], BF16)


def test_two_recurrent_layers():
    gates, layers, dtype = 4, 2, BF16
    shapes = dict.fromkeys(("weight_ih", "weight_hh"), (gates * 3, 3))
    shapes |= dict.fromkeys(("bias_ih", "bias_hh"), (gates * 3,))
    names = [f"{name}_l{layer}" for layer in range(layers) for name in shapes]
    x, h, *weights = random(dtype, (5, 2, 3), (layers, 2, 3), *[*shapes.values()] * layers)
    check(ops.lstm, [x, dict(zip(names, weights, strict=True)), (h, h)], dtype)


def test_lists_and_unaligned_arrays():
    x = np.zeros(9, np.uint8)[1:].view(BF16)
    x[:] = 1, 2, 3, 4
    y = ops.linear(x, [[1, 1, 1, 1], [0, 0, 0, 0.5]])
    assert y.dtype == BF16
    assert_array_equal(widened(y), [10, 2])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda x: ops.linear(x, x.astype(np.float32)), "weight has type float32, but input"),
        (lambda x: ops.matmul(x, x.astype(F16)), "other has type float16, but input has bfloat16"),
        (lambda x: ops.layer_norm(x, 4, x.astype(np.float64)), "weight has type float64"),
        (lambda x: ops.layer_norm(x.astype(np.float32), 4, x), "weight has type bfloat16"),
        (lambda x: ops.relu(x, out=np.empty(4, np.float32)), "the result has bfloat16"),
        (lambda x: ops.relu(x.astype(ml_dtypes.float8_e5m2)), "input has type float8_e5m2"),
    ],
)
def test_other_mixes_are_refused(call, complaint):
    with pytest.raises(InvalidArgumentsError, match=complaint):
        call(np.ones(4, BF16))


def test_other_types_do_not_load_ml_dtypes():
    script = (
        "import sys, numpy as np; from jitdnn import ops;"
        "ops.relu(np.ones(3, np.float16)); assert 'ml_dtypes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
