from functools import partial

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, SRC, algorithm, memory, reduction
from jitdnn.reference import reduction as reference
from tests.check import check, check_general, check_post_ops, describe, run_guarded

NAMES = [each.name.removeprefix("reduction_") for each in algorithm if "reduction" in each.name]


def problem(name, src, dims, *numbers, dtype="f32"):
    """The descriptor and the reference."""
    kind = algorithm[f"reduction_{name}"]
    desc = reduction.desc(kind, src, memory.desc(dims, dtype, "any"), *numbers)
    return desc, partial(reference.forward, dims=dims, algorithm=kind.name, p=desc.p, eps=desc.eps)


def reduced(name, values, *numbers, dtype="f32"):
    src = memory.desc(values.shape, values.dtype)
    desc, _ = problem(name, src, (len(values), 1), *numbers, dtype=dtype)
    return run_guarded(reduction, describe(reduction, desc), {SRC: values})[DST].ravel().tolist()


def test_the_algorithms_on_known_values():
    values = np.float32([[3, -4], [0, 0]])
    assert {name: reduced(name, values, 2, 11) for name in NAMES} == {
        "max": [3, 0],
        "min": [-4, 0],
        "sum": [-1, 0],
        "mul": [-12, 0],
        "mean": [-0.5, 0],
        "norm_lp_max": [5, pytest.approx(11**0.5)],
        "norm_lp_sum": [6, pytest.approx(11**0.5)],
        "norm_lp_power_p_max": [25, 11],
        "norm_lp_power_p_sum": [36, 11],
    }


@pytest.mark.parametrize(
    ("name", "src", "tag", "dims"),
    [
        ("sum", (20, 5, 7), "abc", (1, 5, 1)),
        ("min", (1500, 9), "ab", (1, 9)),
        ("mean", (3, 19, 5), "aBc8b", (3, 1, 5)),
        ("max", (3, 19, 5), "aBc8b", (1, 19, 1)),
        ("norm_lp_sum", (40_000,), "a", (1,)),
        ("norm_lp_max", (3, 4), "ba", (3, 4)),
        ("sum", (0, 4), "ab", (0, 1)),
    ],
)
def test_layouts_and_axes(name, src, tag, dims):
    desc, expected = problem(name, memory.desc(src, "f32", tag), dims, 1.3, 0.5)
    check(reduction, describe(reduction, desc), expected)


def test_a_general_kernel_has_the_same_bits():
    check_general(reduction, *problem("sum", memory.desc((21, 6, 7), "f32"), (1, 6, 1)))


@pytest.mark.parametrize(("src", "dims"), [((5, 3, 40), (5, 3, 1)), ((1500, 3), (1, 3))])
def test_post_ops(src, dims):
    desc, expected = problem("mean", memory.desc(src, "f32"), dims)
    check_post_ops(reduction, partial(describe, reduction, desc, None), expected)


def test_a_sum_post_op_reads_one_element_of_a_blocked_dim_that_is_reduced():
    src, dst = memory.desc((3, 5, 7), "f32", "acb"), memory.desc((1, 1, 7), "f32", "aBc3b")
    desc = reduction.desc(algorithm.reduction_min, src, dst)
    expected = partial(reference.forward, dims=dst.dims, algorithm="min")
    check_post_ops(reduction, partial(describe, reduction, desc, None), expected)


def test_integers_are_exact_and_saturate():
    values = np.full((1, 100_001), 255, np.uint8)
    assert reduced("sum", values, dtype="s32") == [255 * 100_001]
    assert reduced("sum", values, dtype="s8") == [127]
    assert reduced("max", np.int32([[2**31 - 2, 5]]), dtype="s32") == [2**31 - 2]
    assert reduced("mean", np.int8([[1, 2], [2, 3]]), dtype="s8") == [2, 2]


def test_no_elements_give_the_neutral_one_and_nan_passes():
    nothing, nan = np.empty((1, 0), np.float32), np.float32([[1, np.nan, 2]])
    found = [reduced(name, nothing, 2, 9)[0] for name in ("sum", "mul", "max", "norm_lp_max")]
    assert found == [0, 1, -np.inf, 3]
    assert np.isnan([reduced(name, nan, 2, 9) for name in ("max", "min", "norm_lp_max")]).all()


@pytest.mark.parametrize(
    ("name", "dims", "numbers", "message"),
    [
        ("sum", (4, 2), (), r"reduction: dst has dims \(4, 2\)"),
        ("sum", (4,), (), r"dst has dims \(4,\)"),
        ("norm_lp_sum", (4, 1), (), "finite p of 1 or more"),
        ("norm_lp_sum", (4, 1), (np.inf,), "p"),
        ("norm_lp_sum", (4, 1), (2, "small"), "eps"),
    ],
)
def test_bad_descriptors(name, dims, numbers, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        problem(name, memory.desc((4, 6), "f32"), dims, *numbers)
