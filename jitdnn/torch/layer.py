"""What all converted layers share."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from jitdnn.torch.tensors import is_channels_last, objection

# For a contiguous input and a channels-last one. With fewer, PyTorch's own kernel is done before
# ours has made up for its longer way through Python.
FEWEST_ELEMENTS = {"norm": (1 << 19, 1 << 19), "pooling": (1 << 15, 1 << 19)}

# The types that PyTorch multiplies with AMX on this CPU. jitdnn has nothing as fast.
AMX_TYPES = tuple(
    dtype
    for dtype, feature in ((torch.bfloat16, "amx_bf16"), (torch.float16, "amx_fp16"))
    if torch.cpu.get_capabilities().get(feature)
)

TOO_SMALL = "the input is too small to gain"
UNSUITED = "the shapes or settings do not suit jitdnn"

# Why each layer's latest eager call went to PyTorch, or None if it ran on jitdnn.
latest_calls: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()


class Layer(nn.Module):
    """The base of the classes that `convert` gives to stock layers.

    A subclass also derives from the stock class, last. It is never initialised and needs no
    state, so that parameters, hooks, copies and pickles stay PyTorch's business.
    """

    @staticmethod
    def obstacle(module: Any) -> str | None:
        """Why this stock layer must stay as it is, if it must."""
        return None

    def _declines(self, reason: str | None) -> bool:
        """Whether there is a reason to leave this call to PyTorch. It is noted for `report`."""
        if not torch.compiler.is_dynamo_compiling():
            latest_calls[self] = reason
        return reason is not None

    def _get_name(self) -> str:
        return f"jitdnn.{super()._get_name()}"  # type: ignore[no-untyped-call]


def product_objection(first: Tensor, *others: Tensor | None) -> str | None:
    """`objection`, for a layer whose time goes into matrix products."""
    reason = objection(first, *others)
    if reason is None and first.dtype in AMX_TYPES:
        return "PyTorch has AMX for this type, which is faster"
    return reason


def is_large(x: Tensor, kind: str) -> bool:
    contiguous, channels_last = FEWEST_ELEMENTS[kind]
    return x.numel() >= (channels_last if is_channels_last(x) else contiguous)


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """A layer's setting for each spatial axis. Users may assign a number where a tuple was."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * axes if len(values) == 1 else values
