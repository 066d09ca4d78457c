"""One layer in each library that the scripts in bench/ compare with."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import jax
import numpy as np
import onnxruntime
import torch
from transformers.pytorch_utils import Conv1D

import jitdnn.onnx

layer, x = Conv1D(3, 8).eval().requires_grad_(False), torch.randn(4, 8)
torch.onnx.export(layer, (x,), "layer.onnx", input_names=["x"])  # This needs onnxscript.
results = [jax.jit(jax.numpy.matmul)(x.numpy(), layer.weight.numpy())]
for library in jitdnn.onnx, onnxruntime:
    results += library.InferenceSession("layer.onnx").run(None, {"x": x.numpy()})
for result in results:
    np.testing.assert_allclose(result, layer(x), atol=1e-6)
