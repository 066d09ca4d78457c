import numpy as np
import pytest

import jitdnn
from jitdnn import ATTR_MULTIPLE_POST_OP, DST, SCRATCHPAD, SRC, SRC_1, WEIGHTS, algorithm, memory
from jitdnn.reference import inner_product, matmul
from tests.check import (
    check,
    check_post_ops,
    convolution_desc,
    describe,
    guarded_bytes,
    inner_product_desc,
)

ANY, PLAIN, ENGINE = ("any",) * 3, ((),) * 3, jitdnn.engine()


def with_ops(*appends):
    ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
    for name, *arguments in appends:
        getattr(ops, f"append_{name}")(*arguments)
    attr.set_post_ops(ops)
    return attr


@pytest.mark.parametrize("tags", [ANY, PLAIN, ("ba", "ba", "Ba8b")])
@pytest.mark.parametrize(
    ("src", "outputs"), [((37, 50), 35), ((1, 3000), 70), ((70, 1200), 90), ((2, 9000), 3)]
)
def test_inner_product(src, outputs, tags):
    kind, desc = inner_product_desc("forward", src, outputs, tags)
    check_post_ops(kind, lambda attr: describe(kind, desc, attr=attr), inner_product.forward)


@pytest.mark.parametrize(
    ("src", "weights"),
    [
        ((3, 7, 20), (1, 20, 9)),
        ((3, 1, 20), (1, 20, 9)),
        ((1, 7, 20), (3, 20, 9)),
        ((2, 7, 0), (2, 0, 9)),
    ],
)
def test_matmul(src, weights):
    dst = (max(src[0], weights[0]), src[1], weights[2])
    desc = jitdnn.matmul.desc(*(memory.desc(dims, "f64") for dims in (src, weights, dst)))
    check_post_ops(
        jitdnn.matmul, lambda attr: describe(jitdnn.matmul, desc, attr=attr), matmul.forward
    )


@pytest.mark.parametrize("tags", [ANY, PLAIN, ("nhwc", "any", "NChw4n8c")], ids=str)
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (((2, 64, 12, 12), 256, 1), {}),
        (((2, 150, 7, 9), 40, 3, 1, 0, 1), {}),
        (((2, 8, 5, 20), 2, 3, 1, 0, 1), {"groups": 2}),
        (((2, 40, 9, 9), 40, 3, 1, 0, 1), {"groups": 40}),
        (((2, 9, 5, 6), 16, 4, 2, 0, 1), {"family": "deconvolution"}),
        (((2, 9, 1, 6), 16, 3, (1, 2), 0, 1), {"family": "deconvolution"}),
    ],
)
def test_convolution(problem, options, tags):
    kind, desc, reference = convolution_desc("forward", *problem, tags=tags, **options)
    check_post_ops(kind, lambda attr: describe(kind, desc, attr=attr), reference)


def test_reorder():
    src, dst = memory.desc((3, 20, 11), "f32"), memory.desc((3, 20, 11), "f32", "nCw8c")
    make = jitdnn.reorder.primitive_desc
    check_post_ops(
        jitdnn.reorder, lambda attr: make(ENGINE, src, ENGINE, dst, attr), lambda src: src
    )


def test_sum_then_relu_which_lets_nan_through():
    kind, desc, _ = convolution_desc("forward", (1, 64, 2, 2), 256, 1, bias=False)
    attr = with_ops(("sum",), ("eltwise", 1, algorithm.eltwise_relu))
    dst = np.tile(np.float32([-70, -60, np.nan, 1]), 256).reshape(1, 256, 2, 2)
    ones = {SRC: np.ones((1, 64, 2, 2), np.float32), WEIGHTS: np.ones((256, 64, 1, 1), np.float32)}
    kind(describe(kind, desc, attr=attr))(ones | {DST: dst})
    np.testing.assert_array_equal(dst.reshape(256, 4), np.tile([0, 4, np.nan, 65], (256, 1)))


def layer(attr):
    return describe(*inner_product_desc("forward", (3, 4), 5, bias=False), attr=attr)


def test_scales_are_data_and_constants_in_a_function_are_code():
    def scaled(value):
        attr = jitdnn.primitive_attr()
        attr.set_output_scales(0, [value])
        return layer(attr)

    def times(value):
        return layer(with_ops(("function", lambda x: x * value)))

    assert scaled(2).llvm_ir() == scaled(3).llvm_ir()
    assert len({pd.cache_key for pd in (scaled(2), scaled(3), times(2), times(3), times(3))}) == 4
    for value in 2, 3:
        for pd in scaled(value), times(value):
            args = {SRC: np.ones((3, 4), np.float32), WEIGHTS: np.ones((5, 4), np.float32)}
            jitdnn.inner_product_forward(pd)(args | {DST: (dst := np.empty((3, 5), np.float32))})
            assert (dst == 4 * value).all()


