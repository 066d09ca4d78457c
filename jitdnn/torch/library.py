"""Kernels as PyTorch operators.

`torch.compile` sees them through `torch.library`. Eager calls go straight to the same functions,
because each trip through the dispatcher and back to Python costs as much as a small kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitdnn.operators import eager
from jitdnn.operators.operator import Operator
from jitdnn.runtime.openmp import borrowed
from jitdnn.torch.tensors import accepts, check_storages

LIBRARY = torch.library.Library("jitdnn", "FRAGMENT")  # type: ignore[no-untyped-call]

Gradients = Sequence[Tensor | None]

# For `differentiate`: the input's gradient reads the weight, the weight's reads the input, and
# the bias's reads neither.
PRODUCT_READS = (1,), (0,), ()


class _Unsaved(NamedTuple):
    """What is kept of a tensor whose values no wanted gradient reads."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    def stand_in(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")


class TorchOperator:
    """`torch.ops.jitdnn.<name>`, for tensors that `accepts` has passed.

    `allocate(*arguments)` makes the results, a tensor or a tuple of them, and
    `compute(results, *arguments)` fills them. The first is also the fake implementation, so the
    compiler is never wrong about a stride.
    """

    def __init__(
        self, schema: str, allocate: Callable[..., Any], compute: Callable[..., None]
    ) -> None:
        def kernel(*arguments: Any) -> Any:
            results = allocate(*arguments)
            with borrowed(torch.get_num_threads()):
                compute(results, *arguments)
            return results

        name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
        LIBRARY.impl(name, kernel, "CPU")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"jitdnn::{name}", allocate, lib=LIBRARY)
        self._name = name
        self._registered = getattr(torch.ops.jitdnn, name).default
        self._kernel = kernel
        self._recorded: Callable[..., Any] = self._registered

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
            return self._registered(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self._recorded(*arguments)
        return self._kernel(*arguments)

    def differentiate(
        self,
        reads: Sequence[Sequence[int]],
        backward: Callable[..., Gradients],
        stock: Callable[..., Tensor],
    ) -> None:
        """Teach autograd the gradient of the first result in the leading, tensor arguments.

        `reads` lists, for each of those, the arguments on whose values its gradient depends. Only
        they are saved. In place of the others come uninitialized tensors of the same layout.
        `backward(needed, gradient, *other_results, *arguments)` gives one entry for each tensor.
        `stock(*arguments)` is the first result in PyTorch's own operators. It serves second
        derivatives, and gradients that the kernels cannot take.
        """
        tensors = len(reads)

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            others = output[1:] if isinstance(output, tuple) else ()
            ctx.mark_non_differentiable(*others)
            ctx.set_materialize_grads(False)
            read = {i for own in compress(reads, ctx.needs_input_grad) for i in own}
            kept, ctx.unsaved = list(inputs[:tensors]), {}
            for i, each in enumerate(kept):
                if each is not None and i not in read:
                    kept[i], ctx.unsaved[i] = None, _Unsaved(each.shape, each.stride(), each.dtype)
            ctx.save_for_backward(*others, *kept)
            ctx.settings = inputs[tensors:]

        def pull_back(ctx: Any, gradient: Tensor | None, *_: None) -> Gradients:
            saved, needed = ctx.saved_tensors, ctx.needs_input_grad[:tensors]
            others, inputs = saved[:-tensors], list(saved[-tensors:])
            for i, unsaved in ctx.unsaved.items():
                inputs[i] = unsaved.stand_in()
            if gradient is None:
                found: Gradients = [None] * tensors
            elif torch.is_grad_enabled() or not (accepts(gradient) or is_traced(gradient)):
                for i in ctx.unsaved:
                    inputs[i].zero_().requires_grad_(needed[i])
                found = stock_gradients(
                    lambda *views: [stock(*views, *ctx.settings)], needed, [gradient], inputs
                )
            else:
                found = backward(needed, gradient, *others, *inputs, *ctx.settings)
            wanted = [each if need else None for each, need in zip(found, needed, strict=True)]
            return (*wanted, *[None] * len(ctx.settings))

        self.set_autograd(save, pull_back)

    def set_autograd(self, save: Callable[..., None], pull_back: Callable[..., Gradients]) -> None:
        """Sets PyTorch's `setup_context` and `backward`, for both eager and compiled calls."""
        kernel = self._kernel

        def forward(ctx: Any, *arguments: Any) -> Any:
            results = kernel(*arguments)
            save(ctx, arguments, results)
            return results

        torch.library.register_autograd(
            f"jitdnn::{self._name}", pull_back, setup_context=save, lib=LIBRARY
        )
        methods = {"forward": staticmethod(forward), "backward": staticmethod(pull_back)}
        function: Any = type(f"jitdnn_{self._name}", (torch.autograd.Function,), methods)
        self._recorded = function.apply


def fill(operator: Operator, arrays: Mapping[str, Any]) -> None:
    """Computes those of the operator's results that are among the arrays."""
    eager.apply(
        operator, arrays, tuple(n for n in operator.results + operator.saved if n in arrays)
    )


def fill_gradients(operator: Operator, arrays: Mapping[str, Any]) -> None:
    """The same for the gradients of its inputs."""
    operator.gradient(eager.apply, arrays, arrays)


def is_traced(tensor: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)


def stock_gradients(
    stock: Callable[..., Sequence[Tensor]],
    needed: Sequence[bool],
    incoming: Gradients,
    tensors: Sequence[Tensor | None],
) -> Gradients:
    """The gradients of `tensors`, given those of the results of `stock(*tensors)`."""
    create_graph = torch.is_grad_enabled()
    check_storages(*incoming, *tensors)
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Fresh views, lest the gradient also follow a path by which one input depends on another.
        views: list[Any] = [None if each is None else each.view_as(each) for each in tensors]
        results = stock(*views)
    pairs = [(y, dy) for y, dy in zip(results, incoming, strict=False) if dy is not None]
    outputs, gradients = zip(*pairs, strict=True)
    wanted = [view for view, need in zip(views, needed, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, wanted, gradients, create_graph=create_graph))
    return [next(found) if need else None for need in needed]
