from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitdnn
from jitdnn import DIFF_DST, DIFF_SRC, DST, SRC, WORKSPACE, memory
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.kernels.stencil.window import Window
from jitdnn.primitives.pooling.classes import pooling_backward, pooling_forward
from jitdnn.reference import pooling
from jitdnn.reference.compare import TOLERANCE, relative_error
from tests.check import (
    ISAS,
    check_general,
    check_post_ops,
    describe,
    general_kernels,
    random_values,
    run_guarded,
    small_tasks,
)

MAX, INCLUDE, EXCLUDE = "pooling_max", "pooling_avg_include_padding", "pooling_avg_exclude_padding"
TRAINING = jitdnn.prop_kind.forward_training


def problem(algorithm, dims, kernel, strides=1, left=0, dilates=0, tags=((), ()), dtype="f32"):
    """The arguments of both descriptors, and those of the reference."""
    size, kernel, strides, left, dilates = np.broadcast_arrays(
        dims[2:], kernel, strides, left, dilates
    )
    outputs = (size + 2 * left - (kernel - 1) * (dilates + 1) - 1) // strides + 1
    dst_dims = (*dims[:2], *outputs.tolist())
    src, dst = memory.desc(dims, dtype, tags[0]), memory.desc(dst_dims, dtype, tags[1])
    geometry = {"kernel": kernel, "strides": strides, "dilates": dilates, "padding_l": left}
    arguments = jitdnn.algorithm[algorithm], src, dst, strides, kernel, left, left
    return arguments, {"algorithm": algorithm, "dst_dims": dst_dims, **geometry}


def check_both(*sizes, src=None, isa=None, **options):
    arguments, named = problem(*sizes, **options)
    rng, dilates = np.random.default_rng(0), named["dilates"]
    src = random_values(arguments[1], rng) if src is None else src
    pd = describe(pooling_forward, pooling_forward.desc(TRAINING, *arguments, dilates=dilates), isa)
    outputs = run_guarded(pooling_forward, pd, {SRC: src})
    dst, diff_dst = outputs.pop(DST), random_values(arguments[2], rng)
    pd = describe(pooling_backward, pooling_backward.desc(*arguments, dilates=dilates), isa)
    diff_src = run_guarded(pooling_backward, pd, {DIFF_DST: diff_dst, **outputs})[DIFF_SRC]
    tolerance = TOLERANCE[arguments[1].data_type.name]
    if named["algorithm"] == MAX:
        np.testing.assert_array_equal(dst, pooling.forward(src, **named))
    else:
        assert relative_error(dst, pooling.forward(src, **named)) <= tolerance
    assert relative_error(diff_src, pooling.backward(src, diff_dst, **named)) <= tolerance
    return dst


@pytest.mark.parametrize(
    ("algorithm", "dims", "geometry", "tags", "dtype"),
    [
        (MAX, (2, 43, 9, 11), (3, 2, 1), ("nchw", "nchw"), "f32"),
        (MAX, (2, 19, 9, 8), ((2, 3), (3, 2), 1, (1, 3)), ("nChw8c", "nhwc"), "f64"),
        (MAX, (1, 3, 20, 20), (17, 2), ("nhwc", "nhwc"), "f32"),
        (MAX, (2, 11, 3, 4, 5), ((3, 4, 5),), ("ncdhw", "ncdhw"), "f32"),
        (MAX, (2, 1, 5), (2, 1, 3), ("ncw", "ncw"), "f32"),
        # Several images share a vector, and the last task has fewer.
        (MAX, (7, 3, 21, 18), (3, 2, 1), ("nchw", "nchw"), "f32"),
        (MAX, (19, 1, 18, 18), (17, 1, 2), ("nchw", "nchw"), "f64"),
        (EXCLUDE, (11, 2, 9, 30), (3, 1, 1), ("nchw", "nchw"), "f32"),
        (INCLUDE, (2, 5, 4, 5, 6), (2, (1, 2, 3), 2), ("ncdhw", "ndhwc"), "f64"),
        (EXCLUDE, (1, 32, 131, 90), (3, 2, 1), ("nchw", "nchw"), "f32"),
        (EXCLUDE, (3, 600, 7, 7), (7,), ("nhwc", "nhwc"), "f32"),
        (EXCLUDE, (1, 8, 40, 40), (40,), ("nchw", "nchw"), "f32"),
        (EXCLUDE, (3, 20, 6, 5), (3, 1, 1), ("chwn", "NChw16n16c"), "f32"),
        (MAX, (0, 4, 6), (2,), ("ncw", "ncw"), "f32"),
        (INCLUDE, (2, 4, 0), (2, 1, 1), ("ncw", "ncw"), "f32"),
        (INCLUDE, (2, 4, 1), (2,), ("ncw", "ncw"), "f32"),
    ],
)
def test_matches_the_reference(algorithm, dims, geometry, tags, dtype):
    check_both(algorithm, dims, *geometry, tags=tags, dtype=dtype)


@pytest.mark.parametrize(
    ("algorithm", "geometry", "tag"),
    [(MAX, (2, 1, 1, 1), "nchw"), (MAX, (2, 2, 1), "nhwc"), (EXCLUDE, (3, 2, 1), "nchw")],
)
def test_a_general_kernel_at_every_edge_of_a_task(algorithm, geometry, tag):
    with small_tasks(), general_kernels():
        for height, width in [(size, 26 - size) for size in range(9, 18)] + [(1, 9), (9, 0)]:
            if width or algorithm == MAX:
                check_both(algorithm, (2, 9, height, width), *geometry, tags=(tag, tag))


