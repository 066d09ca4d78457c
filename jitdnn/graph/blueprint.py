"""A blueprint: all that the programs of one graph share, so that a new size costs little.

Layouts are chosen once, with the sizes still symbols, and hold for all that pass the guards which
this leaves. What remains for each size is to lower the layers that it changes.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Literal, NamedTuple

from jitdnn.codegen.index import Index, evaluate
from jitdnn.core.attributes import Attributes
from jitdnn.core.data_types import data_type, data_type_of
from jitdnn.core.descriptor import MemoryDesc, dense, described
from jitdnn.core.layout import Ints
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes.layouts import choose_layouts, is_packed
from jitdnn.graph.sizes import Symbols, examples_of, index_of, is_symbolic, resolved
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.eager import DType
from jitdnn.operators.lowering import Problem
from jitdnn.operators.normalization import Normalization
from jitdnn.operators.operator import Backward, Names, Operator
from jitdnn.operators.views import Strided, Viewing
from jitdnn.runtime import host, stored_plans
from jitdnn.runtime.lowered import Lowered

# A place in a blueprint's list of numbers. Equal expressions have one, and are worked out once.
Slot = int
Slots = tuple[Slot, ...]

_STAND_IN = MemoryDesc((1,), "f32")
# Their planners estimate many candidates, or plan several steps.
_SLOW_TO_PLAN = Convolution, Normalization


class _Tensor(NamedTuple):
    dtype: data_type
    shape: Slots
    # None for a tensor of one element or none, and "any" for packed weights.
    strides: Slots | Literal["any"] | None

    def desc(self, numbers: Sequence[int]) -> MemoryDesc:
        shape = pick(numbers, self.shape)
        if self.strides is None:
            return dense(shape or (1,), self.dtype, None)
        strides = "any" if self.strides == "any" else pick(numbers, self.strides)
        return described(shape, self.dtype, strides)


class Layer(NamedTuple):
    """What equations that are lowered alike have in common."""

    operator: Operator
    # Its epilogue, with a stand-in for each of the operands, whose names follow.
    attributes: Attributes
    operands: Names
    tensors: Mapping[str, _Tensor]
    frozen: str | None
    varies: bool
    has_symbolic_settings: bool

    def lowered(self, sizes: Mapping[str, int], numbers: Sequence[int]) -> Lowered:
        descs = {name: tensor.desc(numbers) for name, tensor in self.tensors.items()}
        attributes = self.attributes
        if self.operands:
            attributes = attributes.with_operands([descs.pop(name) for name in self.operands])
        operator = resolved(self.operator, sizes) if self.has_symbolic_settings else self.operator
        problem = Problem(operator, descs, attributes, host.host_target(), self.frozen)
        if self.varies:
            return problem.lower(wish="general")
        forward = operator.forward if isinstance(operator, Backward) else operator
        if not isinstance(forward, _SLOW_TO_PLAN):
            return problem.lower(wish="fixed")
        key = f"{problem.cache_key} {operator.key} {self.frozen} for {problem.target}"
        return stored_plans.recalled(key, lambda: problem.lower(wish="fixed"))


class Operand(NamedTuple):
    buffer: Value
    # In bytes. None for constant weights, which the kernel gets in a layout of its own.
    offset: Slot | None


class Call(NamedTuple):
    """One kernel's turn. It has the numbers of its equation and of its layer."""

    equation: int
    layer: int
    operands: Sequence[Operand]
    # Whether its kernel, its sizes or the places of its operands in their buffers may change.
    varies: bool
    # The numbers of the operands whose addresses may then change, even if the arena does not.
    moving: Sequence[int]


