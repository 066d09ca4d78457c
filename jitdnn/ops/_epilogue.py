"""`epilogue=`: an elementwise function, applied to each result while it is in a register."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitdnn.core.attributes import primitive_attr
from jitdnn.core.engine import Engine
from jitdnn.core.enums import algorithm, prop_kind
from jitdnn.core.layout import Ints
from jitdnn.core.post_ops import post_ops
from jitdnn.core.tracing import Formula, Number, trace_users
from jitdnn.ops._arguments import Array, floats, refusal
from jitdnn.ops._calls import Call, per_shape
from jitdnn.ops._gradients import Pullback
from jitdnn.ops._layouts import describe
from jitdnn.primitives.eltwise import eltwise_backward, eltwise_forward

EpilogueLike = str | Callable[..., Number] | tuple[Any, ...] | None
Function = str | Formula | None

# The algorithm, alpha and beta of each of PyTorch's activations, with its default parameters.
_NAMED = {
    "elu": (algorithm.eltwise_elu, 1.0, 0.0),
    "gelu": (algorithm.eltwise_gelu_erf, 0.0, 0.0),
    "gelu_tanh": (algorithm.eltwise_gelu, 0.0, 0.0),
    "hardswish": (algorithm.eltwise_hardswish, 0.0, 0.0),
    "leaky_relu": (algorithm.eltwise_relu, 0.01, 0.0),
    "mish": (algorithm.eltwise_mish, 0.0, 0.0),
    "relu": (algorithm.eltwise_relu, 0.0, 0.0),
    "relu6": (algorithm.eltwise_bounded_relu, 6.0, 0.0),
    "sigmoid": (algorithm.eltwise_logistic, 0.0, 0.0),
    "silu": (algorithm.eltwise_swish, 1.0, 0.0),
    "softplus": (algorithm.eltwise_soft_relu, 0.0, 0.0),
    "tanh": (algorithm.eltwise_tanh, 0.0, 0.0),
}


class Epilogue(NamedTuple):
    """An activation's name or a traced function, and the arrays of its further arguments."""

    function: Function = None
    operands: tuple[Array, ...] = ()

    def viewed(self, op: str, shape: Ints, dims: Ints) -> list[Array]:
        """The operands, broadcast to the result's `shape` and reshaped to the kernel's `dims`."""
        views = []
        for number, operand in enumerate(self.operands, 1):
            try:
                whole = operand if operand.shape == shape else np.broadcast_to(operand, shape)
            except ValueError:
                raise refusal(
                    op,
                    f"epilogue[{number}] has shape {operand.shape}, "
                    f"which does not broadcast to the result's {shape}",
                ) from None
            view = whole.reshape(dims)
            views.append(view[tuple(slice(None if step else 1) for step in view.strides)])
        return [view if 0 not in dims else np.empty(dims, view.dtype) for view in views]


NO_EPILOGUE = Epilogue()


def checked_epilogue(op: str, epilogue: object, input: Array) -> Epilogue:
    if epilogue is None:
        return NO_EPILOGUE
    if isinstance(epilogue, str) and epilogue in _NAMED:
        return Epilogue(epilogue)
    function, *operands = epilogue if isinstance(epilogue, tuple) and epilogue else [epilogue]
    if not callable(function):
        raise refusal(
            op,
            f"epilogue is {function!r}, but must be a function, a tuple of a function and its "
            f"further arrays, or one of {', '.join(_NAMED)}",
        )
    named = {f"epilogue[{number}]": each for number, each in enumerate(operands, 1)}
    _, *arrays = floats(op, input=input, **named)
    # It is traced in every call, since what a function closes over can change.
    return Epilogue(trace_users(f"{op}: epilogue", function, 1 + len(arrays)), tuple(arrays))


def attributes(function: Function, operands: tuple[Array, ...]) -> primitive_attr:
    chain, attr = post_ops(), primitive_attr()
    if isinstance(function, str):
        chain.append_eltwise(1, *_NAMED[function])
    elif function is not None:
        chain.append_function(function, *map(describe, operands))
    attr.set_post_ops(chain)
    return attr


def differentiated(
    op: str,
    forward: Callable[[Epilogue, object], Array],
    backward: Pullback,
    epilogue: Epilogue,
    out: object,
) -> tuple[Array, Pullback]:
    """The result and pullback of `forward(epilogue, out)`, given the pullback without epilogue."""
    function = epilogue.function
    if function is None:
        return forward(epilogue, out), backward
    # These have the slope at their result that they have at their argument, so they stay fused.
    stays_fused = function in ("relu", "leaky_relu") and out is None
    before = forward(epilogue if stays_fused else NO_EPILOGUE, None)
    shape, data = before.shape, np.atleast_1d(before)
    operands = epilogue.viewed(op, shape, data.shape)

    def pullback(dy: Array) -> Any:
        dy = np.atleast_1d(dy)
        if describe(dy) != describe(data):  # The primitive has one layout for both gradients.
            dy, given = np.empty_like(data), dy
            np.copyto(dy, given)
        call = _plan_slope(function, data, *operands)
        return backward(call.result(op, shape, None, data, dy, *operands))

    if stays_fused:
        return before, pullback
    return _plan_value(function, data, *operands).result(op, shape, out, data, *operands), pullback


@per_shape
def _plan_value(function: str | Formula, data: Array, *operands: Array) -> Call:
    kind, alpha, beta = _NAMED[function] if isinstance(function, str) else (function, 0, 0)
    descs = [describe(operand) for operand in operands]
    desc = eltwise_forward.desc(
        prop_kind.forward, kind, describe(data), alpha, beta, operand_descs=descs
    )
    return Call(eltwise_forward, eltwise_forward.primitive_desc(desc, Engine()))


@per_shape
def _plan_slope(function: str | Formula, data: Array, *operands: Array) -> Call:
    kind, alpha, beta = _NAMED[function] if isinstance(function, str) else (function, 0, 0)
    layout, descs = describe(data), [describe(operand) for operand in operands]
    desc = eltwise_backward.desc(kind, layout, layout, alpha, beta, operand_descs=descs)
    return Call(eltwise_backward, eltwise_backward.primitive_desc(desc, Engine()))
