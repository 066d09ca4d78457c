"""The parts of a convolution's plan that only large data, many cores or some CPUs bring out."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import jitdnn
from jitdnn.codegen.target import TARGETS, rates_on
from jitdnn.reference import inner_product
from jitdnn.runtime import host
from tests.check import (
    check,
    check_convolution,
    check_general,
    convolution_desc,
    desc_of,
    describe,
    guarded,
    inner_product_desc,
    random_values,
    threads,
)
from tests.primitives.test_convolution import ANY, LAST, every_direction
from tests.targets import every_float_target


@every_direction
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (((3, 40, 9, 11), 70, 1), {"tags": LAST}),
        (((2, 3, 20, 21), 20, 3, 2, 0, 1), {"tags": LAST}),
        (((2, 40, 13, 12), 40, 5, 2, 0, 2), {"tags": ANY, "groups": 40}),
    ],
)
def test_prefetching_changes_no_result(direction, problem, options):
    check_convolution(direction, *problem, **options, plan={"prefetch": "next_block"})


@pytest.mark.parametrize(
    "problem",
    [
        ((2, 30, 9, 8), 33, 3, 2, 0, 1),
        ((2, 48, 40), 16, 3, 1, 4, 7, 2),
        ((3, 3, 12, 12), 16, 4, 4),
        ((1, 32, 2, 3, 4), 16, 3, 1, 0, 3),
    ],
)
def test_the_weights_gradient_reads_channels_last_in_place(problem):
    plan = {"form": "outputs_in_place"}
    pd = check_convolution("backward_weights", *problem, tags=LAST, plan=plan)
    assert "patch" not in pd.explain()


@every_direction
@pytest.mark.parametrize(
    "problem",
    [
        ((2, 32, 9, 20), 32, 7, 1, 0, 3),
        ((2, 32, 50), 32, 31, 1, 0, 15),
        ((1, 32, 4, 3), 32, 3, 1, 1, 6),
    ],
    ids=["7 x 7", "31 taps", "padding wider than the image"],
)
def test_depthwise_layers_with_long_rows_of_taps(direction, problem):
    check_convolution(direction, *problem, tags=ANY, groups=32)


def test_a_linear_layers_gradient_takes_the_forms_of_both_steps():
    kind, desc = inner_product_desc("backward_weights", (64, 24), 128, ("any",) * 3)
    of_product = describe(*inner_product_desc("backward_weights", (64, 24), 128)).plan["form"]
    for form in "outputs", "outputs_in_place", of_product:
        pd = check(kind, describe(kind, desc, plan={"form": form}), inner_product.backward_weights)
        assert pd.plan["form"] == form


def test_a_linear_layers_general_gradient_gives_the_same_bits():
    kind, desc = inner_product_desc("backward_weights", (1100, 24), 128, ("any",) * 3)
    check_general(kind, desc, inner_product.backward_weights)


@pytest.mark.parametrize("options", [{"algorithm": "winograd"}, {"family": "deconvolution"}])
def test_a_bias_summed_in_parts_has_the_same_bits_in_a_general_kernel(options):
    problem = (5, 16, 37, 21), 16, 3, 1, 0, 1
    check_general(*convolution_desc("backward_weights", *problem, tags=LAST, **options))


def test_only_zen_4_gains_from_half_vectors():
    wide = TARGETS["avx512"]
    cpus = {"intel": set(), "zen 4": {"sse4a"}, "zen 5": {"sse4a", "avx512vp2intersect"}}
    halved = {n: replace(wide, rates=rates_on(wide, f)).at_half_width for n, f in cpus.items()}
    assert halved["intel"] is halved["zen 5"] is None
    assert halved["zen 4"].vector_bytes == 32
    assert rates_on(TARGETS["avx2"], {"sse4a"}) == TARGETS["avx2"].rates


@every_direction
@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_half_vectors(direction, algorithm):
    target = host.host_target()
    if target.vector_bytes < 32:
        pytest.skip("its vectors have no halves")
    target = replace(target, rates=replace(target.rates, multiply_adds=1))
    channels = 3 * target.vector_bytes // 8
    with mock.patch.object(host, "host_target", return_value=target):
        problem = (2, channels, 9, 10), channels, 3, 1, 0, 1
        pd = check_convolution(direction, *problem, groups=3, tags=LAST, algorithm=algorithm)
    assert f"With vectors of {4 * target.vector_bytes} bits" in pd.explain()


@every_direction
@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_the_smaller_blocks_for_many_workers_change_no_bit(direction, algorithm):
    problem = (2, 80, 14, 14), 80, 3, 1, 0, 1
    kind, desc, _ = convolution_desc(direction, *problem, tags=ANY, algorithm=algorithm)
    pd, rng, results = describe(kind, desc), np.random.default_rng(0), []
    args = {key: guarded(desc_of(pd, key)) for key in pd.inputs + pd.outputs}
    for key in pd.inputs:
        args[key].write(random_values(desc_of(pd, key), rng))
    for count in 1, 64:
        for key in pd.outputs:
            args[key].write(np.full(desc_of(pd, key).dims, np.nan, np.float32))
        with threads(count):
            jitdnn.cache_clear()
            kind(pd)(args)
        results.append([args[key].numpy().copy() for key in pd.outputs])
    assert all(map(np.array_equal, *results))


@every_float_target
@every_direction
@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_a_large_layer_has_a_task_for_each_of_64_workers(direction, algorithm, kernels):
    problem = (8, 128, 56, 56), 128, 3, 1, 0, 1
    kind, desc, _ = convolution_desc(direction, *problem, tags=ANY, algorithm=algorithm)
    with threads(64):
        text = describe(kind, desc).explain()
    [tasks] = re.findall(r"(?:convolve|weight_gradient|winograd), tasks: ([\d,]+)", text)
    assert int(tasks.replace(",", "")) >= 64


@every_float_target
@pytest.mark.parametrize(
    ("direction", "problem"),
    [
        ("backward_weights", ((2, 3, 224, 224), 64, 3, 1, 0, 1)),
        ("forward", ((16, 1, 28, 28), 16, 4, 2, 0, 1)),
    ],
)
def test_auto_keeps_a_layer_with_very_few_inputs_direct(direction, problem, kernels):
    kind, desc, _ = convolution_desc(direction, *problem, tags=ANY, algorithm="auto")
    assert describe(kind, desc).plan["method"] == "direct"


@every_float_target
def test_a_depthwise_layers_code_does_not_grow_with_its_stride(kernels):
    def lines(stride):
        problem = (2, 64, 512, 512), 64, stride, stride
        kind, desc, _ = convolution_desc("forward", *problem, tags=ANY, groups=64)
        return describe(kind, desc).llvm_ir().count("\n")

    assert lines(32) < 2 * lines(8)
