"""The shape of a recurrent network, and the layouts that suit it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen.target import Target
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import rnn_direction
from jitdnn.primitives.layouts import laid_out, row_major
from jitdnn.primitives.register_tiles import panel_vectors, panel_width
from jitdnn.primitives.rnn.cells import Cell


@dataclass(frozen=True)
class Network:
    """What a descriptor says beyond its tensors."""

    cell: Cell
    direction: rnn_direction
    layers: int
    units: int
    # The size of the initial hidden state, which a single step allows to differ.
    state_units: int

    @property
    def directions(self) -> int:
        return 2 if self.direction.name.startswith("bi") else 1

    @property
    def record_length(self) -> int:
        return (len(self.cell.equations.slots) - 1) * self.units + max(self.units, self.state_units)

    def workspace_length(self, steps: int, batch: int) -> int:
        return self.layers * self.directions * (steps + 2) * batch * self.record_length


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


def forward_panel(cell: Cell, target: Target, dtype: data_type) -> int:
    """The units in a tile, which has a vector or more of them for each gate of a stage."""
    gates = min(len(stage.gates) for stage in cell.equations.forward)
    widest = max(len(stage.gates) for stage in cell.equations.forward)
    vectors = max(1, min(panel_vectors(target) // gates, 4 // widest))
    return vectors * target.lanes(dtype)