@pytest.mark.parametrize(("dims", "kernel"), [((2, 9, 7, 10), 3), ((1, 4, 33, 35), 33)])
def test_a_general_kernel_gives_the_same_bits(dims, kernel):
    arguments, named = problem(EXCLUDE, dims, kernel, 2, 1)
    desc = pooling_forward.desc(TRAINING, *arguments)
    check_general(pooling_forward, desc, partial(pooling.forward, **named))


@pytest.mark.parametrize("tag", ["nchw", "nhwc"])
def test_a_maximum_over_the_whole_image_serves_every_size(tag):
    kernels = {}
    for size in (9, 11), (15, 17), (16, 16), (10, 30), (16, 17), (15, 32):
        arguments, _ = problem(MAX, (2, 9, *size), size, tags=(tag, tag))
        with general_kernels():
            check_both(MAX, (2, 9, *size), size, tags=(tag, tag))
            pd = describe(pooling_forward, pooling_forward.desc(TRAINING, *arguments))
        assert pd.workspace_desc().data_type.name == ("u8" if np.prod(size) < 256 else "s32")
        kernels[size] = pd.__lowered__.kernel
    assert kernels[10, 30] == kernels[16, 17] == kernels[15, 32]


@pytest.mark.parametrize("isa", ISAS)
def test_ties_nan_and_infinity(isa):
    values = np.array([-np.inf, -1, 2, np.nan], np.float32)
    src = np.random.default_rng(0).choice(values, (2, 21, 6, 7), p=[0.6, 0.2, 0.1, 0.1])
    dst = check_both(MAX, src.shape, 2, 1, 2, src=src, tags=("nhwc", "nhwc"), isa=isa)
    assert np.isnan(dst).any()
    assert (dst[:, :, 0] == -np.inf).all()


def test_padding_never_wins():
    src = np.full((1, 1, 2, 2), -1, np.float32)
    assert (check_both(MAX, src.shape, 2, 2, 1, src=src) == -1).all()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(1, 9)] * 5, st.integers(0, 9)))
def test_both_directions_list_exactly_the_real_taps(sizes):
    def listed(reads):
        found = set()
        for at in range(reads.outputs):
            first, count, label, _ = reads.run(None, at)
            assert reads.fixed_count in (None, count)
            assert count <= reads.most_taps(reads.inputs, reads.outputs)
            for tap in range(count):
                position = first + tap * reads.step
                found.add((at, position, label + tap * reads.label_step))
                for earlier in range(at + 1):
                    start = reads.run(None, earlier).start
                    assert start <= position < start + reads.reach(at + 1 - earlier)
        return found

    w = Window("width", *sizes, 1)
    taps = {
        (o, i, tap)
        for o, tap in np.ndindex(w.outputs, w.taps)
        if 0 <= (i := o * w.stride + tap * w.dilation - w.padding) < w.inputs
    }
    assert listed(w) == taps
    assert w.has_empty_window() == (len({o for o, _, _ in taps}) < w.outputs)
    assert listed(w.backward()) == {(i, o, tap) for o, i, tap in taps}


@pytest.mark.parametrize(("algorithm", "tag"), [(MAX, "nchw"), (EXCLUDE, "nhwc")])
def test_post_ops(algorithm, tag):
    arguments, named = problem(algorithm, (2, 11, 7, 9), 3, 2, 1, tags=(tag, tag))
    desc = pooling_forward.desc(jitdnn.prop_kind.forward_inference, *arguments)
    make_pd = partial(describe, pooling_forward, desc, None)
    assert make_pd(None).outputs == (DST,)
    check_post_ops(pooling_forward, make_pd, partial(pooling.forward, **named))


def test_any_follows_src_and_the_hint():
    arguments, _ = problem(MAX, (2, 16, 8, 8), 2, 2, tags=("nChw8c", "any"))
    hint = describe(pooling_forward, pooling_forward.desc(TRAINING, *arguments))
    assert hint.dst_desc() == memory.desc((2, 16, 4, 4), "f32", "nChw8c")
    assert "mb2ic16_ih8oh4kh2sh2ph0_iw8ow4kw2sw2pw0" in hint.explain()
    arguments, _ = problem(MAX, (2, 16, 8, 8), 2, 2, tags=("any", "any"))
    pd = pooling_backward.primitive_desc(pooling_backward.desc(*arguments), jitdnn.engine(), hint)
    assert (pd.diff_src_desc(), pd.diff_dst_desc()) == (hint.src_desc(), hint.dst_desc())
    assert pd.inputs == (DIFF_DST, WORKSPACE)
    assert pd.workspace_desc() == hint.workspace_desc()


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, jitdnn.algorithm.eltwise_relu, "must be one of pooling_max"),
        (1, memory.desc((2, 3), "f32"), "rank must be 3 to 5"),
        (2, memory.desc((2, 4, 7, 6), "f32"), "the channels of src"),
        (3, (0, 1), "strides has 0 for height, but must be at least 1"),
        (3, 2, "sequence of integers"),
        (4, (2,), "needs 2 values, for height, width"),
        (4, (3, 2), "dst has height 7, but height 8 with kernel 3.* gives 6"),
    ],
)
def test_bad_descriptors(position, value, message):
    arguments = list(problem(MAX, (2, 3, 8, 8), (2, 3))[0])
    arguments[position] = value
    with pytest.raises(InvalidArgumentsError, match=message):
        pooling_forward.desc(TRAINING, *arguments)


def test_an_average_of_nothing_is_refused():
    with pytest.raises(InvalidArgumentsError, match="wholly in the padding"):
        pooling_backward.desc(*problem(EXCLUDE, (1, 1, 4), 2, 1, 2)[0])
