"""ONNX's element types, of which kernels have the ordinary ones."""

import numpy as np
from onnx import TensorProto, helper

from jitdnn.core.errors import UnimplementedError
from jitdnn.operators.eager import DType

_NAMES = "FLOAT DOUBLE FLOAT16 BFLOAT16 BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64"
KNOWN_TYPES = frozenset(map(TensorProto.DataType.Value, _NAMES.split()))
# Weights of these types get a byte for each element, if all that is done is to dequantize them.
WIDENED: dict[int, DType] = {
    TensorProto.INT4: np.dtype(np.int8),
    TensorProto.UINT4: np.dtype(np.uint8),
}


def type_name(number: int) -> str:
    """As in ONNX's own `tensor(float)`."""
    is_named = number in TensorProto.DataType.values()
    return TensorProto.DataType.Name(number).lower() if is_named else f"number {number}"


def numpy_type(number: int) -> DType:
    if number not in KNOWN_TYPES:
        raise UnimplementedError(f"jitdnn lacks the type {type_name(number)}")
    return np.dtype(helper.tensor_dtype_to_np_dtype(number))


def named_type(name: str) -> DType:
    """For a name such as `tensor(float)`."""
    return numpy_type(TensorProto.DataType.Value(name.removeprefix("tensor(")[:-1].upper()))
