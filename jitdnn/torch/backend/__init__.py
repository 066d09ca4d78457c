"""`torch.compile(model, backend="jitdnn")`. PyTorch finds `compile_graph` by its entry point."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from jitdnn.torch.backend import aten as _aten  # noqa: F401 (it fills the table)
from jitdnn.torch.backend.bypass import Bypass
from jitdnn.torch.backend.decompositions import decompositions
from jitdnn.torch.backend.options import Options
from jitdnn.torch.backend.part import Role
from jitdnn.torch.backend.partition import free_saved_layouts, with_parts
from jitdnn.torch.backend.randomness import draw_keys_first
from jitdnn.torch.backend.saving import forward_and_backward
from jitdnn.torch.backend.substitutes import substitute


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    chosen = Options.of(options or {})
    inference = Bypass(partial(_compiled, chosen, role="inference"), module, inputs)
    backend = aot_autograd(
        fw_compiler=partial(_compiled, chosen, role="forward"),
        bw_compiler=partial(_compiled, chosen, role="backward"),
        inference_compiler=inference,
        partition_fn=_forward_and_backward,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    substitute(module)
    wrapped = backend(module, inputs)
    return inference.function or wrapped


def _compiled(
    options: Options, module: fx.GraphModule, inputs: Sequence[Any], role: Role
) -> Callable[[list[Any]], Any]:
    weights: list[int] = []
    if role == "inference" and options.freeze:
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
    draw_keys_first(module.graph)
    outer = with_parts(module, options, weights, role)
    # It takes one list and empties it, so that a backward pass frees what was saved as it goes.
    outer.graph.set_codegen(fx.graph._BoxedCodeGen())
    outer.recompile()
    run = partial(outer.forward)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _forward_and_backward(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    draw_keys_first(joint.graph)
    forward, backward = forward_and_backward(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)
    free_saved_layouts(forward.graph, backward.graph, num_fwd_outputs)
    return forward, backward
