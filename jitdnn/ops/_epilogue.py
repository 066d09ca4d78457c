"""`epilogue=`: an elementwise function, applied to each result while it is in a register."""

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from jitdnn.core.activations import ACTIVATIONS
from jitdnn.core.attributes import primitive_attr
from jitdnn.core.layout import Ints
from jitdnn.core.post_ops import post_ops
from jitdnn.core.tracing import Formula, Number, trace_users
from jitdnn.ops._activations import BY_NAME
from jitdnn.ops._arguments import Array, DType, floats, refusal, wide_type
from jitdnn.ops._elementwise import activation_pass, flattened
from jitdnn.ops._gradients import Pullback
from jitdnn.ops._layouts import describe
from jitdnn.ops._routines import delivered, destination, empty_like, laid_out_like, run
from jitdnn.primitives.layouts import any_axes
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.routines import elementwise

EpilogueLike = str | Callable[..., Number] | tuple[Any, ...] | None
Function = str | Formula | None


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
            views.append(view[..., *(slice(None if step else 1) for step in view.strides)])
        return [view if 0 not in dims else np.empty(dims, view.dtype) for view in views]


NO_EPILOGUE = Epilogue()


def checked_epilogue(op: str, epilogue: object, input: Array) -> Epilogue:
    if epilogue is None:
        return NO_EPILOGUE
    if isinstance(epilogue, str) and epilogue in BY_NAME:
        return Epilogue(epilogue)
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
    return Epilogue(trace_users(f"{op}: epilogue", function, 1 + len(arrays)), tuple(arrays))


def attributes(function: Function, operands: tuple[Array, ...]) -> primitive_attr:
    chain, attr = post_ops(), primitive_attr()
    if isinstance(function, str):
        _append_activation(chain, *BY_NAME[function])
    elif function is not None:
        chain.append_function(function, *map(describe, operands))
    attr.set_post_ops(chain)
    return attr


def _append_activation(chain: post_ops, name: str, *parameters: float) -> None:
    """As an eltwise post-op if one has the same formula, since tuned plans are filed under that."""
    formula = _traced(elementwise.TABLE[name].function, *parameters)
    for alpha, (kind, activation) in product((0.0, *parameters, 1.0), ACTIVATIONS.items()):
        if _traced(activation.function, alpha, 0.0) == formula:
            chain.append_eltwise(1, kind, alpha)
            return
    chain.append_function(formula)


@lru_cache(maxsize=256)
def _traced(function: Callable[..., Number], *parameters: float) -> Formula:
    return Formula.of(lambda x: function(x, *parameters), 1)


def differentiated(
    op: str,
    forward: Callable[..., Array],
    backward: Pullback,
    epilogue: Epilogue,
    out: object,
    dtype: DType,
) -> tuple[Array, Pullback]:
    """The result and pullback of `forward(epilogue, out, dtype=dtype)`.

    `backward` is the pullback without the epilogue. It must also take a gradient of the wide type.
    """
    function, wide = epilogue.function, wide_type(dtype)
    if function is None:
        return forward(epilogue, out), backward
    # These have the slope at their result that they have at their argument, so they stay fused.
    stays_fused = function in ("relu", "leaky_relu") and out is None
    before = forward(epilogue, None) if stays_fused else forward(NO_EPILOGUE, None, dtype=wide)
    shape = before.shape
    operands = [np.broadcast_to(each, shape) for each in epilogue.viewed(op, shape, shape)]

    def pullback(dy: Array) -> Any:
        # A slope of 0 or 1 leaves nothing to round.
        inner = empty_like(before, dtype=dtype if function == "relu" else wide)
        _unfused_pass(function, before, laid_out_like(dy, before), inner, operands)
        return backward(inner)

    if stays_fused:
        return before, pullback
    y = destination(op, out, shape, before, *operands, dtype=dtype)
    _unfused_pass(function, before, None, y, operands)
    return delivered(op, y, out), pullback


def _unfused_pass(
    function: str | Formula, x: Array, dy: Array | None, result: Array, operands: list[Array]
) -> None:
    """The result is the function's value or, given `dy`, the gradient of x."""
    if isinstance(function, str):
        activation_pass(x, dy, result, *BY_NAME[function])
        return
    result, *arrays = flattened(result, *([] if dy is None else [dy]), x, *operands)
    inputs = {f"input_{number}": array for number, array in enumerate(arrays)}
    run(_epilogue, (function, result.ndim, dy is not None, *inputs), inputs, {"result": result})


def _epilogue(
    lowering: Lowering, formula: Formula, rank: int, is_backward: bool, *inputs: str
) -> None:
    views = [lowering.view(name, any_axes(rank), ["batch"]) for name in ("result", *inputs)]
    if is_backward:
        lowering.apply(lambda dy, *values: dy * formula.derivative(*values), *views)
    else:
        lowering.apply(formula, *views)
