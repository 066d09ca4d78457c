"""`Linear`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.operators.inner_product import InnerProduct
from jitdnn.torch.autocast import autocast
from jitdnn.torch.gradient import PRODUCT_READS, Gradients
from jitdnn.torch.layer import UNSUITED, Layer, product_objection
from jitdnn.torch.library import Fill, torch_operator
from jitdnn.torch.tensors import is_intercepted

_OPERATOR = InnerProduct()
# With so many weights, one row takes anyone the time to read them. For a few rows, PyTorch's
# packing multiplies the work.
_MANY_WEIGHTS, _PACKING = 1 << 19, 8


class Linear(Layer, nn.Linear):
    """`nn.Linear` on jitdnn."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias()
        if self._is_small_for(input):
            return functional.linear(input, weight, bias)
        input, weight, bias = autocast(input, weight, bias)
        if self._declines(product_objection(input, weight, bias) or _misfit(input, weight, bias)):
            return functional.linear(input, weight, bias)
        result: Tensor = _linear(input, weight, bias)
        return result

    def _is_small_for(self, input: Tensor) -> bool:
        work = self.out_features
        if work * self.in_features >= _MANY_WEIGHTS and type(input) is Tensor:
            is_one_row = not is_intercepted() and input.numel() == self.in_features
            work *= 0 if is_one_row else _PACKING
        return self._is_small(input, "linear", work)


def _misfit(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    fits = (
        x.shape[-1:] == weight.shape[1:]
        and weight.dim() == 2
        and (bias is None or bias.shape == weight.shape[:1])
    )
    return None if fits else UNSUITED


def _rows(data: Tensor) -> Tensor:
    """With one axis in place of any number of leading ones."""
    return data if data.dim() == 2 else data.reshape(-1, data.shape[-1])


@torch_operator("linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor")
def _linear(fill: Fill, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], weight.shape[0]))
    fill(_OPERATOR, src=_rows(x), weights=weight, bias=bias, dst=_rows(y))
    return y


@torch_operator("linear_backward_data(Tensor gradient, Tensor weight) -> Tensor")
def _backward_data(fill: Fill, dy: Tensor, weight: Tensor) -> Tensor:
    dx = dy.new_empty((*dy.shape[:-1], weight.shape[1]))
    fill(_OPERATOR, diff_dst=_rows(dy), weights=weight, diff_src=_rows(dx))
    return dx


@torch_operator(
    "linear_backward_weights(Tensor gradient, Tensor input, Tensor weight, bool has_bias)"
    " -> (Tensor, Tensor)"
)
def _backward_weights(fill: Fill, dy: Tensor, x: Tensor, w: Tensor, has_bias: bool) -> Gradients:
    dw, db = torch.empty_like(w), w.new_empty(w.shape[0] if has_bias else 0)
    fill(_OPERATOR, diff_dst=_rows(dy), src=_rows(x), diff_weights=dw, diff_bias=db)
    return dw, db


def _backward(
    needed: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Gradients:
    dx = _backward_data(dy, weight) if needed[0] else None
    if not any(needed[1:]):
        return dx, None, None
    if not needed[1]:  # The bias has the same gradient in a layer with any one input.
        x, weight = dy[..., :1], dy.new_empty(len(weight), 1)
    return dx, *_backward_weights(dy, x, weight, needed[2])


_linear.differentiate(PRODUCT_READS, _backward, functional.linear)
