"""What an operator checks for any caller, and how it treats narrow results that it needs again."""

import ml_dtypes
import numpy as np
import pytest

from jitdnn import InvalidArgumentsError
from jitdnn.operators import eager
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.normalization import Normalization
from jitdnn.operators.recurrent import RecurrentLayer
from tests.primitives.test_narrow_layers import assert_rounded_once

BF16 = ml_dtypes.bfloat16


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("wrong", [{"weights": ones(4, 2)}, {"bias": ones(5)}, {"dst": ones(2, 3)}])
def test_shapes_are_checked_before_any_code_runs(wrong):
    with pytest.raises(
        InvalidArgumentsError, match=f"{next(iter(wrong))} has dims .* other tensors"
    ):
        eager.apply(InnerProduct(), {"src": ones(2, 3), "weights": ones(4, 3)} | wrong)


def test_a_narrow_workspace_is_refused():
    shapes = {"src_layer": (6, 3, 7), "weight_ih": (40, 7), "weight_hh": (40, 10)}
    tensors = {name: ones(*shape, dtype=BF16) for name, shape in shapes.items()}
    tensors["workspace"] = ones(1, 8, 3, 60, dtype=BF16)
    with pytest.raises(InvalidArgumentsError, match="must be dense f32"):
        eager.apply(RecurrentLayer("lstm"), tensors, ("dst_layer", "workspace"))


def test_narrow_statistics_and_gradients_are_not_read_back():
    operator, results = Normalization((1,), (1,), 1e-5), []
    x, dy, (weights, mean, variance) = (
        np.random.default_rng(rows).uniform(0, 1, (rows, 20)).astype(BF16) for rows in (90, 90, 3)
    )
    for dtype in BF16, np.float32:
        given = {"src": x.astype(dtype), "weights": weights.astype(dtype)}
        statistics = {"mean": np.empty(20, dtype), "variance": np.empty(20, dtype)}
        forward = eager.apply(operator, given | statistics, ("dst", *statistics))
        saved = {"mean": mean, "variance": variance, "diff_dst": dy[::-1]}
        given |= {name: array.astype(dtype) for name, array in saved.items()}
        results.append(
            forward | operator.gradient(eager.apply, given, ["diff_src", "diff_weights"])
        )
    for narrow, wide in zip(*(each.values() for each in results), strict=True):
        assert_rounded_once(narrow, wide)
