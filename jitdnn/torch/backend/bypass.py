"""Runs a graph for inference without AOT autograd's wrappers, where those would only cost time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from jitdnn.torch import private


class Bypass:
    """A compiler for inference, which keeps what it makes as `function` if that can run alone."""

    def __init__(
        self, compiler: Callable[..., fx.GraphModule], module: fx.GraphModule, inputs: Sequence[Any]
    ) -> None:
        """`module` and `inputs` are what Dynamo gave. Its guards hold the modes as they are now."""
        self.function: Callable[..., Any] | None = None
        self._compiler, self._count = compiler, len(inputs)
        self._is_possible = (
            not torch.is_grad_enabled()
            and not private.is_any_autocast_enabled()
            and not module.state_dict()
            and all(type(each) in (Tensor, nn.Parameter) for each in inputs)
        )

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        outer = self._compiler(module, inputs)
        # The wrappers merge inputs that share memory, and there are then fewer.
        if self._is_possible and len(inputs) == self._count and private.only_computes():
            self.function = outer.forward  # It keeps this code when the module gets new.
        return private.boxed(outer)
