"""Tells in one native call that frozen tensors are as they were.

After a model's kernels, its hundreds of tensors are in no near cache, and asking PyTorch about each
would wait for one after another. So generated code reads their fields, if those lie as expected.
"""

import ctypes
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from struct import pack

from torch import Tensor, nn

from jitdnn.codegen.fields import Field, same_ir
from jitdnn.runtime import code
from jitdnn.torch import private

Check = Callable[[tuple[Tensor, ...]], object]
_Same = Callable[[bytes, tuple[Tensor, ...]], int]

# In the order of `_record`.
_FIELDS = (
    Field(()),
    Field(private.TO_DATA),
    Field(private.TO_OFFSET),
    Field(private.TO_VERSION, bits=32),
)


def check_for(tensors: Sequence[Tensor]) -> Check:
    """It takes as many. True means these very tensors, unchanged; false may only mean unsure."""
    if not tensors:
        return operator.not_  # True of no tensors, and quicker than a function of ours.
    same = _same()
    if same is None or any(type(each) not in (Tensor, nn.Parameter) for each in tensors):
        return lambda later: False
    return partial(same, b"".join(map(_record, tensors)))


def _record(tensor: Tensor) -> bytes:
    version = 0 if tensor.is_inference() else private.version(tensor)
    start = tensor.untyped_storage().data_ptr()
    return pack("4Q", id(tensor), start, tensor.storage_offset(), version)


@cache
def _same() -> _Same | None:
    """The generated function, if it reads some samples as PyTorch does."""
    if (samples := private.field_samples()) is None:
        return None
    layout = _FIELDS, object.__basicsize__, tuple.__basicsize__
    loaded = code.load(f"fields at {layout}", lambda target: same_ir(target, *layout))
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.py_object)
    same: _Same = signature(loaded.address("same"))
    return same if same(b"".join(map(_record, samples)), samples) else None
