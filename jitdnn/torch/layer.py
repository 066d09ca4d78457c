"""What all converted layers share."""

from typing import Any

from torch import Tensor, nn

from jitdnn.torch.tensors import is_channels_last

# For a contiguous input and a channels-last one. With fewer, PyTorch's own kernel is done before
# ours has made up for its longer way through Python.
FEWEST_ELEMENTS = {"norm": (1 << 19, 1 << 19), "pooling": (1 << 15, 1 << 19)}


class Layer(nn.Module):
    """The base of the classes that `convert` gives to stock layers.

    A subclass also derives from the stock class, last. It is never initialised and adds no
    state, so that parameters, hooks, copies and pickles stay PyTorch's business.
    """

    @staticmethod
    def obstacle(module: Any) -> str | None:
        """Why this stock layer must stay as it is, if it must."""
        return None

    def _get_name(self) -> str:
        return f"jitdnn.{super()._get_name()}"  # type: ignore[no-untyped-call]


def is_large(x: Tensor, kind: str) -> bool:
    contiguous, channels_last = FEWEST_ELEMENTS[kind]
    return x.numel() >= (channels_last if is_channels_last(x) else contiguous)


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """A layer's setting for each spatial axis. Users may assign a number where a tuple was."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * axes if len(values) == 1 else values
