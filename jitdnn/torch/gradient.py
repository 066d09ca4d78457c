"""What autograd saves for an operator, and whose kernels compute its gradient."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitdnn.torch import private
from jitdnn.torch.tensors import accepts, check_storages, is_intercepted

Gradients = Sequence[Tensor | None]

# The input's gradient reads the weight, the weight's reads the input, and the bias's neither.
PRODUCT_READS = (1,), (0,), ()


class Gradient(NamedTuple):
    """The gradient of an operator's first results in its tensor arguments."""

    # For each argument up to the last tensor, the tensors on whose values its gradient depends.
    # Only they are saved. In place of the others come uninitialized tensors of the same layout.
    reads: Sequence[Sequence[int]]
    # backward(needed, *gradients, *other_results, *arguments) has an entry for each in `reads`.
    backward: Callable[..., Gradients]
    # stock(*arguments) is the results in PyTorch's own operators. It serves second derivatives,
    # and gradients that the kernels cannot take.
    stock: Callable[..., Any]
    # How many results have gradients.
    outputs: int

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        others = output[self.outputs :] if isinstance(output, tuple) else ()
        if others:
            ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        read = sorted(set().union(*compress(self.reads, ctx.needs_input_grad)))
        ctx.save_for_backward(*[inputs[i] for i in read], *others)
        arguments, layouts = list(inputs), {}
        for i in range(len(self.reads)):
            if isinstance(each := inputs[i], Tensor):
                arguments[i] = None
                if i not in read:
                    layouts[i] = each.shape, each.stride(), each.dtype
        ctx.read, ctx.arguments, ctx.layouts = read, arguments, layouts

    def pull_back(self, ctx: Any, *gradients: Tensor | None) -> Gradients:
        saved, arguments = ctx.saved_tensors, list(ctx.arguments)
        for i, tensor in zip(ctx.read, saved, strict=False):
            arguments[i] = tensor
        for i, (shape, strides, dtype) in ctx.layouts.items():
            arguments[i] = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        incoming = gradients[: self.outputs]
        given = [each for each in incoming if each is not None and each.shape != (0,)]
        if not given:
            return (None,) * len(arguments)
        if not is_intercepted():
            check_storages(*given, *saved)
        needed = ctx.needs_input_grad[: len(self.reads)]
        if not torch.is_grad_enabled() and (accepts(*given) or private.is_fake(given[0])):
            found = self.backward(needed, *incoming, *saved[len(ctx.read) :], *arguments)
        else:
            for i in ctx.layouts:
                arguments[i].zero_().requires_grad_(needed[i])
            found = self._from_stock(needed, incoming, arguments)
        wanted = [each if need else None for each, need in zip(found, needed, strict=True)]
        return *wanted, *[None] * (len(arguments) - len(wanted))

    def _from_stock(
        self, needed: Sequence[bool], incoming: Gradients, arguments: Sequence[Any]
    ) -> Gradients:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Fresh views, lest the gradient also follow a path from one input to another.
            views = [each.view_as(each) if isinstance(each, Tensor) else each for each in arguments]
            results = self.stock(*views) if self.outputs > 1 else [self.stock(*views)]
        pairs = [(y, dy) for y, dy in zip(results, incoming, strict=False) if dy is not None]
        outputs, gradients = zip(*pairs, strict=True)
        wanted = list(compress(views, needed))
        found = iter(torch.autograd.grad(outputs, wanted, gradients, create_graph=create_graph))
        return [next(found) if need else None for need in needed]
