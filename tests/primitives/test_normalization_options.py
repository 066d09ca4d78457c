"""What oneDNN 3 added: groups, RMS, separate scale and shift, a fused sum, and dst's own type."""

from functools import partial

import numpy as np
import pytest

import jitdnn
from jitdnn import DIFF_DST, DIFF_SRC, DST, SRC, VARIANCE, memory, prop_kind
from jitdnn import group_normalization_backward as group_backward
from jitdnn import group_normalization_forward as group_forward
from jitdnn import layer_normalization_backward as layer_backward
from jitdnn import layer_normalization_forward as layer_forward
from jitdnn import normalization_flags as flags
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.measure.check import random_inputs
from jitdnn.cli.problems.options import Settings
from jitdnn.core.keys import key_of
from jitdnn.reference import normalization as reference
from jitdnn.reference.compare import error_of, relative_error
from tests.check import assert_same_bits, check_post_ops, describe, run_guarded

BOTH = flags.use_scale | flags.use_shift


@pytest.mark.parametrize(
    ("driver", "sizes", "options"),
    [
        ("gnorm", "g3mb2ic6ih5", {"flags": "CH"}),
        ("gnorm", "g3mb2ic15ih7", {"flags": "CH", "tag": "axb"}),
        ("gnorm", "g2mb1ic6ih40", {"flags": "H", "tag": "axb"}),
        ("gnorm", "g3mb2ic18iw17", {"flags": "S", "tag": "aBx8b"}),
        ("gnorm", "g2mb2ic10iw3", {"flags": "GC", "tag": "abx:aBx4b", "dtype": "bf16:f32"}),
        ("gnorm", "g4mb3ic4", {"flags": "C"}),
        ("gnorm", "g2mb0ic4iw3", {"flags": "CH"}),
        ("lnorm", "3x50x37", {"flags": "CH"}),
        ("lnorm", "3x50x37", {"flags": "CM", "tag": "abc:bac"}),
        ("lnorm", "4x9", {"flags": "GHM", "dtype": "f64"}),
        ("bnorm", "mb3ic5ih4", {"flags": "CHA"}),
    ],
)
def test_both_directions(driver, sizes, options):
    backward = DRIVERS[driver](sizes, Settings(dir="bwd", **options))
    values = random_inputs(backward)
    for problem in backward.forward_pass, backward:
        pd = problem.primitive_desc(jitdnn.engine())
        known = {key_of(name): value for name, value in values.items()}
        found = run_guarded(problem.primitive, pd, {key: known[key] for key in pd.inputs})
        for name, expected in problem.reference(values).items():
            assert error_of(found[key_of(name)], expected) <= problem.tolerance, name
        if jitdnn.WORKSPACE in found:
            values["workspace"] = found[jitdnn.WORKSPACE]
        values |= {name: found[key_of(name)] for name in problem.outputs}


def test_general_kernels_have_the_same_bits():
    image, rows = memory.desc((3, 6, 7, 9), "f32", "nhwc"), memory.desc((150, 37), "f32")
    assert_same_bits(group_forward, group_forward.desc(prop_kind.forward, image, image, 2, 1, BOTH))
    assert_same_bits(layer_backward, layer_backward.desc(prop_kind.backward, rows, rows, 1, BOTH))


@pytest.mark.parametrize("tag", ["acb", "aBc4b"])
def test_post_ops_of_groups(tag):
    data = memory.desc((2, 6, 19), "f32", tag)
    desc = group_forward.desc(prop_kind.forward_inference, data, data, 2, 0.1, 0)
    expected = partial(reference.forward, kind="group", groups=2, epsilon=0.1)
    check_post_ops(group_forward, partial(describe, group_forward, desc, None), expected)


