"""The ops without weights to multiply, and their gradients, against torch.nn.functional."""

import numpy as np
import pytest

from jitdnn import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def compare(op, theirs, *args, constants=(), tolerance=1e-9, **options):
    def tensor(position, value):
        if not isinstance(value, np.ndarray):
            return value
        is_learnt = value.dtype.kind == "f" and position not in constants
        return torch.tensor(value, requires_grad=is_learnt)

    tensors = [tensor(*each) for each in enumerate(args)]
    expected = theirs(*tensors, **options)
    y, pullback = ops.vjp(op, *args, **options)
    dy = normal(*expected.shape, seed=1).astype(y.dtype)
    expected.backward(torch.tensor(dy))
    close = {"rtol": tolerance, "atol": tolerance, "strict": True}
    np.testing.assert_allclose(y, expected.detach().numpy(), **close)
    for ours, value, reference in zip(pullback(dy), args, tensors, strict=True):
        if getattr(reference, "requires_grad", False):
            np.testing.assert_allclose(ours, reference.grad.numpy(), **close)
        else:
            assert ours is None
            if isinstance(value, np.ndarray):
                np.testing.assert_allclose(value, reference.numpy(), **close)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        (
            "max_pool",
            (2, 3, 9, 8),
            {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        ),
        ("max_pool", (3, 11), {"kernel_size": (3,), "stride": 1, "dilation": 2}),
        (
            "avg_pool",
            (2, 3, 8, 5),
            {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        ),
        ("avg_pool", (1, 2, 7), {"kernel_size": 2, "padding": 1, "count_include_pad": False}),
        ("avg_pool", (1, 2, 4, 5, 4), {"kernel_size": 2, "stride": 3, "divisor_override": 3}),
        ("adaptive_avg_pool", (2, 3, 7, 3), {"output_size": (3, 5)}),
        ("adaptive_avg_pool", (3, 4, 5), {"output_size": (None, 1)}),
    ],
)
def test_pooling(name, shape, options):
    size = next(iter(options.values()))
    rank = len(size) if isinstance(size, tuple) else len(shape) - 2
    compare(getattr(ops, name), getattr(F, f"{name}{rank}d"), normal(*shape), **options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 5, 7), {"size": (8, 3)}),
        ((1, 2, 7), {"scale_factor": 1.6, "mode": "nearest-exact"}),
        ((1, 2, 5, 7), {"scale_factor": (1.7, 0.5), "mode": "bilinear"}),
        ((1, 2, 7), {"scale_factor": 1.7, "mode": "linear", "recompute_scale_factor": True}),
        ((1, 2, 3, 4, 2), {"size": (5, 1, 3), "mode": "trilinear", "align_corners": True}),
        ((2, 3, 7, 3), {"size": (3, 5), "mode": "area"}),
    ],
)
def test_interpolate(shape, options):
    compare(ops.interpolate, F.interpolate, normal(*shape), **options)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_norms_with_running_statistics(name, training):
    running, learnt = (normal(3), normal(3) ** 2), (normal(3, seed=2), normal(3, seed=3))
    arguments = normal(4, 3, 5), *running, *learnt, training, 0.3
    compare(getattr(ops, name), getattr(F, name), *arguments, constants=(1, 2))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("batch_norm", (normal(5, 3), None, None, None, normal(3), True)),
        ("layer_norm", (normal(2, 3, 4, 5), (4, 5), normal(4, 5), normal(4, 5, seed=2))),
        ("layer_norm", (normal(7), (7,))),
        ("layer_norm", (normal(2, 4, 5, 3).transpose(0, 3, 1, 2), (3, 4, 5), normal(3, 4, 5))),
        ("layer_norm", (normal(2, 4, 5, 3).transpose(0, 3, 1, 2), (5,), normal(5))),
        ("group_norm", (normal(2, 6, 3, 3), 2, normal(6), normal(6, seed=2))),
        ("group_norm", (normal(2, 3, 3, 6).transpose(0, 3, 1, 2), 3, normal(6))),
        ("local_response_norm", (normal(2, 6, 3), 4, 0.5)),
        ("local_response_norm", (normal(2, 3, 2).transpose(0, 2, 1), 7, 0.5, 0.6, 2.0)),
        ("softmax", (normal(3, 4, 5), 1)),
        ("log_softmax", (normal(3, 7), -1)),
    ],
)
def test_other_norms_and_softmax(name, arguments):
    compare(getattr(ops, name), getattr(F, name), *arguments)


PLAIN = "relu relu6 selu gelu silu sigmoid tanh hardswish hardsigmoid mish logsigmoid softsign"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in PLAIN.split()),
        ("leaky_relu", {"negative_slope": 0.2}),
        ("elu", {"alpha": 0.5}),
        ("celu", {"alpha": 2}),
        ("gelu", {"approximate": "tanh"}),
        ("softplus", {"beta": 2, "threshold": 5}),
        ("hardtanh", {"min_val": -3}),
    ],
)
def test_activations_and_their_kinks(name, options):
    x = np.array([-30, -3, -1, -0.3, 0, 0.4, 1, 3, 6, 30])
    compare(getattr(ops, name), getattr(F, name), x, tolerance=1e-7, **options)


