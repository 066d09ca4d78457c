"""Kernels as PyTorch operators.

`torch.compile` sees them through `torch.library`. Eager calls go straight to the same functions,
because each trip through the dispatcher and back to Python costs as much as a small kernel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitdnn.torch import private
from jitdnn.torch.gradient import Gradient, Gradients
from jitdnn.torch.replay import replayed
from jitdnn.torch.tensors import check_storages

LIBRARY: Any = torch.library.Library("jitdnn", "FRAGMENT")  # type: ignore[no-untyped-call]

# fill(operator, **tensors) computes the results or the gradients that are among the tensors.
# In place of an operator it takes a function of arrays with their names.
Fill = Callable[..., None]


class TorchOperator:
    """`torch.ops.jitdnn.<name>`, for tensors that `accepts` has passed.

    `function(fill, *arguments)` allocates the results, has them filled, and returns them. With a
    `fill` that does nothing it is the fake implementation, so no stride can mislead the compiler.
    """

    def __init__(self, schema: str, function: Callable[..., Any]) -> None:
        kernel, fake = partial(replayed, function), partial(function, _leave_empty)

        def checked_kernel(*arguments: Any) -> Any:
            check_storages(*arguments)
            return kernel(*arguments)

        name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(name, checked_kernel, "CPU")
        torch.library.register_fake(f"jitdnn::{name}", fake, lib=LIBRARY)
        self._name = name
        self._registered = getattr(torch.ops.jitdnn, name).default
        self._kernel = kernel
        self._recorded: Callable[..., Any] = self._registered

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or private.dispatch_modes():
            return self._registered(*arguments)
        if torch.is_grad_enabled() and private.any_requires_grad(*arguments):
            return self._recorded(*arguments)
        return self._kernel(*arguments)

    def differentiate(
        self,
        reads: Sequence[Sequence[int]],
        backward: Callable[..., Gradients],
        stock: Callable[..., Any],
        outputs: int = 1,
    ) -> None:
        """Teaches autograd the gradient, for eager and compiled calls. See `Gradient`."""
        gradient, kernel = Gradient(reads, backward, stock, outputs), self._kernel

        def forward(ctx: Any, *arguments: Any) -> Any:
            results = kernel(*arguments)
            gradient.save(ctx, arguments, results)
            return results

        torch.library.register_autograd(
            f"jitdnn::{self._name}", gradient.pull_back, setup_context=gradient.save, lib=LIBRARY
        )
        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradient.pull_back)}
        function: Any = type(f"jitdnn_{self._name}", (torch.autograd.Function,), methods)
        # What `Function.apply` adds in Python is for `torch.func`, whose calls are never ours.
        self._recorded = super(torch.autograd.Function, function).apply  # type: ignore[misc]


def torch_operator(schema: str) -> Callable[[Callable[..., Any]], TorchOperator]:
    """`TorchOperator` as a decorator."""
    return partial(TorchOperator, schema)


def _leave_empty(work: object, **tensors: Tensor | None) -> None:
    pass
