"""PyTorch runs a part when the call shows an obstacle that the example did not."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, fx

from jitdnn.core.errors import UnimplementedError
from jitdnn.torch.backend.fakes import order_of


class LateFallback:
    def __init__(self, graph: fx.Graph, is_allowed: bool) -> None:
        self._graph, self._is_allowed = graph, is_allowed
        # Why it last ran, if it ever did.
        self.reason: str | None = None

    def __call__(self, reason: str, inputs: Sequence[Any]) -> Sequence[Tensor]:
        if not self._is_allowed:
            raise UnimplementedError(f"with fallback=False, jitdnn cannot run this call: {reason}")
        self.reason = reason
        examples = [node.meta["val"] for node in self._graph.find_nodes(op="placeholder")]
        results: Sequence[Tensor] = self._module(*map(_laid_out_as, inputs, examples))
        return results

    @cached_property
    def _module(self) -> fx.GraphModule:
        return fx.GraphModule({}, self._graph)


def _laid_out_as(given: Any, example: Any) -> Any:
    """Our parts lay their results out freely, but PyTorch's operators need the traced strides."""
    if not isinstance(given, Tensor):
        return given
    order = order_of(example)
    return given.permute(order).contiguous().permute([*map(order.index, range(len(order)))])
