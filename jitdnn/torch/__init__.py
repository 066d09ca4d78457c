"""Runs the layers of a PyTorch model on jitdnn: `model = jitdnn.torch.convert(model)`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "jitdnn.torch needs PyTorch, which is not installed: pip install 'jitdnn[torch]'",
        name="torch",
    )

from jitdnn.torch.conversion import Report, convert, report, revert

__all__ = ["Report", "convert", "report", "revert"]
