"""linear, matmul and the convolutions, with their epilogues and packed weights."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitdnn import InvalidArgumentsError, UnimplementedError, algorithm, ops
from jitdnn.math import relu, tanh
from jitdnn.ops._epilogue import BY_NAME
from jitdnn.reference import convolution


def random(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def assert_close(got, expected):
    assert_allclose(got, np.asarray(expected), rtol=1e-9, atol=1e-11, strict=True)


def check(op, reference, arrays, **options):
    """Compares the result, and each gradient with the reference's slope in a random direction."""
    y, pullback = ops.vjp(op, *arrays, **options)
    assert_close(y, reference(*arrays))
    dy, *directions = random(y.shape, *(array.shape for array in arrays))
    gradients = pullback(dy)
    for i, (gradient, direction) in enumerate(zip(gradients, directions, strict=True)):
        ahead, behind = (
            reference(*arrays[:i], arrays[i] + step * direction, *arrays[i + 1 :])
            for step in (1e-6, -1e-6)
        )
        assert gradient.shape == direction.shape
        slope = np.sum((ahead - behind) * dy) / 2e-6
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-7)
    return y, *gradients


def affine(x, w, b):
    return x @ w.T + b


def padded_conv(x, w, b=None):
    """A 3x3 convolution that keeps the size."""
    result = len(x), len(w), *x.shape[2:]
    geometry = convolution.Geometry(x.shape, w.shape, result, (1, 1), (0, 0), (1, 1))
    return convolution.forward(x, w, b, geometry=geometry)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((2, 3, 5), (4, 5)),
        ((5,), (4, 5)),
        ((6, 5), (5,)),
        ((2, 0, 5), (4, 5)),
        ((6, 0), (4, 0)),
        ((6, 5), (0, 5)),
    ],
)
def test_linear(x, w):
    check(ops.linear, affine, random(x, w, w[:-1]))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 3, 5), (5, 4)),
        ((2, 1, 3, 5), (3, 5, 4)),
        ((3, 0), (0, 4)),
        ((0, 3, 5), (1, 5, 4)),
    ],
)
def test_matmul_follows_numpy(a, b):
    check(ops.matmul, np.matmul, random(a, b))


@pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])
def test_conv_keeps_the_layout_of_its_input(layout):
    x, w, b = random((2, 3, 5, 6), (4, 3, 3, 3), (4,))
    y, dx, dw, _ = check(ops.conv, padded_conv, [layout(x), layout(w), b], padding="same")
    for result in y, dx, dw:
        assert result.strides == layout(result).strides


def test_a_single_channel_may_be_last_too():
    x, w = random((2, 5, 6, 1), (4, 1, 3, 3))
    assert np.moveaxis(ops.conv(np.moveaxis(x, -1, 1), w), 1, -1).flags.c_contiguous


def test_conv_takes_views_and_an_empty_batch():
    x, w = random((2, 3, 6, 5), (3, 3, 3))
    x, w = x.mT[:, ::-1], np.broadcast_to(w, (4, 3, 3, 3))
    assert_close(ops.conv(x, w, padding=1), padded_conv(x, w))
    y, pullback = ops.vjp(ops.conv, x[:0], w, padding=1)
    assert y.shape == (0, 4, 5, 6)
    assert_array_equal(pullback(y)[1], np.zeros(w.shape), strict=True)


def test_conv_transpose_is_the_gradient_of_conv():
    x, w, dy = random((4, 8), (6, 2, 3), (6, 4))
    options = {"stride": 2, "padding": 1, "groups": 2}
    dx, _ = ops.vjp(ops.conv, x, w, wrt=(0,), **options)[1](dy)
    for weight in w, ops.pack(w):
        assert_close(ops.conv_transpose(dy, weight, output_padding=1, **options), dx)


