"""Attention, against the reference and against PyTorch."""

from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import jitdnn
from jitdnn import ops
from jitdnn.codegen.target import TARGETS
from jitdnn.core.data_types import data_type_of
from jitdnn.operators import eager
from jitdnn.operators.attention import Attention
from jitdnn.reference import attention as reference
from jitdnn.reference.compare import TOLERANCE
from jitdnn.runtime import host, launch
from tests.check import ISAS, engine_for, general_kernels, guarded_bytes, small_tasks, threads
from tests.targets import every_float_target, planning_for

attend = ops.scaled_dot_product_attention


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(found, expected, roundings=1):
    """The gradient of a lone key's score is 0, so errors are measured against at least 1."""
    assert found.shape == expected.shape
    tolerance = TOLERANCE[data_type_of(found.dtype).name] * roundings
    largest = np.abs(np.nan_to_num(expected)).max(initial=1)
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=0, atol=tolerance * largest)


def guarded_like(shape, dtype, order, at_end):
    """Full of NaN, against a guard page, with its axes in this order in memory."""
    order = [axis for axis in order if axis >= -len(shape)]
    order = [*range(len(shape) - len(order)), *(axis % len(shape) for axis in order)]
    storage = guarded_bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize, at_end).view(dtype)
    return storage.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


@contextmanager
def compiling_for(isa):
    if isa == "wide":
        with engine_for(isa):
            yield
    else:
        target = TARGETS[isa] if isa else host.host_target()
        with mock.patch.object(host, "host_target", return_value=target):
            yield


def run_guarded(operator, inputs, results, order, at_end):
    """Gives the results of these shapes and types. Scratch, too, is guarded and starts as NaN."""
    tensors = {}
    for name, array in (inputs | results).items():
        tensors[name] = guarded_like(array.shape, array.dtype, order, at_end)
        if name in inputs:
            tensors[name][...] = array
    jitdnn.cache_clear()  # A cached call remembers its target, and how many threads it is worth.
    call = eager.prepare(operator, tensors, tuple(results))
    scratch = guarded_bytes(size := call._compiled.lowered.scratch_bytes(), at_end)
    with mock.patch.object(launch, "_scratch", mock.Mock(space=(size, scratch.ctypes.data, 0))):
        return call.run(tensors)


def check(lengths, features=(8, 8), heads=(1, 1), batch=(), mask=None, causal=None, **options):
    """Both passes. A second run, on more threads and perhaps a general kernel, has equal bits.

    `mask` is a type, and a shape in which -1 is the size that the scores have.
    """
    (queries, keys), dtype = lengths, options.get("dtype", np.float32)
    query, key, value, diff_dst = normal(
        (*batch, heads[0], queries, features[0]),
        (*batch, heads[1], keys, features[0]),
        (*batch, heads[1], keys, features[1]),
        (*batch, heads[0], queries, features[1]),
        dtype=dtype,
    )
    inputs = {"query": query, "key": key, "value": value}
    if mask:
        shape = np.where(np.less(mask[1], 0), (*batch, heads[0], *lengths), mask[1])
        [values] = normal(shape)
        inputs["mask"] = values > -0.5 if mask[0] is bool else values.astype(mask[0])
    gradients = {f"diff_{name}": each for name, each in inputs.items() if each.dtype != bool}
    rows = np.empty(query.shape[:-1], np.promote_types(dtype, np.float32))
    results = {"dst": diff_dst, "maximum": rows, "total": rows}

    operator, order, runs = Attention(0.3, causal), options.get("order", ()), []
    [(backward, _)] = operator._backward_for(tuple(gradients))
    second = general_kernels() if options.get("general") else nullcontext()
    for count, kernels in (1, nullcontext()), (3, second):
        with compiling_for(options.get("isa")), threads(count), kernels:
            found = run_guarded(operator, inputs, results, order, at_end=count == 1)
            given = inputs | found | {"diff_dst": diff_dst}
            slopes = run_guarded(backward, given, gradients, order, at_end=count == 1)
        runs.append([found["dst"], *slopes.values()])
    arguments = query, key, value, inputs.get("mask")
    assert_close(runs[0][0], reference.forward(*arguments, **asdict(operator)))
    expected = reference.backward(*arguments, diff_dst, **asdict(operator))
    for found, right in zip(runs[0][1:], expected, strict=True):
        assert_close(found, right, roundings=3)  # It starts from a result that was rounded.
    assert [each.tobytes() for each in runs[0]] == [each.tobytes() for each in runs[1]]


HEADS_IN_ROWS, TRANSPOSED = (-2, -3, -1), (-1, -2)


@pytest.mark.parametrize("isa", ISAS)
def test_ragged_tiles_and_blocks_on_each_instruction_set(isa):
    check((133, 203), (9, 19), (2, 1), causal="bottom_right", order=HEADS_IN_ROWS, isa=isa)


@pytest.mark.parametrize("isa", ISAS)
def test_one_query_against_a_cache_in_parts(isa):
    check((1, 601), (20, 7), isa=isa)