def test_a_function_compiles_to_the_same_code_as_the_built_in():
    built_in = layer(with_ops(("eltwise", 1, algorithm.eltwise_tanh)))
    assert layer(with_ops(("function", jitdnn.math.tanh))).llvm_ir() == built_in.llvm_ir()


def test_a_chain_can_be_read_back_and_is_copied():
    row = memory.desc((1, 5), "f32")
    attr = with_ops(
        ("sum", 2),
        ("eltwise", 3, algorithm.eltwise_clip, 0, 6),
        ("binary", algorithm.binary_max, row),
    )
    ops = layer(attr).get_primitive_attr().get_post_ops()
    assert [ops.kind(i).name for i in range(ops.len())] == ["sum", "eltwise", "binary"]
    assert (ops.get_params_sum(0), ops.get_params_binary(2)) == (2, (algorithm.binary_max, row))
    assert ops.get_params_eltwise(1) == (3, algorithm.eltwise_clip, 0, 6)
    ops.append_sum()
    assert len(attr.get_post_ops()) == 3
    assert layer(attr).inputs == (SRC, WEIGHTS, ATTR_MULTIPLE_POST_OP(2) | SRC_1)


def test_refusals():
    def add(dims):
        return with_ops(("binary", algorithm.binary_add, memory.desc(dims, "f32")))

    with pytest.raises(jitdnn.InvalidArgumentsError, match=r"post_op0_src1 has dims \(2, 5\)"):
        layer(add((2, 5)))
    args = {SRC: np.ones((3, 4), np.float32), WEIGHTS: np.ones((5, 4), np.float32)}
    with pytest.raises(jitdnn.InvalidArgumentsError, match="post_op0_src1 is missing"):
        jitdnn.inner_product_forward(layer(add((1, 5))))(args | {DST: np.empty((3, 5), np.float32)})
    with pytest.raises(jitdnn.UnimplementedError, match="takes no post-ops"):
        describe(*inner_product_desc("backward_data", (3, 4), 5), attr=add((1, 4)))
    attr = jitdnn.primitive_attr()
    attr.set_output_scales(2, [1, 2])
    with pytest.raises(jitdnn.InvalidArgumentsError, match=r"2 output scales .* needs 5"):
        layer(attr)


def test_the_user_can_provide_the_scratchpad():
    attr, before = jitdnn.primitive_attr(), jitdnn.get_num_threads()
    attr.set_scratchpad_mode(jitdnn.scratchpad_mode.user)
    assert layer(attr).scratchpad_desc().is_zero() == (SCRATCHPAD not in layer(attr).outputs)
    kind, desc, _ = convolution_desc("forward", (8, 32, 20, 20), 32, 3, 1, 0, 1, bias=False)
    pd = describe(kind, desc, attr=attr)
    assert pd.outputs == (DST, SCRATCHPAD)
    args = {SRC: np.ones((8, 32, 20, 20), np.float32), WEIGHTS: np.ones((32, 32, 3, 3), np.float32)}
    args[SCRATCHPAD] = guarded_bytes(pd.scratchpad_desc().get_size() + 1)[:-1]
    try:
        for count in 1, before + 5:
            jitdnn.set_num_threads(count)
            kind(pd)(args | {DST: (dst := np.empty((8, 32, 20, 20), np.float32))})
            assert (dst[:, :, 1:-1, 1:-1] == 288).all()
    finally:
        jitdnn.set_num_threads(before)
    assert (args[SCRATCHPAD] != 0xFF).any()


@pytest.mark.parametrize("tags", [ANY, PLAIN], ids=["any", "plain"])
@pytest.mark.parametrize("dims", [(1, 1, 7, 1), (2, 1, 1, 7), (2, 40, 1, 1), (1, 40, 7, 1)])
@pytest.mark.parametrize("outputs", [1, 40])
def test_an_operand_of_any_type_broadcasts_along_any_axes(tags, dims, outputs):
    dims = (dims[0], min(dims[1], outputs), *dims[2:])
    kind, desc, reference = convolution_desc(
        "forward", (2, 8, 7, 7), outputs, 3, 1, 0, 1, tags=tags
    )
    attr = with_ops(("binary", algorithm.binary_add, memory.desc(dims, "f64")))

    def plus_operand(src, weights, bias, **operand):
        return reference(src, weights, bias) + sum(operand.values())

    check(kind, describe(kind, desc, attr=attr), plus_operand)
