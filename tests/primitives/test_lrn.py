from functools import partial

import numpy as np
import pytest

import jitdnn
from jitdnn import algorithm, lrn_backward, lrn_forward, memory
from jitdnn.reference import lrn
from tests.check import check, check_post_ops, describe

NAMES = ["lrn_across_channels", "lrn_within_channel"]


def setup(name, size, beta=0.75):
    numbers = {"local_size": size, "alpha": 1.5, "beta": beta, "k": 2}
    return {"algorithm": algorithm[name], **numbers}, {"algorithm": name, **numbers}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("dims", "tag", "dtype", "size", "beta"),
    [
        ((2, 96, 13, 13), "nchw", "f32", 5, 0.75),
        ((3, 37, 9, 30), "nhwc", "f32", 4, 0.6),
        ((2, 17, 5, 3), "nChw8c", "f64", 3, 1),
        ((1, 3, 2, 4, 40), "ncdhw", "f32", 99, 0.5),
        ((700, 20), "nc", "f32", 5, 0.75),
        ((0, 3, 4), "ncw", "f32", 1, 0.75),
    ],
)
def test_both_passes(name, dims, tag, dtype, size, beta):
    data, (ours, theirs) = memory.desc(dims, dtype, tag), setup(name, size, beta)
    desc = lrn_forward.desc(jitdnn.prop_kind.forward, data_desc=data, **ours)
    check(lrn_forward, describe(lrn_forward, desc), partial(lrn.forward, **theirs))
    desc = lrn_backward.desc(data_desc=data, diff_data_desc=memory.desc(dims, dtype, "any"), **ours)
    check(lrn_backward, describe(lrn_backward, desc), partial(lrn.backward, **theirs))


def test_post_ops():
    ours, theirs = setup(NAMES[0], 3)
    desc = lrn_forward.desc(
        jitdnn.prop_kind.forward, data_desc=memory.desc((2, 9, 20), "f32"), **ours
    )
    check_post_ops(
        lrn_forward,
        lambda attr: describe(lrn_forward, desc, attr=attr),
        partial(lrn.forward, **theirs),
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_gradient_by_finite_differences(name):
    x, dy, change = np.random.default_rng(0).normal(size=(3, 2, 4, 3, 5))
    options = setup(name, 3)[1]
    above, below = (lrn.forward(x + step * change, **options) for step in (1e-6, -1e-6))
    expected = (dy * (above - below)).sum() / 2e-6
    assert (lrn.backward(x, dy, **options) * change).sum() == pytest.approx(expected, rel=1e-6)


def test_a_window_needs_a_size():
    with pytest.raises(jitdnn.InvalidArgumentsError, match="local_size must be"):
        lrn_forward.desc(
            jitdnn.prop_kind.forward, data_desc=memory.desc((2, 3), "f32"), **setup(NAMES[0], 0)[0]
        )
