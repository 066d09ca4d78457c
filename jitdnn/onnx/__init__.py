"""Runs ONNX models, with the interface of ONNX Runtime."""

from importlib import import_module
from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "jitdnn.onnx needs the onnx package, which is not installed: pip install 'onnx>=1.24'",
        name="onnx",
    )
# Earlier versions inline ONNX's functions without their defaults, which gives wrong results.
if [*map(int, import_module("onnx").__version__.split(".")[:2])] < [1, 24]:
    raise ImportError("jitdnn.onnx needs a later onnx: pip install 'onnx>=1.24'", name="onnx")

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
