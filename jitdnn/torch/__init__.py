"""Runs PyTorch models on jitdnn: by `convert`, or by `torch.compile(model, backend="jitdnn")`."""

from importlib import import_module
from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "jitdnn.torch needs PyTorch, which is not installed: pip install 'torch>=2.13'",
        name="torch",
    )
if (_installed := import_module("torch").__version__) < "2.13.0.dev0":
    raise ImportError(
        f"jitdnn.torch needs a later PyTorch than {_installed}: pip install 'torch>=2.13'",
        name="torch",
    )

from jitdnn.torch.conversion import convert, report, revert
from jitdnn.torch.conversion_report import Report
from jitdnn.torch.explaining import explain
from jitdnn.torch.explanation import Explanation
from jitdnn.torch.quantization import quantize

__all__ = ["Explanation", "Report", "convert", "explain", "quantize", "report", "revert"]
