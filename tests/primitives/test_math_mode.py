"""The floating-point math mode, which lets products round their factors."""

import numpy as np
import pytest

import jitdnn
from jitdnn import (
    BIAS,
    fpmath_mode,
    matmul,
    memory,
)
from jitdnn.reference.compare import TOLERANCE, relative_error
from jitdnn.reference.reorder import convert
from tests.check import describe, run_guarded
from tests.primitives.test_scales import INFERENCE, attributes, convolving, drawn, md


def products(size):
    square, image = md((size, size), "f32"), md((1, 32, size // 8, 8), "f32", "any")
    yield matmul, matmul.desc(square, square, square)
    kind = jitdnn.inner_product_forward
    yield kind, kind.desc(INFERENCE, square, square, square)
    kind = jitdnn.inner_product_backward_data
    yield kind, kind.desc(square, square, square)
    kind = jitdnn.convolution_forward
    yield kind, convolving(kind, image, md((32, 32, 3, 3), "f32", "any"), image)


@pytest.mark.parametrize(("kind", "desc"), list(products(32)))
def test_bf16_mode_rounds_the_factors_where_there_are_dot_products(kind, desc):
    exact = describe(kind, desc)
    pd = describe(kind, desc, "spelled_out", attributes(mode=fpmath_mode.bf16))
    values, bf16 = drawn(pd), memory.data_type.bf16.numpy_dtype
    rounded = {key: convert(each, bf16).astype(np.float32) for key, each in values.items()}
    rounded |= {key: values[key] for key in values if key == BIAS}
    [actual], [expected] = (
        run_guarded(kind, *each).values() for each in ((pd, values), (exact, rounded))
    )
    assert relative_error(actual, expected) <= TOLERANCE["f32"]


def test_other_modes_small_products_and_other_cpus_stay_exact():
    def rounds(size, isa, mode):
        pd = describe(*next(products(size)), isa, attributes(mode=mode))
        return "rounded_src" in pd.explain()

    rounding = [mode for mode in fpmath_mode if rounds(32, "spelled_out", mode)]
    assert rounding == [fpmath_mode.bf16, fpmath_mode.any]
    assert not rounds(16, "spelled_out", fpmath_mode.bf16)
    assert not rounds(32, "wide", fpmath_mode.any)
