from functools import partial

import pytest

import jitdnn
from jitdnn import memory
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.primitives.resampling import resampling_backward, resampling_forward
from jitdnn.reference import resampling
from tests.check import check, check_general, check_post_ops, describe, general_kernels, small_tasks

NEAREST, LINEAR = jitdnn.algorithm.resampling_nearest, jitdnn.algorithm.resampling_linear
forward_desc = partial(resampling_forward.desc, jitdnn.prop_kind.forward_training)
SOURCE = memory.desc((2, 11, 4, 10), "f32", "nhwc")


@pytest.mark.parametrize("algorithm", [NEAREST, LINEAR])
@pytest.mark.parametrize(
    ("dims", "sizes", "tags", "dtype"),
    [
        ((1, 16, 50, 45), (100, 90), ("nchw", "nchw"), "f32"),
        ((2, 75, 9, 4), (4, 11), ("nhwc", "nChw16c"), "f32"),
        ((2, 3, 1, 7, 5), (3, 1, 5), ("ndhwc", "ncdhw"), "f64"),
        ((2, 1, 30), (7,), ("ncw", "ncw"), "f32"),
        ((2, 3, 4), (0,), ("ncw", "ncw"), "f32"),
    ],
)
def test_matches_the_reference(algorithm, dims, sizes, tags, dtype):
    check_both(algorithm, dims, sizes, tags, dtype)


def check_both(algorithm, dims, sizes, tags=("nchw", "nchw"), dtype="f32"):
    src, dst = memory.desc(dims, dtype, tags[0]), memory.desc(dims[:2] + sizes, dtype, tags[1])
    pd = describe(resampling_forward, forward_desc(algorithm, src, dst))
    reference = partial(resampling.forward, algorithm=algorithm.name, dst_dims=dst.dims)
    check(resampling_forward, pd, reference)
    pd = describe(resampling_backward, resampling_backward.desc(algorithm, src, dst))
    reference = partial(resampling.backward, algorithm=algorithm.name, src_dims=dims)
    check(resampling_backward, pd, reference)


@pytest.mark.parametrize("algorithm", [NEAREST, LINEAR])
def test_a_general_kernel_at_every_edge_of_a_task(algorithm):
    with small_tasks(), general_kernels():
        for size in range(9, 17):
            check_both(algorithm, (2, 9, size, 25 - size), (48 - 2 * size, 5 + size % 4))
        check_both(algorithm, (2, 9, 1, 9), (9, 1))
        check_both(algorithm, (2, 9, 9, 9), (0, 9))


def test_a_general_kernel_gives_the_same_bits():
    dst = memory.desc((2, 11, 9, 5), "f32", "nchw")
    reference = partial(resampling.forward, algorithm=LINEAR.name, dst_dims=dst.dims)
    check_general(resampling_forward, forward_desc(LINEAR, SOURCE, dst), reference)
    reference = partial(resampling.backward, algorithm=LINEAR.name, src_dims=SOURCE.dims)
    check_general(resampling_backward, resampling_backward.desc(LINEAR, SOURCE, dst), reference)


@pytest.mark.parametrize("tag", ["nhwc", "nChw16c"])
def test_a_streamed_result(tag):
    src, dst = (memory.desc((2, 19, *sizes), "f32", tag) for sizes in ((9, 10), (18, 25)))
    with small_tasks():
        pd = describe(
            resampling_forward, forward_desc(LINEAR, src, dst), plan={"stores": "streamed"}
        )
    check(
        resampling_forward,
        pd,
        partial(resampling.forward, algorithm=LINEAR.name, dst_dims=dst.dims),
    )


def test_post_ops():
    desc = forward_desc(LINEAR, (2, 0.5), SOURCE)
    reference = partial(resampling.forward, algorithm=LINEAR.name, dst_dims=(2, 11, 8, 5))
    check_post_ops(resampling_forward, partial(describe, resampling_forward, desc, None), reference)


def test_constructor_forms_agree():
    dst = memory.desc((2, 11, 6, 7), "f32", "any")
    desc = forward_desc(LINEAR, SOURCE, dst)
    assert desc == forward_desc(LINEAR, (1.6, 0.7), SOURCE)
    assert desc == forward_desc(LINEAR, [1.5, 0.7], SOURCE, dst)
    assert desc == forward_desc(LINEAR, src_desc=SOURCE, factors=(1.5, 0.7))
    assert describe(resampling_forward, desc).dst_desc() == memory.desc(dst.dims, "f32", "nhwc")
    backward = partial(resampling_backward.desc, LINEAR)
    assert backward((1.5, 0.7), SOURCE, dst) == backward(SOURCE, dst)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SOURCE,), "factors or a dst_desc"),
        (((2,), SOURCE), "each of 2 spatial axes"),
        (((2, -1), SOURCE), "between 0 and"),
        ((2, SOURCE), "sequence of numbers"),
        ((SOURCE, memory.desc((2, 3, 4, 4), "f32")), "the channels of src"),
        ((memory.desc((2, 11, 0, 4), "f32"), SOURCE), "no pixel"),
    ],
)
def test_bad_descriptors(arguments, message):
    with pytest.raises(InvalidArgumentsError, match=message):
        forward_desc(NEAREST, *arguments)
