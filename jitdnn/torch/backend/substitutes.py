"""Replaces calls in Dynamo's graph that PyTorch spells badly before any decomposition is asked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from jitdnn.torch import private
from jitdnn.torch.backend.resampling import interpolate


def substitute(module: fx.GraphModule) -> None:
    """Checkpointed regions are modules within it."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            calls = [node for node in each.graph.nodes if node.target in _SUBSTITUTES]
            for node in calls:
                node.target = _SUBSTITUTES[node.target]
            if calls:
                each.recompile()


def _average_pool(axes: int) -> Callable[..., Tensor]:
    """Over a whole image with channels last, PyTorch takes a mean and then calls `as_strided_`."""
    usual = getattr(functional, f"adaptive_avg_pool{axes}d")

    def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
        counts = output_size if isinstance(output_size, Sequence) else [output_size]
        is_whole = all(type(count) is int and count == 1 for count in counts)
        image = input.unsqueeze(-2) if axes == 1 else input
        is_plain = private.suggest_memory_format(image) == torch.contiguous_format
        if is_plain or not is_whole or input.dim() != axes + 2:
            return usual(input, output_size)  # type: ignore[no-any-return]
        return input.movedim(1, -1).mean([*range(1, axes + 1)], keepdim=True).movedim(-1, 1)

    return adaptive_avg_pool


def _inlined(region: fx.GraphModule, name: str | None, *operands: Any) -> Any:
    """A `nested_compile_region` would stay one operator, which PyTorch would run."""
    return fx.Interpreter(region).run(*operands)


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.ops.higher_order.invoke_subgraph: _inlined,
    functional.interpolate: interpolate,
    functional.adaptive_avg_pool1d: _average_pool(1),
    functional.adaptive_avg_pool2d: _average_pool(2),
    functional.adaptive_avg_pool3d: _average_pool(3),
}
