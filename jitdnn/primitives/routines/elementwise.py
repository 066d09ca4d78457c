"""Activations with PyTorch's kinks, dropout, and softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.reduction import Reduction
from jitdnn.codegen.view import View
from jitdnn.core import traced_math as m
from jitdnn.core.activations import ACTIVATIONS
from jitdnn.core.enums import algorithm
from jitdnn.core.tracing import Formula, Number, Traced
from jitdnn.primitives.layouts import any_axes
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.softmax import Softmax, SoftmaxGradient

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class _Activation(NamedTuple):
    """Functions of x and the op's parameters. The slope is traced unless it is stated."""

    function: Callable[..., Number]
    slope: Callable[..., Number] | None = None


def _dnnl(kind: algorithm, alpha: float = 0.0) -> _Activation:
    """The op's first parameter, if it has one, is DNNL's alpha."""
    function, slope = ACTIVATIONS[kind]
    return _Activation(
        lambda x, a=alpha: function(x, a, 0.0), slope and (lambda x, a=alpha: slope(x, a, 0.0))
    )


def _clip(x: Traced, low: float, high: float) -> Traced:
    return m.minimum(m.maximum(x, low), high)


def _elu(x: Traced, alpha: float, width: float = 1.0) -> Traced:
    return m.where(x > 0, x, alpha * m.expm1(x / width))


TABLE = {
    "relu": _dnnl(algorithm.eltwise_relu),
    "leaky_relu": _dnnl(algorithm.eltwise_relu)._replace(slope=lambda x, a: m.where(x > 0, 1, a)),
    "elu": _dnnl(algorithm.eltwise_elu),
    "gelu": _dnnl(algorithm.eltwise_gelu_erf),
    "gelu_tanh": _dnnl(algorithm.eltwise_gelu),
    "silu": _dnnl(algorithm.eltwise_swish, 1.0),
    "sigmoid": _dnnl(algorithm.eltwise_logistic),
    "tanh": _dnnl(algorithm.eltwise_tanh),
    "hardswish": _dnnl(algorithm.eltwise_hardswish),
    "mish": _dnnl(algorithm.eltwise_mish),
    "hardtanh": _Activation(_clip, lambda x, low, high: ~((x <= low) | (x >= high))),
    "hardsigmoid": _Activation(
        lambda x: _clip(x + 3, 0, 6) / 6, lambda x: m.where(abs(x) < 3, 1 / 6, 0)
    ),
    "celu": _Activation(lambda x, alpha: _elu(x, alpha, alpha)),
    "selu": _Activation(lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA)),
    "softplus": _Activation(
        lambda x, beta, threshold: m.where(x * beta > threshold, x, m.softplus(x * beta) / beta)
    ),
    "logsigmoid": _Activation(lambda x: -m.softplus(-x)),
    "softsign": _Activation(lambda x: x / (1 + abs(x)), lambda x: (1 + abs(x)) ** -2),
}
# As in PyTorch, a flat piece stops even a gradient that is not finite.
_WITH_FLAT_PIECES = "relu", "hardtanh", "hardsigmoid", "hardswish"


def activate(lowering: Lowering, rank: int, name: str, *parameters: float) -> None:
    """The result is the activation or, if there is a gradient, that of the source."""
    result, x, dy = _views(lowering, rank, "gradient")
    function, stated = TABLE[name]
    formula = Formula.of(lambda x: function(x, *parameters), 1)

    def gradient(x: Traced, dy: Traced) -> Traced:
        slope = stated(x, *parameters) if stated else formula.derivative(x)
        return m.where(slope == 0, 0, dy * slope) if name in _WITH_FLAT_PIECES else dy * slope

    if dy:
        lowering.apply(gradient, result, x, dy)
    else:
        lowering.apply(formula, result, x)


def dropout(lowering: Lowering, rank: int) -> None:
    """`settings` has the noise below which an element is dropped, and the others' factor."""
    result, x, noise = _views(lowering, rank, "noise")
    assert noise
    settings = lowering.view("settings", ["which"])
    lowering.apply(
        lambda x, noise, least, scale: x * m.where(noise < least, 0, scale),
        *(result, x, noise, settings.at(which=0), settings.at(which=1)),
    )


def softmax(lowering: Lowering, rank: int, dim: int, is_log: bool) -> None:
    """With a gradient, the source is the forward pass's result."""
    result, source, dy = _views(lowering, rank, "gradient")
    over, elements = [any_axes(rank)[dim]], lowering.elements(result)
    if elements and dy:
        views = {"dx": result, "dy": dy, "y": source}
        lowering.add(SoftmaxGradient(Reduction.of(views, over), is_log), elements)
    elif elements:
        views = {"src": source, "dst": result}
        lowering.add(Softmax(Reduction.of(views, over), is_log, Epilogue()), 1.5 * elements)


def _views(lowering: Lowering, rank: int, other: str) -> tuple[View, View, View | None]:
    axes = any_axes(rank)
    result, source = (lowering.view(name, axes, ["batch"]) for name in ("result", "source"))
    return result, source, lowering.optional_view(other, axes, ["batch"])
