"""Binary, sum, concat and shuffle."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitdnn
from jitdnn import DST, MULTIPLE_SRC, SRC, SRC_0, SRC_1, SRC_2, algorithm, binary, concat, memory
from jitdnn import shuffle_backward as backward
from jitdnn import shuffle_forward as forward
from jitdnn.reference import arithmetic, rearrange
from tests.check import check, check_post_ops, describe
from tests.strategies import layouts

ENGINE, TRAINING = jitdnn.engine(), jitdnn.prop_kind.forward
DIMS = st.lists(st.sampled_from([1, 2, 8, 19]), min_size=1, max_size=4).map(tuple)


def md(dims, tag=(), dtype="f32"):
    return memory.desc(dims, dtype, tag)


def binary_reference(name):
    return lambda src, **other: arithmetic.binary(src, *other.values(), algorithm=name)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "min", "max"])
def test_binary_broadcasts_both_sources(name):
    desc = binary.desc(
        algorithm[f"binary_{name}"], md((3, 1, 37)), md((1, 5, 37)), md((3, 5, 37), "any")
    )
    check(binary, describe(binary, desc), binary_reference(f"binary_{name}"))


@settings(max_examples=15)
@given(DIMS, st.data())
def test_binary_on_random_layouts(dims, data):
    other = tuple(data.draw(st.sampled_from([1, size])) for size in dims)
    tensors = (
        md(d, data.draw(layouts(d, i < 2)), "f64") for i, d in enumerate([dims, other, dims])
    )
    pd = describe(binary, binary.desc(algorithm.binary_sub, *tensors))
    check(binary, pd, binary_reference("binary_sub"))


@pytest.mark.parametrize("name", ["min", "max"])
def test_nan_passes_through_either_source_in_place(name):
    a, b, desc = np.float32([np.nan, 1, 2]), np.float32([1, np.nan, 2]), md((3,))
    pd = describe(binary, binary.desc(algorithm[f"binary_{name}"], desc, desc, desc))
    binary(pd)({SRC_0: a, SRC_1: b, DST: a})
    np.testing.assert_array_equal(a, [np.nan, np.nan, 2])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ge", [0, 1, 1, 1, 0]),
        ("gt", [0, 0, 1, 0, 0]),
        ("le", [1, 1, 0, 1, 0]),
        ("lt", [1, 0, 0, 0, 0]),
        ("eq", [0, 1, 0, 1, 0]),
        ("ne", [1, 0, 1, 0, 1]),
    ],
)
def test_comparisons_give_a_mask_of_bytes_from_any_type(name, expected):
    a, b = np.array([[1, 1, 1 + 1e-12, -0.0, np.nan], [2, 1, 1, 0, np.nan]])
    data, mask = md((5,), dtype="f64"), np.empty(5, np.uint8)
    desc = binary.desc(algorithm[f"binary_{name}"], data, data, md((5,), dtype="u8"))
    binary(describe(binary, desc))({SRC_0: a, SRC_1: b, DST: mask})
    assert mask.tolist() == expected
    assert arithmetic.binary(a, b, algorithm=f"binary_{name}").tolist() == expected


def test_select_ignores_what_it_does_not_choose():
    a, b = np.float32([[1, np.nan, 3], [np.inf, 5, 6]]), np.float32([[7], [8]])
    mask, result = np.int8([[-1, 0, 2], [0, 1, 0]]), np.empty_like(a)
    data, other, condition = md((2, 3)), md((2, 1)), md((2, 3), dtype="s8")
    pd = describe(binary, binary.desc(algorithm.binary_select, data, other, condition, data))
    assert (pd.inputs, pd.src2_desc()) == ((SRC_0, SRC_1, SRC_2), condition)
    binary(pd)({SRC_0: a, SRC_1: b, SRC_2: mask, DST: result})
    assert result.tolist() == [[1, 7, 3], [8, 5, 8]]

    chain, attr, key = jitdnn.post_ops(), jitdnn.primitive_attr(), jitdnn.ATTR_MULTIPLE_POST_OP(0)
    chain.append_binary(algorithm.binary_select, other, condition)
    assert chain.get_params_binary(0) == (algorithm.binary_select, other, condition)
    attr.set_post_ops(chain)
    pd = describe(binary, binary.desc(algorithm.binary_add, data, data, data), attr=attr)
    binary(pd)({SRC_0: a, SRC_1: a, key | SRC_1: b, key | SRC_2: mask, DST: result})
    assert result.tolist() == [[2, 7, 6], [8, 10, 8]]


def test_select_needs_a_condition_that_fits():
    data, select = md((2, 3)), algorithm.binary_select
    with pytest.raises(jitdnn.InvalidArgumentsError, match="needs src2_desc"):
        binary.desc(select, data, data, data)
    with pytest.raises(jitdnn.InvalidArgumentsError, match=r"src2 has dims \(3, 2\)"):
        binary.desc(select, data, data, md((3, 2)), data)
    with pytest.raises(jitdnn.InvalidArgumentsError, match="each operand needs"):
        jitdnn.post_ops().append_binary(select, data)


def sum_reference(scales):
    return lambda **sources: arithmetic.weighted_sum(list(sources.values()), scales=scales)


def test_post_ops():
    data = md((2, 9, 20))
    desc = binary.desc(algorithm.binary_mul, data, md((1, 9, 1)), data)
    check_post_ops(
        binary, lambda attr: describe(binary, desc, attr=attr), binary_reference("binary_mul")
    )
    make = partial(jitdnn.sum.primitive_desc, [1, 2], [data, data], ENGINE)
    check_post_ops(jitdnn.sum, make, sum_reference([1, 2]))


def test_sum_mixes_types_and_layouts():
    dims, scales = (2, 17, 9), [0.5, -2, 3]
    sources = [md(dims), md(dims, "nCw8c", "bf16"), md(dims, "nwc", "f16")]
    pd = check(
        jitdnn.sum, jitdnn.sum.primitive_desc(scales, sources, ENGINE), sum_reference(scales)
    )
    assert (pd.dst_desc(), pd.src_desc(2)) == (md(dims, "nCw8c"), sources[2])
    other = jitdnn.sum.primitive_desc(
        dst=md(dims, "any"), scales=[7, 8, 9], srcs=sources, engine=ENGINE
    )
    assert other.llvm_ir() == pd.llvm_ir()


def test_sum_in_place():
    weights, gradient = np.ones(50, np.float32), np.full(50, 4, np.float32)
    pd = jitdnn.sum.primitive_desc(md((50,)), [1, -0.5], [md((50,))] * 2, ENGINE)
    jitdnn.sum(pd)({MULTIPLE_SRC: weights, MULTIPLE_SRC + 1: gradient, DST: weights})
    assert (weights == -1).all()


@settings(max_examples=25)
@given(DIMS, st.data())
def test_concat_on_random_layouts(dims, data):
    axis = data.draw(st.integers(0, len(dims) - 1))
    lengths = data.draw(st.lists(st.sampled_from([0, 1, 5, 16]), min_size=1, max_size=3))
    *pieces, whole = ((*dims[:axis], n, *dims[axis + 1 :]) for n in (*lengths, sum(lengths)))
    sources = [md(piece, data.draw(layouts(piece, True, False))) for piece in pieces]
    pd = concat.primitive_desc(
        md(whole, data.draw(layouts(whole, False)), "f64"), axis, sources, ENGINE
    )
    check(concat, pd, lambda **values: rearrange.concat(list(values.values()), axis=axis))


@pytest.mark.parametrize(("channels", "expected"), [(16, "aBc8b"), (5, "acb")])
def test_the_layout_that_concat_chooses(channels, expected):
    sources = [md((2, channels, 3), "nwc"), md((2, 8, 3), "nCw8c")]
    assert concat.primitive_desc(1, sources, ENGINE).dst_desc().tag == expected


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize(("axis", "size"), [(0, 2), (1, 4), (1, 18), (3, 1)])
def test_shuffle(tag, axis, size):
    data, options = md((6, 36, 3, 5), tag), {"axis": axis, "group_size": size}
    hint = forward.primitive_desc(
        forward.desc(TRAINING, data, axis, size), ENGINE, jitdnn.primitive_attr()
    )
    check(forward, hint, partial(rearrange.shuffle, **options))
    pd = backward.primitive_desc(
        backward.desc(md(data.dims, "any"), axis, size), ENGINE, hint, jitdnn.primitive_attr()
    )
    assert pd.diff_src_desc() == data
    check(backward, pd, lambda diff_dst: rearrange.shuffle(diff_dst, **options, backward=True))


def test_shuffle_deals_out_each_group():
    result = np.empty(6, np.uint8)
    pd = forward.primitive_desc(forward.desc(TRAINING, md((6,), dtype="u8"), 0, 3), ENGINE)
    forward(pd)({SRC: np.arange(6, dtype=np.uint8), DST: result})
    assert result.tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: binary.desc(algorithm.binary_add, md((2, 3)), md((3,)), md((2, 3))), "one rank"),
        (
            lambda: binary.desc(algorithm.binary_add, md((1, 3)), md((1, 1)), md((2, 3))),
            r"give \(1, 3\)",
        ),
        (lambda: binary.desc(algorithm.eltwise_abs, md((2,)), md((2,)), md((2,))), "binary_add"),
        (lambda: jitdnn.sum.primitive_desc([1], [md((2,))] * 2, ENGINE), "as many scales"),
        (
            lambda: jitdnn.sum.primitive_desc([1, 1], [md((2,)), md((3,))], ENGINE),
            "source 1 has dims",
        ),
        (lambda: jitdnn.sum.primitive_desc([], [], ENGINE), "1 to 1024"),
        (lambda: jitdnn.sum.primitive_desc(ENGINE), r"takes \(\[dst,\] scales"),
        (lambda: concat.primitive_desc(2, [md((2, 3))], ENGINE), "axis is 2, but .* 0 to 1"),
        (lambda: concat.primitive_desc(0, [md((2, 3)), md((2, 4))], ENGINE), "every dim but 0"),
        (
            lambda: concat.primitive_desc(md((3,)), 0, [md((2,))], ENGINE),
            r"the sources give \(2,\)",
        ),
        (lambda: forward.desc(TRAINING, md((2, 6)), 1, 4), "group_size 4 does not divide 6"),
        (lambda: forward.desc(TRAINING, md((2, 6)), 1, 0), "group_size must be"),
        (lambda: forward.desc(TRAINING, md((2, 6)), -1, 2), "axis is -1"),
    ],
)
def test_bad_descriptors_are_explained(make, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        make()


def test_verbose_lines_state_the_problem_as_bench_takes_it(capsys):
    data = md((2, 6))
    jitdnn.set_verbose(2)
    try:
        jitdnn.sum(jitdnn.sum.primitive_desc([1, 2], [data, data], ENGINE))
        concat(concat.primitive_desc(1, [data, data], ENGINE))
        forward(forward.primitive_desc(forward.desc(TRAINING, data, 1, 3), ENGINE))
    finally:
        jitdnn.set_verbose(0)
    fields = [line.split(",")[8:10] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert fields == [["", "2x6"], ["axis:1", "2x6:2x6"], ["axis:1 group:3", "2x6"]]
