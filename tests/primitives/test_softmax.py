from functools import partial

import numpy as np
import pytest

import jitdnn
from jitdnn import memory, prop_kind
from jitdnn.primitives import softmax
from jitdnn.reference import softmax as reference
from tests.check import ISAS, check, check_post_ops, describe, run_guarded

KINDS = {
    False: (softmax.softmax_forward, softmax.softmax_backward),
    True: (softmax.logsoftmax_forward, softmax.logsoftmax_backward),
}


@pytest.mark.parametrize(
    ("dims", "tag", "axis", "dtype", "is_log", "isa"),
    [
        ((3, 1100), "ab", 1, "f32", False, None),
        ((2, 37, 5, 9), "abcd", 1, "f32", True, ISAS[-1]),
        ((2, 19, 3, 2), "aBcd8b", 1, "f64", False, ISAS[0]),
        ((2, 19, 3, 2), "aBcd16b", 2, "f32", False, None),
        ((45,), "a", 0, "f32", True, None),
        ((1, 1), "ab", 1, "f32", False, None),
        ((0, 4), "ab", 1, "f32", False, None),
    ],
)
def test_both_directions(dims, tag, axis, dtype, is_log, isa):
    (forward, backward), md = KINDS[is_log], memory.desc(dims, dtype, tag)
    pd = describe(forward, forward.desc(prop_kind.forward, md, axis), isa)
    check(forward, pd, partial(reference.forward, axis=axis, is_log=is_log))
    pd = describe(backward, backward.desc(memory.desc(dims, dtype), md, axis), isa)
    check(backward, pd, partial(reference.backward, axis=axis, is_log=is_log))


def test_extreme_rows():
    kind, src = softmax.softmax_forward, np.float32([[-1e30] * 4, [1e30, 0, -np.inf, 1e30]])
    pd = describe(kind, kind.desc(prop_kind.forward, memory.desc(src.shape, "f32"), 1))
    dst = run_guarded(kind, pd, {jitdnn.SRC: src})[jitdnn.DST]
    assert dst.tolist() == [[0.25] * 4, [0.5, 0, 0, 0.5]]


def test_post_ops():
    kind = softmax.softmax_forward
    desc = kind.desc(prop_kind.forward, memory.desc((2, 5, 11), "f32"), 2)
    expected = partial(reference.forward, axis=2, is_log=False)
    check_post_ops(kind, partial(describe, kind, desc, None), expected)


@pytest.mark.parametrize("axis", [-1, 2, 1.0, None])
def test_bad_axis(axis):
    with pytest.raises(
        jitdnn.InvalidArgumentsError, match=r"softmax_forward: axis is .* the axes 0 to 1"
    ):
        softmax.softmax_forward.desc(prop_kind.forward, memory.desc((2, 3), "f32"), axis)


@pytest.mark.parametrize("is_log", KINDS)
def test_reference_gradient(is_log):
    x, dy, step = np.random.default_rng(0).normal(size=(3, 4, 5))
    f = partial(reference.forward, axis=1, is_log=is_log)
    slope = ((f(x + 1e-6 * step) - f(x - 1e-6 * step)) * dy).sum() / 2e-6
    dx = reference.backward(f(x), dy, axis=1, is_log=is_log)
    assert (dx * step).sum() == pytest.approx(slope, rel=1e-6)