@pytest.mark.parametrize(
    ("name", "x", "w", "outputs", "settings"),
    [
        ("conv1d", (4, 9), (6, 2, 4), 6, (1, "same", 3, 2)),
        ("conv2d", (2, 3, 7, 8), (6, 1, 3, 2), 6, ((2, 1), (0, 3), [1, 2], 3)),
        ("conv3d", (1, 2, 4, 5, 4), (3, 2, 2, 3, 1), 3, (2, "valid")),
        ("conv_transpose1d", (3, 5), (3, 2, 3), 2, (1, 0, 1, 1, 2)),
        ("conv_transpose2d", (2, 4, 3, 4), (4, 3, 3, 2), 6, ((2, 3), (1, 0), (1, 2), 2)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_take_pytorchs_arguments(name, x, w, outputs, settings):
    torch = pytest.importorskip("torch")
    arrays = random(x, w, (outputs,))
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = getattr(torch.nn.functional, name)(*tensors, *settings)
    y, pullback = ops.vjp(getattr(ops, name[:-2]), *arrays, *settings)
    assert_close(y, expected.detach())
    gradients = pullback(y)
    assert gradients[3:] == (None,) * len(settings)
    rights = torch.autograd.grad(expected, tensors, expected.detach())
    for got, right in zip(gradients[:3], rights, strict=True):
        assert_close(got, right)


def test_winograd_can_be_asked_for():
    x, w = random((1, 2, 9), (2, 2, 3))
    assert_close(ops.conv(x, w, algorithm="winograd"), ops.conv(x, w, algorithm="direct"))
    with pytest.raises(UnimplementedError, match=r"^conv: with algorithm='winograd', \w"):
        ops.conv(x, w[..., :1], algorithm="winograd")


@pytest.mark.parametrize("name", BY_NAME)
def test_named_epilogues_are_pytorchs_activations(name):
    torch = pytest.importorskip("torch")
    x, w = random((3, 2), (4, 2))
    function, _, approximate = name.partition("_") if "gelu" in name else (name, "", "")
    options = {"approximate": approximate} if approximate else {}
    expected = getattr(torch.nn.functional, function)(torch.tensor(9 * x @ w.T), **options)
    assert_close(ops.linear(9 * x, w, epilogue=name), expected)


@pytest.mark.parametrize(
    ("epilogue", "reference"),
    [
        ("relu", lambda y: np.maximum(y, 0)),
        ("sigmoid", lambda y: 1 / (1 + np.exp(-y))),
        ((lambda y, scale: tanh(y * scale), [1, 2, 3, 4]), lambda y: np.tanh(y * [1, 2, 3, 4])),
    ],
)
def test_vjp_goes_through_an_epilogue(epilogue, reference):
    arrays = random((2, 3, 5), (4, 5), (4,))
    y, *_ = check(ops.linear, lambda *a: reference(affine(*a)), arrays, epilogue=epilogue)
    assert_close(ops.linear(*arrays, epilogue=epilogue), y)


@pytest.mark.parametrize("name", ["relu", "relu6", "hardtanh"])
def test_an_epilogue_has_the_gradient_of_its_op_at_kinks(name):
    x, dy = np.array([[-1.0], [0], [1], [6]]), np.array([[np.inf], [1], [1], [1]])
    _, pullback = ops.vjp(ops.linear, x, np.ones((1, 1)), epilogue=name, wrt=(0,))
    assert_array_equal(pullback(dy)[0], ops.vjp(getattr(ops, name), x)[1](dy)[0])


def test_named_epilogues_are_the_post_ops_that_plans_are_tuned_with():
    for name, kind, alpha in (
        ("relu", algorithm.eltwise_relu, 0),
        ("relu6", algorithm.eltwise_bounded_relu, 6),
        ("gelu", algorithm.eltwise_gelu_erf, 0),
        ("silu", algorithm.eltwise_swish, 1),
    ):
        assert BY_NAME[name].as_post_op(()).thawed().get_post_ops().get_params_eltwise(0) == (
            1,
            kind,
            alpha,
            0,
        )


def test_a_residual_may_be_the_output_too():
    x, w, skip = random((1, 3, 5, 6), (4, 3, 3, 3), (4, 5, 6))
    expected = np.maximum(padded_conv(x, w)[0] + skip, 0)
    ops.conv(x[0], w, padding=1, epilogue=(lambda y, old: relu(y + old), skip), out=skip)
    assert_close(skip, expected)


def test_an_epilogue_follows_its_closure():
    a, b = random((2, 3, 5), (5,))
    factors = [2]

    def scaled(y, shift):
        return y * factors[0] + shift

    for factors[0] in 2, 3:
        assert_close(ops.matmul(a, b, epilogue=(scaled, a[0, :, 0])), scaled(a @ b, a[0, :, 0]))


@pytest.mark.parametrize(
    ("op", "reference", "x", "w", "options"),
    [
        (ops.linear, lambda x, w: x @ w.T, (3, 20), (20, 20), {}),
        (ops.matmul, np.matmul, (3, 2, 20), (20, 20), {}),
        (ops.conv, padded_conv, (3, 3, 5, 6), (20, 3, 3, 3), {"padding": 1}),
    ],
)
def test_packed_weights_are_a_snapshot(op, reference, x, w, options):
    x, w = random(x, w)
    expected, packed = reference(x, w), ops.pack(w)
    w[...] = np.nan
    assert_close(op(x, packed, **options), expected)
    assert_close(op(x[:2], packed, **options), expected[:2])
    assert len(packed._values.copies) == 1
    assert_close(op(x, pickle.loads(pickle.dumps(packed)), **options), expected)


def test_one_packed_weight_serves_several_ops_and_vjp():
    x, w = random((3, 20), (20, 20))
    packed = ops.pack(w)
    y, pullback = ops.vjp(ops.linear, x, packed, wrt=(0,))
    assert_close(y, x @ w.T)
    assert_close(pullback(y)[0], y @ w)
    assert_close(ops.matmul(x, packed), x @ w)
    assert (packed.shape, packed.dtype) == (w.shape, w.dtype)
    assert not packed.numpy().flags.writeable


IMAGE, FILTERS, MATRIX = random((2, 4, 5, 5), (6, 4, 3, 3), (5, 3))


@pytest.mark.parametrize(
    ("op", "arguments", "options", "complaint"),
    [
        (ops.linear, (IMAGE, MATRIX), {}, "so pass weight.T"),
        (ops.linear, (IMAGE, FILTERS), {}, r"must be \(out, in\)"),
        (ops.linear, (IMAGE, MATRIX.T, [1, 2]), {}, r"bias has shape \(2,\)"),
        (ops.matmul, (MATRIX, MATRIX), {}, "summed axes differ: 3 and 5"),
        (ops.matmul, (IMAGE[..., :3], FILTERS), {}, "do not broadcast"),
        (ops.matmul, (MATRIX, 2), {}, "each needs 1 to"),
        (ops.conv, (MATRIX, FILTERS), {}, "needs 4 axes, or 3 without a batch"),
        (ops.conv, (IMAGE, MATRIX), {}, "1 to 3 kernel axes"),
        (ops.conv, (IMAGE, FILTERS[:0]), {}, "not empty"),
        (ops.conv, (IMAGE[:, :, :0], FILTERS), {"padding": 2}, "input has height 0"),
        (ops.conv, (np.moveaxis(IMAGE, 1, -1), FILTERS), {}, "pass a transposed view"),
        (ops.conv, (IMAGE, FILTERS, [1]), {}, r"bias has shape \(1,\)"),
        (ops.conv, (IMAGE, FILTERS), {"groups": 4}, "groups is 4, which does not divide"),
        (ops.conv, (IMAGE, FILTERS), {"groups": 2}, "with groups=2 needs 8"),
        (ops.conv, (IMAGE, FILTERS), {"groups": 1.0}, "groups is 1.0"),
        (ops.conv, (IMAGE, FILTERS), {"stride": 0}, "stride is 0"),
        (ops.conv, (IMAGE, FILTERS), {"stride": (1, 1, 1)}, "each of 2 spatial axes"),
        (ops.conv, (IMAGE, FILTERS), {"padding": -1}, "padding is -1"),
        (ops.conv, (IMAGE, FILTERS), {"padding": 2**30}, "too large"),
        (ops.conv, (IMAGE, FILTERS), {"padding": "full"}, "padding is 'full'"),
        (ops.conv, (IMAGE, FILTERS), {"padding": "same", "stride": 2}, "needs a stride of 1"),
        (ops.conv, (IMAGE, FILTERS), {"dilation": (1, 3)}, "width 5.* spans 7"),
        (ops.conv, (IMAGE, FILTERS), {"algorithm": "fft"}, "algorithm is 'fft'"),
        (ops.conv, (IMAGE, FILTERS), {"epilogue": "rellu"}, "epilogue is 'rellu'"),
        (ops.conv, (IMAGE, FILTERS), {"epilogue": lambda y: max(y, 0)}, "cannot trace"),
        (ops.conv, (IMAGE, FILTERS), {"epilogue": (lambda y, z: y + z, IMAGE)}, "not broadcast"),
        (ops.conv_transpose, (IMAGE, FILTERS), {}, "input has 4 channels.* needs 6"),
        (ops.conv_transpose, (IMAGE, FILTERS[:4]), {"output_padding": 1}, "must be smaller"),
        (ops.conv_transpose, (IMAGE, FILTERS[:4]), {"padding": 4}, "leaves nothing"),
    ],
)
def test_errors_are_in_the_callers_terms(op, arguments, options, complaint):
    with pytest.raises(InvalidArgumentsError, match=f"^{op.__name__}: .*{complaint}") as refusal:
        op(*arguments, **options)
    assert "desc" not in refusal.value.message
