"""Plans both passes of a recurrent layer, as matrix products and copies round the time loop."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, clamp, minimum
from jitdnn.codegen.kernel import WORKERS, KernelBuilder
from jitdnn.codegen.target import Target
from jitdnn.codegen.tile import TileShape
from jitdnn.codegen.tiling import Span, even_size, even_tiles, tiles
from jitdnn.codegen.view import Axis, Buffer, View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import rnn_direction
from jitdnn.core.traced_math import where
from jitdnn.primitives.lowering import Lowering, laid_out, row_major
from jitdnn.primitives.product.planner import plan_product
from jitdnn.primitives.register_tiles import most_rows, panel_vectors, panel_width, unroll_for
from jitdnn.primitives.rnn.cells import Cell
from jitdnn.primitives.rnn.recurrence import Backward, Recurrence
from jitdnn.primitives.steps import Sum

# A thread's share of one step must outlast the wait for the others by this much.
_CYCLES_PER_SHARE = 4000
_RUN_TIME = ("time", "batch")
_AXES = {
    "layer": ("time", "batch", "unit"),
    "iter": ("layer", "direction", "batch", "unit"),
    "iter_c": ("layer", "direction", "batch", "unit"),
    "weights": ("layer", "direction", "term", "gate", "unit"),
    "bias": ("layer", "direction", "gate", "unit"),
}
_STATE_NAMES = {"h": "iter", "c": "iter_c"}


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
    chosen, panel = (
        {name: row_major(md) for name, md in tensors.items()},
        panel_width(target, dtype),
    )
    for name, md in tensors.items():
        if name.startswith("weights") and "diff_src_layer" in tensors:
            chosen[name] = laid_out(md, range(5), ((2, panel),))
        elif name.endswith("weights_layer"):
            chosen[name] = laid_out(md, (0, 1, 3, 4, 2), ((4, panel),))
        elif name.endswith("weights_iter"):
            width = _forward_panel(network.cell, target, dtype)
            is_together = len(network.cell.equations.forward) == 1
            chosen[name] = laid_out(
                md, (0, 1, 4, 2, 3) if is_together else (0, 1, 3, 4, 2), ((4, width),)
            )
    return chosen


def _forward_panel(cell: Cell, target: Target, dtype: data_type) -> int:
    """The units in a tile, which has a vector or more of them for each gate of a stage."""
    gates = min(len(stage.gates) for stage in cell.equations.forward)
    widest = max(len(stage.gates) for stage in cell.equations.forward)
    vectors = max(1, min(panel_vectors(target) // gates, 4 // widest))
    return vectors * target.lanes(dtype)


class Planner:
    def __init__(self, lowering: Lowering, network: Network) -> None:
        self.lowering, self.network, self.equations = lowering, network, network.cell.equations
        self.src = self._tensor("src_layer")
        self.dtype, self.steps, self.batch = (
            self.src.dtype,
            self.src["time"].size,
            self.src["batch"].size,
        )
        self.sizes = {"direction": network.directions, "time": self.steps, "batch": self.batch}
        self.mask: View | None = None
        lengths = lowering.optional_view("seq_lengths", ["batch"], _RUN_TIME)
        if lengths and lowering.elements(self.src):
            self.mask = scratch("mask", self.dtype, {"time": self.steps, "batch": self.batch})
            lowering.add(_Mask(lengths, self.mask), lowering.elements(self.mask))

    def forward(self, is_training: bool) -> None:
        lowering, equations, network = self.lowering, self.equations, self.network
        gates = Span(0, equations.gates)
        with lowering.repeated("layer", network.layers) as layer:
            records = self._records(layer, is_training)
            inputs = self._layer_input(layer, self._records(layer - 1, is_training))
            bias = self._optional("bias", layer)
            sums = records.at(slot=gates).renamed(slot="gate")
            weights = self._tensor("weights_layer").at(layer=layer)
            self._multiply(
                inputs, weights, sums, bias and bias.at(gate=gates), ("row", "unit", "term")
            )
            for state in equations.states:
                given = self._optional(f"src_{_STATE_NAMES[state]}", layer)
                initial = self._slot(self._shifted(records, -1, self.steps), state).at(time=0)
                size = network.state_units if state == "h" else network.units
                lowering.copy(given, initial.resized({"unit": size}))
            second_bias = bias.at(gate=gates.stop) if bias and equations.second_bias else None
            self._recur(records, layer, second_bias, None)
            for state in equations.states:
                if final := self._optional(f"dst_{_STATE_NAMES[state]}", layer):
                    last = self._slot(self._shifted(records, self.steps - 1, 0), state)
                    lowering.copy(last.at(time=0), final)

        hidden = self._slot(self._records(network.layers - 1, is_training), "h")
        dst = self._tensor("dst_layer")
        if network.direction is rnn_direction.bidirectional_sum:
            self._masked_copy(dst, hidden.at(direction=0), hidden.at(direction=1))
            return
        for direction in range(network.directions):
            self._masked_copy(self._half(dst, direction), hidden.at(direction=direction))

    def backward(self, overwrites: bool) -> None:
        lowering, equations, network = self.lowering, self.equations, self.network
        above = self._sequence("diff_layer", network.units)
        for direction in range(network.directions):
            lowering.copy(
                self._half(self._tensor("diff_dst_layer"), direction), above.at(direction=direction)
            )
        below = self._sequence("diff_layer", self.src["unit"].size)
        slots = {"slot": len(equations.gradient_slots), "unit": network.units}
        gradients = scratch("diff_gates", self.dtype, self.sizes | slots)
        states = {"slot": len(equations.states), "unit": network.units}
        carry = scratch(
            "carry", self.dtype, {"direction": network.directions, "batch": self.batch} | states
        )

        with lowering.repeated("depth", network.layers) as depth:
            layer = network.layers - 1 - depth
            records = self._records(layer, True)
            for slot, state in enumerate(equations.states):
                lowering.copy(
                    self._optional(f"diff_dst_{_STATE_NAMES[state]}", layer), carry.at(slot=slot)
                )
            self._recur(records, layer, None, Backward(gradients, carry, above))
            self._state_gradients(layer, gradients, carry)
            self._weight_gradients(layer, records, gradients, overwrites)
            weights = self._tensor("weights_layer").at(layer=layer)
            self._through(self._gates(gradients, 0, equations.gates), weights, below, None)

        halves = [below.at(direction=direction) for direction in range(network.directions)]
        self._masked_copy(self._tensor("diff_src_layer"), *halves)

    def _state_gradients(self, layer: Index, gradients: View, carry: View) -> None:
        if cell := self._optional("diff_src_iter_c", layer):
            self.lowering.copy(carry.at(slot=1), cell)
        if (hidden := self._optional("diff_src_iter", layer)) is None:
            return
        if self.steps == 0:
            self.lowering.copy(carry.at(slot=0), hidden)
            return
        slot, gates, _ = self.equations.backward[0]
        first = self._shifted(gradients, 0, self.steps - 1).at(time=0)
        through = self._gates(first, self.equations.gradient_slots.index(slot), len(gates))
        weights = self._tensor("weights_iter").at(layer=layer, gate=Span(0, len(gates)))
        direct = carry.at(slot=0) if self.network.state_units == self.network.units else None
        self._through(through, weights, hidden, direct)

    def _weight_gradients(
        self, layer: Index, records: View, gradients: View, overwrites: bool
    ) -> None:
        equations, names = self.equations, self.equations.gradient_slots
        inputs = self._layer_input(layer, self._records(layer - 1, True))
        # Packed once, the gate gradients serve every product here.
        sizes = {name: gradients[name].size for name in ("direction", "slot", "unit", *_RUN_TIME)}
        block = "unit", panel_width(self.lowering.target, self.dtype)
        self.lowering.copy(gradients, gradients := scratch("gate_panels", self.dtype, sizes, block))
        products = [("layer", inputs, 0, range(equations.gates))]
        for number, (stage, back) in enumerate(
            zip(equations.forward, equations.backward, strict=True)
        ):
            operand = self._slot(records if number else self._shifted(records, -1, 1), stage.slot)
            operand = operand.resized({"unit": self.network.state_units}).renamed(unit="term")
            products.append(("iter", operand, names.index(back.slot), stage.gates))
        for name, operand, slot, gates in products:
            total = self._tensor(f"diff_weights_{name}").at(
                layer=layer, gate=Span(gates.start, len(gates))
            )
            terms = self._gates(gradients, slot, len(gates))
            self._multiply(
                operand, terms, total, None if overwrites else total, ("term", "unit", "row")
            )

        if (bias := self._optional("diff_bias", layer)) is None:
            return
        rows = [(0, 0, equations.gates)]
        rows += (
            [(equations.gates, names.index(equations.second_bias), 1)]
            if equations.second_bias
            else []
        )
        for row, slot, count in rows:
            total, terms = bias.at(gate=Span(row, count)), self._gates(gradients, slot, count)
            if elements := self.lowering.elements(terms):
                self.lowering.add(
                    Sum(terms, total, Epilogue().after_adding(None if overwrites else total)),
                    elements / 4,
                )
            elif overwrites:
                self.lowering.copy(None, total)

    def _recur(
        self, records: View, layer: Index, second_bias: View | None, backward: Backward | None
    ) -> None:
        lowering, target, network = self.lowering, self.lowering.target, self.network
        batch, lanes = lowering.value(self.batch), target.lanes(self.dtype)
        if not batch or self.steps == 0:
            return
        weights = self._tensor("weights_iter").at(layer=layer)
        if backward:
            weights = weights.renamed(term="unit", unit="term")
            panel, gates, order = panel_width(target, self.dtype), 1, ("unit", "gate", "term")
        else:
            panel = _forward_panel(network.cell, target, self.dtype)
            gates = max(len(stage.gates) for stage in self.equations.forward)
            order = (
                ("unit", "term", "gate")
                if len(self.equations.forward) == 1
                else ("gate", "unit", "term")
            )
        is_panels = weights["unit"].step == 1 and weights["unit"].run(0) == panel
        if not is_panels or weights["term"].blocks:
            sizes = {name: weights[name].size for name in ("direction", *order)}
            lowering.copy(
                weights,
                weights := scratch("packed_weights_iter", self.dtype, sizes, ("unit", panel)),
            )

        vectors = gates * panel // lanes
        rows = even_size(batch, most_rows(target, vectors))
        # With few samples, more panels at once give enough independent sums.
        panels = max(1, 8 // (rows * vectors))
        samples, units = even_tiles(self.batch, rows), tiles(network.units, panel * panels)

        # Weights that overflow L2 are shared out first, and otherwise the samples are.
        elements = lowering.elements(weights) // network.directions
        cycles = max(batch, 4) * elements // (2 * lanes)
        most = lowering.run_time_size("step.workers", max(1, cycles // _CYCLES_PER_SHARE))
        most, threads = minimum(most, units.count), ceil_div(WORKERS, network.directions)
        if elements * self.dtype.itemsize > target.l2_bytes:
            by_unit = minimum(threads, most)
            by_sample = clamp(threads // by_unit, 1, samples.count)
        else:
            by_sample = minimum(threads, samples.count)
            by_unit = clamp(threads // by_sample, 1, most)
        is_reversed = network.direction is rnn_direction.unidirectional_right2left
        step = Recurrence(
            network.cell,
            records,
            weights,
            second_bias,
            self.mask,
            backward,
            is_reversed,
            samples.in_blocks(by_sample),
            units.in_blocks(by_unit),
            unroll_for(target),
        )
        lowering.add(step, cycles * lowering.value(self.steps) * network.directions)

    def _multiply(
        self, a: View, b: View, result: View, bias: View | None, axes: tuple[str, str, str]
    ) -> None:
        """A product over all steps at once, and over all gates at once where they merge."""
        views = [
            v and (v.merged("row", _RUN_TIME) if "time" in v.axes else v)
            for v in (a, b, result, bias)
        ]
        merged = [
            v and (v.merged("unit", ["gate", "unit"]) if "gate" in v.axes else v) for v in views
        ]
        if merged.count(None) == views.count(None):
            views = merged
        left, right, out = cast(list[View], views[:3])
        plan_product(self.lowering, left, right, out, Epilogue().after_adding(views[3]), axes=axes)

    def _through(self, gradients: View, weights: View, result: View, addend: View | None) -> None:
        """Takes gate gradients back through weights, to the units that those read."""
        if not weights.merged("sum", ["gate", "unit"]):
            sizes = {name: weights[name].size for name in ("direction", "term", "gate", "unit")}
            self.lowering.copy(weights, weights := scratch("dense_weights", self.dtype, sizes))
        a, b = (cast(View, v.merged("sum", ["gate", "unit"])) for v in (gradients, weights))
        rows = "row" if "time" in a.axes else "batch"
        self._multiply(a, b.renamed(term="unit"), result, addend, (rows, "unit", "sum"))

    def _layer_input(self, layer: Index, previous: View) -> View:
        inputs = self._sequence("layer_input", self.src["unit"].size)
        with self.lowering.when(layer < 1):
            self._masked_copy(inputs, self.src)
        with self.lowering.when(layer > 0):
            self.lowering.copy(self._slot(previous, "h"), inputs)
        return inputs.renamed(unit="term")

    def _masked_copy(self, destination: View, *terms: View) -> None:
        """The sum of one or two views, and zero past each sample's end."""
        if self.mask:
            self.lowering.apply(
                lambda mask, first, *rest: where(mask > 0, sum(rest, first), 0),
                destination,
                self.mask,
                *terms,
            )
        elif terms[1:]:
            self.lowering.apply(operator.add, destination, *terms)
        else:
            self.lowering.copy(terms[0], destination)

    def _records(self, layer: Index, is_training: bool) -> View:
        """One layer's records. In inference every layer uses the same scratch."""
        network = self.network
        step = self.batch * network.record_length
        sequence = (self.steps + 2) * step
        axes = {
            "direction": Axis(network.directions, sequence),
            "time": Axis(self.steps, step),
            "batch": Axis(self.batch, network.record_length),
            "slot": Axis(len(self.equations.slots), network.units),
            "unit": Axis(network.units, 1),
        }
        if is_training:
            return View(
                Buffer("workspace", self.dtype), axes, layer * network.directions * sequence + step
            )
        return View(Buffer("records", self.dtype, network.directions * sequence), axes, step)

    def _shifted(self, view: View, left_to_right: Index, right_to_left: Index) -> View:
        """Moved along time, by a distance for each way that a direction may run."""
        stride, axis = view["time"].stride, view["direction"]
        is_reversed = self.network.direction is rnn_direction.unidirectional_right2left
        first = right_to_left if is_reversed else left_to_right
        direction = Axis(axis.size, axis.stride + (right_to_left - first) * stride)
        return replace(view, offset=view.offset + first * stride).with_axes(direction=direction)

    def _half(self, layer: View, direction: int) -> View:
        """One direction's units of the top layer's output, or of its gradient."""
        is_split = self.network.direction is rnn_direction.bidirectional_concat
        return layer.at(unit=Span(direction * self.network.units * is_split, self.network.units))

    def _slot(self, records: View, name: str) -> View:
        return records.at(slot=self.equations.slots.index(name))

    @staticmethod
    def _gates(gradients: View, first: int, count: int) -> View:
        return gradients.at(slot=Span(first, count)).renamed(slot="gate")

    def _sequence(self, name: str, units: Index) -> View:
        return scratch(name, self.dtype, self.sizes | {"unit": units})

    def _tensor(self, name: str) -> View:
        return cast(View, self._view(name))

    def _optional(self, name: str, layer: Index) -> View | None:
        view = self._view(name)
        return view and view.at(layer=layer)

    def _view(self, name: str) -> View | None:
        role = name.removeprefix("diff_").removeprefix("src_").removeprefix("dst_")
        return self.lowering.optional_view(name, _AXES.get(role, _AXES["weights"]), _RUN_TIME)


@dataclass(frozen=True)
class _Mask:
    """Writes each sample's length minus each time, which is positive within the sample."""

    lengths: View
    mask: View

    def emit(self, k: KernelBuilder) -> None:
        shape = TileShape(k, {"batch": 1}, "batch", 1, data_type.f64)
        for task in k.parallel("mask", time=self.mask["time"].size):
            time = k.integer(task["time"]).cast("sitofp", "double").broadcast(1)
            for sample in k.range("batch", self.mask["batch"].size):
                length = shape.load(self.lengths.at(batch=sample))
                length.map(time.__rsub__).store(self.mask.at(**task, batch=sample))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return "Mark the steps that lie within each sample's length."
