import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitdnn
from jitdnn import (
    BIAS,
    DST,
    SCRATCHPAD,
    SRC,
    WEIGHTS,
    InvalidArgumentsError,
    UnimplementedError,
    algorithm,
    matmul,
    memory,
    reorder,
)
from jitdnn import RUNTIME_DIM_VAL as R
from jitdnn.runtime import tuning_records
from tests.check import fill, guarded

CPU = jitdnn.engine()
OPERAND = jitdnn.ATTR_MULTIPLE_POST_OP(0) | jitdnn.SRC_1


def f32(dims, layout=()):
    return memory.desc(dims, "f32", layout)


def numbers(*shape, dtype=np.float32):
    """Small integers, whose sums are exact."""
    return np.random.default_rng(shape).integers(0, 5, shape).astype(dtype)


def product_pd(*descs, attr=None, **options):
    return matmul.primitive_desc(matmul.desc(*descs), attr, CPU, **options)


def any_product(**options):
    return product_pd(f32((R, R)), f32((R, R)), f32((R, R)), **options)


def check_product(primitive, m, k, n):
    a, b, c = numbers(m, k), numbers(k, n), np.full((m, n), np.nan, np.float32)
    primitive({SRC: a, WEIGHTS: b, DST: c})
    assert np.array_equal(c, a @ b)


def with_binary(operand):
    ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
    ops.append_binary(algorithm.binary_add, operand)
    attr.set_post_ops(ops)
    return attr


@pytest.mark.parametrize(
    ("dims", "layout", "strides"),
    [  # The strides are oneDNN's.
        ((R, 4), "ab", (4, 1)),
        ((4, R), "ab", (R, 1)),
        ((4, R), "ba", (1, 4)),
        ((2, R, 4), (), (R, 4, 1)),
        ((3, 4), (R, 1), (R, 1)),
        ((3, R), (8, 1), (8, 1)),
        ((R, 16, 3, 3), "aBcd8b", (144, 72, 24, 8)),
        ((2, R, 3, 3), "aBcd8b", (R, 72, 24, 8)),
    ],
)
def test_descriptors(dims, layout, strides):
    md = f32(dims, layout)
    assert (md.dims, md.strides, md.get_size()) == (dims, strides, jitdnn.RUNTIME_SIZE_VAL)
    assert md.has_runtime_dims
    assert pickle.loads(pickle.dumps(md)) == md == f32(np.array(dims), layout)
    assert eval(repr(md), {"memory": memory, "RUNTIME_DIM_VAL": R}) == md


def test_the_constant_is_dnnls():
    assert R == jitdnn.DNNL_RUNTIME_DIM_VAL == np.iinfo(np.int64).min


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: f32((R, 4), "any"), "any needs all dims to be known"),
        (lambda: f32((R, -1)), "must not be negative"),
        (lambda: memory(f32((R, 4)), CPU), "a memory needs the real dims"),
        (lambda: memory(f32((1, 4), (R, 1)), CPU, bytes(16)), "a memory needs the real dims"),
        (lambda: f32((R, 4)).reshape((R, 2, 2)), "only a call gives"),
        (lambda: f32((R, 4)).permute_axes((1, 0)), "only a call gives"),
        (lambda: f32((R, 4)).submemory_desc((1, 2), (0, 0)), "only a call gives"),
        (lambda: f32((3, 4)).submemory_desc((R, 2), (0, 0)), "must not be negative"),
        (lambda: product_pd(f32((R, 4)), f32((4, 5)), f32((3, 5))), "but dst has dims"),
        (lambda: product_pd(f32((3, R)), f32((4, 5)), f32((3, 5))), "K must agree"),
        (lambda: reorder.primitive_desc(CPU, f32((R, 4)), CPU, f32((3, 4))), "src has dims"),
        (lambda: any_product(attr=with_binary(f32((1, 5)))), "post_op0_src1 has dims"),
        (lambda: any_product(plan={"depth": 8}), "a plan cannot be forced"),
        (lambda: any_product().explain(), "no one plan"),
        (lambda: any_product().plan, "no one plan"),
        (lambda: jitdnn.tune(any_product()), "no one plan"),
        (lambda: jitdnn.export(any_product(), "never_written"), "no one plan"),
    ],
)
def test_what_needs_the_sizes_is_refused(use, cause):
    with pytest.raises(InvalidArgumentsError, match=cause):
        use()


@pytest.mark.parametrize("md", [f32((R, 4)), f32((4, 4), (R, 1))])
def test_other_primitives_refuse_them(md):
    forward, fixed, eltwise = jitdnn.prop_kind.forward, f32((4, 4)), jitdnn.eltwise_forward
    relu = eltwise.desc(forward, algorithm.eltwise_relu, fixed)
    for use in (
        lambda: jitdnn.inner_product_forward.desc(forward, md, fixed, md),
        lambda: jitdnn.softmax_forward.desc(forward, md, 1),
        lambda: jitdnn.sum.primitive_desc([1], [md], CPU),
        lambda: jitdnn.concat.primitive_desc(0, [fixed, md], CPU),
        lambda: eltwise.desc(forward, lambda x, y: x * y, fixed, operand_descs=[md]),
        lambda: eltwise.primitive_desc(relu, with_binary(md), CPU),
    ):
        with pytest.raises(UnimplementedError, match="only matmul and reorder"):
            use()


