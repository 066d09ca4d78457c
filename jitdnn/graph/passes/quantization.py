"""Lets layers work on the integers that their operands were dequantized from.

It follows which real tensors are integers in disguise: through views, max pooling, padding and
concatenation. A layer of two such tensors becomes an integer layer and a formula that scales its
sums. Fusion then makes that formula, and all up to the next quantization, the layer's epilogue.
"""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jitdnn.codegen.elements import Word
from jitdnn.core.tracing import Traced, apply
from jitdnn.graph.arrays.quantized import (
    dequantized,
    in_other_byte,
    integer_sums,
    quantized,
    requantized,
)
from jitdnn.graph.arrays.shaping import broadcast_to, viewed
from jitdnn.graph.folding import folded
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.passes.dead_code import remove_dead_code
from jitdnn.graph.passes.padding import is_filled
from jitdnn.graph.passes.views import simplify_views
from jitdnn.graph.queries import is_cast, is_same, number_in
from jitdnn.graph.rewriting import Rewrite, after_views, inputs_of, rewritten
from jitdnn.graph.sizes import is_symbolic
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.compute import Compute, computed
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.copies import Concat
from jitdnn.operators.eager import DType
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.pooling import MaxPooling
from jitdnn.operators.static_quantization import (
    MOST_TERMS,
    Dequantize,
    IntegerLayer,
    Quantize,
)
from jitdnn.operators.views import Alias, Broadcast, Reshape, Slice, Strided, Viewing
from jitdnn.runtime import host

_U8, _S8 = np.dtype(np.uint8), np.dtype(np.int8)
# Between these, a scale's reciprocal and its product with any byte are ordinary f32 numbers.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-100, 2.0**100


class _Form(NamedTuple):
    """A real tensor as (integers - zero) * scale. The last two broadcast, and None is 0."""

    integers: Tracer
    scale: Tracer
    zero: Tracer | None

    @property
    def is_uniform(self) -> bool:
        return _is_number(self.scale) and (self.zero is None or _is_number(self.zero))

    @property
    def grid(self) -> tuple[DType, float, float] | None:
        return _grid(self.integers.dtype, self.scale, self.zero)


def convert_sums(graph: Graph) -> Graph:
    """An integer layer whose sums are cast to f32 gives those itself, and so takes an epilogue."""
    if not any(isinstance(each.operator, IntegerLayer) for each in graph.equations):
        return graph
    return rewritten(graph, _as_floats)


