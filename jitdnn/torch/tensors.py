"""Which tensors the kernels can take, and how they cross to NumPy without a copy."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from jitdnn.core.data_types import data_type
from jitdnn.core.foreign_arrays import fits_storage
from jitdnn.torch import private

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_NO_DISPATCH = Tensor.__torch_dispatch__


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type of statistics and workspaces, for data of one of our types."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def accepts(first: Tensor, *others: Tensor | None) -> bool:
    return objection(first, *others) is None


def objection(first: Tensor, *others: Tensor | None) -> str | None:
    """Why a call on these tensors is not ours, if it is not. A layer then runs its stock forward.

    Nothing may be rewriting PyTorch's operators, since it would not know ours.
    """
    if is_intercepted():
        return "a transform, a tracer or a dispatch mode is active"
    if first is None:
        return "the input is None"
    is_eager = not torch.compiler.is_dynamo_compiling()
    for tensor in (first, *others):
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter):
            return "an argument is not a plain tensor"
        if not tensor.is_cpu:
            return "a tensor is not on the CPU"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "a tensor is sparse or nested"
        if tensor.numel() == 0:
            return "a tensor is empty"
        if is_eager and not (is_in_memory(tensor) and tensor.data_ptr()):
            return "a tensor has no memory of its own"
        if tensor.dtype not in DTYPES:
            return "a tensor is not f32, f64, bf16 or f16"
        if tensor.dtype != first.dtype:
            return "the tensors differ in type"
    return None


def is_intercepted() -> bool:
    """Forward-mode AD, `torch.func`, a dispatch mode or the TorchScript tracer."""
    if private.is_forward_mode() or private.is_transformed():
        return True
    return not torch.compiler.is_dynamo_compiling() and bool(
        private.dispatch_modes() or private.is_jit_tracing()
    )


def is_in_memory(tensor: Tensor) -> bool:
    """Batched gradients and lazy zeros look like plain tensors. A freed storage is an error."""
    if not private.has_storage(tensor) or private.is_lazy_zeros(tensor) or not tensor.is_cpu:
        return False
    if type(tensor).__torch_dispatch__ is not _NO_DISPATCH:  # It may be fake, or wrap others.
        return False
    if not fits_storage(tensor):  # Some of PyTorch's own kernels would crash.
        raise RuntimeError(
            f"jitdnn: a tensor of shape {tuple(tensor.shape)} at offset {tensor.storage_offset()} "
            f"is out of bounds for its storage of {tensor.untyped_storage().nbytes()} bytes, "
            "which has been freed or shrunk"
        )
    return True


def check_storages(*values: object) -> None:
    """Raises if a tensor among them has a storage that has been freed or shrunk."""
    for value in values:
        if isinstance(value, Tensor):
            is_in_memory(value)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """An array on a checked tensor's memory, which keeps it alive. A lazy negation is copied."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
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


_SHARED_TYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64"
# The array interface has no bf16, so its bits cross as integers.
_TYPE_STRINGS = {getattr(torch, name): np.dtype(name).str for name in _SHARED_TYPES.split()}
_TYPE_STRINGS[torch.bfloat16] = "=i2"
KNOWN_TYPES = frozenset(_TYPE_STRINGS)


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    """It is no table, since NumPy's bf16 is slow to load."""
    return data_type.bf16.numpy_dtype if dtype == torch.bfloat16 else np.dtype(_TYPE_STRINGS[dtype])


def is_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch's operators take it for channels-last, as `suggest_memory_format` does."""
    rank = tensor.dim()
    if rank not in (4, 5):
        return False
    shape, strides, extent = tensor.shape, tensor.stride(), 0
    for axis in (1, *range(rank - 1, 1, -1)):
        if strides[axis] < extent:
            return False
        extent = strides[axis] * shape[axis]
    # With one channel and one pixel, either format would fit.
    return bool(0 < strides[1] < extent <= strides[0])


def is_dense_channels_last(tensor: Tensor) -> bool:
    """Whether it is contiguous in a channels-last format, which ignores the axes of size 1."""
    if tensor.dim() == 5:
        return tensor.is_contiguous(memory_format=torch.channels_last_3d)
    return tensor.is_contiguous(memory_format=torch.channels_last)


def empty(like: Tensor, shape: Sequence[int], channels_last: bool = False) -> Tensor:
    """A new tensor of the type of `like`, which may be fake."""
    if not channels_last:
        return like.new_empty(shape)
    strides, step = [1] * len(shape), shape[1]
    for axis in (*range(len(shape) - 1, 1, -1), 0):
        strides[axis] = step
        step = step * shape[axis]
    return like.new_empty_strided(shape, strides)
