import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import inf, nan

from jitdnn.reference.reorder import convert


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_integers_round_to_even_saturate_and_take_nan_as_zero(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    converted = convert([0.5, 1.5, 2.5, 2.6, nan, 1e30, inf, -1e30, -inf], dtype)
    assert converted.dtype == dtype
    assert converted.tolist() == [0, 2, 2, 3, 0, high, high, low, low]


@pytest.mark.parametrize(("dtype", "ulp"), [(np.float16, 2**-10), (bfloat16, 2**-7)])
def test_narrow_floats_round_once(dtype, ulp):
    tie = 1 + ulp / 2
    assert convert([tie, tie + 2**-40, tie + ulp], dtype).tolist() == [1, 1 + ulp, 1 + 2 * ulp]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_float32_converts_as_a_cast_does_over_its_whole_range(dtype):
    values = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32).view("f4")
    values = np.append(values[~np.isnan(values)], np.float32([inf, -inf, -0.0, nan]))
    with np.errstate(over="ignore"):
        assert convert(values, dtype).tobytes() == values.astype(dtype).tobytes()
