"""Products whose batch axes were merged, as PyTorch's `bmm` needs them."""

import numpy as np
import pytest

from jitdnn import jit, ops
from tests.graph.as_eager import check, check_gradient, kernels_in, normal

ROWS = [normal(2, 5, 3, 4, seed=seed) for seed in range(3)]


def heads(x):
    return x.swapaxes(1, 2).reshape(6, 5, 4)


@pytest.mark.parametrize(
    "keys", [lambda k: heads(k).mT, lambda k: k.transpose(0, 2, 3, 1).reshape(6, 4, 5)]
)
def test_heads_are_read_and_written_where_they_lie(keys):
    def linear_attention(q, k, v):
        y = np.tanh(heads(q) @ keys(k)) @ heads(v)
        return y.reshape(2, 3, 5, 4).swapaxes(1, 2).reshape(10, 12)

    check(linear_attention, *ROWS)
    check_gradient(linear_attention, *ROWS)
    kernels = jit(linear_attention).kernels(*ROWS)
    assert [each.label.kind for each in kernels] == ["matmul", "matmul"]


def test_factors_may_have_merged_different_axes():
    check(lambda q, k: heads(q) @ k.reshape(3, 2, 4, 5).reshape(6, 4, 5), *ROWS[:2])


@pytest.mark.parametrize("bias", [(6, 5, 5), (1, 5, 5), (6, 1, 5)])
def test_attention_may_regroup_its_scores_between_two_masks(bias):
    def attention(q, k, v, bias, mask):
        scores = (heads(q) @ heads(k).mT + bias).reshape(2, 3, 5, 5) + mask
        return ops.softmax(scores, -1).reshape(6, 5, 5) @ heads(v)

    arguments = *ROWS, normal(*bias), normal(2, 1, 5, 5)
    check(attention, *arguments)
    check_gradient(attention, *arguments)
    assert "attention" in kernels_in(jit(attention).graph(*arguments))
