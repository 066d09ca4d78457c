"""Gives each value its place in a buffer, for a graph whose sizes are known.

- A view takes no buffer. A reshape that no strides can express gets a copy.
- A kernel writes straight into an output's array, even through reshapes and transposes.
- Convolutions write the layout that suits them, and other kernels follow what they read, so a
  network changes layout only in its first and last layers.
- But a kernel that can spare a later reshape its copy writes the layout that does so.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from jitdnn.core.data_types import data_type_of
from jitdnn.core.descriptor import described
from jitdnn.core.layout import Ints
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.operators.compute import Compute
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.copies import Reorder
from jitdnn.operators.eager import Array
from jitdnn.operators.layouts import channels_last
from jitdnn.operators.operator import Backward
from jitdnn.operators.views import Reshape, Strided, Viewing
from jitdnn.operators.weighted import Weighted
from jitdnn.runtime import host


class Place(NamedTuple):
    # The value whose buffer it is: an input, a constant, an output or a kernel's result.
    buffer: Value
    layout: Strided


class Placed(NamedTuple):
    """A graph with the copies that it needs. Each of its `needed` values is a buffer by itself."""

    graph: Graph
    places: Mapping[Value, Place]
    # The array of each constant that is read as it lies.
    arrays: Mapping[Value, Array]


def choose_layouts(graph: Graph, inputs: Sequence[Strided]) -> Placed:
    return _Placer(graph, inputs).placed()


def is_packed(equation: Equation, name: str) -> bool:
    """Whether this input is constant weights, which the kernel gets in a layout of its own."""
    is_weights = name == "weights" and isinstance(equation.operator, Weighted)
    return is_weights and equation.inputs[name].constant is not None


class _Placer:
    def __init__(self, graph: Graph, inputs: Sequence[Strided]) -> None:
        self._graph, self._users, self._producers = graph, graph.users(), graph.producers()
        self._places = {v: Place(v, at) for v, at in zip(graph.inputs, inputs, strict=True)}
        self._arrays: dict[Value, Array] = {}
        self._equations: list[Equation] = []

    def placed(self) -> Placed:
        graph = self._graph
        orders = [*graph.output_orders, *(check.offender.order for check in graph.checks)]
        targets = [
            _dense(replace(v, constant=None), o) for v, o in zip(graph.needed, orders, strict=True)
        ]
        is_direct = list(map(self._write_directly, graph.needed, targets))
        for equation in graph.equations:
            if isinstance(equation.operator, Viewing):
                self._add_view(equation, equation.operator)
            else:
                self._add_kernel(equation)
        results = []
        for value, target, is_written in zip(graph.needed, targets, is_direct, strict=True):
            results.append(value if is_written else self._copy(value, target))
        outputs, offenders = results[: len(graph.outputs)], results[len(graph.outputs) :]
        checks = [c._replace(offender=v) for c, v in zip(graph.checks, offenders, strict=True)]
        graph = replace(
            graph, equations=(*self._equations,), outputs=(*outputs,), checks=(*checks,)
        )
        return Placed(graph, self._places, self._arrays)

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
                layout = Strided.dense(value.shape, self._preferred_order(equation, name))
                self._places[value] = Place(value, self._sparing_copies(value, layout))
        self._equations.append(equation)

    def _copy(self, value: Value, target: Place) -> Value:
        self._place(value)
        self._places[target.buffer] = target
        copy = Equation(Reorder(), {"src": value}, {"dst": target.buffer}, ("copy",))
        self._equations.append(copy)
        return target.buffer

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
        pending: list[tuple[Value, Strided, list[Equation]]] = [(value, preferred, [])]
        for viewed, layout, path in pending:
            for user in self._users[viewed]:
                if user is None or not isinstance(user.operator, Viewing):
                    continue
                if onward := user.operator.viewed(layout):
                    pending.append((user.result, onward, [*path, user]))
                elif isinstance(user.operator, Reshape):
                    return _undone(path, Strided.dense(viewed.shape)) or preferred
        return preferred


def _undone(views: Sequence[Equation], layout: Strided | None) -> Strided | None:
    for view in reversed(views):
        if layout and isinstance(view.operator, Viewing):
            layout = view.operator.undone(layout, view.inputs["src"].shape)
    return layout


def _convolutions_order(equation: Equation, name: str) -> Ints | None:
    """What the operator would choose for `any`. Views cannot have blocks, so those go innermost."""
    operator, tensors = equation.operator, {**equation.inputs, **equation.results}
    descs = {
        own: described(value.shape, data_type_of(value.dtype), "any")
        for own, value in tensors.items()
        if own in operator.inputs or own in equation.results
    }
    chosen = operator.layouts(descs, host.host_target())[name]
    if chosen.inner_blocks:
        return tuple(channels_last(chosen.ndims))
    return Strided(chosen.dims, chosen.strides).order


def _dense(value: Value, order: Ints | None) -> Place:
    return Place(value, Strided.dense(value.shape, order))


def _distinct_elements(layout: Strided) -> int:
    return prod(size for size, step in zip(layout.shape, layout.strides, strict=True) if step)
