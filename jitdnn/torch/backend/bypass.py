"""How PyTorch calls a compiled graph: without those of its wrappers that would only cost time."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import symbolic_convert

Boxed = Callable[[list[Any]], Any]


def boxed(module: fx.GraphModule) -> Boxed:
    """It takes one list and empties it, so that a backward pass frees what was saved as it goes."""
    module.graph.set_codegen(fx.graph._BoxedCodeGen())
    module.recompile()
    run = partial(module.forward)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def drop_profiler_label() -> None:
    """Dynamo would open and close one round its fetching of the arguments, in every call.

    The setting lasts until Dynamo has written the code for the frame that it is tracing.
    """
    if frame := getattr(symbolic_convert.tls, "current_tx", None):
        setting = ExitStack()
        frame.output.add_cleanup_hook(setting.close)
        setting.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))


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
            and not torch._C._is_any_autocast_enabled()
            and not module.state_dict()
            and all(type(each) in (Tensor, nn.Parameter) for each in inputs)
        )

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Boxed:
        outer = self._compiler(module, inputs)
        # The wrappers merge inputs that share memory, and there are then fewer.
        if self._is_possible and len(inputs) == self._count and _only_computes():
            self.function = outer.forward  # It keeps this code when the module gets new.
        return boxed(outer)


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
