"""The shape of a recurrent network."""

from dataclasses import dataclass

from jitdnn.codegen.target import Target
from jitdnn.core.data_types import data_type
from jitdnn.core.enums import rnn_direction
from jitdnn.kernels.recurrence.cells import Cell
from jitdnn.kernels.register_tiles import panel_vectors


@dataclass(frozen=True)
class Network:
    """All that there is to a network besides its tensors."""

    cell: Cell
    direction: rnn_direction
    layers: int
    units: int
    # The size of the initial hidden state, which a single step allows to differ.
    state_units: int
    # The size of the hidden state after the cell's projection, if it has one.
    projected_units: int = 0

    @property
    def outputs(self) -> int:
        """The size of the hidden state that a step gives."""
        return self.projected_units or self.units

    @property
    def directions(self) -> int:
        return 2 if self.direction.name.startswith("bi") else 1

    @property
    def bias_rows(self) -> int:
        equations = self.cell.equations
        return equations.gates + 1 if equations.second_bias else equations.gates

    @property
    def record_length(self) -> int:
        return (len(self.cell.equations.slots) - 1) * self.units + max(
            self.outputs, self.state_units
        )

    def workspace_length(self, steps: int, batch: int) -> int:
        return self.layers * self.directions * (steps + 2) * batch * self.record_length


def forward_panel(cell: Cell, target: Target, dtype: data_type, weights: str = "iter") -> int:
    """The units in a tile, which has a vector or more of them for each gate of a stage.

    A projection's tile is as wide as those of all the gates together.
    """
    gates, widest = min(cell.equations.gate_counts), max(cell.equations.gate_counts)
    vectors = max(1, min(panel_vectors(target) // gates, 4 // widest))
    return vectors * target.lanes(dtype) * (widest if weights == "projection" else 1)
