"""`torch.compile(model, backend="jitdnn")`. PyTorch finds `compile_graph` by its entry point."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.torch import private
from jitdnn.torch.backend import aten as _aten  # noqa: F401 (it fills the table)
from jitdnn.torch.backend.bypass import Bypass
from jitdnn.torch.backend.decompositions import decompositions
from jitdnn.torch.backend.freezing import unversioned_state
from jitdnn.torch.backend.gaps import leave_gaps_to_pytorch
from jitdnn.torch.backend.optimizers import count_fused_steps
from jitdnn.torch.backend.options import Options
from jitdnn.torch.backend.part import Role
from jitdnn.torch.backend.partition import free_saved_layouts, with_parts
from jitdnn.torch.backend.randomness import draw_keys_first
from jitdnn.torch.backend.saving import forward_and_backward
from jitdnn.torch.backend.substitutes import substitute

Cut = Callable[[fx.GraphModule, Options, Collection[int], Role], fx.GraphModule]


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None:
        raise InvalidArgumentsError(
            f"jitdnn has no mode {mode!r}; it has the options {', '.join(Options._fields)}"
        )
    return compile_with(module, inputs, Options.of(options or {}), with_parts)


def compile_with(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, cut: Cut
) -> Callable[..., Any]:
    """`cut` does what `with_parts` does."""
    if options.math_mode == "strict" and torch.is_autocast_enabled("cpu"):
        options = options._replace(math_mode="autocast")
    compiler = partial(_compiled, options, cut, unversioned_state(inputs))
    inference = Bypass(partial(compiler, role="inference"), module, inputs)
    substitute(module)
    wrapped = private.aot_autograd(
        module,
        inputs,
        fw_compiler=lambda module, inputs: private.boxed(compiler(module, inputs, "forward")),
        bw_compiler=lambda module, inputs: private.boxed(compiler(module, inputs, "backward")),
        inference_compiler=inference,
        partition_fn=_forward_and_backward,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    private.drop_profiler_label()
    return inference.function or wrapped


def _compiled(
    options: Options,
    cut: Cut,
    unversioned: Collection[int],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    role: Role,
) -> fx.GraphModule:
    freezes = role == "inference" and options.freeze
    weights = private.held_inputs(module.graph, unversioned) if freezes else []
    if weights:
        count_fused_steps()
    if role == "forward":
        private.donate_no_buffers()
    draw_keys_first(module.graph)
    leave_gaps_to_pytorch(module.graph)
    return cut(module, options, weights, role)


def _forward_and_backward(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    private.check_sides(joint.graph)
    draw_keys_first(joint.graph)
    forward, backward = forward_and_backward(joint, inputs, num_fwd_outputs=num_fwd_outputs, **more)
    free_saved_layouts(forward.graph, backward.graph, num_fwd_outputs)
    return forward, backward
