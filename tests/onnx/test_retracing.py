"""Checks of a node's sizes must not tie its graph to some of them."""

import numpy as np
import pytest

from jitdnn.onnx import InferenceSession
from tests.onnx.models import model_of, normal


def test_a_convolution_serves_lengths_on_both_sides_of_its_channels():
    text = "conv (float[1, 2, length] x) => (float[1, 8, length] y) { y = Conv(x, w) }"
    weights = normal(8, 2, 1)
    session = InferenceSession(model_of(text, w=weights).SerializeToString())
    graphs = [session.graphs({"x": normal(1, 2, length)}) for length in (3, 5, 12)]
    assert graphs[1][0] is graphs[2][0]
    [y] = session.run(None, {"x": normal(1, 2, 12)})
    np.testing.assert_allclose(y, weights[..., 0] @ normal(1, 2, 12), atol=1e-6)


@pytest.mark.parametrize("node", ["MaxPool<kernel_shape = [2, 2]>(x)", "Upsample(x, scales)"])
def test_a_graph_serves_both_wide_and_tall_images(node):
    text = f"g (float[1, 2, height, width] x) => (float[] y) {{ y = {node} }}"
    model = model_of(text, 9, scales=np.float32([1, 1, 2, 2]))
    session = InferenceSession(model.SerializeToString())
    graphs = [session.graphs({"x": normal(1, 2, *size)}) for size in [(5, 6), (7, 9), (11, 8)]]
    assert graphs[1][0] is graphs[2][0]
