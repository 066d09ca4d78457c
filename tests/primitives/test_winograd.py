from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jitdnn
from jitdnn import DST, SRC, WEIGHTS
from jitdnn.kernels.convolution.winograd.matrices import MOST_POINTS, transforms
from jitdnn.reference.compare import relative_error
from tests.check import (
    DIRECTIONS,
    ISAS,
    check_convolution,
    check_post_ops,
    convolution_desc,
    describe,
    run_guarded,
)
from tests.primitives.test_convolution import ANY, LAST, PLAIN, every_direction
from tests.strategies import layouts
from tests.sweeps import examples
from tests.targets import every_target

check_winograd = partial(check_convolution, algorithm="winograd")


@pytest.mark.parametrize("points", range(1, MOST_POINTS + 1))
def test_transforms_make_a_correlation(points):
    rng = np.random.default_rng(0)
    for taps in range(1, points + 1):
        of, x, w = transforms(points - taps + 1, taps), rng.random(points), rng.random(taps)
        assert np.allclose(of.outputs.T @ (of.inputs @ x * (of.taps @ w)), np.correlate(x, w))


@every_direction
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (((9, 80, 16, 16), 48, 3, 1, 0, 1), {"tags": ANY}),
        (((2, 140, 7, 7), 150, 3, 1, 0, 1), {"tags": PLAIN}),
        (((3, 20, 9, 7), 24, 4, 2, 0, 1), {"tags": LAST, "family": "deconvolution"}),
        (((2, 16, 900), 32, 3, 1, 3, 4), {"tags": ANY, "dtype": "f64"}),
        (((1, 8, 5, 6, 7), 16, 3, 1, 0, 1), {"tags": ANY}),
    ],
)
def test_typical_layers(direction, problem, options):
    pd = check_winograd(direction, *problem, **options)
    assert pd.impl_info_str().startswith("jit_winograd")


@every_direction
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (((2, 20, 90), 24, 11, 1, 2, 15), {"tags": ANY}),
        (((2, 17, 40), 16, 13, 1, 0, 2, 9), {"tags": PLAIN, "family": "deconvolution"}),
        (((1, 16, 14, 19), 16, (3, 9), 1, 0, (1, 4)), {"tags": LAST, "dtype": "f64"}),
    ],
)
def test_long_kernels_are_cut_into_pieces(direction, problem, options):
    check_winograd(direction, *problem, **options)


@every_direction
def test_seven_taps_take_ten_points(direction):
    problem = (2, 24, 5, 17), 32, (1, 7), 1, 0, (0, 3)
    pd = check_winograd(direction, *problem, tags=ANY, plan={"tile": "1x4"})
    assert "1 x 10 points" in " ".join(pd.explain().split())


@st.composite
def problems(draw):
    def each(values):
        return draw(st.lists(st.sampled_from(values), min_size=rank, max_size=rank))

    rank, groups = draw(st.sampled_from([1, 2, 2])), draw(st.sampled_from([None, None, 3]))
    inputs, outputs = (draw(st.sampled_from([1, 8, 17, 32, 40])) * (groups or 1) for _ in range(2))
    axes = each(
        [(3, 1, 0), (3, 1, 2), (2, 1, 1), (5, 1, 0), (4, 2, 0), (3, 2, 0), (7, 3, 0), (1, 1, 0)]
    )
    taps, strides, dilates = zip(*axes, strict=True)
    assume(max(taps) > 1)
    src = (draw(st.sampled_from([1, 2, 7])), inputs, *each([8, 9, 12, 23]))
    family = draw(st.sampled_from(["convolution", "deconvolution"]))
    problem = src, outputs, taps, strides, dilates, each([0, 1, 3]), each([0, 1, 4])
    return problem, {"groups": groups, "family": family}


@every_direction
@examples(7)
@given(problems(), st.data())
def test_random_geometry_and_blocks(direction, problem, data):
    def layout(is_input):
        return lambda dims: data.draw(layouts(dims, is_input))

    written = ["backward_data", "backward_weights", "forward"]
    options = {
        "tags": data.draw(st.sampled_from([ANY, PLAIN, [layout(direction != w) for w in written]])),
        "isa": data.draw(st.sampled_from(ISAS)),
        "dtype": data.draw(st.sampled_from(["f32", "f32", "f64"])),
    }
    fields = {
        f"block_{name}": st.sampled_from([1, 7, 20]) for name in ("inputs", "outputs", "tiles")
    }
    fields["prefetch"] = st.just("next_block")
    if direction != "backward_weights":
        fields["shares"] = st.sampled_from(["src", "weights"])
    plan = data.draw(st.fixed_dictionaries({}, optional=fields))
    check_winograd(direction, *problem[0], **problem[1], **options, plan=plan)