class Blueprint:
    def __init__(self, graph: Graph, sizes: Mapping[str, int], inputs: Sequence[Strided]) -> None:
        """It is made from one example: the value of each symbol, and the arguments' layouts."""
        self._symbols, self._slots = Symbols(), dict[Index, Slot]()
        graph = graph.at_sizes({name: self._symbols.new(name, n) for name, n in sizes.items()})
        # For each stride that is a symbol of its own, the input and the axis that show its value.
        self._free_strides: dict[str, tuple[int, int]] = {}
        layouts = [self._input_layout(n, graph.inputs[n], own) for n, own in enumerate(inputs)]
        self._strides = [
            (number, axis, self._slot(stride))
            for number, layout in enumerate(layouts)
            for axis, stride in enumerate(layout.strides)
            if layout.shape[axis] > 1
        ]
        # Sizes that kernels read as numbers are placed as inputs are, but each program owns them.
        self.scalars = {value: self._slot(value.size) for value in graph.scalars()}
        extended = replace(graph, inputs=(*graph.inputs, *self.scalars))
        layouts += [Strided((), ())] * len(self.scalars)
        placed, self._places, self.arrays = choose_layouts(extended, layouts)
        self.graph = replace(placed, inputs=graph.inputs)

        results = [self._places[value].buffer for value in placed.needed]
        # The place of each input and result among the arrays of a call.
        self.positions = {value: n for n, value in enumerate([*graph.inputs, *results])}
        orders = [*graph.output_orders, *(check.offender.order for check in graph.checks)]
        # The type, the shape and the strides of each of the results.
        self.results: list[tuple[DType, Slots, Slots]] = []
        for value, order in zip(placed.needed, orders, strict=True):
            shape, strides, _ = Strided.dense(
                value.shape, order or self._places[value].layout.order
            )
            self.results.append((value.dtype, self._slots_of(shape), self._slots_of(strides)))
        self.result_slots = {each for _, *layout in self.results for each in layout}

        self.layers: list[Layer] = []
        self._layer_numbers: dict[Hashable, int] = {}
        self.calls = [self._call(n, each) for n, each in enumerate(placed.equations) if _runs(each)]
        self.varying_calls = [number for number, call in enumerate(self.calls) if call.varies]
        # The buffers in the arena that each call uses, and the bytes of each.
        self.uses = [
            [buffer for buffer, _ in call.operands if self._is_intermediate(buffer)]
            for call in self.calls
        ]
        buffers = dict.fromkeys(buffer for each in self.uses for buffer in each)
        self.bytes = {each: self._slot(prod(each.shape) * each.dtype.itemsize) for each in buffers}

    def numbers_for(
        self, sizes: Mapping[str, int], inputs: Sequence[Strided]
    ) -> tuple[dict[str, int], list[int]] | None:
        """The value of each symbol and of each slot, if it serves these sizes and layouts."""
        values = dict(sizes)
        for name, (number, axis) in self._free_strides.items():
            values[name] = inputs[number].strides[axis]
        if not self._symbols.admit(values):
            return None
        numbers = [each if type(each) is int else evaluate(each, values) for each in self._slots]
        for number, axis, slot in self._strides:
            if inputs[number].strides[axis] != numbers[slot]:
                return None
        return values, numbers

    def _slot(self, size: int | None) -> Slot:
        return self._slots.setdefault(index_of(size), len(self._slots))

    def _slots_of(self, sizes: Iterable[int]) -> Slots:
        return tuple(map(self._slot, sizes))

    def _input_layout(self, number: int, value: Value, given: Strided) -> Strided:
        """A stride follows from the sizes inside it, or else is a symbol, as in a slice."""
        if not self._symbols.examples:
            return given
        strides, extent = list(given.strides), 1
        for axis in reversed(given.order):
            own = given.strides[axis]
            if given.shape[axis] <= 1:
                strides[axis] = extent
            elif own:
                if examples_of((extent,)) == (own,):
                    strides[axis] = extent
                elif abs(own) > 1:
                    name = f"stride {own}"
                    self._free_strides.setdefault(name, (number, axis))
                    strides[axis] = self._symbols.new(name, own)
                extent = strides[axis] * value.shape[axis]
        return Strided(value.shape, tuple(strides))

    def _call(self, number: int, equation: Equation) -> Call:
        layer, operands, moving = self._layer_number(equation), [], []
        varies = self.layers[layer].varies
        for position, (name, value) in enumerate(_tensors(equation).items()):
            if is_packed(equation, name):
                operands.append(Operand(value, None))
                moves = varies  # Another kernel may want another layout.
            else:
                buffer, layout = self._places[value]
                operands.append(Operand(buffer, self._slot(layout.offset * value.dtype.itemsize)))
                moves = is_symbolic(layout.offset) or buffer in self.scalars
            if moves:
                moving.append(position)
        return Call(number, layer, operands, varies or bool(moving), moving)

    def _layer_number(self, equation: Equation) -> int:
        operator, then, tensors = equation.operator, equation.then, {}
        varies = has_symbols = is_symbolic(operator)
        for name, value in _tensors(equation).items():
            dtype, shape = data_type_of(value.dtype), self._slots_of(value.shape)
            if is_packed(equation, name):
                tensors[name] = _Tensor(dtype, shape, "any")
            else:
                strides = self._strides_of(value)
                tensors[name] = _Tensor(dtype, shape, strides and self._slots_of(strides))
                varies |= is_symbolic((value.shape, strides))
        # Hashing a symbol would tie the blueprint to its value.
        key = repr(operator) if has_symbols else operator.key, then, *tensors.items()
        if key not in self._layer_numbers:
            frozen = next((name for name in equation.inputs if is_packed(equation, name)), None)
            operands = then.inputs[1:] if then else ()
            attributes = then.as_post_op([_STAND_IN] * len(operands)) if then else Attributes()
            layer = Layer(operator, attributes, operands, tensors, frozen, varies, has_symbols)
            self._layer_numbers[key] = len(self.layers)
            self.layers.append(layer)
        return self._layer_numbers[key]

    def _strides_of(self, value: Value) -> Ints | None:
        """Those of empty tensors and of axes of 1 mean nothing, and must not sway a planner."""
        shape, strides, _ = layout = self._places[value].layout
        if prod(shape) <= 1:
            return None
        axes = zip(shape, strides, Strided.dense(shape, layout.order).strides, strict=True)
        return tuple(own if size > 1 else usual for size, own, usual in axes)

    def _is_intermediate(self, buffer: Value) -> bool:
        return not (buffer.constant or buffer in self.positions or buffer in self.scalars)


def pick(numbers: Sequence[int], slots: Slots) -> Ints:
    return tuple([numbers[slot] for slot in slots])


def _runs(equation: Equation) -> bool:
    if isinstance(equation.operator, Viewing):
        return False
    return any(prod(value.shape) for value in equation.results.values())


def _tensors(equation: Equation) -> dict[str, Value]:
    """In the order of a kernel's parameters: inputs, results, and the operands of an epilogue."""
    own = {n: value for n, value in equation.inputs.items() if n in equation.operator.inputs}
    return {**own, **equation.results, **equation.inputs}