@pytest.mark.parametrize("name", [*PLAIN.split(), "leaky_relu", "elu", "softplus", "hardtanh"])
def test_activations_where_numbers_are_not_finite(name):
    x = np.array([np.nan, -np.inf, np.inf, -1e300, -3, -1, -0.0, 1, 3, 6])
    y, pullback = ops.vjp(getattr(ops, name), x)
    # PyTorch's vector loops disagree with its scalar ones at NaN, so the length matters.
    length = 64 if name in ("elu", "selu", "hardswish") else 1
    for dy in 1, np.inf:
        dx = pullback(np.full_like(x, dy))[0]
        for at, ours in zip(x, zip(y, dx, strict=True), strict=True):
            source = torch.tensor(np.full(length, at), requires_grad=True)
            result = getattr(F, name)(source)
            result.backward(torch.full_like(result, dy))
            for found, expected in zip(
                ours, (result[0].item(), source.grad[0].item()), strict=True
            ):
                # Where PyTorch makes NaN of a number, jitdnn may give the limit.
                if np.isnan(at) or not np.isnan(expected):
                    np.testing.assert_allclose(found, expected, atol=1e-7, err_msg=f"at {at}")


@pytest.mark.parametrize(
    ("shape", "is_weighted", "options"),
    [
        ((9, 37), False, {}),
        ((9, 5), True, {"label_smoothing": 0.2, "ignore_index": 1}),
        ((2, 4, 3, 5), True, {"reduction": "none", "label_smoothing": 0.1, "ignore_index": 0}),
        ((2, 4, 3), False, {"reduction": "sum"}),
        ((5,), False, {"reduction": "none"}),
        ((3, 1), False, {}),
    ],
)
def test_cross_entropy(shape, is_weighted, options):
    classes = shape[1:2] or shape
    target = np.random.default_rng(0).integers(classes[0], size=shape[:-1][:1] + shape[2:])
    weight = normal(*classes) ** 2 if is_weighted else None
    arguments = 5 * normal(*shape), np.asarray(target), weight
    compare(ops.cross_entropy, F.cross_entropy, *arguments, constants=(2,), **options)


@pytest.mark.parametrize("options", [{}, {"padding_idx": -4, "scale_grad_by_freq": True}])
def test_embedding(options):
    indices = np.array([[1, 4, 1], [0, 4, 4]])
    compare(ops.embedding, F.embedding, indices, normal(5, 70), **options)


@pytest.mark.parametrize(
    ("shape", "widths", "options"),
    [
        ((3, 4), (1, 2), {}),
        ((2, 3, 4), (2, -1, 0, 0, -1, 3), {"value": -1.5}),
        ((2, 4, 5), (4, 1, 3, -2), {"mode": "reflect"}),
        ((1, 2, 3, 2, 4), (5, -1, 0, 2, 1, 1), {"mode": "replicate"}),
        ((2, 3, 5), (5, 2), {"mode": "circular"}),
        ((2, 3, 5), (-1, 2), {"mode": "circular"}),
    ],
)
def test_pad(shape, widths, options):
    compare(ops.pad, F.pad, normal(*shape), widths, **options)


@pytest.mark.parametrize(("shape", "count"), [((2, 3, 4, 5), 3), ((4, 3), 1), ((7,), 1), ((), 1)])
def test_prelu(shape, count):
    compare(ops.prelu, F.prelu, np.asarray(normal(*shape).round(0)), normal(count))


def test_rms_norm():
    compare(ops.rms_norm, F.rms_norm, normal(2, 3, 20), (20,), normal(20), eps=1e-3)
    compare(ops.rms_norm, F.rms_norm, normal(2, 3, 4) * 1e-8, (3, 4))
    compare(ops.rms_norm, F.rms_norm, normal(5, 1), (1,), normal(1), eps=0.1)


def test_rms_norm_of_narrow_floats_is_computed_in_f32():
    x = np.stack([normal(20) * 1e-3, normal(20) * 1e3]).astype(np.float16)
    expected = F.rms_norm(torch.tensor(x), (20,)).numpy()
    np.testing.assert_allclose(ops.rms_norm(x, 20), expected, rtol=2e-3, strict=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse_loss(reduction):
    x, target = normal(4, 5), normal(4, 5, seed=2)
    compare(ops.mse_loss, F.mse_loss, x, target, reduction=reduction)
    compare(ops.mse_loss, F.mse_loss, x, target, None, None, reduction, normal(4, 5, seed=3) ** 2)
