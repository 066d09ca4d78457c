"""Runs ONNX models, with the interface of ONNX Runtime."""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "jitdnn.onnx needs the onnx package, which is not installed: pip install 'jitdnn[onnx]'",
        name="onnx",
    )

from jitdnn.onnx.model import NodeArg
from jitdnn.onnx.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
)
from jitdnn.onnx.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
]