def test_groups_with_channels_last_neither_cancel_nor_overflow():
    src = np.random.default_rng(0).normal(1000, 0.1, (3, 6, 40)).astype(np.float32)
    src[1], src[2, :3] = (src[1] - 1000) * 1e30, -3e38
    data = memory.desc(src.shape, "f32", "acb")
    pd = describe(group_forward, group_forward.desc(prop_kind.forward, data, data, 2, 1e-5, 0))
    dst = run_guarded(group_forward, pd, {SRC: src})[DST]
    expected = reference.forward(src, kind="group", groups=2, epsilon=1e-5)[0]
    assert relative_error(dst, expected) <= 3e-4
    assert not dst[2, :3].any()


def test_rms_has_no_mean_and_does_not_overflow():
    data, src = memory.desc((2, 2), "f32"), np.float32([[1, 7], [1e30, 7e30]])
    pd = describe(layer_forward, layer_forward.desc(prop_kind.forward, data, 0, flags.rms_norm))
    assert (pd.outputs, pd.dst_desc(2)) == ((DST, VARIANCE), pd.variance_desc())
    found = run_guarded(layer_forward, pd, {SRC: src})
    assert np.allclose(found[DST], [0.2, 1.4])
    assert found[VARIANCE].tolist() == [25, np.inf]
    desc = layer_backward.desc(prop_kind.backward, data, data, 0, flags.rms_norm)
    values = {SRC: src, VARIANCE: found[VARIANCE], DIFF_DST: np.float32([[7, -1], [7, -1]])}
    dx = run_guarded(layer_backward, describe(layer_backward, desc), values)[DIFF_SRC]
    assert np.allclose(dx * [[1], [1e30]], [1.4, -0.2])


@pytest.mark.parametrize("kind", ["group", "rms"])
def test_reference_gradients(kind):
    rng = np.random.default_rng(0)
    (x, dy, dx), (w, dw) = rng.normal(size=(3, 3, 4, 4)), rng.normal(size=(2, 2, 4))
    options = {"kind": kind, "groups": 2, "epsilon": 0.1}

    def moved(h):
        return reference.forward(x + h * dx, scale_shift=w + h * dw, **options)

    slope = ((moved(1e-6)[0] - moved(-1e-6)[0]) * dy).sum() / 2e-6
    diff_src, diff_weights, _ = reference.backward(x, *moved(0)[1:], dy, w, **options)
    assert (diff_src * dx).sum() + (diff_weights * dw).sum() == pytest.approx(slope, rel=1e-6)


def test_keys_and_queries():
    data = memory.desc((2, 6, 3), "f32", "cba")
    pd = describe(group_backward, group_backward.desc(prop_kind.backward, *[data] * 3, 3, 1, BOTH))
    assert pd.inputs == (SRC, jitdnn.MEAN, VARIANCE, DIFF_DST, jitdnn.SCALE)
    assert pd.outputs == (DIFF_SRC, jitdnn.DIFF_SCALE, jitdnn.DIFF_SHIFT)
    assert pd.weights_desc() == pd.diff_weights_desc() == memory.desc((6,), "f32")
    assert pd.mean_desc() == memory.desc((2, 3), "f32")


@pytest.mark.parametrize(
    ("dst", "groups", "options", "message"),
    [
        ((2, 6), 4, 0, "groups is 4, but must divide the 6 channels"),
        ((2, 6), 0, 0, "groups is 0"),
        ((2, 6), 2.0, 0, "groups is 2.0"),
        ((2, 3), 3, 0, "dst has dims"),
        ((2, 6), 3, flags.rms_norm, "rms_norm is for layer"),
        ((2, 6), 3, flags.fuse_norm_add_relu, "fuse_norm_add_relu is for batch"),
        ((2, 6), 3, flags.use_scale_shift | flags.use_shift, "cannot be combined"),
    ],
)
def test_bad_descriptors(dst, groups, options, message):
    tensors = memory.desc((2, 6), "f32"), memory.desc(dst, "f32")
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        group_forward.desc(prop_kind.forward, *tensors, groups, 0.1, options)