def _as_floats(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    if not is_cast(equation) or equation.result.dtype != np.float32:
        return None
    chain = trace.chain_to(*equation.inputs.values())
    if not chain or not isinstance(chain[0].operator, IntegerLayer):
        return None
    layer, *views = chain
    tensors, name = inputs_of(trace, layer), layer.names[0]
    sums = trace.apply(layer.operator, tensors, dtype=equation.result.dtype, name=name)["dst"]
    return [after_views(views, sums)]


def use_integers(graph: Graph) -> Graph:
    if not any(isinstance(each.operator, Dequantize) for each in graph.equations):
        return graph
    graph = remove_dead_code(simplify_views(graph))
    return rewritten(graph, _Rule(graph))


class _Rule:
    def __init__(self, graph: Graph) -> None:
        self._users, self._byte = graph.users(), _quickest_byte()
        self._forms: dict[Value, _Form] = {}
        # Integers that were given the other type of byte, and so 128 more or less.
        self._retyped: set[Value] = set()
        # The results of integer layers, and of the formulas that follow them.
        self._after_layers: set[Value] = set()

    def __call__(self, trace: Rewrite, equation: Equation) -> list[Tracer] | None:
        operator, inputs = equation.operator, inputs_of(trace, equation)
        if len(equation.results) > 1:
            return None
        form, new = None, None
        if isinstance(operator, Quantize):
            new = self._quantized(equation.result, *inputs.values())
        elif isinstance(operator, Dequantize):
            form, new = self._dequantized(*inputs.values())
        elif isinstance(operator, Viewing) and (source := self._forms.get(equation.inputs["src"])):
            form = _viewed(source, equation, operator)
        elif isinstance(operator, MaxPooling | Concat):
            form = self._selected(trace, equation)
            new = form and dequantized(*form)
        elif type(operator) in (Convolution, InnerProduct, MatMul):
            new = self._layer(equation, inputs)
        # Scales and weights must be known as constants by the time that a layer reads them.
        if new is None and (constant := folded(equation)):
            new = Tracer(trace, replace(equation.result, constant=constant))
        result = equation.result if new is None else new.value
        if form and form.integers.dtype in (_U8, _S8) and result.dtype == np.float32:
            self._forms[result] = form
        is_formula = isinstance(operator, Compute | Elementwise | Viewing)
        if is_formula and not self._after_layers.isdisjoint(equation.inputs.values()):
            self._after_layers.add(result)
        return None if new is None else [new]

    def _quantized(
        self, result: Value, x: Tracer, scale: Tracer, zero: Any = None
    ) -> Tracer | None:
        dtype = result.dtype
        if x.value.constant or x.dtype != np.float32 or dtype not in (_U8, _S8):
            return None
        if dtype != self._byte and all(_dequantizes(each, result) for each in self._users[result]):
            dtype, zero = self._byte, _in_other_byte(zero, dtype, scale)
        zero, grid = _unless_zero(zero), _grid(dtype, scale, zero)
        before = x.trace.producers.get(x.value)
        if grid and grid[2] == np.iinfo(dtype).min and before and _is_relu(before):
            x = Tracer(x.trace, before.inputs["src"])  # Saturation does the same.
        form = self._forms.get(x.value)
        if grid and form and form.grid == grid:
            # It is a value of its own, since only its readers must allow for a change of type.
            new = x.trace.apply(Alias(), {"src": form.integers})["dst"]
        elif grid and x.value in self._after_layers:
            new = requantized(x, x.trace.lifted(np.float32(1 / grid[1])), zero, dtype)
        else:
            new = quantized(x, scale, zero, dtype)
        if dtype != result.dtype:
            self._retyped.add(new.value)
        return new

    def _dequantized(
        self, integers: Tracer, scale: Tracer, zero: Any = None
    ) -> tuple[_Form, Tracer]:
        if integers.value in self._retyped:
            zero = _in_other_byte(zero, _S8 if integers.dtype == _U8 else _U8, scale)
        form = _Form(integers, scale, _unless_zero(zero))
        return form, dequantized(*form)

    def _selected(self, trace: Rewrite, equation: Equation) -> _Form | None:
        """For an operator that only picks elements, which must all lie on one grid."""
        forms = [self._forms.get(value) for value in equation.inputs.values()]
        first = next(filter(None, forms), None)
        if first is None or (grid := first.grid) is None:
            return None
        tensors = {}
        for (name, value), form in zip(equation.inputs.items(), forms, strict=True):
            if form and form.grid == grid:
                tensors[name] = form.integers
            elif is_filled(trace, value, 0):
                tensors[name] = broadcast_to(trace.lifted(np.array(grid[2], grid[0])), value.shape)
            else:
                return None
        integers = trace.apply(equation.operator, tensors, name=equation.names[0])["dst"]
        return first._replace(integers=integers)

    def _layer(self, equation: Equation, inputs: dict[str, Tracer]) -> Tracer | None:
        src, weights = (self._forms.get(inputs[name].value) for name in ("src", "weights"))
        if not src or not weights or not src.is_uniform or equation.result.dtype != np.float32:
            return None
        if is_symbolic(weights.integers.shape) or not weights.integers.size:
            return None
        if isinstance(equation.operator, MatMul):
            new = None if "bias" in inputs else _integer_matmul(equation, src, weights)
        else:
            new = _integer_layer(
                equation.operator, equation.names[0], src, weights, inputs.get("bias")
            )
        if new is not None:
            self._after_layers.add(new.value)
        return new


def _integer_matmul(equation: Equation, src: _Form, weights: _Form) -> Tracer | None:
    """A stack of matrices for weights, as attention has, stays in floating point."""
    *batch, terms, _ = weights.integers.shape
    if prod(batch) != 1:
        return None
    rows = src.integers.reshape(prod(src.integers.shape[:-1]), terms)
    parts: list[Any] = [None if w is None else w.reshape(w.shape[-2:]).T for w in weights]
    new = _integer_layer(
        InnerProduct(), equation.names[0], src._replace(integers=rows), _Form(*parts), None
    )
    return None if new is None else new.reshape(equation.result.shape)


def _integer_layer(
    operator: Any, name: str, src: _Form, weights: _Form, bias: Tracer | None
) -> Tracer | None:
    trace, shape = src.integers.trace, weights.integers.shape
    # The axes of the outputs: their groups, if there are any, and those in a group.
    leading = 1 + len(shape) - src.integers.ndim
    if prod(weights.scale.shape[leading:]) != 1 or prod(shape[leading:]) > MOST_TERMS:
        return None
    sums = integer_sums(operator, name, src.integers, src.zero, weights.integers, weights.zero)

    scale = weights.scale.reshape(weights.scale.shape[:leading])
    if scale.size != 1:
        scale = scale * np.ones(shape[:leading], np.float32)  # Groups may share their scales.
    scale = scale * src.scale.reshape(())
    vectors = [v.reshape(1, -1, *[1] * (sums.ndim - 2)) for v in (scale, bias) if v is not None]
    scaled: Tracer = computed(
        partial(trace.apply, name="scale"), _scaled, sums, *vectors, like=sums
    )
    return scaled


def _scaled(sums: Traced, scale: Traced, bias: Traced | None = None) -> Traced:
    return sums * scale if bias is None else apply("multiply_add", sums, scale, bias)


def _viewed(form: _Form, view: Equation, operator: Viewing) -> _Form | None:
    """None if the view mixes an axis that has scales with one that has not."""
    shape = view.result.shape
    parts: list[Any] = [after_views([view], form.integers)]
    for numbers in form[1:]:
        if numbers is None or _is_number(numbers):
            parts.append(None if numbers is None else numbers.reshape((1,) * len(shape)))
            continue
        whole = Broadcast(form.integers.shape).viewed(Strided.dense(numbers.shape))
        if (layout := operator.viewed(whole)) is None:
            return None
        parts.append(viewed(numbers, _along_varying_axes(operator, layout)))
    return _Form(*parts)


def _along_varying_axes(operator: Viewing, layout: Strided) -> Viewing:
    """The same view, for numbers that would lie like this if they were first repeated."""
    shape = tuple(n if step else 1 for n, step in zip(layout.shape, layout.strides, strict=True))
    if isinstance(operator, Slice):
        starts = zip(operator.starts, layout.strides, strict=True)
        return replace(
            operator, starts=tuple(at if step else 0 for at, step in starts), shape=shape
        )
    return replace(operator, shape=shape) if isinstance(operator, Reshape | Broadcast) else operator


def _grid(dtype: DType, scale: Tracer, zero: Tracer | None) -> tuple[DType, float, float] | None:
    """The type, scale and zero point, if those are single constants and keep the numbers' order."""
    step, origin = number_in(scale.value), 0 if zero is None else number_in(zero.value)
    if step is None or origin is None or not _LEAST_SCALE < step < _LARGEST_SCALE:
        return None
    return dtype, step, origin


def _quickest_byte() -> DType:
    """The type of source that this CPU's dot products take. In u8 a ReLU's zero point is 0."""
    lefts = {dot.left for dot in host.host_target().dots}
    return _S8 if Word.s8x4 in lefts and Word.u8x4 not in lefts else _U8


def _in_other_byte(zero: Tracer | None, dtype: DType, scale: Tracer) -> Tracer:
    """A zero point for the same real numbers. `dtype` is its old type."""
    if zero is None:
        zero = scale.trace.lifted(np.zeros((1,) * scale.ndim, dtype))
    return in_other_byte(zero)


def _unless_zero(zero: Tracer | None) -> Tracer | None:
    is_zero = zero is not None and zero.value.constant and not zero.value.constant.array.any()
    return None if is_zero else zero


def _is_number(x: Tracer) -> bool:
    return all(is_same(size, 1) for size in x.shape)


def _dequantizes(user: Equation | None, value: Value) -> bool:
    if user is None or not isinstance(user.operator, Dequantize):
        return False
    _, *numbers = user.inputs.values()
    return value not in numbers


def _is_relu(equation: Equation) -> bool:
    return isinstance(equation.operator, Elementwise) and equation.operator.function == "relu"
