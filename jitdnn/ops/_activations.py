"""The activations' signatures. Their formulas are in `primitives/routines/elementwise.py`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from jitdnn.ops._arguments import Array
from jitdnn.ops._elementwise import activate, activation_formula
from jitdnn.ops._gradients import gradient_of
from jitdnn.ops._routines import NO_GRADIENTS

Op = TypeVar("Op", bound=Callable[..., Array])

BY_NAME: dict[str, tuple[Any, ...]] = {"gelu_tanh": ("gelu_tanh",)}
"""The formula of each activation with its default parameters, for epilogues."""


def _activation(op: Op) -> Op:
    """Makes it known to `vjp` and to `epilogue=`."""
    name, parameters = op.__name__, inspect.signature(op).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.name not in ("input", "inplace", "out")}
    BY_NAME[name] = activation_formula(name, defaults)
    gradient_of(op)(partial(activate, name))
    return op


@_activation
def relu(input: ArrayLike, inplace: bool = False, *, out: Array | None = None) -> Array:
    """max(input, 0)."""
    return activate("relu", NO_GRADIENTS, input, out, inplace)[0]


@_activation
def leaky_relu(
    input: ArrayLike,
    negative_slope: float = 0.01,
    inplace: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """input where it is positive, and elsewhere negative_slope * input."""
    return activate("leaky_relu", NO_GRADIENTS, input, out, inplace, negative_slope=negative_slope)[
        0
    ]


@_activation
def relu6(input: ArrayLike, inplace: bool = False, *, out: Array | None = None) -> Array:
    """input, clipped to between 0 and 6."""
    return activate("relu6", NO_GRADIENTS, input, out, inplace)[0]


@_activation
def hardtanh(
    input: ArrayLike,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """input, clipped to between `min_val` and `max_val`."""
    return activate(
        "hardtanh", NO_GRADIENTS, input, out, inplace, min_val=min_val, max_val=max_val
    )[0]


@_activation
def elu(
    input: ArrayLike, alpha: float = 1.0, inplace: bool = False, *, out: Array | None = None
) -> Array:
    """input where it is positive, and elsewhere alpha * (exp(input) - 1)."""
    return activate("elu", NO_GRADIENTS, input, out, inplace, alpha=alpha)[0]


@_activation
def celu(
    input: ArrayLike, alpha: float = 1.0, inplace: bool = False, *, out: Array | None = None
) -> Array:
    """input where it is positive, and elsewhere alpha * (exp(input / alpha) - 1)."""
    return activate("celu", NO_GRADIENTS, input, out, inplace, alpha=alpha)[0]


@_activation
def selu(input: ArrayLike, inplace: bool = False, *, out: Array | None = None) -> Array:
    """1.0507 * elu(input, 1.6733), which keeps activations normalized."""
    return activate("selu", NO_GRADIENTS, input, out, inplace)[0]


@_activation
def gelu(input: ArrayLike, approximate: str = "none", *, out: Array | None = None) -> Array:
    """input * the normal distribution function of input; `approximate="tanh"` estimates that."""
    return activate("gelu", NO_GRADIENTS, input, out, approximate=approximate)[0]


@_activation
def silu(input: ArrayLike, inplace: bool = False, *, out: Array | None = None) -> Array:
    """input * sigmoid(input)."""
    return activate("silu", NO_GRADIENTS, input, out, inplace)[0]


@_activation
def mish(input: ArrayLike, inplace: bool = False, *, out: Array | None = None) -> Array:
    """input * tanh(softplus(input))."""
    return activate("mish", NO_GRADIENTS, input, out, inplace)[0]


@_activation
def hardswish(input: ArrayLike, inplace: bool = False, *, out: Array | None = None) -> Array:
    """input * hardsigmoid(input)."""
    return activate("hardswish", NO_GRADIENTS, input, out, inplace)[0]


@_activation
def hardsigmoid(input: ArrayLike, inplace: bool = False, *, out: Array | None = None) -> Array:
    """relu6(input + 3) / 6."""
    return activate("hardsigmoid", NO_GRADIENTS, input, out, inplace)[0]


@_activation
def sigmoid(input: ArrayLike, *, out: Array | None = None) -> Array:
    """1 / (1 + exp(-input))."""
    return activate("sigmoid", NO_GRADIENTS, input, out)[0]


@_activation
def logsigmoid(input: ArrayLike, *, out: Array | None = None) -> Array:
    """log(sigmoid(input)), without overflow."""
    return activate("logsigmoid", NO_GRADIENTS, input, out)[0]


@_activation
def tanh(input: ArrayLike, *, out: Array | None = None) -> Array:
    """The hyperbolic tangent."""
    return activate("tanh", NO_GRADIENTS, input, out)[0]


@_activation
def softplus(
    input: ArrayLike, beta: float = 1.0, threshold: float = 20.0, *, out: Array | None = None
) -> Array:
    """log(1 + exp(beta * input)) / beta, or input where beta * input is above `threshold`."""
    return activate("softplus", NO_GRADIENTS, input, out, beta=beta, threshold=threshold)[0]


@_activation
def softsign(input: ArrayLike, *, out: Array | None = None) -> Array:
    """input / (1 + abs(input))."""
    return activate("softsign", NO_GRADIENTS, input, out)[0]