def test_several_blocks_of_queries():
    with small_tasks():
        check((150, 100), causal="top_left")


def test_general_kernels_give_the_same_bits():
    check((37, 450), batch=(2,), causal="top_left", general=True)
    check((3, 21), heads=(4, 2), batch=(3,), causal="bottom_right", general=True)


@pytest.mark.parametrize(
    ("lengths", "mask"),
    [((19, 13), (bool, (1, -1, -1))), ((19, 13), (np.float32, (1, 1, -1)))],
)
def test_masks(lengths, mask):
    check(lengths, heads=(2, 2), mask=mask)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_types(dtype):
    check((8, 12), mask=(dtype, (1, -1, -1)), dtype=dtype)


def test_a_group_with_one_query_each_shares_a_panel():
    check((1, 11), heads=(12, 2), mask=(np.float32, (-1, 1, -1)), order=TRANSPOSED)


@pytest.mark.parametrize(
    "sizes", [(0, 3, 2, 2), (3, 0, 2, 2), (3, 2, 0, 2), (3, 2, 2, 0), (1, 1, 1, 1)]
)
def test_sizes_of_0_and_1(sizes):
    check(sizes[:2], sizes[2:])


def test_random_problems(stress):
    for seed in range(300 if stress else 1):
        rng = np.random.default_rng(seed)

        def pick(*options, rng=rng):
            return options[rng.integers(len(options))]

        batch, heads = pick((), (1,), (3,), (2, 2)), pick(1, 2)
        dtype = pick(np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
        mask = pick(bool, dtype), [pick(-1, -1, 1) for _ in range(len(batch) + 3)]
        check(
            (pick(1, 1, 2, 4, 5, 9, 16, 17, 40, 129, 300), pick(1, 2, 7, 16, 50, 191, 193, 700)),
            (pick(1, 3, 8, 20, 64), pick(1, 7, 16, 33, 80)),
            (heads * pick(1, 1, 2, 6), heads),
            batch,
            pick(None, mask),
            pick(None, "top_left", "bottom_right"),
            dtype=dtype,
            order=pick((), HEADS_IN_ROWS, TRANSPOSED),
            isa=pick(*ISAS),
            general=stress,
        )


@pytest.mark.parametrize("queries", [1, 20])
def test_neon_code_compiles(queries):
    query, key = normal((2, queries, 8), (2, 9, 8))
    with planning_for(TARGETS["neon"]):
        both = ops.kernels(lambda: ops.vjp(attend, query, key, key)[1](query))
    assert ["fmla" in each.assembly() for each in both] == [True, True]


# Hard cases


def test_masked_rows():
    query, key, value, gradient = normal((4, 8), (6, 8), (6, 8), (4, 8))
    mask = np.zeros((4, 6), np.float32)
    mask[0], mask[1], query[2, 3] = -np.inf, np.finfo(np.float32).min, np.nan
    result = attend(query, key, value, mask)
    assert not result[0].any()
    assert_close(result[1], value.mean(0))
    assert np.isnan(result[2]).all()
    assert_close(result[3:], reference.forward(query[3:], key, value, scale=8**-0.5))
    assert not attend(query, key, value, mask > -np.inf)[0].any()

    query[2, 3] = 0
    found = ops.vjp(attend, query, key, value, mask, wrt=(0, 1, 2))[1](gradient)
    expected = reference.backward(query, key, value, mask, gradient, scale=8**-0.5)
    for each, right in zip(found[:3], expected, strict=False):
        assert_close(each, right)


@pytest.mark.parametrize("keys", [6, 400])
def test_a_hidden_row_can_give_nan_as_softmax_does(keys):
    query, key = normal((2, 8), (keys, 8))
    tensors = {"query": query, "key": key, "value": key, "mask": np.array([[False], [True]])}
    operator = Attention(1.0, hidden_rows_are_nan=True)
    result = eager.apply(operator, tensors)["dst"]
    assert np.isnan(result[0]).all()
    assert_close(result, reference.forward(**tensors, **asdict(operator)))


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "seen"),
    [
        (3, 7, "top_left", [1, 2, 3]),
        (7, 3, "top_left", [1, 2, 3, 3, 3, 3, 3]),
        (1, 3, "top_left", [1]),
        (3, 7, "bottom_right", [5, 6, 7]),
        (7, 3, "bottom_right", [0, 0, 0, 0, 1, 2, 3]),
    ],
)
def test_causal_with_unequal_lengths(queries, keys, causal, seen):
    query, key, value = np.zeros((queries, 1)), np.zeros((keys, 1)), np.eye(keys)
    tensors = {"query": query, "key": key, "value": value}
    result = eager.apply(Attention(1.0, causal), tensors)["dst"]
    assert np.array_equal(result > 0, np.arange(keys) < np.array(seen)[:, None])
    if causal == "top_left":
        assert np.array_equal(attend(query, key, value, is_causal=True), result)


def test_scores_that_keep_rising_do_not_overflow():
    query, key, value = np.ones((1, 1)), np.arange(300.0)[:, None] * 1e3, np.arange(300.0)[:, None]
    assert attend(query, key, value) == 299


