"""Calls an inference graph without AOT autograd's wrappers, where those would only cost time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

Boxed = Callable[[list[Any]], Any]


class Bypass:
    """A compiler for inference, which keeps what it makes as `function` if that can run alone."""

    def __init__(
        self, compiler: Callable[..., Boxed], module: fx.GraphModule, inputs: Sequence[Any]
    ) -> None:
        """`module` and `inputs` are what Dynamo gave. Its guards hold the modes as they are now."""
        self.function: Callable[..., Any] | None = None
        self._compiler, self._count = compiler, len(inputs)
        self._is_possible = (
            not torch.is_grad_enabled()
            and not torch._C._is_any_autocast_enabled()
            and not module.state_dict()
            and all(type(each) in (Tensor, nn.Parameter) for each in inputs)
        )

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Boxed:
        run = self._compiler(module, inputs)
        # The wrappers merge inputs that share memory, and there are then fewer.
        if self._is_possible and len(inputs) == self._count and _only_computes():
            self.function = lambda *arguments: run([*arguments])
        return run


def _only_computes() -> bool:
    """Whether the graph that is being compiled changes nothing, and returns plain new tensors."""
    facts: Any = torch._guards.TracingContext.get().fw_metadata
    return not (
        any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        or any(each.raw_type not in _PLAIN_RESULTS for each in facts.output_info)
        or facts.num_outputs_aliased
        or facts.num_intermediate_bases
        or facts.dynamic_outputs
        or facts.tokens
        or facts.is_rng_op_functionalized
        or facts.grad_enabled_mutation is not None
    )


_PLAIN_RESULTS = Tensor, torch._subclasses.functional_tensor.FunctionalTensor