def test_types_are_judged_at_creation():
    descs = f32((R, 4)), memory.desc((4, 5), "s8"), f32((R, 5))
    with pytest.raises(UnimplementedError, match="supported types"):
        product_pd(*descs)
    assert not product_pd(*descs, allow_empty=True)


def test_queries_give_what_was_described():
    pd = product_pd(f32((R, 4)), f32((4, 5), "any"), f32((R, 5)))
    assert (pd.src_desc(), pd.weights_desc()) == (f32((R, 4)), f32((4, 5)))
    assert (pd.inputs, pd.outputs) == ((SRC, WEIGHTS), (DST,))
    assert pd.impl_info_str().startswith("jit:")
    assert pd.cache_key != any_product().cache_key == any_product().cache_key
    check_product(matmul(pd), 3, 4, 5)


@pytest.mark.parametrize(
    "sizes", [(7, 9, 11), (8, 9, 11), (1, 1, 1), (0, 3, 2), (2, 0, 3), (2, 3, 0), (1, 20, 33)]
)
def test_memories_of_any_size_between_guard_pages(sizes):
    m, k, n = sizes
    primitive = matmul(product_pd(f32((R, R)), f32((R, R), "ba"), f32((1, R)), f32((R, R))))
    descs = {SRC: f32((m, k)), WEIGHTS: f32((k, n), "ba"), BIAS: f32((1, n)), DST: f32((m, n))}
    args = {key: guarded(desc) for key, desc in descs.items()}
    a, b, bias = numbers(m, k), numbers(k, n), numbers(1, n)
    for key, values in (SRC, a), (WEIGHTS, b), (BIAS, bias):
        fill(args[key], values)
    primitive(args)
    assert np.array_equal(args[DST].numpy(), a @ b + bias)


def test_a_run_time_stride_takes_any_value():
    primitive = matmul(product_pd(f32((3, 4), (R, R)), f32((4, 5)), f32((3, 5), (R, 1))))
    b, whole = numbers(4, 5), np.zeros((3, 9), np.float32)
    for a in numbers(3, 4), numbers(4, 3).T, numbers(6, 8)[::-2, ::2]:
        primitive({SRC: a, WEIGHTS: b, DST: whole[:, :5]})
        assert np.array_equal(whole[:, :5], a @ b)
        assert not whole[:, 5:].any()


def test_batches_broadcast_and_operands_follow_dst():
    descs = f32((R, R, 4)), f32((1, 4, 5)), f32((R, R, 5))
    primitive = matmul(product_pd(*descs, attr=with_binary(f32((1, R, 5)))))
    for batch, rows in (2, 3), (4, 7):
        a, b, c = numbers(batch, rows, 4), numbers(1, 4, 5), numbers(batch, rows, 5)
        primitive({SRC: a, WEIGHTS: b, DST: c, OPERAND: numbers(1, rows, 5)})
        assert np.array_equal(c, a @ b + numbers(1, rows, 5))
    with pytest.raises(InvalidArgumentsError, match="post_op0_src1 has dims"):
        primitive({SRC: a, WEIGHTS: b, DST: c, OPERAND: numbers(1, 2, 5)})


def test_an_operand_whose_size_varies_needs_no_kernel_for_each():
    descs = f32((R, 4)), f32((4, 5)), f32((R, 5))
    primitive = matmul(product_pd(*descs, attr=with_binary(f32((R, 5)))))
    before = jitdnn.cache_info().compiles + jitdnn.cache_info().disk_hits
    for rows in range(40, 50):
        a, b, c = numbers(rows, 4), numbers(4, 5), numbers(rows, 5)
        primitive({SRC: a, WEIGHTS: b, DST: c, OPERAND: numbers(rows, 5)})
        assert np.array_equal(c, a @ b + numbers(rows, 5))
    assert jitdnn.cache_info().compiles + jitdnn.cache_info().disk_hits - before <= 2


