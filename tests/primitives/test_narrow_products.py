"""bf16 and f16 in the layers with weights: summed in f32, and rounded once."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitdnn.reference import inner_product
from jitdnn.reference.reorder import convert
from tests.check import (
    DOT_ISAS,
    argument_name,
    check_convolution,
    check_inner_product,
    check_matmul,
    convolution_desc,
    desc_of,
    describe,
    inner_product_desc,
    run_guarded,
)
from tests.primitives.test_convolution import ANY, LAST, PLAIN, every_direction, problems


@every_direction
@pytest.mark.parametrize("isa", DOT_ISAS)
def test_every_instruction_set(direction, isa):
    check_inner_product(direction, (50, 72), 38, ANY, dtype="bf16", isa=isa)
    check_convolution(direction, (2, 9, 7, 7), 20, 3, 1, 0, 1, dtype="bf16", isa=isa)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_matmul(dtype):
    check_matmul((2, 1, 75), (1, 75, 40), (1, 1, 40), dtype=dtype)


@every_direction
@pytest.mark.parametrize("dtype", ["bf16", ("f16", "f16", "f32", "f32")], ids=str)
def test_winograd(direction, dtype):
    check_convolution(
        direction, (2, 16, 8, 8), 16, 3, 1, 0, 1, dtype=dtype, tags=ANY, algorithm="winograd"
    )


@every_direction
@pytest.mark.parametrize("kind", ["inner product", "convolution"])
def test_long_sums_are_rounded_once(direction, kind):
    """Small integers have exact sums in f32, so any earlier rounding would show."""
    if kind == "convolution":
        *made, reference = convolution_desc(
            direction, (3, 150, 14, 14), 140, 3, dtype="bf16", tags=ANY
        )
    else:
        made = inner_product_desc(direction, (600, 700), 650, ANY, "bf16")
        reference = getattr(inner_product, direction)
    pd, rng = describe(*made), np.random.default_rng(0)
    bf16 = desc_of(pd, pd.inputs[0]).data_type.numpy_dtype
    values = {key: rng.integers(-9, 10, desc_of(pd, key).dims).astype(bf16) for key in pd.inputs}
    expected = reference(**{argument_name(key): value for key, value in values.items()})
    expected = expected if isinstance(expected, tuple) else (expected,)
    for result, exact in zip(run_guarded(made[0], pd, values).values(), expected, strict=True):
        assert (result == convert(exact, bf16)).all()


@every_direction
@settings(max_examples=8)
@given(problems(), st.data())
def test_random_convolutions(direction, problem, data):
    narrow = data.draw(st.sampled_from(["bf16", "bf16", "f16"]))
    options = {
        "dtype": [data.draw(st.sampled_from([narrow, narrow, "f32"])) for _ in range(4)],
        "tags": data.draw(st.sampled_from([ANY, PLAIN, LAST])),
        "isa": data.draw(st.sampled_from(DOT_ISAS)),
    }
    check_convolution(direction, *problem[0], **problem[1], **options)
