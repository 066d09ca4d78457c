"""Plans both passes of a recurrent layer, as matrix products and copies round the time loop."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, Buffer, View, coordinate, scratch
from jitdnn.core.enums import rnn_direction
from jitdnn.core.traced_math import where
from jitdnn.kernels import costs
from jitdnn.kernels.product.planner import plan_product
from jitdnn.kernels.recurrence.network import Network
from jitdnn.kernels.recurrence.step import Backward
from jitdnn.kernels.recurrence.step_planner import plan_recurrence
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.steps import Sum

_ROWS = ("time", "batch")
_STATE_NAMES = {"h": "iter", "c": "iter_c"}


class Planner:
    """`views` has DNNL's tensors by their names, such as `src_layer` and `diff_weights_iter`.

    Sequences have the axes time, batch and unit; states have layer, direction, batch and unit; and
    weights have layer, direction, term, gate and unit. A projection has one gate, and peepholes
    have no term. A lone layer needs no axis of layers.
    """

    def __init__(self, schedule: Schedule, network: Network, views: Mapping[str, View]) -> None:
        self.schedule, self.network, self.equations = schedule, network, network.cell.equations
        self.views, self.src = views, views["src_layer"]
        # That of all scratch and of the workspace, however narrow the tensors are.
        self.dtype = compute_type(self.src.dtype)
        self.steps, self.batch = self.src["time"].size, self.src["batch"].size
        self.sizes = {"direction": network.directions, "time": self.steps, "batch": self.batch}
        self.mask: View | None = None
        if "seq_lengths" in views and schedule.elements(self.src):
            # It is positive within each sample's length.
            self.mask = scratch("mask", self.dtype, {"time": self.steps, "batch": self.batch})
            times = coordinate("time", self.steps)
            schedule.map(operator.sub, self.mask, views["seq_lengths"], times)

    def forward(self, is_training: bool) -> None:
        schedule, equations, network = self.schedule, self.equations, self.network
        gates = Span(0, equations.gates)
        with schedule.repeated("layer", network.layers) as layer:
            records = self.records(layer, is_training)
            inputs = self._layer_input(layer, self.records(layer - 1, is_training))
            bias = self._optional("bias", layer)
            sums = records.at(slot=gates).renamed(slot="gate")
            weights = self.views["weights_layer"].at(layer=layer)
            self._multiply(
                inputs, weights, sums, bias and bias.at(gate=gates), ("row", "unit", "term")
            )
            for state in equations.states:
                given = self._optional(f"src_{_STATE_NAMES[state]}", layer)
                initial = self._slot(self._shifted(records, -1, self.steps), state).at(time=0)
                size = network.state_units if state == "h" else network.units
                schedule.copy(given, initial.resized({"unit": size}))
            second_bias = bias.at(gate=gates.stop) if bias and equations.second_bias else None
            self._recur(layer, records, second_bias)
            for state in equations.states:
                if final := self._optional(f"dst_{_STATE_NAMES[state]}", layer):
                    last = self._slot(self._shifted(records, self.steps - 1, 0), state)
                    schedule.copy(last.at(time=0), final)

        hidden = self._slot(self.records(network.layers - 1, is_training), "h")
        dst = self.views["dst_layer"]
        if network.direction is rnn_direction.bidirectional_sum:
            self._masked_copy(dst, hidden.at(direction=0), hidden.at(direction=1))
            return
        for direction in range(network.directions):
            self._masked_copy(self._half(dst, direction), hidden.at(direction=direction))

    def backward(self, overwrites: bool) -> None:
        schedule, equations, network = self.schedule, self.equations, self.network
        above = self._sequence("diff_layer", network.outputs)
        diff_src, diff_dst = self.views.get("diff_src_layer"), self.views.get("diff_dst_layer")
        # Even a lone layer copies this. Its time loop would wait for each line of the original.
        for direction in range(network.directions):
            half = diff_dst and self._half(diff_dst, direction)
            schedule.copy(half, above.at(direction=direction))
        below = self._sequence("diff_layer", self.src["unit"].size)
        if diff_src and (in_place := self._in_place_of(below, diff_src)):
            below = in_place
        gradients = self._gradient_records()
        states = {"slot": len(equations.states), "unit": max(network.units, network.outputs)}
        carry = scratch(
            "carry", self.dtype, {"direction": network.directions, "batch": self.batch} | states
        )

        with schedule.repeated("depth", network.layers) as depth:
            layer = network.layers - 1 - depth
            records = self.records(layer, True)
            for state in equations.states:
                given = self._optional(f"diff_dst_{_STATE_NAMES[state]}", layer)
                schedule.copy(given, self._slot(carry, state, equations.states))
            self._recur(layer, records, backward=Backward(gradients, carry, above))
            self._state_gradients(layer, gradients, carry)
            if self.views.get("diff_weights_layer"):
                self._weight_gradients(layer, records, gradients, overwrites)
            if diff_src is None:  # Only a lone layer may leave it out.
                return
            weights = self.views["weights_layer"].at(layer=layer)
            self._through(self._gates(gradients, 0, equations.gates), weights, below, None)

        if below.buffer != diff_src.buffer:
            halves = [below.at(direction=direction) for direction in range(network.directions)]
            self._masked_copy(diff_src, *halves)

    def _recur(
        self,
        layer: Index,
        records: View,
        second_bias: View | None = None,
        backward: Backward | None = None,
    ) -> None:
        weights = self.views["weights_iter"].at(layer=layer)
        further = (self._optional(f"weights_{name}", layer) for name in ("peephole", "projection"))
        plan_recurrence(
            self.schedule,
            self.network,
            records,
            weights,
            self.mask,
            second_bias,
            backward,
            *further,
        )

    def _gradient_records(self) -> View:
        """The last slot may be a projected state's, which has a size of its own."""
        slots, units = len(self.equations.gradient_slots), self.network.units
        length = (slots - 1) * units + self.network.outputs
        space = scratch("diff_gates", self.dtype, self.sizes | {"element": length})
        return space.split("element", {"slot": slots, "unit": units})

    def _state_gradients(self, layer: Index, gradients: View, carry: View) -> None:
        network, states = self.network, self.equations.states
        if cell := self._optional("diff_src_iter_c", layer):
            self.schedule.copy(self._slot(carry, "c", states), cell)
        if (hidden := self._optional("diff_src_iter", layer)) is None:
            return
        if self.steps == 0:
            self.schedule.copy(self._slot(carry, "h", states), hidden)
            return
        slot, gates, *_ = self.equations.backward[0]
        first = self._shifted(gradients, 0, self.steps - 1).at(time=0)
        through = self._gates(first, self.equations.gradient_slots.index(slot), len(gates))
        weights = self.views["weights_iter"].at(layer=layer, gate=Span(0, len(gates)))
        direct = self._slot(carry, "h", states) if network.state_units == network.outputs else None
        self._through(through, weights, hidden, direct)

    def _weight_gradients(
        self, layer: Index, records: View, gradients: View, overwrites: bool
    ) -> None:
        equations, names = self.equations, self.equations.gradient_slots
        inputs = self._layer_input(layer, self.records(layer - 1, True))
        # Packed once, the gate gradients serve every product with the gates' weights.
        count = names.index(equations.backward[0].slot) + equations.gates
        gated = gradients.resized({"slot": count})
        sizes = {name: gated[name].size for name in ("direction", "slot", "unit", *_ROWS)}
        block = "unit", panel_width(self.schedule.target, self.dtype)
        panels = scratch("gate_panels", self.dtype, sizes, block)
        self.schedule.copy(gated, panels)
        products = [("layer", inputs, self._gates(panels, 0, equations.gates), 0)]
        for stage, back in zip(equations.forward, equations.backward, strict=True):
            if stage.is_first:
                operand = self._slot(self._shifted(records, -1, 1), stage.slot)
                operand = operand.resized({"unit": self.network.state_units})
            else:
                operand = self._slot(records, stage.slot)
            if stage.weights == "projection":
                terms = self._slot(gradients, back.slot, names).with_axes(gate=Axis(1, 0))
            else:
                terms = self._gates(panels, names.index(back.slot), len(stage.gates))
            products.append((stage.weights, operand.renamed(unit="term"), terms, stage.gates.start))
        for name, operand, terms, first in products:
            total = self.views[f"diff_weights_{name}"]
            total = total.at(layer=layer, gate=Span(first, terms["gate"].size))
            self._multiply(
                operand, terms, total, None if overwrites else total, ("term", "unit", "row")
            )

        # Each of these rows is the sum of a gradient slot.
        rows = []
        if bias := self._optional("diff_bias", layer):
            rows.append((bias.resized({"gate": equations.gates}), panels, names[0]))
            if equations.second_bias:
                rows.append((bias.at(gate=Span(equations.gates, 1)), panels, equations.second_bias))
        if peepholes := self._optional("diff_weights_peephole", layer):
            rows.append((peepholes, gradients, equations.peepholes[0]))
        for total, source, slot in rows:
            terms = self._gates(source, names.index(slot), total["gate"].size)
            if elements := self.schedule.elements(terms):
                step = Sum(terms, total, Epilogue().after_adding(None if overwrites else total))
                self.schedule.add(step, costs.sum_cycles(self.schedule.target, elements))
            elif overwrites:
                self.schedule.copy(None, total)

    def _multiply(
        self, a: View, b: View, result: View, bias: View | None, axes: tuple[str, str, str]
    ) -> None:
        """A product over all steps at once, and over all gates at once where they merge."""
        views = [
            v and (v.merged("row", _ROWS) if "time" in v.axes else v) for v in (a, b, result, bias)
        ]
        merged = [
            v and (v.merged("unit", ["gate", "unit"]) if "gate" in v.axes else v) for v in views
        ]
        if merged.count(None) == views.count(None):
            views = merged
        left, right, out = cast(list[View], views[:3])
        plan_product(self.schedule, left, right, out, Epilogue().after_adding(views[3]), axes=axes)

    def _through(self, gradients: View, weights: View, result: View, addend: View | None) -> None:
        """Takes gate gradients back through weights, to the units that those read."""
        if not weights.merged("sum", ["gate", "unit"]):
            sizes = {name: weights[name].size for name in ("direction", "term", "gate", "unit")}
            scattered, weights = weights, scratch("dense_weights", self.dtype, sizes)
            self.schedule.copy(scattered, weights)
        a, b = (cast(View, v.merged("sum", ["gate", "unit"])) for v in (gradients, weights))
        rows = "row" if "time" in a.axes else "batch"
        self._multiply(a, b.renamed(term="unit"), result, addend, (rows, "unit", "sum"))

    def _layer_input(self, layer: Index, previous: View) -> View:
        inputs = self._sequence("layer_input", self.src["unit"].size)
        if in_place := self._in_place_of(inputs, self.src):
            return in_place.renamed(unit="term")
        with self.schedule.when(layer < 1):
            self._masked_copy(inputs, self.src)
        with self.schedule.when(layer > 0):
            self.schedule.copy(self._slot(previous, "h"), inputs)
        return inputs.renamed(unit="term")

    def _in_place_of(self, sequence: View, tensor: View) -> View | None:
        """The tensor as a lone layer's `sequence` of scratch, if a copy would change nothing."""
        is_lone = self.network.layers == self.network.directions == 1
        if not is_lone or self.mask or tensor.dtype is not sequence.dtype:
            return None
        for name, axis in tensor.axes.items():
            if axis.size != 1 and axis != sequence[name]:
                return None
        return View(tensor.buffer, sequence.axes, tensor.offset)

    def _masked_copy(self, destination: View, *terms: View) -> None:
        """The sum of one or two views, and zero past each sample's end."""
        if self.mask:
            self.schedule.map(
                lambda mask, first, *rest: where(mask > 0, sum(rest, first), 0),
                destination,
                self.mask,
                *terms,
            )
        elif terms[1:]:
            self.schedule.map(operator.add, destination, *terms)
        else:
            self.schedule.copy(terms[0], destination)

    def records(self, layer: Index, is_training: bool) -> View:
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
        units, is_split = (
            self.network.outputs,
            self.network.direction is rnn_direction.bidirectional_concat,
        )
        return layer.at(unit=Span(direction * units if is_split else 0, units))

    def _slot(self, records: View, name: str, slots: Sequence[str] = ()) -> View:
        """By default the slots are those of the forward pass's records."""
        units = self.network.outputs if name == "h" else self.network.units
        return records.at(slot=(slots or self.equations.slots).index(name), unit=Span(0, units))

    @staticmethod
    def _gates(gradients: View, first: int, count: Index) -> View:
        return gradients.at(slot=Span(first, count)).renamed(slot="gate")

    def _sequence(self, name: str, units: Index) -> View:
        return scratch(name, self.dtype, self.sizes | {"unit": units})

    def _optional(self, name: str, layer: Index) -> View | None:
        view = self.views.get(name)
        return view and view.at(layer=layer)
