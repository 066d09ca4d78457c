import numpy as np
import pytest

from jitdnn.reference import inner_product, matmul
from tests.reference.gradients import finite_differences


def test_inner_product_by_hand():
    src, weights = [[1, 2]], [[3, 4], [5, 6]]
    assert inner_product.forward(src, weights).tolist() == [[11, 17]]
    assert inner_product.forward(src, weights, [10, 20]).tolist() == [[21, 37]]


@pytest.mark.parametrize("features", [(5,), (3, 2), (2, 3, 2), (2, 1, 3, 2)])
def test_inner_product_gradients_match_finite_differences(features):
    normal = np.random.default_rng(0).standard_normal
    src, weights, bias = normal((3, *features)), normal((4, *features)), normal(4)
    diff_dst = normal((3, 4))

    def loss(src, weights, bias):
        return (inner_product.forward(src, weights, bias) * diff_dst).sum()

    diff_src = inner_product.backward_data(diff_dst, weights)
    diff_weights, diff_bias = inner_product.backward_weights(src, diff_dst)
    assert diff_src == pytest.approx(finite_differences(lambda x: loss(x, weights, bias), src))
    assert diff_weights == pytest.approx(finite_differences(lambda w: loss(src, w, bias), weights))
    assert diff_bias == pytest.approx(finite_differences(lambda b: loss(src, weights, b), bias))


def test_an_empty_batch_has_zero_weight_gradients():
    diff_weights, diff_bias = inner_product.backward_weights(np.ones((0, 2)), np.ones((0, 1)))
    assert (diff_weights.tolist(), diff_bias.tolist()) == ([[0, 0]], [0])


def test_matmul_broadcasts_batch_dims_and_bias():
    src, weights = [[[1, 2]], [[3, 4]]], [[[1, 0], [1, 1]]]
    assert matmul.forward(src, weights, [[[10, 20]]]).tolist() == [[[13, 22]], [[17, 24]]]


def test_float32_is_summed_in_float64():
    src = np.array([[2**24, 1]], np.float32)
    assert matmul.forward(src, np.ones((2, 1), np.float32)).item() == 2**24 + 1
