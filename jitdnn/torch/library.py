"""Kernels as PyTorch operators.

`torch.compile` sees them through `torch.library`. Eager calls go straight to the same functions,
because each trip through the dispatcher and back to Python costs as much as a small kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from jitdnn.operators import eager
from jitdnn.operators.operator import Operator
from jitdnn.runtime.openmp import borrowed
from jitdnn.torch.gradient import Gradient, Gradients
from jitdnn.torch.tensors import check_storages

LIBRARY = torch.library.Library("jitdnn", "FRAGMENT")  # type: ignore[no-untyped-call]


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

        def checked_kernel(*arguments: Any) -> Any:
            check_storages(*arguments)
            return kernel(*arguments)

        name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
        LIBRARY.impl(name, checked_kernel, "CPU")  # type: ignore[no-untyped-call]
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
        self._recorded = function.apply


def fill(operator: Operator, arrays: Mapping[str, Any]) -> None:
    """Computes those of the operator's results that are among the arrays."""
    results = [name for name in operator.results + operator.saved if name in arrays]
    eager.apply(operator, arrays, tuple(results))


def fill_gradients(operator: Operator, arrays: Mapping[str, Any]) -> None:
    """The same for the gradients of its inputs."""
    operator.gradient(eager.apply, arrays, arrays)
