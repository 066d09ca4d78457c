from functools import partial

import numpy as np
import pytest

import jitdnn
from jitdnn import algorithm, lrn_backward, lrn_forward, memory
from jitdnn.reference import lrn
from tests.check import check, check_general, check_post_ops, describe, general_kernels, run_guarded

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


@pytest.mark.parametrize(("name", "tag"), [(NAMES[0], "nchw"), (NAMES[1], "nhwc")])
def test_a_general_kernel_gives_the_same_bits(name, tag):
    data, (ours, theirs) = memory.desc((2, 19, 5, 7), "f32", tag), setup(name, 5)
    desc = lrn_backward.desc(data_desc=data, diff_data_desc=data, **ours)
    check_general(lrn_backward, desc, partial(lrn.backward, **theirs))


def test_a_general_kernel_at_every_edge_of_a_task():
    ours, theirs = setup(NAMES[0], 3)
    with general_kernels():
        # With these channels, a task takes 32 pixels.
        for width in 0, 1, 31, 32, 33, 63, 64, 65:
            data = memory.desc((2, 1000, width), "f32", "ncw")
            desc = lrn_forward.desc(jitdnn.prop_kind.forward, data_desc=data, **ours)
            check(lrn_forward, describe(lrn_forward, desc), partial(lrn.forward, **theirs))


@pytest.mark.parametrize("name", NAMES)
def test_a_huge_element_sends_the_same_neighbours_to_f64_in_both_kernels(name):
    src = np.random.default_rng(0).normal(size=(3, 40, 30, 37)).astype(np.float32)
    src[1, 30, 25, 5] = 1e30
    data = memory.desc(src.shape, "f32", "nchw")
    desc = lrn_forward.desc(jitdnn.prop_kind.forward, data_desc=data, **setup(name, 3)[0])
    specialised = describe(lrn_forward, desc)
    with general_kernels():
        general = describe(lrn_forward, desc)
    one, other = (run_guarded(lrn_forward, pd, {jitdnn.SRC: src}) for pd in (specialised, general))
    np.testing.assert_array_equal(one[jitdnn.DST], other[jitdnn.DST])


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
