"""`epilogue=`: an elementwise function, applied to each result while it is in a register."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from jitdnn.core.activations import ACTIVATIONS
from jitdnn.core.data_types import wide_type
from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.core.tracing import Number, trace_users
from jitdnn.graph.arrays.computing import compute
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.eager import DType
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.operator import Operator
from jitdnn.ops._activations import defaults_of
from jitdnn.ops._apply import apply
from jitdnn.ops._arguments import Array, floats, refusal
from jitdnn.ops._tape import Tracked, plain

EpilogueLike = str | Callable[..., Number] | tuple[Any, ...] | None

BY_NAME = {name: Elementwise(name, tuple(defaults_of(name).values())) for name in ACTIVATIONS}
BY_NAME["gelu_tanh"] = Elementwise("gelu", ("tanh",))


def apply_product(
    op: str,
    operator: Operator,
    tensors: Mapping[str, Any],
    epilogue: object,
    out: object,
    shape: Ints | None = None,
) -> Array:
    """The result of an operator with weights, after any epilogue, with any given `shape`."""
    if epilogue is None:
        return apply(op, operator, tensors, out, shape)[0]
    dtype = tensors["src"].dtype
    then, arrays = _checked(op, epilogue, plain(tensors["src"]))
    if Tracer in map(type, [*tensors.values(), *arrays]):
        (before,) = apply(op, operator, tensors, out, shape, dtype=wide_type(dtype))
        return _traced(op, then, before, arrays, dtype)
    operands = {}
    if arrays:
        shapes = {name: each.shape for name, each in tensors.items() if each is not None}
        dims = operator.shapes(shapes)["dst"]
        for number, (name, array) in enumerate(zip(then.inputs[1:], arrays, strict=True), 1):
            operands[name] = _broadcast(op, number, array, dims if shape is None else shape, dims)

    is_tracked = Tracked in map(type, tensors.values())
    # A ReLU's result shows its slope. A leaky one's does too, but may need a wider gradient.
    is_leaky = then.function == "leaky_relu" and wide_type(dtype) == dtype
    if not is_tracked or (out is None and (then.function == "relu" or is_leaky)):
        return apply(op, operator, {**tensors, **operands}, out, shape, then=then)[0]
    (before,) = apply(op, operator, tensors, dtype=wide_type(dtype))
    return apply(op, then, {"src": before, **operands}, out, shape, dtype=dtype)[0]


def _traced(op: str, then: Elementwise, before: Any, operands: list[Any], dtype: DType) -> Array:
    """An equation of its own, which the graph fuses again. Its operands get gradients too."""
    for number, operand in enumerate(operands, 1):
        leading = (1,) * (before.ndim - operand.ndim)
        if broadcast_dims(leading + operand.shape, before.shape) != before.shape:
            raise _mismatch(op, number, operand, before.shape)
    if operands:
        return cast(Array, compute("epilogue", then.formula, before, *operands, dtype=dtype))
    name = then.function if isinstance(then.function, str) else "epilogue"
    return apply(name, then, {"src": before}, dtype=dtype)[0]


def _checked(op: str, epilogue: object, input: Array) -> tuple[Elementwise, list[Array]]:
    if isinstance(epilogue, str) and epilogue in BY_NAME:
        return BY_NAME[epilogue], []
    function, *operands = epilogue if isinstance(epilogue, tuple) and epilogue else [epilogue]
    if not callable(function):
        raise refusal(
            op,
            f"epilogue is {function!r}, but must be a function, a tuple of a function and its "
            f"further arrays, or one of {', '.join(sorted(BY_NAME))}",
        )
    named = {f"epilogue[{number}]": each for number, each in enumerate(operands, 1)}
    _, *arrays = floats(op, input=input, **named)
    # It is traced in every call, since what a function closes over can change.
    formula = trace_users(f"{op}: epilogue", function, 1 + len(arrays))
    return Elementwise(formula, (), len(arrays)), arrays


def _broadcast(op: str, number: int, operand: Array, shape: Ints, dims: Ints) -> Array:
    """An operand for the result's `shape`, as one for the kernel's `dims`."""
    try:
        whole = operand if operand.shape == shape else np.broadcast_to(operand, shape)
    except ValueError:
        raise _mismatch(op, number, operand, shape) from None
    if 0 in dims:
        return np.empty(dims, operand.dtype)
    view = whole.reshape(dims)
    return view[..., *(slice(None if step else 1) for step in view.strides)]


def _mismatch(op: str, number: int, operand: Array, shape: Ints) -> Exception:
    return refusal(
        op,
        f"epilogue[{number}] has shape {operand.shape}, "
        f"which does not broadcast to the result's {shape}",
    )
