"""Ranges of floats whose bounds are sizes."""

import numpy as np
import pytest

import jitdnn
from jitdnn.onnx import InferenceSession
from tests.onnx.models import model_of


def positions(start, delta, dtype="float", cast=None):
    code = {"float": 1, "double": 11}[cast or dtype]
    text = f"""positions (float[length] x) => ({dtype}[count] y) {{
        start = Constant<value = {dtype} {{{start}}}>()
        delta = Constant<value = {dtype} {{{delta}}}>()
        length = Size(x)
        limit = Cast<to = {code}>(length)
        y = Range(start, limit, delta)
    }}"""
    return InferenceSession(model_of(text).SerializeToString())


def feed(length):
    return {"x": np.zeros(length, np.float32)}


@pytest.mark.parametrize(
    ("start", "delta", "dtype"),
    [(0, 1, "float"), (-3, 2, "double"), (8, -3, "float"), (0.5, 1, "float"), (0, 0.75, "float")],
)
def test_it_has_numpys_values(start, delta, dtype):
    session = positions(start, delta, dtype)
    for length in 5, 6, 9, 1:
        expected = np.arange(start, length, delta, np.float32 if dtype == "float" else np.float64)
        np.testing.assert_array_equal(session.run(None, feed(length))[0], expected, strict=True)


def test_one_graph_serves_all_lengths():
    session = positions(0, 1)
    graphs = [str(session.graphs(feed(length))) for length in (5, 9, 12)]
    assert graphs[1] == graphs[2]


def test_its_bounds_must_still_have_one_type():
    with pytest.raises(jitdnn.InvalidArgumentsError, match="must agree"):
        positions(0, 1, cast="double").run(None, feed(5))


def test_a_delta_of_zero_is_named():
    with pytest.raises(jitdnn.InvalidArgumentsError, match="its delta is 0"):
        positions(0, 0).run(None, feed(5))
