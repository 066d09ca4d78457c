"""The casts that CPU autocast makes before a product."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jitdnn.torch import private
from jitdnn.torch.tensors import accepts, is_intercepted

_thread = threading.local()


def autocast(*tensors: Any) -> Sequence[Any]:
    """The arguments of a product, in the types that CPU autocast would give them, if it is on."""
    if not torch.is_autocast_enabled("cpu") or is_intercepted():
        return tensors
    dtype = torch.get_autocast_dtype("cpu")
    return [
        _cast(each, dtype) if accepts(each) and each.dtype not in (dtype, torch.float64) else each
        for each in tensors
    ]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As in PyTorch, a parameter that learns is cast once in a region, except in inference mode."""
    if (
        torch.compiler.is_dynamo_compiling()
        or type(tensor) is not nn.Parameter
        or not tensor.requires_grad
        or tensor.is_inference()
        or torch.is_inference_mode_enabled()
        or not torch.is_autocast_cache_enabled()
    ):
        return tensor.to(dtype)
    casts = _casts_of_region()
    state = dtype, private.version(tensor), tensor.data_ptr(), torch.is_grad_enabled()
    if tensor not in casts or casts[tensor][0] != state:
        casts[tensor] = state, tensor.to(dtype)
    return casts[tensor][1]


def _casts_of_region() -> dict[Tensor, tuple[object, Tensor]]:
    """A dict that is dropped when PyTorch clears its own cache of casts.

    Python cannot reach that cache, but can plant a tensor in it: the cached cast of a leaf keeps
    the leaf alive through its `grad_fn`, and the leaf carries the dict.
    """
    leaf = _thread.leaf() if hasattr(_thread, "leaf") else None
    if leaf is None:
        leaf = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        vars(leaf)["casts"] = {}
        _thread.leaf = weakref.ref(leaf)
        # Checkpointing must not see this product's saved tensors.
        with torch.no_grad():
            torch.mm(leaf, leaf)
    casts: dict[Tensor, tuple[object, Tensor]] = vars(leaf)["casts"]
    return casts