# The function


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 3)], {"enable_gqa": True, "is_causal": True}),
        ([(6, 2, 4), (2, 3, 4), (3, 3, 4)], {"enable_gqa": True, "scale": -2}),
        ([(2, 1, 2, 4), (3, 3, 4), (3, 4), (2, 3)], {}),
    ],
)
def test_as_pytorch_does(shapes, options):
    torch = pytest.importorskip("torch")
    arrays = normal(*shapes)
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, **options)
    result, pullback = ops.vjp(attend, *arrays, **options)
    assert_close(result, expected.detach().numpy())
    gradients = torch.autograd.grad(expected, tensors, expected)
    for found, right in zip(pullback(result), gradients, strict=True):
        assert_close(found, right.numpy())


def test_a_boolean_mask_has_no_gradient():
    [x] = normal((2, 4))
    result, pullback = ops.vjp(attend, x, x, x, [[True, False], [False, True]])
    _, _, diff_value, diff_mask = pullback(x)
    assert diff_mask is None
    assert_close(result, x)
    assert_close(diff_value, x)


def test_heads_go_back_into_rows_without_a_copy():
    [projected] = normal((2, 5, 3, 2, 4))
    query, key, value = projected.transpose(2, 0, 3, 1, 4)
    result = attend(query, key[:, :, ::-1], value[:, :, ::-1])
    assert result.swapaxes(1, 2).flags.c_contiguous
    assert_close(result, reference.forward(query, key, value, scale=0.5))


def test_under_jit_and_grad():
    def loss(query, key, value, mask):
        result = attend(query, key, value, mask, enable_gqa=True)
        return ops.matmul(result.reshape(1, -1), result.reshape(-1, 1)).reshape(())

    step = jitdnn.jit(jitdnn.grad(loss, argnums=(0, 1, 2)))
    for length in 5, 6, 7:
        arrays = normal((1, 4, length, 4), (1, 2, length, 4), (1, 2, length, 4))
        mask = np.tri(length, dtype=bool)
        twice = 2 * reference.forward(*arrays, mask, scale=0.5)
        expected = reference.backward(*arrays, mask, twice, scale=0.5)
        for found, right in zip(step(*arrays, mask), expected, strict=True):
            assert_close(found, right)


@every_float_target
def test_a_growing_cache_takes_few_kernels(kernels):
    query, cache = np.empty((1, 12, 1, 64), np.float32), np.empty((1, 12, 4096, 64), np.float32)
    for length in range(2, 4096, 37):
        attend(query, cache[:, :, :length], cache[:, :, :length])
    assert len(kernels) <= 3


@every_float_target
def test_prompts_take_few_kernels(kernels):
    for length in range(65, 1025, 29):
        x = np.empty((1, length, 12, 64), np.float32).swapaxes(1, 2)
        attend(x, x, x, is_causal=True)
    assert len(kernels) <= 3


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_lengths_may_vary_without_a_batch_axis(key_heads):
    with planning_for(host.host_target()) as kernels:
        for length in range(65, 70):
            query, key = normal((4, length, 8), (key_heads, length, 8))
            assert attend(query, key, key, enable_gqa=True).shape == query.shape
    assert len(kernels) == 2


def test_memory_is_linear_in_the_length():
    def scratch_bytes(length):
        x, padding = np.empty((2, length, 16), np.float32), np.empty((1, length), np.float32)
        both = ops.kernels(lambda: ops.vjp(attend, x, x, x, padding)[1](x))
        return sum(each.scratch_bytes() for each in both)

    with planning_for(host.host_target()):
        assert scratch_bytes(1 << 16) <= 4 * scratch_bytes(1 << 14)


@pytest.mark.parametrize(
    ("shapes", "options", "complaint"),
    [
        ([(4,), (3, 4), (3, 4)], {}, "each needs 2 to"),
        ([(2, 4), (3, 5), (3, 4)], {}, "the same last axis"),
        ([(2, 4), (3, 4), (2, 4)], {}, "the same length"),
        ([(4, 2, 4), (2, 3, 4), (2, 3, 4)], {}, "pass enable_gqa=True"),
        ([(4, 2, 4), (3, 3, 4), (3, 3, 4)], {"enable_gqa": True}, "must divide"),
        ([(4, 2, 4), (0, 3, 4), (0, 3, 4)], {"enable_gqa": True}, "must divide"),
        ([(2, 4), (3, 4), (3, 4), (3, 2)], {}, r"attn_mask has shape \(3, 2\)"),
        ([(2, 4), (3, 4), (3, 4), (2, 2, 3)], {}, "does not broadcast to the scores"),
        ([(2, 4)] * 3, {"attn_mask": np.ones((2, 2), int)}, "attn_mask has type int"),
        ([(2, 4)] * 3, {"scale": "1"}, "scale must be a number"),
    ],
)
def test_refusals(shapes, options, complaint):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=complaint):
        attend(*normal(*shapes), **options)
