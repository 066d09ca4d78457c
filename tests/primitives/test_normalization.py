from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitdnn
from jitdnn import DIFF_DST, DST, MEAN, SCALE_SHIFT, SRC, VARIANCE, WORKSPACE, memory, prop_kind
from jitdnn.primitives.normalization import classes
from jitdnn.reference import normalization as reference
from jitdnn.reference.compare import TOLERANCE, relative_error
from tests.check import check_post_ops, desc_of, describe, run_guarded
from tests.targets import every_float_target

G, S, R = 1, 2, 4


def kind_of(kind, direction="forward"):
    return getattr(classes, f"{kind}_normalization_{direction}")


@pytest.mark.parametrize(
    ("kind", "dims", "tag", "dtype", "flags"),
    [
        ("batch", (3, 5, 7, 7), "abcd", "f32", S | R),
        ("batch", (3, 40, 9, 9), "acdb", "f32", S | R),
        ("batch", (2, 19, 3, 5), "aBcd8b", "f64", 0),
        ("batch", (2, 2, 9000), "abc", "f32", S),
        ("batch", (5, 3), "ab", "f32", G | S),
        ("batch", (1, 1), "ab", "f32", S),
        ("batch", (0, 3, 2), "abc", "f32", S),
        ("layer", (3, 25, 70), "abc", "f32", S),
        ("layer", (3, 5, 6), "cba", "f64", S),
        ("layer", (4, 9), "ab", "f32", G),
    ],
)
def test_both_directions(kind, dims, tag, dtype, flags):
    check_both_directions(kind, dims, tag, dtype, flags)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(
    st.sampled_from(["batch", "layer"]),
    st.tuples(st.integers(1, 5), st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from(["abc", "acb", "bca", "cab", "aBc8b", "ABc4a16b"]),
    st.integers(0, G | S),
)
def test_random_problems(kind, dims, tag, flags):
    check_both_directions(kind, dims, tag, "f32", flags)


def check_both_directions(kind, dims, tag, dtype, flags):
    md, rng = memory.desc(dims, dtype, tag), np.random.default_rng(0)
    forward, backward = kind_of(kind), kind_of(kind, "backward")
    options = {"kind": kind, "epsilon": 0.01, "relu": bool(flags & R)}

    def random(desc):
        return rng.uniform(-1, 1, desc.dims).astype(desc.data_type.numpy_dtype)

    pd = describe(forward, forward.desc(prop_kind.forward_training, md, 0.01, flags))
    values = {SRC: random(md)} | ({SCALE_SHIFT: random(pd.weights_desc())} if flags & S else {})
    if flags & G:
        values |= {MEAN: random(pd.mean_desc()), VARIANCE: abs(random(pd.variance_desc()))}
    results = run_guarded(forward, pd, values)
    expected = reference.forward(*map(values.get, (SRC, MEAN, VARIANCE, SCALE_SHIFT)), **options)
    values |= results | {DIFF_DST: random(md)}
    for key, right in zip((DST, MEAN, VARIANCE), expected, strict=True):
        assert relative_error(values[key], right) <= TOLERANCE[desc_of(pd, key).data_type.name]
    assert not flags & R or np.array_equal(values[WORKSPACE], values[DST] > 0)

    pd = describe(backward, backward.desc(prop_kind.backward, md, md, 0.01, flags))
    results = run_guarded(backward, pd, {key: values[key] for key in pd.inputs})
    inputs = map(values.get, (SRC, MEAN, VARIANCE, DIFF_DST, SCALE_SHIFT))
    expected = reference.backward(*inputs, global_stats=bool(flags & G), **options)
    for (key, result), right in zip(results.items(), expected, strict=False):
        assert relative_error(result, right) <= TOLERANCE[desc_of(pd, key).data_type.name]


@pytest.mark.parametrize("tag", ["abcd", "acdb"])
def test_variance_does_not_cancel(tag):
    src = np.random.default_rng(0).normal(1000, 0.1, (2, 64, 32, 32)).astype(np.float32)
    kind, md = kind_of("batch"), memory.desc(src.shape, "f32", tag)
    pd = describe(kind, kind.desc(prop_kind.forward_training, md, 1e-5, 0))
    results = run_guarded(kind, pd, {SRC: src}).values()
    expected = reference.forward(src, kind="batch", epsilon=1e-5)
    assert max(map(relative_error, results, expected)) <= 2e-4


@pytest.mark.parametrize(("name", "tag"), [("batch", "acb"), ("layer", "abc")])
def test_inference_with_post_ops(name, tag):
    kind = kind_of(name)
    desc = kind.desc(prop_kind.forward_inference, memory.desc((2, 5, 11), "f32", tag), 0.1, S)
    assert describe(kind, desc).mean_desc().is_zero()

    def expected(src, weights):
        return reference.forward(src, scale_shift=weights, kind=name, epsilon=0.1)

    check_post_ops(kind, partial(describe, kind, desc, None), expected)


@pytest.mark.parametrize(
    ("dims", "rest", "message"),
    [
        ((4,), (0.1, 0), "rank must be 2 to 5"),
        ((4, 3), (-1, 0), "epsilon"),
        ((4, 3), (0.1, R), "fuse_norm_relu"),
        ((4, 3), (0.1, 128), "flags"),
        ((4, 3), (memory.desc((3,), "f32"), 0.1, 0), "stat has dims"),
    ],
)
def test_bad_descriptors(dims, rest, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        kind_of("layer").desc(prop_kind.forward, memory.desc(dims, "f32"), *rest)


@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_reference_gradients(kind):
    rng = np.random.default_rng(0)
    (x, dy, dx), (w, dw) = rng.normal(size=(3, 4, 5, 5)), rng.normal(size=(2, 2, 5))
    options = {"kind": kind, "epsilon": 0.1, "relu": True}

    def moved(h):
        return reference.forward(x + h * dx, scale_shift=w + h * dw, **options)

    slope = ((moved(1e-6)[0] - moved(-1e-6)[0]) * dy).sum() / 2e-6
    diff_src, diff_weights, _ = reference.backward(x, *moved(0)[1:], dy, w, **options)
    assert (diff_src * dx).sum() + (diff_weights * dw).sum() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(("name", "tag"), [("batch", "abc"), ("batch", "acb"), ("layer", "abc")])
def test_in_place(name, tag):
    md, rng = memory.desc((3, 9, 37), "f32", tag), np.random.default_rng(0)
    forward, backward = kind_of(name), kind_of(name, "backward")
    for kind, desc, source, result in (
        (forward, forward.desc(prop_kind.forward, md, 0.1, S), SRC, DST),
        (backward, backward.desc(prop_kind.backward, md, md, 0.1, S), DIFF_DST, jitdnn.DIFF_SRC),
    ):
        pd = describe(kind, desc)
        args = {key: memory(desc_of(pd, key), jitdnn.engine()) for key in pd.inputs + pd.outputs}
        for key in pd.inputs:
            args[key].write(rng.random(desc_of(pd, key).dims, np.float32))
        kind(pd)(args)
        apart = [args[key].numpy().copy() for key in pd.outputs]
        args[result] = args[source]
        kind(pd)(args)
        assert all(map(np.array_equal, apart, (args[key].numpy() for key in pd.outputs)))


@pytest.mark.parametrize(("name", "tag"), [("batch", "abc"), ("batch", "acb"), ("layer", "abc")])
@every_float_target
def test_batch_sizes_share_code(name, tag, kernels):
    kind, layouts = (
        kind_of(name, "backward"),
        [memory.desc((n, 9, 37), "f32", tag) for n in (5, 70, 99)],
    )
    descs = (kind.desc(prop_kind.backward, md, md, 0.1, S) for md in layouts)
    first, few, many = (describe(kind, desc) for desc in descs)
    assert first.llvm_ir() != few.llvm_ir() == many.llvm_ir()


def test_the_workspace_does_not_depend_on_the_layout_of_the_data():
    def workspace(tag):
        kind, data = jitdnn.batch_normalization_forward, memory.desc((2, 16, 4, 4), "f32", tag)
        desc = kind.desc(prop_kind.forward, data, 1e-5, R)
        return kind.primitive_desc(desc, jitdnn.engine()).workspace_desc()

    assert workspace("nchw") == workspace("nhwc") == workspace("nChw8c")
