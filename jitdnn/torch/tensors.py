"""Which tensors the kernels can take, and how they cross to NumPy without a copy."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd import forward_ad

from jitdnn.core.data_types import data_type

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type of statistics and workspaces, for data of one of our types."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast(*tensors: Any) -> Sequence[Any]:
    """The arguments of a product, in the types that CPU autocast would give them, if it is on."""
    if not torch.is_autocast_enabled("cpu") or _is_intercepted():
        return tensors
    dtype = torch.get_autocast_dtype("cpu")
    return [
        each.to(dtype) if accepts(each) and each.dtype != torch.float64 else each
        for each in tensors
    ]


def accepts(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a call on these tensors is ours. If not, a layer runs its stock forward.

    They must be plain, dense, not empty, on the CPU and of one of our types, and nothing may be
    rewriting PyTorch's operators, since it would not know ours.
    """
    if type(first) not in (Tensor, nn.Parameter) or first.dtype not in DTYPES or _is_intercepted():
        return False
    dtype, is_eager = first.dtype, not torch.compiler.is_dynamo_compiling()
    for tensor in (first, *others):
        if tensor is not None and not (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.dtype == dtype
            and tensor.is_cpu
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and tensor.numel() > 0
            and (not is_eager or _is_in_memory(tensor))
        ):
            return False
    return True


def _is_intercepted() -> bool:
    """Forward-mode AD, `torch.func`, a dispatch mode or the TorchScript tracer."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    return not torch.compiler.is_dynamo_compiling() and bool(
        torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
    )


def _is_in_memory(tensor: Tensor) -> bool:
    """Batched gradients, lazy zeros and negations, and unaligned data look like plain tensors."""
    if not torch._C._has_storage(tensor) or tensor.is_neg():
        return False
    address = tensor.data_ptr()
    return address != 0 and address % tensor.itemsize == 0


@overload
def as_array(tensor: Tensor) -> NDArray[Any]: ...
@overload
def as_array(tensor: Tensor | None) -> NDArray[Any] | None: ...
def as_array(tensor: Tensor | None) -> NDArray[Any] | None:
    """An array on the tensor's memory, which keeps it alive."""
    if tensor is None:
        return None
    # `tensor.numpy()` would forbid its owner ever to resize it.
    size = tensor.itemsize
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tensor.shape,
        "strides": None if tensor.is_contiguous() else tuple([size * s for s in tensor.stride()]),
        "typestr": _TYPE_STRINGS[tensor.dtype],
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))
    return array.view(data_type.bf16.numpy_dtype) if tensor.dtype == torch.bfloat16 else array


def as_arrays(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [as_array(each) for each in tensors]


# The array interface has no bf16, so its bits cross as integers.
_TYPE_STRINGS = {torch.bfloat16: "=i2"} | {
    getattr(torch, name): np.dtype(name).str
    for name in ("float16", "float32", "float64", "uint8", "int32", "int64")
}


def adopt(result: Tensor, array: NDArray[Any] | None) -> None:
    """Give a new tensor the values of a new array, by taking its memory if they lie alike."""
    if array is None:
        return
    if array.dtype.kind == "f":
        source = torch.from_numpy(array)
    else:
        source = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    shape, strides = result.shape, result.stride()
    axes = zip(shape, strides, source.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in axes):
        result.data = source.as_strided(shape, strides)
    else:
        result.copy_(source)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether its axes lie as in PyTorch's channels-last formats, gaps aside."""
    if tensor.dim() not in (4, 5):
        return False
    batch, channel, outer, *_ = tensor.stride()
    return bool(0 < channel < outer and batch >= outer * tensor.shape[2])


def empty(like: Tensor, shape: Sequence[int], channels_last: bool = False) -> Tensor:
    """A new tensor of the type of `like`, which may be fake."""
    if not channels_last:
        return like.new_empty(shape)
    strides, step = [1] * len(shape), shape[1]
    for axis in (*range(len(shape) - 1, 1, -1), 0):
        strides[axis] = step
        step = step * shape[axis]
    return like.new_empty_strided(shape, strides)
