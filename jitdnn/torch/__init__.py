"""Runs PyTorch models on jitdnn: by `convert`, or by `torch.compile(model, backend="jitdnn")`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "jitdnn.torch needs PyTorch, which is not installed: pip install 'jitdnn[torch]'",
        name="torch",
    )

from jitdnn.torch.conversion import convert, report, revert
from jitdnn.torch.conversion_report import Report
from jitdnn.torch.explaining import explain
from jitdnn.torch.explanation import Explanation
from jitdnn.torch.quantization import quantize

__all__ = ["Explanation", "Report", "convert", "explain", "quantize", "report", "revert"]
