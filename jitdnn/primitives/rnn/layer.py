"""One recurrent layer on PyTorch's parameters as they lie: the private primitive behind `ops`.

Each direction has its own matrices and two biases. The kernel has to pack the weights anyway, so
it gathers the directions as it does so, and a pass stays one native call.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind, rnn_direction
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.kernels.recurrence.cells import Cell
from jitdnn.kernels.recurrence.network import Network, forward_panel
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import ABSENT, OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.rnn.planner import Planner
from jitdnn.primitives.types import common_float_type

PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_RESULTS = ("dst_layer", "dst_iter", "dst_iter_c", "workspace")
_GRADIENTS = ("diff_src", "diff_weights", "diff_bias")


def parameter_name(parameter: str, direction: int) -> str:
    """The argument that holds one of a direction's `PARAMETERS`."""
    return f"multiple_src_{direction * len(PARAMETERS) + PARAMETERS.index(parameter)}"


class rnn_layer(primitive):
    """Either pass. The caller checks the dims and the lengths, and leaves out what it can spare.

    States are (directions, samples, units). Gradients of the weights have the directions stacked,
    and that of the biases is (2, directions, gates x units), with `bias_ih` first. The
    workspace is f32 beside bf16 or f16 tensors.
    """

    kind = primitive_kind.rnn

    @dataclass(frozen=True)
    class desc(OperationDesc):
        prop_kind: PropKind
        cell: Cell
        tensors: tuple[tuple[str, MemoryDesc], ...]

        def _get(self, name: str) -> MemoryDesc:
            return dict(self.tensors).get(name, ABSENT)

        @property
        def _network(self) -> Network:
            units = self._get(parameter_name("weight_hh", 0)).dims[1]
            is_one_way = self._get(parameter_name("weight_hh", 1)).is_zero()
            direction = "unidirectional_left2right" if is_one_way else "bidirectional_concat"
            return Network(self.cell, rnn_direction[direction], 1, units, units)

    class primitive_desc(PrimitiveDesc):
        _value_checked = frozenset[int]()

        @classmethod
        def _arguments(cls, desc: Any) -> tuple[Sequence[str], Sequence[str]]:
            written = _GRADIENTS if desc.prop_kind is PropKind.backward else _RESULTS
            outputs = [name for name, _ in desc.tensors if name.startswith(written)]
            return [name for name, _ in desc.tensors if name not in outputs], outputs

        @classmethod
        def _choose_layouts(
            cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
        ) -> Mapping[str, MemoryDesc]:
            numbers = {name: md for name, md in tensors.items() if name != "seq_lengths"}
            dtype, workspace = common_float_type(cls._name(), numbers), tensors.get("workspace")
            if workspace is not None and workspace.data_type is not dtype:
                raise InvalidArgumentsError(
                    f"{cls._name()}: workspace is {workspace.data_type.name}, not {dtype.name}"
                )
            return tensors

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            planner = _LayerPlanner(lowering, desc._network)
            if desc.prop_kind is PropKind.backward:
                planner.backward(overwrites=True)
            else:
                planner.forward(desc.prop_kind is PropKind.forward_training)

        def _problem(self) -> str:
            steps, batch, inputs = self._desc._get("src_layer").dims
            units = self._desc._get(parameter_name("weight_hh", 0)).dims[1]
            return f"l1t{steps}mb{batch}sic{units}slc{inputs}dhc{units}"


class _LayerPlanner(Planner):
    """Shows the usual planner DNNL's tensors, which are views of the arguments or scratch."""

    def __init__(self, lowering: Lowering, network: Network) -> None:
        self._made: dict[str, View] = {}
        super().__init__(lowering, network)
        self._panel = panel_width(lowering.target, self.dtype)

    def forward(self, is_training: bool) -> None:
        panel = forward_panel(self.network.cell, self.lowering.target, self.dtype)
        self._gather("layer", "weight_ih", ("gate", "unit", "term"), ("unit", self._panel))
        self._gather("iter", "weight_hh", ("unit", "term", "gate"), ("unit", panel))
        if self._parameter("bias_ih", 0):
            self._add_biases()
        if is_training:
            # The workspace is a result that PyTorch compares, so none of it may stay unwritten.
            ends = self._records(0, True).stepped("time", -1, 2, cast(int, self.steps + 1))
            self.lowering.copy(None, ends)
        super().forward(is_training)

    def backward(self, overwrites: bool) -> None:
        order, block = ("term", "gate", "unit"), ("term", self._panel)
        self._gather("iter", "weight_hh", order, block)
        if self._view("diff_src_layer"):
            self._gather("layer", "weight_ih", order, block)
        if biases := self._split("diff_bias", ["side", "direction", "unit"]):
            self._made["diff_bias"] = self._bias_rows("bias_sums")
        super().backward(overwrites)
        if biases:
            sums, gates = self._made["diff_bias"], self.equations.gates
            self.lowering.copy(sums.resized({"gate": gates}), biases)
            if self.equations.second_bias:
                self.lowering.copy(sums.at(gate=gates), biases.at(side=1, gate=gates - 1))

    def _gather(
        self, role: str, parameter: str, order: Sequence[str], block: tuple[str, int]
    ) -> None:
        """Packs two directions into one tensor. The usual planner decides about a lone one."""
        first, second = cast(View, self._parameter(parameter, 0)), self._parameter(parameter, 1)
        whole = first.with_axes(direction=Axis(1, 0))
        if second:
            sizes = {"direction": 2, **{axis: first[axis].size for axis in order}}
            whole = scratch(f"both_{parameter}", self.dtype, sizes, block)
            self.lowering.copy(first, whole.at(direction=0))
            self.lowering.copy(second, whole.at(direction=1))
        self._made[f"weights_{role}"] = whole

    def _add_biases(self) -> None:
        """A GRU's last gate keeps its two apart, because the reset gate scales one of them."""
        self._made["bias"] = bias = self._bias_rows("bias_sums")
        gates = self.equations.gates
        added = Span(0, gates - bool(self.equations.second_bias))
        for direction in range(self.network.directions):
            rows = bias.at(direction=direction)
            pair = [cast(View, self._parameter(name, direction)) for name in PARAMETERS[2:]]
            self.lowering.apply(operator.add, *(view.at(gate=added) for view in (rows, *pair)))
            for side, view in enumerate(pair if self.equations.second_bias else ()):
                self.lowering.copy(view.at(gate=gates - 1), rows.at(gate=gates - 1 + side))

    def _bias_rows(self, name: str) -> View:
        rows = self.equations.gates + bool(self.equations.second_bias)
        sizes = {"direction": self.network.directions, "gate": rows, "unit": self.network.units}
        return scratch(name, self.dtype, sizes)

    def _parameter(self, parameter: str, direction: int) -> View | None:
        axes = ["unit", "term"] if parameter.startswith("weight") else ["unit"]
        return self._split(parameter_name(parameter, direction), axes)

    def _split(self, name: str, axes: Sequence[str]) -> View | None:
        """An argument whose axis of units runs through all the gates."""
        if (view := self.lowering.optional_view(name, axes)) is None:
            return None
        units, stride = self.network.units, view["unit"].stride
        return view.with_axes(
            gate=Axis(self.equations.gates, units * stride), unit=Axis(units, stride)
        )

    def _view(self, name: str) -> View | None:
        if name in self._made:
            return self._made[name]
        if name.startswith("diff_weights"):
            return self._split(name, ["direction", "unit", "term"])
        if "_iter" in name:
            return self.lowering.optional_view(name, ["direction", "batch", "unit"], ["batch"])
        return super()._view(name)
