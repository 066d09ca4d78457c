"""What all converted layers share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from jitdnn.torch import private
from jitdnn.torch.tensors import objection

# With less work, PyTorch's own kernel is done before ours has made up for its longer way through
# Python. Threads shrink the gain but not that cost, so these leave room for about four. They ignore
# the actual count, which must change no bit.
# Products count multiply-adds, recurrent layers steps times gates, and the others elements.
LEAST_WORK = {
    "linear": 1 << 26,
    "convolution": 1 << 23,
    "pointwise_convolution": 1 << 25,
    "recurrent": 12,
    "batch_norm": 1 << 20,
    "layer_norm": 1 << 22,
    "group_norm": 1 << 22,
    "instance_norm": 1 << 18,
    "rms_norm": 1 << 20,
    "pooling": 1 << 19,
    "channels_last_pooling": 1 << 22,
}
# The calls that PyTorch is as fast or faster for, however large they are.
SLOWER: dict[str, str | None] = {
    "narrow_batch_norm": "PyTorch's batch norm is faster in bf16 and f16",
    "channels_last_batch_norm": "PyTorch trains faster on so many channels, if they are last",
    "f64_layer_norm": "PyTorch's layer norm is faster in f64",
    "bf16_group_norm": "PyTorch's group norm is faster on contiguous bf16",
    "max_pool1d": "PyTorch's 1-D max pooling is faster without gradients",
}
# Without AMX, PyTorch is slow at products in bf16 and f16, so far smaller ones gain.
_LEAST_NARROW_PRODUCT = 1 << 20

# The types that PyTorch multiplies with AMX on this CPU. jitdnn has nothing as fast.
AMX_TYPES = tuple(
    dtype
    for dtype, feature in ((torch.bfloat16, "amx_bf16"), (torch.float16, "amx_fp16"))
    if torch.cpu.get_capabilities().get(feature)
)

TOO_SMALL = "the input is too small to gain"
UNSUITED = "the shapes or settings do not suit jitdnn"

# A layer notes under this name why its latest eager call went to PyTorch, or None if it did not.
LATEST_CALL = "_jitdnn_latest_call"


class Layer(nn.Module):
    """The base of the classes that `convert` gives to stock layers.

    A subclass also derives from the stock class, last. It is never initialised and needs no
    state, so that parameters, hooks, copies and pickles stay PyTorch's business.
    """

    @staticmethod
    def obstacle(module: Any) -> str | None:
        """Why this stock layer must stay as it is, if it must."""
        return None

    def _is_small(self, input: Any, kind: str, work_per_element: float = 1) -> bool:
        """Whether to leave this call to PyTorch with no further look. It must cost next to nothing.

        The backend gets stock operators at any size, since it can fuse those.
        """
        is_eager = not is_dynamo_compiling()
        if not is_eager and private.compiles_for_jitdnn():
            return True
        if is_eager and (type(input) is not Tensor or private.is_jit_tracing()):
            return False
        work = input.numel() * work_per_element
        if work >= LEAST_WORK[kind]:
            return False
        if work_per_element > 1 and work >= _LEAST_NARROW_PRODUCT and _is_narrow(input):
            return False
        if is_eager:
            self.__dict__[LATEST_CALL] = TOO_SMALL
        return True

    def _declines(self, reason: str | None) -> bool:
        """Whether there is a reason to leave this call to PyTorch. It is noted for `report`."""
        if not is_dynamo_compiling():
            self.__dict__[LATEST_CALL] = reason
        return reason is not None

    # Read them once in a call, as a parametrization may have side effects.
    _weight_and_bias = private.weight_and_bias

    def __getstate__(self) -> Any:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop(LATEST_CALL, None)
        return state

    def __repr__(self) -> str:
        return f"jitdnn.{super().__repr__()}"


def product_objection(first: Tensor, *others: Tensor | None) -> str | None:
    """`objection`, for a layer whose time goes into matrix products."""
    reason = objection(first, *others)
    if reason is None and first.dtype in AMX_TYPES:
        return "PyTorch has AMX for this type, which is faster"
    return reason


def _is_narrow(x: Tensor) -> bool:
    return x.dtype.itemsize == 2 or torch.is_autocast_enabled("cpu")


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """A layer's setting for each spatial axis. Users may assign a number where a tuple was."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * axes if len(values) == 1 else values