def test_scales_and_zero_points_vary_along_fixed_dims():
    attr = jitdnn.primitive_attr()
    attr.set_output_scales(2, [1, 2, 4])
    attr.set_zero_points(SRC, 0, [2])
    src, weights = memory.desc((R, R), "u8"), memory.desc((R, 3), "s8")
    primitive = matmul(product_pd(src, weights, f32((R, 3)), attr=attr))
    for m, k in (2, 8), (5, 7):
        a, b, c = numbers(m, k, dtype=np.uint8), numbers(k, 3, dtype=np.int8), numbers(m, 3)
        primitive({SRC: a, WEIGHTS: b, DST: c})
        assert np.array_equal(c, (a - 2.0) @ b * [1, 2, 4])
    with pytest.raises(InvalidArgumentsError, match="vary along dim 1 of dst"):
        product_pd(src, memory.desc((R, R), "s8"), f32((R, R)), attr=attr)
    with pytest.raises(InvalidArgumentsError, match="got 3 output scales"):
        product_pd(src, memory.desc((R, 4), "s8"), f32((R, 4)), attr=attr)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (SRC, None, "src is missing"),
        (SRC, [[1.0]], "src is of type list"),
        (SRC, numbers(3, 4, dtype=np.float64), "src has type float64"),
        (SRC, numbers(3, 4, dtype=np.int32), "src has type int32"),
        (SRC, memory(memory.desc((3, 4), "s32"), CPU), "src is .*s32"),
        (SRC, memory(memory.desc(), CPU), r"src has dims \(\)"),
        (SRC, numbers(), r"src has dims \(\)"),
        (SRC, numbers(1, 3, 4), r"src has dims \(1, 3, 4\)"),
        (SRC, numbers(4, 3).T, r"src is .* with strides \(1, 3\)"),
        (SRC, memory(f32((3, 4), "aB2b"), CPU), "src is .*aB2b"),
        (SRC, numbers(3, 6), "K must agree: 6 is not 4"),
        (SRC, numbers(2, 4), r"which give \(2, 5\), but dst has dims \(3, 5\)"),
        (WEIGHTS, numbers(4, 6), r"weights has dims \(4, 6\), .* \(RUNTIME_DIM_VAL, 5\)"),
        (DST, np.broadcast_to(numbers(5), (3, 5)), "zero and negative strides"),
        (DST, memory(f32((3, 5)), CPU, bytes(60)), "dst is read-only"),
    ],
)
def test_a_call_is_checked(key, value, cause):
    primitive = matmul(product_pd(f32((R, R)), f32((R, 5)), f32((R, 5), (R, 1))))
    check_product(primitive, 3, 4, 5)
    dst = np.zeros((3, 5), np.float32)
    with pytest.raises(InvalidArgumentsError, match=f"^matmul: .*{cause}"):
        primitive({SRC: numbers(3, 4), WEIGHTS: numbers(4, 5), DST: dst, key: value})
    assert not dst.any()


def test_an_output_may_not_overlap_an_input():
    square = numbers(4, 4)
    with pytest.raises(InvalidArgumentsError, match="dst overlaps src"):
        matmul(any_product())({SRC: square, WEIGHTS: numbers(4, 4), DST: square})


def test_a_reorder_to_blocks():
    blocked = memory.desc((R, R, 3), "s8", "aBc8b")
    primitive = reorder(reorder.primitive_desc(CPU, f32((R, R, 3)), CPU, blocked))
    for dims in (2, 5, 3), (3, 17, 3), (0, 1, 3):
        dst = guarded(memory.desc(dims, "s8", "aBc8b"))
        primitive({SRC: numbers(*dims), DST: dst})
        assert np.array_equal(dst.numpy(), numbers(*dims))
    with pytest.raises(InvalidArgumentsError, match=r"^reorder: .* has dims"):
        primitive({SRC: numbers(2, 6, 3), DST: memory(memory.desc((2, 5, 3), "s8", "aBc8b"), CPU)})


def test_the_library_provides_scratch_whatever_the_mode():
    attr = jitdnn.primitive_attr()
    attr.set_scratchpad_mode(jitdnn.scratchpad_mode.user)
    pd = product_pd(f32((R, R)), f32((R, R), "ba"), f32((R, R)), attr=attr)
    assert pd.scratchpad_desc().is_zero()
    a, b, c = numbers(40, 50), numbers(70, 50).T, numbers(40, 70)
    matmul(pd)({SRC: a, WEIGHTS: b, DST: c, SCRATCHPAD: memory(pd.scratchpad_desc(), CPU)})
    assert np.array_equal(c, a @ b)


def test_a_pickle_keeps_the_dims_open():
    primitive = matmul(any_product())
    again = pickle.loads(pickle.dumps(primitive))
    assert again.get_primitive_desc().cache_key == primitive.get_primitive_desc().cache_key
    check_product(again, 7, 9, 11)


def test_verbose_lines_have_the_sizes_of_the_call(capsys):
    primitive = matmul(any_product())
    jitdnn.set_verbose(1)
    try:
        check_product(primitive, 7, 9, 11)
    finally:
        jitdnn.set_verbose(0)
    assert ",7x9:9x11," in capsys.readouterr().out


def test_a_call_looks_for_the_tuning_record_of_its_sizes(monkeypatch, tmp_path):
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path))
    sized = product_pd(f32((7, 300)), f32((300, 11)), f32((7, 11)))
    tuning_records.store(sized.cache_key, sized.__lowered__.kernel.target, {"depth": 16})
    try:
        check_product(matmul(any_product()), 7, 300, 11)
        compiles = jitdnn.cache_info().compiles
        matmul(matmul.primitive_desc(sized, plan={"depth": 16}))
        assert jitdnn.cache_info().compiles == compiles
    finally:
        tuning_records.clear()


def test_threads_call_one_primitive_with_different_sizes():
    primitive = matmul(any_product())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda m: check_product(primitive, 24 + m % 30, 9, 11), range(200)))
