import mmap
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jitdnn
from jitdnn import BIAS, DIFF_DST, DIFF_SRC, SRC, WEIGHTS, algorithm, memory
from jitdnn.kernels.convolution.layer import Layer
from tests.check import DIRECTIONS, ISAS, check_convolution, convolution_desc, describe
from tests.strategies import layouts
from tests.sweeps import examples, pairwise
from tests.targets import every_float_target, typical

every_direction = pytest.mark.parametrize("direction", DIRECTIONS)
FAMILIES = ["convolution", "deconvolution"]


def channels_last(dims):
    return "a" + "cdef"[: len(dims) - 2] + "b"


ANY, PLAIN, LAST = ("any",) * 3, ((),) * 3, (channels_last, "any", channels_last)


@pairwise
@every_direction
@pytest.mark.parametrize("tags", [ANY, PLAIN], ids=["any", "plain"])
@pytest.mark.parametrize(
    ("problem", "groups"),
    [
        (((2, 3, 45, 45), 64, 7, 2, 0, 3), None),
        (((2, 150, 29, 29), 70, 3, 1, 0, 1), None),
        (((3, 48, 15, 15), 40, 3, 2, 0, 1), None),
        (((2, 600, 9, 9), 300, 1), None),
        (((2, 600, 9, 9), 300, 1, 2), None),
        (((37, 40, 3, 3), 33, 3, 1, 0, 1), None),
        (((2, 300, 30, 30), 300, 3, 1, 0, 1), 300),
        (((2, 96, 17, 17), 96, 3, 1, 0, 1), 12),
        (((1, 40, 21, 21), 24, 3, 1, 5, 6), None),
        (((2, 20, 5000), 35, 3, 1, 511, 512), None),
        (((1, 9, 11, 12, 13), 20, 3, 1, 0, 1), None),
    ],
)
def test_typical_layers(direction, tags, problem, groups):
    check_convolution(direction, *problem, groups=groups, tags=tags)


@pairwise
@every_direction
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_instruction_set_and_type(direction, isa, dtype, family):
    options = {"family": family, "dtype": dtype, "isa": isa}
    check_convolution(direction, (2, 19, 9, 11), 70, (4, 3), (2, 1), 0, 1, tags=ANY, **options)
    check_convolution(direction, (2, 4, 9, 37), 2, 3, (1, 2), 0, 1, groups=2, **options)


