import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitdnn
from jitdnn import BIAS, DIFF_BIAS, DIFF_DST, DIFF_WEIGHTS, DST, SRC, WEIGHTS, memory
from tests.check import DIRECTIONS, ISAS, check_inner_product, inner_product_desc
from tests.strategies import layouts
from tests.sweeps import examples, pairwise
from tests.targets import every_float_target, every_target, typical

every_direction = pytest.mark.parametrize("direction", DIRECTIONS)
ANY, PLAIN = ("any",) * 3, ((),) * 3


@pairwise
@every_direction
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("tags", [ANY, PLAIN])
@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(1, 131, 70), (37, 83, 147)])
def test_every_instruction_set_and_type(direction, isa, dtype, tags, batch, inputs, outputs):
    check_inner_product(direction, (batch, inputs), outputs, tags, dtype, isa=isa)


@pairwise
@every_direction
@pytest.mark.parametrize("tags", [ANY, PLAIN])
@pytest.mark.parametrize("size", [1, 2, 5, 6, 7, 8, 9, 15, 16, 17, 63, 64, 65])
def test_sizes_round_each_tile_edge(direction, tags, size):
    check_inner_product(direction, (size, 66 - size), size + 16, tags)
    check_inner_product(direction, (66 - size, size), size, tags, bias=False)


@pairwise
@every_direction
@pytest.mark.parametrize("tags", [ANY, PLAIN])
@pytest.mark.parametrize(
    ("batch", "inputs", "outputs"),
    [(300, 1100, 530), (3, 2100, 1030), (9000, 20, 3), (2, 9000, 5), (4, 6, 9000), (700, 257, 40)],
)
def test_sizes_past_the_cache_blocks(direction, tags, batch, inputs, outputs):
    check_inner_product(direction, (batch, inputs), outputs, tags)


@every_direction
@pytest.mark.parametrize(
    ("src", "tags"),
    [
        ((9, 33), ("cn", "io", "cn")),
        ((9, 33), ("nc", "io", "nc")),
        ((9, 5, 7), ("nwc", "any", "any")),
        ((9, 5, 7), ("any", "wio", "any")),
        ((9, 32, 3, 3), ANY),
        ((9, 17, 3, 3), ("nchw", "any", "nc")),
        ((9, 17, 3, 3), ("nhwc", "oihw", "nc")),
        ((9, 17, 3, 3), ("nChw16c", "OIhw16i16o", "nc")),
        ((19, 17, 3, 2), ("NChw16n16c", "OIhw4i16o4i", "AB8a4b")),
        ((9, 3, 2, 3, 4), ("ndhwc", "dhwio", "nc")),
    ],
)
def test_ranks_and_layouts(direction, src, tags):
    check_inner_product(direction, src, 21, tags)


@examples(30)
@given(st.data())
def test_random_problems(data):
    direction, size = data.draw(st.sampled_from(DIRECTIONS)), st.integers(1, 70)
    src = (data.draw(size), data.draw(size), *data.draw(st.lists(st.integers(1, 3), max_size=3)))
    outputs = data.draw(size)
    tags = (
        data.draw(layouts(src, direction != "backward_data")),
        data.draw(layouts((outputs, *src[1:]), direction != "backward_weights")),
        data.draw(layouts((src[0], outputs), direction != "forward")),
    )
    dtype, isa = data.draw(st.sampled_from(["f32", "f64"])), data.draw(st.sampled_from(ISAS))
    check_inner_product(direction, src, outputs, tags, dtype, data.draw(st.booleans()), isa=isa)


@every_direction
@pytest.mark.parametrize("tags", [ANY, PLAIN])
def test_an_empty_batch(direction, tags):
    check_inner_product(direction, (0, 20), 30, tags)


@pairwise
@every_direction
@pytest.mark.parametrize("tags", [ANY, PLAIN])
@pytest.mark.parametrize(("inputs", "outputs"), [(784, 100), (1024, 4096), (300, 10)])
@every_float_target
def test_batch_sizes_share_few_kernels_and_one_weights_layout(
    direction, tags, inputs, outputs, kernels, batch_sizes
):
    weights = set()
    for batch in batch_sizes:
        kind, desc = inner_product_desc(direction, (batch, inputs), outputs, tags)
        pd = kind.primitive_desc(desc, jitdnn.engine())
        kernels.add(repr(pd.__lowered__.kernel))
        weights.add((pd.weights_desc(), pd.diff_weights_desc()))
    assert len(kernels) <= 20
    assert len(weights) == 1


@every_target
def test_weights_and_their_gradient_get_one_layout(kernels):
    forward, backward = (
        kind.primitive_desc(desc, jitdnn.engine())
        for direction in ("forward", "backward_weights")
        for kind, desc in [inner_product_desc(direction, (32, 100), 200, ANY)]
    )
    assert forward.weights_desc() == backward.diff_weights_desc()


