"""Tells in one native call that frozen tensors are as they were.

After a model's kernels, its hundreds of tensors are in no near cache, and asking PyTorch about each
would wait for one after another. So generated code reads their fields, if those lie as expected.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from struct import pack

import torch
from torch import Tensor, nn

from jitdnn.codegen.fields import Field, same_ir
from jitdnn.runtime import code
from jitdnn.torch.tensors import is_intercepted

Check = Callable[[tuple[Tensor, ...]], object]
_Same = Callable[[bytes, tuple[Tensor, ...]], int]

# Byte offsets into a Python tensor, its `TensorImpl`, its `StorageImpl` and its version counter.
_IMPL = object.__basicsize__
_STORAGE, _COUNTER, _OFFSET = 16, 40, 144
_DATA = _VERSION = 16
# In the order of `_record`.
_FIELDS = (
    Field(()),
    Field((_IMPL, _STORAGE, _DATA)),
    Field((_IMPL, _OFFSET)),
    Field((_IMPL, _COUNTER, _VERSION), bits=32),
)


def check_for(tensors: Sequence[Tensor]) -> Check:
    """It takes as many. True means these very tensors, unchanged; false may only mean unsure."""
    if not tensors:
        return lambda later: True
    same = None if is_intercepted() else _same()  # A mode would get to make the samples.
    if same is None or any(type(each) not in (Tensor, nn.Parameter) for each in tensors):
        return lambda later: False
    return partial(same, b"".join(map(_record, tensors)))


def _record(tensor: Tensor) -> bytes:
    version = 0 if tensor.is_inference() else tensor._version
    start = tensor.untyped_storage().data_ptr()
    return pack("4Q", id(tensor), start, tensor.storage_offset(), version)


@cache
def _same() -> _Same | None:
    """The generated function, if it reads some samples as PyTorch does."""
    with torch.inference_mode(False):
        sample = torch.empty(12, device="cpu")[5:].zero_().zero_().zero_()
        view, other = sample[1:], sample.clone()
    with torch.inference_mode():
        unversioned = torch.empty(1, device="cpu")
    samples = sample, view, other, unversioned

    def word(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    # Pointers are followed only once they are known to be such.
    for each in samples:
        if word(id(each) + _IMPL) != each._cdata:
            return None
        if word(each._cdata + _STORAGE) != each.untyped_storage()._cdata:
            return None
    own, shared, another, missing = (word(each._cdata + _COUNTER) for each in samples)
    if missing or own != shared or len({0, own, another}) < 3:
        return None

    layout = _FIELDS, object.__basicsize__, tuple.__basicsize__
    loaded = code.load(f"fields at {layout}", lambda target: same_ir(target, *layout))
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.py_object)
    same: _Same = signature(loaded.address("same"))
    return same if same(b"".join(map(_record, samples)), samples) else None
