"""An ONNX session."""

import numpy as np
import onnx

from jitdnn.onnx import InferenceSession

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 17]>
    square (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }
""")
x = np.random.default_rng(0).random((5, 5), np.float32)
[y] = InferenceSession(model.SerializeToString()).run(None, {"x": x})
np.testing.assert_allclose(y, x @ x, rtol=1e-5)
