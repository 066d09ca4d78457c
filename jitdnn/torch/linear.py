"""`Linear`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitdnn.ops import _linear as passes
from jitdnn.torch.autocast import autocast
from jitdnn.torch.layer import UNSUITED, Layer, product_objection
from jitdnn.torch.library import PRODUCT_READS, Gradients, Operator
from jitdnn.torch.tensors import adopt, as_array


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
    passes.forward(as_array(x), as_array(weight), as_array(bias), out=as_array(y))


def _data_gradient(dx: Tensor, dy: Tensor, weight: Tensor) -> None:
    adopt(dx, passes.backward_data(as_array(dy), as_array(weight)))


def _weight_gradients(
    results: Sequence[Tensor], dy: Tensor, x: Tensor, weight: Tensor, has_bias: bool
) -> None:
    arrays = passes.backward_weights(as_array(dy), as_array(x), as_array(weight), has_bias)
    for result, array in zip(results, arrays, strict=True):
        adopt(result, array)


def _backward(
    needed: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Gradients:
    dx = _backward_data(dy, weight) if needed[0] else None
    if not any(needed[1:]):
        return dx, None, None
    if not needed[1]:  # The bias has the same gradient in a layer with any one input.
        x, weight = dy[..., :1], dy.new_empty(len(weight), 1)
    return dx, *_backward_weights(dy, x, weight, needed[2])


_linear = Operator(
    "linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
    _forward,
)
_backward_data = Operator(
    "linear_backward_data(Tensor gradient, Tensor weight) -> Tensor",
    lambda dy, weight: dy.new_empty((*dy.shape[:-1], weight.shape[1])),
    _data_gradient,
)
_backward_weights = Operator(
    "linear_backward_weights(Tensor gradient, Tensor input, Tensor weight, bool has_bias)"
    " -> (Tensor, Tensor)",
    lambda dy, x, w, has_bias: (torch.empty_like(w), w.new_empty(w.shape[0] if has_bias else 0)),
    _weight_gradients,
)
_linear.differentiate(PRODUCT_READS, _backward, functional.linear)
