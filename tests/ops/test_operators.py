"""What an operator checks for any caller, and how it treats narrow results that it needs again."""

import ml_dtypes
import numpy as np
import pytest

from jitdnn import InvalidArgumentsError, ops
from jitdnn.operators import eager
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.normalization import Normalization
from jitdnn.operators.pooling import AveragePooling, Windows
from jitdnn.operators.recurrent import RecurrentLayer
from jitdnn.operators.resampling import Resampling
from tests.primitives.test_narrow_layers import assert_rounded_once

BF16 = ml_dtypes.bfloat16


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("wrong", [{"weights": ones(4, 2)}, {"bias": ones(5)}, {"dst": ones(2, 3)}])
def test_shapes_are_checked_before_any_code_runs(wrong):
    with pytest.raises(
        InvalidArgumentsError, match=f"{next(iter(wrong))} has dims .* other tensors"
    ):
        eager.apply(InnerProduct(), {"src": ones(2, 3), "weights": ones(4, 3)} | wrong)


def test_a_narrow_workspace_is_refused():
    shapes = {"src_layer": (6, 3, 7), "weight_ih": (40, 7), "weight_hh": (40, 10)}
    tensors = {name: ones(*shape, dtype=BF16) for name, shape in shapes.items()}
    tensors["workspace"] = ones(1, 8, 3, 60, dtype=BF16)
    with pytest.raises(InvalidArgumentsError, match="must be dense f32"):
        eager.apply(RecurrentLayer("lstm"), tensors, ("dst_layer", "workspace"))


def test_narrow_statistics_and_gradients_are_not_read_back():
    operator, results = Normalization((1,), (1,), 1e-5), []
    x, dy, (weights, mean, variance) = (
        np.random.default_rng(rows).uniform(0, 1, (rows, 20)).astype(BF16) for rows in (90, 90, 3)
    )
    for dtype in BF16, np.float32:
        given = {"src": x.astype(dtype), "weights": weights.astype(dtype)}
        statistics = {"mean": np.empty(20, dtype), "variance": np.empty(20, dtype)}
        forward = eager.apply(operator, given | statistics, ("dst", *statistics))
        saved = {"mean": mean, "variance": variance, "diff_dst": dy[::-1]}
        given |= {name: array.astype(dtype) for name, array in saved.items()}
        results.append(
            forward | operator.gradient(eager.apply, given, ["diff_src", "diff_weights"])
        )
    for narrow, wide in zip(*(each.values() for each in results), strict=True):
        assert_rounded_once(narrow, wide)


@pytest.mark.parametrize(
    ("operator", "tensors", "cause"),
    [
        (
            RecurrentLayer("gru"),
            {"src_layer": (2, 1, 3), "weight_ih": (6, 3)},
            "weight_hh is missing",
        ),
        (
            Convolution((1,), (1,), (-1,), (0,)),
            {"src": (1, 2, 5), "weights": (2, 2, 3)},
            "not suit",
        ),
        (
            Convolution((1,), (1,), (0,), (0,)),
            {"src": (1, 2, 5, 5), "weights": (2, 2, 3)},
            "not suit",
        ),
        (AveragePooling((2,), Windows((2,), (1,), (0,), (-1,))), {"src": (1, 2, 5)}, "cannot have"),
        (AveragePooling((2, 2)), {"src": (1, 2, 5)}, "src has dims"),
        (Resampling((4,), "linear", (9.0,)), {"src": (1, 2, 50)}, "steps of"),
    ],
)
def test_what_would_lead_a_kernel_astray_is_refused(operator, tensors, cause):
    arrays = {name: ones(*shape) for name, shape in tensors.items()}
    with pytest.raises(InvalidArgumentsError, match=cause):
        eager.apply(operator, arrays, operator.results[:1])


def test_a_backward_pass_needs_its_workspace():
    shapes = {"src_layer": (3, 2, 4), "weight_ih": (3, 4), "weight_hh": (3, 3)}
    arrays = {name: ones(*shape) for name, shape in shapes.items()}
    with pytest.raises(InvalidArgumentsError, match="workspace is missing"):
        RecurrentLayer("rnn_tanh").gradient(eager.apply, arrays, ["diff_src_layer"])


@pytest.mark.parametrize(
    ("op", "arguments"), [(ops.cross_entropy, [[0, 1]]), (ops.layer_norm, [3]), (ops.softmax, [0])]
)
def test_rows_may_be_broadcast(op, arguments):
    x = np.broadcast_to(np.float32([1, 2, 4]), (2, 3))
    (y, pullback), (expected, other) = (ops.vjp(op, each, *arguments) for each in (x, x.copy()))
    np.testing.assert_allclose(y, expected, 1e-6)
    np.testing.assert_allclose(pullback(y)[0], other(y)[0], 1e-5, 1e-6)


def test_gradients_of_weights_are_in_c_order_or_channels_last():
    w = ones(4, 2, 3, 3)
    last = w.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    for op in ops.conv, ops.conv_transpose:
        for given, like in (np.broadcast_to(w[0], w.shape), w), (last, last):
            y, pullback = ops.vjp(op, ones(1, 4, 3, 3), given, groups=2, wrt=[1])
            assert pullback(y)[1].strides == like.strides
    y, pullback = ops.vjp(ops.matmul, ones(2, 3), ops.pack(ones(3, 4)))
    assert pullback(y)[1].flags.c_contiguous
