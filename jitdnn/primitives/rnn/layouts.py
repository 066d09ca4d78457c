"""The shape of a recurrent network, and the layouts that suit it."""

from __future__ import annotations

from collections.abc import Mapping

from jitdnn.codegen.target import Target
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.kernels.recurrence.network import Network, forward_panel
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.primitives.layouts import laid_out, row_major


def choose_layouts(
    network: Network, tensors: Mapping[str, MemoryDesc], dtype: data_type, target: Target
) -> dict[str, MemoryDesc]:
    """Weights are panels along whichever axis the pass does not sum over."""
    chosen = {name: row_major(md) for name, md in tensors.items()}
    panel = panel_width(target, dtype)
    for name, md in tensors.items():
        if name.startswith("weights") and "diff_src_layer" in tensors:
            chosen[name] = laid_out(md, range(5), ((2, panel),))
        elif name.endswith("weights_layer"):
            chosen[name] = laid_out(md, (0, 1, 3, 4, 2), ((4, panel),))
        elif name.endswith("weights_iter"):
            width = forward_panel(network.cell, target, dtype)
            is_together = len(network.cell.equations.forward) == 1
            chosen[name] = laid_out(
                md, (0, 1, 4, 2, 3) if is_together else (0, 1, 3, 4, 2), ((4, width),)
            )
    return chosen