@pytest.mark.parametrize("size", [8, 9], ids=["in place", "ragged"])
def test_post_ops(size):
    problem = (2, 16, size, size), 32, 3, 1, 0, 1
    kind, desc, reference = convolution_desc("forward", *problem, tags=ANY, algorithm="winograd")
    check_post_ops(
        kind, lambda attr: describe(kind, desc, attr=attr, plan={"tile": "2x2"}), reference
    )


@pytest.mark.parametrize("direction", ["forward", "backward_weights"])
@pytest.mark.parametrize(
    ("image", "taps", "tile"), [((30, 30), 3, "6x5"), ((200,), 5, "6"), ((200,), 7, "3")]
)
def test_the_largest_tile_is_accurate_on_data_of_one_sign(direction, image, taps, tile):
    kind, desc, reference = convolution_desc(
        direction, (4, 256, *image), 16, taps, 1, 0, 1, bias=False, algorithm="winograd"
    )
    pd, rng = describe(kind, desc, plan={"tile": tile}), np.random.default_rng(0)
    src, other = (pd.query_md(jitdnn.query.exec_arg_md, key).dims for key in pd.inputs)
    values = rng.uniform(3, 4, src).astype(np.float32), rng.normal(size=other).astype(np.float32)
    [result] = run_guarded(kind, pd, dict(zip(pd.inputs, values, strict=True))).values()
    names = "src", "weights" if direction == "forward" else "diff_dst"
    expected = reference(**dict(zip(names, values, strict=True)))
    assert relative_error(result, expected if direction == "forward" else expected[0]) < 5e-5


def test_a_nan_stays_in_the_tiles_that_read_it():
    kind, desc, _ = convolution_desc("forward", (2, 8, 40), 8, 3, bias=False, algorithm="winograd")
    src = np.ones((2, 8, 40), np.float32)
    src[1, 3, 17] = np.nan
    values = {SRC: src, WEIGHTS: np.ones((8, 8, 3), np.float32)}
    images, _, positions = np.isnan(
        run_guarded(kind, describe(kind, desc, plan={"tile": 4}), values)[DST]
    ).nonzero()
    assert set(images) == {1}
    assert {15, 16, 17} <= set(positions) <= set(range(12, 20))


@every_direction
@every_target
def test_auto_takes_it_only_where_it_pays(direction, kernels):
    def method(*problem, algorithm="auto", **options):
        kind, desc, _ = convolution_desc(direction, *problem, algorithm=algorithm, **options)
        return describe(kind, desc).plan["method"]

    assert method((8, 64, 56, 56), 64, 3, 1, 0, 1) == "winograd"
    assert method((8, 64, 56, 56), 64, 3, 1, 0, 1, algorithm="direct") == "direct"
    assert method((8, 64, 56, 56), 64, 3, 1, 0, 1, groups=64) == "direct"
    assert method((8, 64, 56, 56), 64, 1) == "direct"


@pytest.mark.parametrize(
    ("direction", "problem", "family"),
    [
        ("forward", ((1, 64, 256, 256), 64, 3, 1, 63, 64), "convolution"),
        ("backward_weights", ((8, 2048, 65, 65), 256, 3, 1, 35, 36), "convolution"),
        ("backward_data", ((1, 256, 64, 64), 256, 16, 8), "deconvolution"),
    ],
)
@every_target
def test_auto_avoids_huge_scratch(direction, problem, family, kernels):
    kind, desc, _ = convolution_desc(direction, *problem, tags=ANY, family=family, algorithm="auto")
    assert describe(kind, desc).plan["method"] == "direct"


@pytest.mark.parametrize(
    ("plan", "method"), [({"depth": 256}, "direct"), ({"tile": "2x2"}, "winograd")]
)
@every_target
def test_a_field_of_one_method_chooses_it(plan, method, kernels):
    for src in (8, 64, 56, 56), (1, 64, 3, 3):
        kind, desc, _ = convolution_desc("forward", src, 64, 3, algorithm="auto")
        assert describe(kind, desc, plan=plan).plan["method"] == method


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        ((1,), "the kernel is no larger than the stride"),
        ((7,), "too large for an accurate result"),
        ((3, 2, 1), "height is dilated, and also strided"),
        (((3, 1), 2), "the stride along width is larger than the kernel"),
    ],
)
def test_layers_that_it_does_not_suit_are_explained(geometry, cause):
    kind, desc, _ = convolution_desc("forward", (1, 8, 20, 20), 8, *geometry, algorithm="winograd")
    with pytest.raises(jitdnn.UnimplementedError, match=f"{cause}.*convolution_auto"):
        describe(kind, desc)


def test_a_direct_descriptor_cannot_be_forced_to_it():
    kind, desc, _ = convolution_desc(DIRECTIONS[0], (1, 8, 20, 20), 8, 3)
    with pytest.raises(jitdnn.InvalidArgumentsError, match="the caller's algorithm"):
        describe(kind, desc, plan={"method": "winograd"})
