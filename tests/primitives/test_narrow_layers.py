"""bf16 and f16 in the primitives that are not products. `TOLERANCE` allows one rounding."""

from functools import partial

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, SRC, algorithm, memory, prop_kind
from jitdnn.reference import eltwise, lrn, pooling, resampling, softmax
from jitdnn.reference.reorder import convert
from tests.check import ISAS, check, check_post_ops, describe, random_values, run_guarded
from tests.primitives import test_lrn, test_pooling
from tests.primitives.test_normalization import R, S, check_both_directions
from tests.primitives.test_rnn import check_rnn, rnn_desc
from tests.primitives.test_softmax import KINDS


def assert_rounded_once(result, exact):
    """f32's own error may tip a few near-ties. An earlier rounding would change far more."""
    assert np.mean(result != convert(exact, result.dtype)) < 0.01


def as_in_dnnl(name):
    return "f32" if name.startswith("diff_") or name == "bias" or name.endswith("_c") else "bf16"


@pytest.mark.parametrize(
    ("cell", "direction", "sizes", "options"),
    [
        ("lstm", "concat", (1, 9, 3, 10, 20), {"dtype": as_in_dnnl}),
        ("gru", "sum", (2, 4, 7, 9, 9), {"dtype": "bf16", "lengths": [4, 0, 1, 2, 3, 4, 4]}),
        ("lbr_gru", "right2left", (1, 3, 2, 5, 8), {"dtype": "f16", "overwrite": True}),
        ("vanilla_rnn", "left2right", (1, 300, 4, 6, 17), {"dtype": "bf16", "tag": lambda *_: ()}),
    ],
)
def test_recurrent_cells(cell, direction, sizes, options):
    check_rnn(cell, direction, *sizes, **options)


def test_the_recurrent_workspace_is_the_same_for_every_mix():
    workspaces = [
        describe(*rnn_desc(prop, "lstm", "sum", 1, 2, 3, 4, 5, dtype=dtype)).workspace_desc()
        for prop, dtype in ((prop_kind.forward, "bf16"), (prop_kind.backward, "f32"))
    ]
    assert workspaces[0] == workspaces[1]


@pytest.mark.parametrize(
    ("dims", "tag", "dtype", "is_log", "isa"),
    [((3, 1100), "ab", "bf16", False, ISAS[-1]), ((2, 37, 45), "abc", "f16", True, ISAS[0])],
)
def test_softmax(dims, tag, dtype, is_log, isa):
    (forward, backward), md = KINDS[is_log], memory.desc(dims, dtype, tag)
    src = random_values(md, np.random.default_rng(0))
    pd = describe(forward, forward.desc(prop_kind.forward, md, 1), isa)
    dst = run_guarded(forward, pd, {SRC: src})[DST]
    assert_rounded_once(dst, softmax.forward(src, axis=1, is_log=is_log))
    pd = describe(backward, backward.desc(memory.desc(dims, "f32"), md, 1), isa)
    check(backward, pd, partial(softmax.backward, axis=1, is_log=is_log))


@pytest.mark.parametrize(
    ("kind", "dims", "tag", "dtype", "flags"),
    [
        ("batch", (3, 5, 7, 7), "abcd", "f16", S),
        ("batch", (3, 40, 19, 19), "acdb", "bf16", S | R),
        ("layer", (3, 25, 70), "abc", "bf16", S),
    ],
)
def test_normalization(kind, dims, tag, dtype, flags):
    check_both_directions(kind, dims, tag, dtype, flags)


def test_statistics_and_scale_shift_are_f32():
    kind = jitdnn.batch_normalization_forward
    pd = describe(kind, kind.desc(prop_kind.forward, memory.desc((2, 3), "bf16"), 0.1, S))
    descs = pd.mean_desc(), pd.variance_desc(), pd.weights_desc()
    assert {desc.data_type.name for desc in descs} == {"f32"}


def test_eltwise():
    md, tanh = memory.desc((3, 101), "bf16"), algorithm.eltwise_tanh
    kind = jitdnn.eltwise_forward
    pd = describe(kind, kind.desc(prop_kind.forward, tanh, md))
    check(kind, pd, partial(eltwise.forward, "tanh"))
    kind = jitdnn.eltwise_backward
    pd = describe(kind, kind.desc(tanh, memory.desc(md.dims, "f32"), md))
    check(kind, pd, partial(eltwise.backward, "tanh"))


def test_lrn_both_ways():
    md, (ours, theirs) = memory.desc((2, 21, 9, 5), "bf16"), test_lrn.setup(test_lrn.NAMES[0], 5)
    src, dy = (random_values(md, np.random.default_rng(seed)) for seed in range(2))
    kind = jitdnn.lrn_forward
    pd = describe(kind, kind.desc(prop_kind.forward, data_desc=md, **ours))
    assert_rounded_once(run_guarded(kind, pd, {SRC: src})[DST], lrn.forward(src, **theirs))
    kind = jitdnn.lrn_backward
    pd = describe(kind, kind.desc(data_desc=md, diff_data_desc=md, **ours))
    [dx] = run_guarded(kind, pd, {SRC: src, jitdnn.DIFF_DST: dy}).values()
    assert_rounded_once(dx, lrn.backward(src, dy, **theirs))


@pytest.mark.parametrize(
    ("name", "tags", "dtype"),
    [
        (test_pooling.MAX, ("nchw", "nchw"), "bf16"),
        (test_pooling.EXCLUDE, ("nhwc", "nChw8c"), "f16"),
    ],
)
def test_pooling_both_ways(name, tags, dtype):
    test_pooling.check_both(name, (2, 19, 9, 11), 3, 2, 1, tags=tags, dtype=dtype)


def test_post_ops_see_unrounded_averages():
    arguments, named = test_pooling.problem(test_pooling.INCLUDE, (2, 9, 12, 12), 3, dtype="bf16")
    kind, attr = jitdnn.pooling_forward, jitdnn.primitive_attr()
    attr.set_output_scales(0, [1.37])
    pd = describe(kind, kind.desc(prop_kind.forward_inference, *arguments), attr=attr)
    src = random_values(pd.src_desc(), np.random.default_rng(0))
    dst = run_guarded(kind, pd, {SRC: src})[DST]
    assert_rounded_once(dst, pooling.forward(src, **named) * 1.37)


def test_resampling():
    src, dst = memory.desc((2, 11, 4, 10), "bf16", "nhwc"), memory.desc((2, 11, 9, 7), "bf16")
    linear, kind = algorithm.resampling_linear, jitdnn.resampling_forward
    desc = kind.desc(prop_kind.forward, linear, src, dst)
    reference = partial(resampling.forward, algorithm=linear.name, dst_dims=dst.dims)
    check_post_ops(kind, partial(describe, kind, desc, None), reference)
    kind = jitdnn.resampling_backward
    reference = partial(resampling.backward, algorithm=linear.name, src_dims=src.dims)
    check(kind, describe(kind, kind.desc(linear, src, dst)), reference)


def test_binary():
    a, b = memory.desc((3, 37), "f16"), memory.desc((1, 37), "f32")
    pd = describe(jitdnn.binary, jitdnn.binary.desc(algorithm.binary_mul, a, b, a))
    rng = np.random.default_rng(0)
    x, y = random_values(a, rng), random_values(b, rng)
    dst = run_guarded(jitdnn.binary, pd, {jitdnn.SRC_0: x, jitdnn.SRC_1: y})[DST]
    assert_rounded_once(dst, x.astype(float) * y)
