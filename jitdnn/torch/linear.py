"""`Linear`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.operators.inner_product import InnerProduct
from jitdnn.torch.autocast import autocast
from jitdnn.torch.gradient import PRODUCT_READS, Gradients
from jitdnn.torch.layer import UNSUITED, Layer, product_objection
from jitdnn.torch.library import TorchOperator, fill, fill_gradients
from jitdnn.torch.tensors import as_arrays

_OPERATOR = InnerProduct()


class Linear(Layer, nn.Linear):
    """`nn.Linear` on jitdnn."""

    def forward(self, input: Tensor) -> Tensor:
        # Each is read once, as a parametrization may have side effects.
        input, weight, bias = autocast(input, self.weight, self.bias)
        if self._declines(product_objection(input, weight, bias) or _misfit(input, weight, bias)):
            return functional.linear(input, weight, bias)
        result: Tensor = _linear(input, weight, bias)
        return result


def _misfit(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    fits = (
        x.shape[-1:] == weight.shape[1:]
        and weight.dim() == 2
        and (bias is None or bias.shape == weight.shape[:1])
    )
    return None if fits else UNSUITED


def _forward(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    fill(_OPERATOR, _as_rows(("dst", "src", "weights", "bias"), (y, x, weight, bias)))


def _data_gradient(dx: Tensor, dy: Tensor, weight: Tensor) -> None:
    fill_gradients(_OPERATOR, _as_rows(("diff_src", "diff_dst", "weights"), (dx, dy, weight)))


def _weight_gradients(results: Sequence[Tensor], dy: Tensor, x: Tensor, *_: object) -> None:
    names = "diff_dst", "src", "diff_weights", "diff_bias"
    fill_gradients(_OPERATOR, _as_rows(names, (dy, x, *results)))


def _as_rows(names: Sequence[str], tensors: Sequence[Tensor | None]) -> dict[str, Any]:
    """The first two are data, with any number of leading axes."""
    arrays = as_arrays(names, tensors)
    for name in names[:2]:
        if arrays[name].ndim != 2:
            arrays[name] = arrays[name].reshape(-1, arrays[name].shape[-1])
    return arrays


def _backward(
    needed: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Gradients:
    dx = _backward_data(dy, weight) if needed[0] else None
    if not any(needed[1:]):
        return dx, None, None
    if not needed[1]:  # The bias has the same gradient in a layer with any one input.
        x, weight = dy[..., :1], dy.new_empty(len(weight), 1)
    return dx, *_backward_weights(dy, x, weight, needed[2])


_linear = TorchOperator(
    "linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    _forward,
)
_backward_data = TorchOperator(
    "linear_backward_data(Tensor gradient, Tensor weight) -> Tensor",
    lambda dy, weight: dy.new_empty((*dy.shape[:-1], weight.shape[1])),
    _data_gradient,
)
_backward_weights = TorchOperator(
    "linear_backward_weights(Tensor gradient, Tensor input, Tensor weight, bool has_bias)"
    " -> (Tensor, Tensor)",
    lambda dy, x, w, has_bias: (torch.empty_like(w), w.new_empty(w.shape[0] if has_bias else 0)),
    _weight_gradients,
)
_linear.differentiate(PRODUCT_READS, _backward, functional.linear)
