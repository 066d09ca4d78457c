"""Plans one recurrent layer on PyTorch's parameters as they lie.

Each direction has its own two matrices and two biases. The kernel has to pack the weights anyway,
so it joins the directions as it does so, and a pass stays one native call.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import cast

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.kernels.recurrence.network import Network, forward_panel
from jitdnn.kernels.recurrence.planner import Planner
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.kernels.schedule import Schedule

# What follows a parameter's name in each direction.
SUFFIXES = ("", "_reverse")


class LayerPlanner:
    """Makes the tensors that `Planner` takes from `weight_ih`, `bias_hh_reverse` and the like.

    Those have the axes gate, unit and, for weights, term. `diff_bias` has the further axes
    direction and side, where side 0 is `bias_ih`.
    """

    def __init__(self, schedule: Schedule, network: Network, views: Mapping[str, View]) -> None:
        self._schedule, self._network, self._views = schedule, network, dict(views)
        self._dtype = compute_type(views["src_layer"].dtype)
        self._panel = panel_width(schedule.target, self._dtype)
        # The parameters that the time loop multiplies, by the names that its stages have for them.
        self._recurrent = {"iter": "weight_hh"}
        if network.cell.has_projection:
            self._recurrent["projection"] = "weight_hr"
        self._planner = Planner(schedule, network, self._views)

    def forward(self, is_training: bool) -> None:
        self._join("weights_layer", "weight_ih", ("gate", "unit", "term"), ("unit", self._panel))
        for name, parameter in self._recurrent.items():
            panel = forward_panel(self._network.cell, self._schedule.target, self._dtype, name)
            self._join(f"weights_{name}", parameter, ("unit", "term", "gate"), ("unit", panel))
        if "bias_ih" in self._views:
            self._add_biases()
        if is_training:
            # The workspace is a result that PyTorch compares, so none of it may stay unwritten.
            records, steps = self._planner.records(0, True), self._planner.steps
            records = records.at(slot=0, unit=Span(0, self._network.record_length))
            self._schedule.copy(None, records.stepped("time", -1, 2, cast(int, steps + 1)))
        self._planner.forward(is_training)

    def backward(self) -> None:
        order, block = ("term", "gate", "unit"), ("term", self._panel)
        for name, parameter in self._recurrent.items():
            self._join(f"weights_{name}", parameter, order, block)
        if "diff_src_layer" in self._views:
            self._join("weights_layer", "weight_ih", order, block)
        sums, equations = self._bias_sums(), self._network.cell.equations
        if biases := self._views.get("diff_bias"):
            self._views["diff_bias"] = sums
        self._planner.backward(overwrites=True)
        if biases:
            gates = equations.gates
            self._schedule.copy(sums.resized({"gate": gates}), biases)
            if equations.second_bias:
                self._schedule.copy(sums.at(gate=gates), biases.at(side=1, gate=gates - 1))

    def _join(
        self, name: str, parameter: str, order: Sequence[str], block: tuple[str, int]
    ) -> None:
        """Packs two directions into one tensor. `Planner` decides about a lone one."""
        first, second = self._views[parameter], self._views.get(parameter + SUFFIXES[1])
        whole = first.with_axes(direction=Axis(1, 0))
        if second:
            sizes = {"direction": 2, **{axis: first[axis].size for axis in order}}
            whole = scratch(f"both_{parameter}", self._dtype, sizes, block)
            self._schedule.copy(first, whole.at(direction=0))
            self._schedule.copy(second, whole.at(direction=1))
        self._views[name] = whole

    def _add_biases(self) -> None:
        """A GRU's last gate keeps its two apart, because the reset gate scales one of them."""
        self._views["bias"] = bias = self._bias_sums()
        equations = self._network.cell.equations
        last = equations.gates - 1
        added = Span(0, last if equations.second_bias else equations.gates)
        for direction, suffix in enumerate(SUFFIXES[: self._network.directions]):
            rows = bias.at(direction=direction)
            pair = self._views[f"bias_ih{suffix}"], self._views[f"bias_hh{suffix}"]
            self._schedule.map(operator.add, *(view.at(gate=added) for view in (rows, *pair)))
            if equations.second_bias:
                for side, view in enumerate(pair):
                    self._schedule.copy(view.at(gate=last), rows.at(gate=last + side))

    def _bias_sums(self) -> View:
        network = self._network
        sizes = {"direction": network.directions, "gate": network.bias_rows, "unit": network.units}
        return scratch("bias_sums", self._dtype, sizes)