@st.composite
def problems(draw):
    def each(values):
        return draw(st.lists(st.sampled_from(values), min_size=rank, max_size=rank))

    rank, groups = draw(st.sampled_from([1, 2, 2, 3])), draw(st.sampled_from([None, 1, 2, 5, 19]))
    channels = st.sampled_from([1, 1, 2, 3, 8] if groups in (5, 19) else [1, 3, 8, 17, 36, 70])
    inputs, outputs = (draw(channels) * (groups or 1) for _ in range(2))
    sizes = each([1, 2, 5, 8] + [14, 23] * (rank < 3) + [150] * (rank == 1))
    taps, strides = each([1, 2, 3, 3, 5][: 5 - rank // 3]), each([1, 1, 2, 3, 4])
    dilates, left = each([0, 0, 0, 1, 2, 5]), each([0, 0, 1, 2, 7])
    right = [max(pad, 1 - step) for pad, step in zip(each([-2, 0, 1, 6]), strides, strict=True)]
    family = draw(st.sampled_from(FAMILIES))
    for size, tap, step, gap, *pads in zip(sizes, taps, strides, dilates, left, right, strict=True):
        extent = (tap - 1) * (gap + 1) + 1
        room = size + sum(pads) - extent if family == "convolution" else None
        assume(room >= 0 if room is not None else (size - 1) * step + extent > sum(pads))
    src = (draw(st.sampled_from([1, 2, 7])), inputs, *sizes)
    return (src, outputs, taps, strides, dilates, left, right), {"groups": groups, "family": family}


@pytest.mark.parametrize("lanes", ["output", "pixel", "group"])
@every_direction
@examples(10)
@given(problems(), st.data())
def test_random_geometry_along_each_vector_axis(direction, lanes, problem, data):
    def layout(is_input):
        return lambda dims: data.draw(layouts(dims, is_input))

    written = ["backward_data", "backward_weights", "forward"]
    tags = data.draw(st.sampled_from([ANY, PLAIN, LAST, [layout(direction != w) for w in written]]))
    options = {
        "tags": tags,
        "isa": data.draw(st.sampled_from(ISAS)),
        "dtype": data.draw(st.sampled_from(["f32", "f32", "f64"])),
        "bias": data.draw(st.booleans()),
    }
    jitdnn.cache_clear()
    with mock.patch.object(Layer, "vector_axes", return_value=[lanes]):
        check_convolution(direction, *problem[0], **problem[1], **options)


@pairwise
@every_direction
@pytest.mark.parametrize("groups", [None, 2, 32])
@pytest.mark.parametrize("data", ["nChw16c", "nChw8c", "chwn", "NChw16n16c", "abCd4c"])
def test_blocked_layouts(direction, groups, data):
    weights = {None: "OIhw16i16o", 2: "gOIhw8i8o", 32: "Goihw16g"}[groups]
    check_convolution(
        direction, (3, 32, 7, 6), 32, 3, 1, 0, 1, groups=groups, tags=(data, weights, data)
    )


@every_direction
@pytest.mark.parametrize("family", FAMILIES)
def test_an_empty_batch(direction, family):
    check_convolution(direction, (0, 4, 5, 5), 6, 3, family=family)


@every_direction
def test_an_empty_image_with_padding(direction):
    check_convolution(direction, (2, 4, 0), 6, 3, 1, 0, 2)


def run(direction, args, *problem, **options):
    kind, desc, _ = convolution_desc(direction, *problem, **options)
    pd = describe(kind, desc)
    [key] = pd.outputs
    result = np.full(pd.query_md(jitdnn.query.exec_arg_md, key).dims, np.nan, np.float32)
    kind(pd)({key: result} | {name: np.asarray(v, np.float32) for name, v in args.items()})
    return result


def test_fewer_channels_in_a_group_than_lanes():
    args = {SRC: np.reshape([0, 0, 0, 1], (1, 4, 1, 1)), WEIGHTS: np.ones((2, 8, 2, 1, 1))}
    result = run("forward", args, (1, 4, 1, 1), 16, 1, groups=2, bias=False)
    assert result.ravel().tolist() == [0] * 8 + [1] * 8
    check_convolution("forward", (2, 4, 6, 6), 16, 3, groups=2)


@pytest.mark.parametrize("tags", [ANY, PLAIN])
def test_a_stride_that_leaves_a_remainder(tags):
    check_convolution("backward_weights", (1, 24, 6, 6), 24, 3, 2, 0, 1, groups=24, tags=tags)
    check_convolution("backward_data", (2, 64, 8), 17, 3, 2, 0, 1, tags=tags)


def test_positions_that_no_window_reaches_are_exactly_zero():
    args = {DIFF_DST: np.full((1, 17, 3), np.inf), WEIGHTS: np.ones((17, 64, 2))}
    result = run("backward_data", args, (1, 64, 9), 17, 2, 3)
    assert (result == np.tile([np.inf, np.inf, 0], 3)).all()


@pytest.mark.parametrize("pad", [0, 1, 2, 3, 4, 7, 8, 9, 16, 17, 31, 40])
def test_padding_as_wide_as_the_kernel_or_wider(pad):
    check_convolution("forward", (6, 4, 32, 32), 4, 3, 1, 0, (0, pad))


def test_a_window_wholly_in_the_padding_gives_the_bias():
    args = {SRC: np.ones((1, 4, 5)), WEIGHTS: np.ones((2, 4, 3)), BIAS: [0.25, -3]}
    result = run("forward", args, (1, 4, 5), 2, 3, 1, 0, 40)
    assert (result[0, :, :38] == [[0.25], [-3]]).all()


@every_direction
def test_the_padding_of_a_deconvolution(direction):
    problem = (1, 1, 1, 4, 4), 1, (1, 4, 4), (1, 4, 4), 0, (0, 2, 2)
    pd = check_convolution(direction, *problem, family="deconvolution")
    assert (1, 1, 1, 12, 12) in (pd.dst_desc().dims, pd.diff_dst_desc().dims)


@every_direction
def test_output_padding_is_negative_right_padding(direction):
    check_convolution(direction, (2, 5, 6), 9, 3, 1, 4, 0, -4, family="deconvolution")


@every_direction
def test_a_huge_kernel_is_a_loop(direction):
    pd = check_convolution(direction, (1, 1026, 224), 1, 1024, 256, family="deconvolution")
    assert pd.llvm_ir().count("\n") < 5000


@every_direction
@pytest.mark.parametrize(("size", "stride"), [((40,), 1), ((9, 8, 7), 2), ((2, 11), 3)])
def test_a_huge_dilation_needs_no_huge_scratch(direction, size, stride):
    pd = check_convolution(direction, (1, 16, *size), 16, 3, stride, 10**7, 10**7 + 1)
    assert pd.query_s64(jitdnn.query.memory_consumption_s64) < 2**22


@pytest.mark.parametrize("strides", [1, (1, 1, 2)])
def test_offsets_past_two_to_the_31(strides):
    dims = (1, 1025, 2, 1024, 1024)
    # Pages that are never written cost no memory.
    pages = mmap.mmap(-1, 4 * np.prod(dims), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Huge pages spare two million faults.
        pages.madvise(mmap.MADV_HUGEPAGE)
    src = np.frombuffer(pages, np.float32).reshape(dims)
    src[0, -1, -1, -1, -2], src[0, 0, 0, 0, 0] = 5, 7
    args = {SRC: src, WEIGHTS: np.arange(1, 1026).reshape(1, -1, 1, 1, 1)}
    result = run("forward", args, dims, 1, 1, strides, bias=False).ravel()
    assert result[result != 0].tolist() == [7, 5 * 1025]


def test_the_output_follows_weights_that_change_in_place():
    kind, desc, _ = convolution_desc("backward_data", (4, 32, 9, 9), 32, 3, 1, 0, 1)
    primitive = kind(describe(kind, desc))
    ones, weights = np.ones((4, 32, 9, 9), np.float32), np.empty((32, 32, 3, 3), np.float32)
    for value in 1, 2:
        weights[...], result = value, np.empty_like(ones)
        primitive({DIFF_DST: ones, WEIGHTS: weights, DIFF_SRC: result})
        assert result[3, 31, 4, 4] == 288 * value


@pairwise
@every_direction
@pytest.mark.parametrize("tags", [ANY, PLAIN], ids=["any", "plain"])
@pytest.mark.parametrize(
    ("problem", "groups"),
    [
        (((64, 56, 56), 64, 3, 1, 0, 1), None),
        (((6, 14, 14), 16, 5), None),
        (((96, 7, 7), 96, 3, 2, 0, 1), 96),
    ],
)
@every_float_target
def test_batch_sizes_share_few_kernels_and_one_weights_layout(
    direction, tags, problem, groups, kernels, batch_sizes
):
    weights = set()
    for batch in batch_sizes:
        kind, desc, _ = convolution_desc(
            direction, (batch, *problem[0]), *problem[1:], groups=groups, tags=tags
        )
        pd = describe(kind, desc)
        kernels.add(repr(pd.__lowered__.kernel))
        weights.add((pd.weights_desc(), pd.diff_weights_desc()))
    assert len(kernels) <= 20
    assert len(weights) == 1


@pairwise
@every_direction
@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("tags", [ANY, PLAIN], ids=["any", "plain"])
@pytest.mark.parametrize("groups", [None, 128])
def test_hot_loops_do_not_spill(direction, isa, tags, groups):
    kind, desc, _ = convolution_desc(
        direction, (8, 128, 28, 28), 128, 3, 1, 0, 1, groups=groups, tags=tags
    )
    loops = typical(kind, desc, isa).hot_loops()
    assert loops
    assert not any(loop.spills for loop in loops)


X, W, B, Y = (memory.desc(d, "f32") for d in [(2, 4, 9, 9), (6, 4, 3, 3), (6,), (2, 6, 7, 7)])
HEAD = jitdnn.prop_kind.forward, algorithm.convolution_direct


def test_all_forms_of_a_descriptor_are_equal():
    desc, ones, zeros = jitdnn.convolution_forward.desc, [1, 1], (0, 0)
    forms = {
        desc(*HEAD, X, W, Y, ones, zeros, zeros),
        desc(*HEAD, X, W, None, Y, ones, zeros, zeros),
        desc(*HEAD, X, W, Y, ones, zeros, zeros, zeros),
        desc(*HEAD, X, W, memory.desc(), Y, ones, None, zeros, zeros),
        desc(*HEAD, X, W, Y, ones, padding_r=zeros, padding_l=np.zeros(2, int)),
        desc(*HEAD, X, W, Y, strides=ones, dilates=zeros, padding_l=zeros, padding_r=zeros),
    }
    assert len(forms) == 1
    assert desc(*HEAD, X, W, B, Y, ones, zeros, zeros).bias_desc == B


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (
            "",
            {"dst": (2, 6, 8, 7)},
            r"dst has height 8, but height 9 with kernel 3, stride 1 and padding \(0, 0\) gives 7",
        ),
        (
            "",
            {"dilates": (0, 1)},
            "width 9 with kernel 3, stride 1, dilation 1 .*PyTorch's dilation.*pass 0",
        ),
        ("", {"strides": (1, 0)}, "strides has 0 for width, but must be at least 1"),
        ("", {"dilates": (-1, 0)}, "dilates has -1 for height, but must be at least 0"),
        ("", {"padding_l": (0, -1)}, "padding_l has -1 for width"),
        ("", {"padding_r": (-1, 0)}, "padding_r has -1 for height, but with stride 1"),
        ("", {"padding_l": (2**40, 0)}, r"below 2\*\*31"),
        ("", {"strides": (1,)}, r"strides is \(1,\), but needs 2 values, for height, width"),
        ("", {"strides": 1}, "sequence of integers"),
        ("", {"weights": (4, 1, 1, 3, 3)}, "4 groups do not divide the 6 channels of dst"),
        ("", {"weights": (6, 2, 3, 3)}, "PyTorch's weights for 2 groups"),
        ("", {"weights": (6, 4, 3)}, "needs rank 4, or 5 with groups"),
        ("", {"dst": (3, 6, 7, 7)}, "the batch size of src"),
        ("", {"src": (2, 4)}, "its rank must be 3 to 5"),
        ("", {"bias": (4,)}, r"bias has dims \(4,\)"),
        ("", {"algorithm": algorithm.deconvolution_direct}, "must be one of convolution_direct"),
        ("de", {"weights": (4, 6, 3, 3)}, r"PyTorch's order \(in, out\)"),
        ("de", {"strides": (2, 2)}, "dst has height 7, but height 9 .* gives 19 to 20"),
    ],
)
def test_bad_descriptors_are_explained(family, changes, message):
    given = {"src": X.dims, "weights": W.dims, "bias": B.dims, "dst": Y.dims} | changes
    tensors = {
        f"{n}_desc": memory.desc(given.pop(n), "f32") for n in ("src", "weights", "bias", "dst")
    }
    options = {"algorithm": algorithm.convolution_auto, "strides": (1, 1)}
    options |= {"padding_l": (0, 0), "padding_r": (0, 0)} | given
    with pytest.raises(
        jitdnn.InvalidArgumentsError, match=f"^{family}convolution_forward: .*{message}"
    ):
        getattr(jitdnn, f"{family}convolution_forward").desc(HEAD[0], **tensors, **options)


@every_direction
@pytest.mark.parametrize("tags", [ANY, PLAIN], ids=["any", "plain"])
def test_prefetching_past_the_end_is_harmless(direction, tags):
    plan = {"prefetch": "next_block", "room": 8, "depth": 64}
    check_convolution(direction, (3, 24, 11, 12), 20, 3, 2, 0, 1, tags=tags, plan=plan)
