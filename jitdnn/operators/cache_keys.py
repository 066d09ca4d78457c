"""The names under which tuning records are filed. They must not change between releases."""

import dataclasses
import hashlib

from jitdnn.core.attributes import Attributes
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import prop_kind
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.operator import Backward, Descs, Operator
from jitdnn.operators.weighted import BACKWARD_DATA, FORWARD, Weighted, roles_of


def descriptor_key(desc: object, attributes: Attributes) -> str:
    return _hashed(_identity(desc), attributes)


def operator_key(
    operator: Operator, tensors: Descs, attributes: Attributes, frozen: str | None = None
) -> str:
    """A product has the key of DNNL's descriptor for it, so a plan tuned for either serves both.

    But a convolution with frozen weights has other plans to choose from, and so a key of its own.
    """
    forward = operator.forward if isinstance(operator, Backward) else operator
    if not isinstance(forward, Weighted | MatMul):
        return _hashed(_identity((operator, *tensors.items())), attributes)
    roles, fields = roles_of(tensors), list[tuple[str, object]]()
    if roles is FORWARD and isinstance(forward, Weighted):
        fields.append(("prop_kind", prop_kind.forward_training))
    if isinstance(forward, Convolution):
        fields.append(("algorithm", forward.dnnl_algorithm))
    for name in roles:
        if name != "bias" or roles is not BACKWARD_DATA:
            fields.append((f"{name}_desc", tensors.get(name, MemoryDesc())))
    if isinstance(forward, Convolution):
        dilates = tuple(step - 1 for step in forward.dilation)
        fields += [("strides", forward.stride), ("dilates", dilates)]
        fields += [("padding_l", forward.before), ("padding_r", forward.after)]
        fields += [("frozen", frozen)] if frozen else []
    return _hashed(_identity((f"{operator.name}.desc", *fields)), attributes)


def _hashed(problem: object, attributes: Attributes) -> str:
    return hashlib.sha256(repr((problem, _identity(attributes))).encode()).hexdigest()


def _identity(value: object) -> object:
    """Plain data that is equal exactly when the values are, in any process."""
    if isinstance(value, MemoryDesc):
        return value.identity()
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    if dataclasses.is_dataclass(value):
        # Fields at their defaults are left out, so that a release can add some.
        given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        parts = ((field.name, _identity(part)) for field, part in given if part != field.default)
        return type(value).__qualname__, *parts
    return value
