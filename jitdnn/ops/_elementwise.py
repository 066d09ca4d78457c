"""What the activations share, and softmax and dropout."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.errors import checked_number
from jitdnn.core.tags import MAX_RANK
from jitdnn.ops._arguments import Array, floats, integer, refusal, wide_type
from jitdnn.ops._gradients import Pullback, gradient_of
from jitdnn.ops._routines import (
    NO_GRADIENTS,
    Wanted,
    check_rank,
    delivered,
    destination,
    empty_like,
    laid_out_like,
    run,
)
from jitdnn.primitives.routines import elementwise


def softmax(input: ArrayLike, dim: int, *, out: Array | None = None) -> Array:
    """exp(input) / sum(exp(input)) along `dim`, without overflow."""
    return _softmax("softmax", NO_GRADIENTS, input, dim, out)[0]


def log_softmax(input: ArrayLike, dim: int, *, out: Array | None = None) -> Array:
    """input - log(sum(exp(input))) along `dim`, without overflow."""
    return _softmax("log_softmax", NO_GRADIENTS, input, dim, out)[0]


def dropout(
    input: ArrayLike,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: np.random.Generator | int | None = None,
    out: Array | None = None,
) -> Array:
    """In training, zeroes each element with probability `p`, and divides the rest by 1 - p.

    `rng` is a Generator, which advances, or a seed. With the shape, it alone decides the mask.
    """
    return _dropout(NO_GRADIENTS, input, p, training, inplace, rng, out)[0]


def activation_pass(x: Array, dy: Array | None, result: Array, *formula: str | float) -> None:
    """The result is the activation or, given `dy`, the gradient of x.

    `formula` is a name in `elementwise.TABLE`, and then that activation's parameters.
    """
    result, x, *others = flattened(result, x, *([] if dy is None else [dy]))
    inputs = {"source": x, "gradient": others[0] if others else None}
    run(elementwise.activate, (x.ndim, *formula), inputs, {"result": result})


def softmax_pass(source: Array, dy: Array | None, result: Array, dim: int, is_log: bool) -> None:
    """Forward from the input or, given `dy`, backward from the output."""
    shape, arrays = source.shape, [source, result, *([] if dy is None else [dy])]
    if all(each.flags.c_contiguous for each in arrays):  # Any number of lines then shares a kernel.
        dims = math.prod(shape[:dim]), math.prod(shape[dim : dim + 1]), math.prod(shape[dim + 1 :])
        arrays, dim = [each.reshape(dims) for each in arrays], 1
    inputs = {"source": arrays[0], "gradient": None if dy is None else arrays[2]}
    run(elementwise.softmax, (arrays[0].ndim, dim, is_log), inputs, {"result": arrays[1]})


def dropout_pass(source: Array, noise: Array, result: Array, p: float) -> None:
    """Either direction. `noise` is uniform from 0 to 1, and what is below `p` is dropped."""
    scale = 1 / (1 - p) if p < 1 else 0
    settings = np.array([np.float32(p), scale], wide_type(source.dtype))
    result, source, noise = flattened(result, source, noise)
    inputs = {"source": source, "noise": noise, "settings": settings}
    run(elementwise.dropout, (source.ndim,), inputs, {"result": result})


def activate(
    op: str, wanted: Wanted, input: Any, out: Any, inplace: Any = False, **parameters: Any
) -> tuple[Array, Pullback]:
    """Any activation and its pullback, by the name of its op."""
    if inplace and wanted:
        raise refusal(op, "inplace would overwrite input, which vjp needs for the gradient")
    (x,) = floats(op, input=input)
    formula, out = activation_formula(op, parameters), _output(op, input, inplace, out)
    activation_pass(x, None, y := destination(op, out, x.shape, x), *formula)

    def pullback(dy: Array) -> dict[str, Array]:
        activation_pass(x, dy, dx := empty_like(x), *formula)
        return {"input": dx}

    return delivered(op, y, out), pullback


def activation_formula(op: str, parameters: dict[str, Any]) -> tuple[Any, ...]:
    """What `activation_pass` takes for the op of this name, given its checked parameters."""
    if op == "relu6":
        return "hardtanh", 0.0, 6.0
    if op == "gelu":
        if not isinstance(way := parameters["approximate"], str) or way not in ("none", "tanh"):
            raise refusal(op, f"approximate is {way!r}, but must be 'none' or 'tanh'")
        return ("gelu" if way == "none" else "gelu_tanh",)
    numbers = [checked_number(f"{op}: {name}", value) for name, value in parameters.items()]
    if op == "hardtanh" and numbers[0] > numbers[1]:
        raise refusal(op, f"min_val is {numbers[0]}, which is above max_val {numbers[1]}")
    if op in ("celu", "softplus") and not numbers[0]:
        raise refusal(op, f"{next(iter(parameters))} is a divisor, so it must not be 0")
    return op, *numbers


def _softmax(op: str, wanted: Wanted, input: Any, dim: Any, out: Any) -> tuple[Array, Pullback]:
    (x,) = floats(op, input=input)
    check_rank(op, x, 0)
    rank, is_log = max(x.ndim, 1), op == "log_softmax"
    if not -rank <= (dim := integer(op, "dim", dim, -(2**31))) < rank:
        raise refusal(op, f"dim is {dim}, but input has shape {x.shape}")
    softmax_pass(x, None, y := destination(op, out, x.shape, x), dim % rank, is_log)

    def pullback(dy: Array) -> dict[str, Array]:
        exact = y
        if (wide := wide_type(x.dtype)) != x.dtype:  # The gradient would magnify y's rounding.
            softmax_pass(x, None, exact := empty_like(y, dtype=wide), dim % rank, is_log)
        softmax_pass(exact, laid_out_like(dy, y), dx := empty_like(y), dim % rank, is_log)
        return {"input": dx}

    return delivered(op, y, out), pullback


gradient_of(softmax)(partial(_softmax, "softmax"))
gradient_of(log_softmax)(partial(_softmax, "log_softmax"))


@gradient_of(dropout)
def _dropout(
    wanted: Wanted, input: Any, p: Any, training: Any, inplace: Any, rng: Any, out: Any
) -> tuple[Array, Pullback]:
    op = "dropout"
    (x,) = floats(op, input=input)
    if not 0 <= (p := checked_number(f"{op}: p", p)) <= 1:
        raise refusal(op, f"p is {p}, but must be from 0 to 1")
    y = destination(op, out := _output(op, input, inplace, out), x.shape, x)
    noise = _generator(rng).random(x.shape, np.float32) if training and p else None

    def masked(source: Array, result: Array) -> Array:
        if noise is None:
            np.copyto(result, source)
        else:
            dropout_pass(source, noise, result, p)
        return result

    return delivered(op, masked(x, y), out), lambda dy: {"input": masked(dy, empty_like(x))}


def _generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise refusal(
            "dropout", f"rng is {rng!r}, but must be a NumPy Generator, a seed from 0 up, or None"
        ) from None


def _output(op: str, input: object, inplace: object, out: object) -> object:
    if not inplace:
        return out
    if out is not None:
        raise refusal(op, "takes inplace or out, but not both")
    if not isinstance(input, np.ndarray) or not input.flags.writeable:
        raise refusal(op, "inplace needs input to be a writable NumPy array")
    return input


def flattened(*arrays: Array) -> list[Array]:
    """As one axis where that needs no copy, so that all sizes share a kernel."""
    rank = arrays[0].ndim
    if rank > MAX_RANK or all(each.flags.c_contiguous for each in arrays):
        return [each.reshape(-1) for each in arrays]
    if rank > 2:
        moved = [each.transpose(0, *range(2, rank), 1) for each in arrays]
        if all(each.flags.c_contiguous for each in moved):
            return [each.reshape(-1) for each in moved]
    return list(arrays)
