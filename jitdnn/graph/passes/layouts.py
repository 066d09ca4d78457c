"""Gives each value its place in a buffer. Sizes and strides may be symbols.

- A view takes no buffer. A reshape that no strides can express gets a copy.
- A kernel writes straight into an output's array, even through reshapes and transposes.
- In the same way, it writes straight into its part of a concatenation. Other parts get a copy each.
- Convolutions write the layout that suits them, and other kernels follow what they read, so a
  network changes layout only in its first and last layers.
- But a kernel that can spare a later reshape its copy writes the layout that does so.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from jitdnn.core.data_types import data_type_of
from jitdnn.core.descriptor import described
from jitdnn.core.layout import Ints
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.sizes import examples_of
from jitdnn.operators.compute import Compute
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.copies import Concat, Reorder
from jitdnn.operators.eager import Array
from jitdnn.operators.layouts import channels_last
from jitdnn.operators.operator import Backward, Names
from jitdnn.operators.quantized_product import STORED, QuantizedProduct
from jitdnn.operators.views import Reshape, Slice, Strided, Viewing
from jitdnn.operators.weighted import Weighted
from jitdnn.runtime import host


class Place(NamedTuple):
    # The value whose buffer it is: an input, a constant, an output or a kernel's result.
    buffer: Value
    layout: Strided

    def is_at(self, other: "Place") -> bool:
        """For places of one shape. The stride of an axis of 1 means nothing."""
        axes = zip(*self.layout[:2], other.layout.strides, strict=True)
        starts_there = self.buffer is other.buffer and self.layout.offset == other.layout.offset
        return starts_there and all(size == 1 or a == b for size, a, b in axes)


class Placed(NamedTuple):
    """A graph with the copies that it needs. Each of its `needed` values fills its own buffer."""

    graph: Graph
    places: Mapping[Value, Place]
    # The array of each constant that is read as it lies.
    arrays: Mapping[Value, Array]


class _Use(NamedTuple):
    user: Equation
    # What it reads, and how that lies.
    viewed: Value
    layout: Strided


@dataclass(frozen=True)
class _Joined(Viewing):
    """What is left of a concatenation once its parts lie side by side."""

    concat: Concat

    kind = "concat"

    @property
    def inputs(self) -> Names:
        return self.concat.inputs


def choose_layouts(graph: Graph, inputs: Sequence[Strided]) -> Placed:
    return _Placer(graph, inputs).placed()


def is_packed(equation: Equation, name: str) -> bool:
    """Whether this input is constant weights, which the kernel gets in a layout of its own."""
    if isinstance(equation.operator, QuantizedProduct):  # They stay as they are, on huge pages.
        is_weights = name in STORED
    else:
        is_weights = name == "weights" and isinstance(equation.operator, Weighted)
    return is_weights and equation.inputs[name].constant is not None


class _Placer:
    def __init__(self, graph: Graph, inputs: Sequence[Strided]) -> None:
        self._graph, self._users, self._producers = graph, graph.users(), graph.producers()
        self._places = {v: Place(v, at) for v, at in zip(graph.inputs, inputs, strict=True)}
        self._arrays: dict[Value, Array] = {}
        self._equations: list[Equation] = []
        self._slots: dict[Equation, dict[str, Place]] = {}
        # The first name that each part has in a concatenation whose slots are known.
        self._part_names: dict[tuple[Equation, Value], str] = {}

    def placed(self) -> Placed:
        graph = self._graph
        orders = [*graph.output_orders, *(check.offender.order for check in graph.checks)]
        targets = [
            None if order is None else _dense(replace(value, constant=None), order)
            for value, order in zip(graph.needed, orders, strict=True)
        ]
        is_direct = [
            target and self._write_directly(value, target)
            for value, target in zip(graph.needed, targets, strict=True)
        ]
        for equation in graph.equations:
            if isinstance(equation.operator, Viewing):
                self._add_view(equation, equation.operator)
            elif isinstance(equation.operator, Concat):
                self._add_concat(equation, equation.operator)
            else:
                self._add_kernel(equation)
        results, taken = [], {*graph.inputs, *(target.buffer for target in targets if target)}
        for value, target, is_written in zip(graph.needed, targets, is_direct, strict=True):
            if target is None:
                results.append(self._as_it_lies(value, taken))
            else:
                results.append(value if is_written else self._copy(value, target))
        outputs, offenders = results[: len(graph.outputs)], results[len(graph.outputs) :]
        checks = [c._replace(offender=v) for c, v in zip(graph.checks, offenders, strict=True)]
        graph = replace(
            graph, equations=(*self._equations,), outputs=(*outputs,), checks=(*checks,)
        )
        return Placed(graph, self._places, self._arrays)

    def _as_it_lies(self, value: Value, taken: set[Value]) -> Value:
        """An output of any layout needs a copy only if it has no whole buffer to itself."""
        place = self._place(value)
        buffer, target = place.buffer, _dense(replace(value, constant=None), place.layout.order)
        is_whole = prod(buffer.shape) == prod(value.shape)
        if buffer in taken or buffer.constant or not is_whole:
            return self._copy(value, target)
        taken.add(buffer)
        is_dense = place.is_at(Place(buffer, target.layout))
        return value if is_dense else self._copy(value, target)

    def _write_directly(self, value: Value, target: Place) -> bool:
        """Places the kernel's result that an output views, if it can lie in the output's array."""
        layout: Strided | None = target.layout
        while layout and value in self._producers and value not in self._places:
            equation = self._producers[value]
            if not isinstance(equation.operator, Viewing):
                self._places[value] = Place(target.buffer, layout)
                return True
            value = equation.inputs["src"]
            layout = equation.operator.undone(layout, value.shape)
        return False

    def _add_view(self, equation: Equation, view: Viewing) -> None:
        src = equation.inputs["src"]
        if view.viewed(self._place(src).layout) is None:
            src = self._copy(src, _dense(replace(src, constant=None), None))
        buffer, layout = self._place(src)
        self._places[equation.result] = Place(buffer, view.viewed(layout) or layout)
        self._equations.append(replace(equation, inputs={"src": src}))

    def _add_kernel(self, equation: Equation) -> None:
        for name, value in equation.inputs.items():
            if not is_packed(equation, name):
                self._place(value)
        for name, value in equation.results.items():
            if value not in self._places:
                self._place_result(value, self._preferred_order(equation, name))
        self._equations.append(equation)

    def _add_concat(self, equation: Equation, concat: Concat) -> None:
        layouts = [self._place(value).layout for value in equation.inputs.values()]
        slots = self._slots_of(equation, concat, max(layouts, key=_distinct_elements).order)
        parts = dict(equation.inputs)
        for name, value in equation.inputs.items():
            if not self._places[value].is_at(slots[name]):
                parts[name] = self._copy(value, slots[name])
        self._equations.append(replace(equation, operator=_Joined(concat), inputs=parts))

    def _place_result(self, value: Value, order: Sequence[int] | None) -> None:
        layout = self._sparing_copies(value, Strided.dense(value.shape, order))
        self._places[value] = self._within_concat(value, layout) or Place(value, layout)

    def _within_concat(self, value: Value, preferred: Strided) -> Place | None:
        """Its part of a concatenation, if its axes can keep their order and its vectors whole."""
        for user, viewed, layout in self._uses(value, preferred):
            if not isinstance(user.operator, Concat) or not self._undone(viewed, layout, value):
                continue
            slots = self._slots_of(user, user.operator, layout.order)
            buffer, slot = slots[self._part_names[user, viewed]]
            own = self._undone(viewed, slot, value)
            if own and own.order == preferred.order and _has_vectors(own):
                return Place(buffer, own)
        return None

    def _slots_of(self, equation: Equation, concat: Concat, order: Ints) -> dict[str, Place]:
        """Where each part goes. The result gets this order, unless it has its place already."""
        if equation not in self._slots:
            if equation.result not in self._places:
                self._place_result(equation.result, order)
            buffer, whole = self._places[equation.result]
            slots, starts = self._slots.setdefault(equation, {}), [0] * len(whole.shape)
            for name, value in equation.inputs.items():
                part = Slice(tuple(starts), value.shape, (1,) * len(starts))
                slots[name] = Place(buffer, part.viewed(whole))
                self._part_names.setdefault((equation, value), name)
                starts[concat.axis] += value.shape[concat.axis]
        return self._slots[equation]

    def _copy(self, value: Value, target: Place) -> Value:
        self._place(value)
        copy = replace(value, constant=None)
        self._places[copy] = target
        self._equations.append(Equation(Reorder(), {"src": value}, {"dst": copy}, ("copy",)))
        return copy

    def _place(self, value: Value) -> Place:
        if value.constant and value not in self._places:
            self._arrays[value] = value.constant.array
            self._places[value] = Place(value, Strided.of(self._arrays[value]))
        return self._places[value]

    def _preferred_order(self, equation: Equation, name: str) -> Sequence[int] | None:
        operator, result = equation.operator, equation.results[name]
        forward = operator.forward if isinstance(operator, Backward) else operator
        if isinstance(forward, Convolution) and name in ("dst", "diff_src"):
            return _convolutions_order(equation, name)
        if name in ("diff_weights", "diff_bias"):
            return result.order
        read = [value for value in equation.inputs.values() if value in self._places]
        models = [self._places[v].layout for v in read if len(v.shape) == len(result.shape)]
        if not models:
            return None
        if isinstance(operator, Compute):
            return max(models, key=_distinct_elements).order
        return operator.result_order(name, models[0].shape, models[0].strides)

    def _sparing_copies(self, value: Value, preferred: Strided) -> Strided:
        """The layout that the first reshape after a kernel needs, if it cannot do with this one."""
        for user, viewed, _ in self._uses(value, preferred):
            if isinstance(user.operator, Reshape):
                return self._undone(viewed, Strided.dense(viewed.shape), value) or preferred
        return preferred

    def _uses(self, value: Value, layout: Strided) -> Iterator[_Use]:
        """The kernels and copies that read a value, if it has this layout, through any views."""
        pending = [(value, layout)]
        for viewed, own in pending:
            for user in filter(None, self._users[viewed]):
                if isinstance(user.operator, Viewing) and (onward := user.operator.viewed(own)):
                    pending.append((user.result, onward))
                else:
                    yield _Use(user, viewed, own)

    def _undone(self, viewed: Value, layout: Strided | None, source: Value) -> Strided | None:
        """How a value must lie for a view of it to have this layout, if that can be done."""
        while layout and viewed is not source:
            view = self._producers[viewed]
            assert isinstance(view.operator, Viewing)
            viewed = view.inputs["src"]
            layout = view.operator.undone(layout, viewed.shape)
        return layout


def _convolutions_order(equation: Equation, name: str) -> Ints | None:
    """What the operator would choose for `any`. Views cannot have blocks, so those go innermost."""
    operator, tensors = equation.operator, {**equation.inputs, **equation.results}
    descs = {
        own: described(examples_of(value.shape), data_type_of(value.dtype), "any")
        for own, value in tensors.items()
        if own in operator.inputs or own in equation.results
    }
    chosen = operator.layouts(descs, host.host_target())[name]
    if chosen.inner_blocks:
        return tuple(channels_last(chosen.ndims))
    return Strided(chosen.dims, chosen.strides).order


def _dense(value: Value, order: Ints | None) -> Place:
    return Place(value, Strided.dense(value.shape, order))


def _has_vectors(layout: Strided) -> bool:
    """Whether the elements along its innermost axis are adjacent."""
    return min((step for n, step in zip(*layout[:2], strict=True) if n > 1), default=1) == 1


def _distinct_elements(layout: Strided) -> int:
    return prod(size for size, step in zip(layout.shape, layout.strides, strict=True) if step)
