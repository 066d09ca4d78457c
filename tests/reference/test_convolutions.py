import numpy as np
import pytest

from jitdnn.reference import convolution, deconvolution
from jitdnn.reference.convolution import Geometry
from tests.reference.gradients import finite_differences

# With the same padding on both sides, which is all that PyTorch has.
SYMMETRIC = [
    (convolution, Geometry((2, 3, 8), (2, 3, 3), (2, 2, 4), (2,), (0,), (1,))),
    (convolution, Geometry((2, 4, 5, 4), (2, 3, 2, 2, 3), (2, 6, 3, 3), (1, 2), (1, 0), (0, 2))),
    (
        convolution,
        Geometry(
            (1, 1, 3, 2, 3), (2, 1, 2, 1, 3), (1, 2, 2, 2, 1), (1, 1, 1), (0, 0, 0), (0, 0, 0)
        ),
    ),
    (deconvolution, Geometry((2, 3, 4), (2, 3, 3), (2, 2, 7), (2,), (0,), (1,))),
    (deconvolution, Geometry((2, 4, 3, 3), (2, 3, 2, 2, 3), (2, 6, 5, 3), (1, 2), (1, 0), (0, 2))),
]
LOPSIDED = [
    (convolution, Geometry((1, 2, 2), (1, 2, 5), (1, 1, 4), (3,), (1,), (11,))),
    (deconvolution, Geometry((1, 2, 3), (3, 2, 2), (1, 3, 10), (3,), (0,), (0,))),
]


def random_tensors(geometry):
    normal = np.random.default_rng(0).standard_normal
    src, weights, dst = map(normal, geometry[:3])
    return src, weights, normal(dst.shape[1]), dst


@pytest.mark.parametrize(("reference", "geometry"), SYMMETRIC + LOPSIDED)
def test_gradients_match_finite_differences(reference, geometry):
    src, weights, bias, diff_dst = random_tensors(geometry)

    def loss(src, weights, bias):
        return (reference.forward(src, weights, bias, geometry=geometry) * diff_dst).sum()

    diff_src = reference.backward_data(diff_dst, weights, geometry=geometry)
    diff_weights, diff_bias = reference.backward_weights(src, diff_dst, geometry=geometry)
    assert diff_src == pytest.approx(finite_differences(lambda x: loss(x, weights, bias), src))
    assert diff_weights == pytest.approx(finite_differences(lambda w: loss(src, w, bias), weights))
    assert diff_bias == pytest.approx(finite_differences(lambda b: loss(src, weights, b), bias))


@pytest.mark.parametrize(("reference", "geometry"), SYMMETRIC)
def test_forward_agrees_with_pytorch(reference, geometry):
    torch = pytest.importorskip("torch")
    src, weights, bias, _ = random_tensors(geometry)
    grouped = weights.reshape(geometry.grouped_weights_dims)
    name = "conv" if reference is convolution else "conv_transpose"
    their_weights = np.concatenate(grouped if name == "conv" else grouped.swapaxes(1, 2))
    expected = getattr(torch.nn.functional, f"{name}{src.ndim - 2}d")(
        *map(torch.from_numpy, (src, their_weights, bias)),
        stride=geometry.strides,
        padding=geometry.padding_l,
        dilation=[dilate + 1 for dilate in geometry.dilates],
        groups=len(grouped),
    )
    assert reference.forward(src, weights, bias, geometry=geometry) == pytest.approx(
        expected.numpy()
    )


def test_positions_that_no_tap_reaches_hold_the_bias():
    geometry = Geometry((1, 1, 2), (1, 1, 2), (1, 1, 6), (3,), (0,), (1,))
    dst = deconvolution.forward([[[1, 2]]], [[[10, 20]]], [5], geometry=geometry)
    assert dst.tolist() == [[[25, 5, 25, 45, 5, 5]]]


@pytest.mark.parametrize("reference", [convolution, deconvolution])
def test_an_empty_batch_has_zero_weight_gradients(reference):
    geometry = Geometry((0, 2, 4), (1, 2, 3), (0, 1, 4), (1,), (0,), (1,))
    src, weights, bias, dst = random_tensors(geometry)
    assert reference.forward(src, weights, bias, geometry=geometry).shape == dst.shape
    assert reference.backward_data(dst, weights, geometry=geometry).shape == src.shape
    diff_weights, diff_bias = reference.backward_weights(src, dst, geometry=geometry)
    assert (diff_weights.tolist(), diff_bias.tolist()) == ([[[0] * 3] * 2], [0])