@pairwise
@every_direction
@pytest.mark.parametrize("isa", ["sse2", "avx2", "avx512", "neon"])
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize(("batch", "tags"), [(1, PLAIN), (128, PLAIN), (128, ANY)])
def test_hot_loops_are_vectorised_and_do_not_spill(direction, isa, dtype, batch, tags):
    kind, desc = inner_product_desc(direction, (batch, 512), 384, tags, dtype)
    pd = typical(kind, desc, isa)
    loops = pd.hot_loops()
    assert max(loop.fmas for loop in loops) >= 6
    assert not any(loop.spills for loop in loops)
    register = {"sse2": "%xmm", "avx2": "%ymm", "avx512": "%zmm", "neon": "fmla\tv"}[isa]
    assert register in pd.assembly()


def run_forward(x, w, attr=None):
    kind, desc = inner_product_desc("forward", x.shape, len(w), bias=False)
    y = np.full((len(x), len(w)), np.nan, np.float32)
    kind(kind.primitive_desc(desc, attr, jitdnn.engine()))({SRC: x, WEIGHTS: w, DST: y})
    return y


def test_the_output_follows_weights_that_change_in_place():
    x, w = np.ones((64, 300), np.float32), np.ones((70, 300), np.float32)
    assert (run_forward(x, w) == 300).all()
    w *= 2
    assert (run_forward(x, w) == 600).all()


@pytest.mark.parametrize("batch", [1, 40])
def test_infinity_and_nan_reach_only_their_own_outputs(batch):
    x, w = np.ones((batch, 101), np.float32), np.ones((19, 101), np.float32)
    w[3, 100], w[18, 0] = np.inf, np.nan
    expected = np.full((batch, 19), 101.0)
    expected[:, 3], expected[:, 18] = np.inf, np.nan
    np.testing.assert_array_equal(run_forward(x, w), expected)


def test_subnormals_count_as_zero_unless_asked_and_the_callers_mode_is_kept():
    x, w = np.full((2, 4), 2.0**-140, np.float32), np.ones((3, 4), np.float32)
    assert (run_forward(x, w) == 0).all()
    assert (x * np.float32(2) != 0).all()
    attr = jitdnn.primitive_attr()
    attr.set_flush_subnormals(False)
    assert (run_forward(x, w, attr) == 2.0**-138).all()


def test_a_long_sum_of_positive_terms_stays_accurate():
    x, dy = np.full((1_000_000, 3), 0.1, np.float32), np.full((1_000_000, 2), 0.3, np.float32)
    dw, db = np.empty((2, 3), np.float32), np.empty(2, np.float32)
    kind, desc = inner_product_desc("backward_weights", x.shape, 2)
    primitive = kind(kind.primitive_desc(desc, jitdnn.engine()))
    primitive({SRC: x, DIFF_DST: dy, DIFF_WEIGHTS: dw, DIFF_BIAS: db})
    np.testing.assert_allclose(dw, 30_000, rtol=2e-5)
    np.testing.assert_allclose(db, 300_000, rtol=2e-5)


def test_a_submemory_is_written_and_its_parent_is_not():
    engine, kind = jitdnn.engine(), jitdnn.inner_product_forward
    parent = memory(memory.desc((9, 40), "f32"), engine)
    part = parent.get_desc().submemory_desc((7, 19), (1, 3))
    x, w, b = (np.ones(dims, np.float32) for dims in [(7, 5), (19, 5), (19,)])
    descs = (memory.desc(array.shape, "f32") for array in (x, w, b))
    pd = kind.primitive_desc(kind.desc(jitdnn.prop_kind.forward, *descs, part), engine)
    kind(pd)({SRC: x, WEIGHTS: w, BIAS: b, DST: parent})
    expected = np.zeros((9, 40))
    expected[1:8, 3:22] = 6
    np.testing.assert_array_equal(parent.numpy(), expected)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([(4,), (3,), (), (4, 3)], r"src has dims \(4,\), but its rank must be 2 to 5"),
        ([(4, 5), (3, 6), (), (4, 3)], r"weights has dims \(3, 6\).*\(output channels, 5\)"),
        ([(4, 5), (5, 3), (), (4, 3)], "stored as \\(in, out\\)"),
        ([(4, 0), (3, 0), (), (4, 3)], "must not be empty"),
        ([(4, 5), (3, 5), (), (5, 3)], r"dst has dims \(5, 3\).*give \(4, 3\)"),
        ([(4, 5), (3, 5), (4,), (4, 3)], r"bias has dims \(4,\).*give \(3,\)"),
        ([(), (3, 5), (), (4, 3)], "src_desc is required"),
    ],
)
def test_mismatched_dims_are_named(dims, message):
    descs = (memory.desc(size, "f32") for size in dims)
    with pytest.raises(jitdnn.InvalidArgumentsError, match=f"inner_product_forward: .*{message}"):
        jitdnn.inner_product_forward.desc(jitdnn.prop_kind.forward, *descs)
