"""The result of an equation on constants, as a constant that is computed when it is needed."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from jitdnn.core.layout import Ints
from jitdnn.graph.constants import Constant, aligned_like
from jitdnn.graph.graph import Equation
from jitdnn.graph.sizes import is_symbolic
from jitdnn.operators import eager
from jitdnn.operators.copies import Concat
from jitdnn.operators.eager import Array, DType
from jitdnn.operators.operator import Backward, Names, Operator
from jitdnn.operators.views import Broadcast, Strided, Viewing


def folded(equation: Equation) -> Constant | None:
    """None if it must run in each call, or is better off doing so."""
    sources = equation.inputs.values()
    constant = as_constant(equation, [value.constant for value in sources])
    if constant is None or isinstance(equation.operator, Broadcast):
        return None
    # A table that is larger than its sources would cost more to read than to compute again.
    is_larger = prod(equation.result.shape) > sum(prod(value.shape) for value in sources)
    return None if is_larger else constant


def as_constant(equation: Equation, inputs: Sequence[Constant | None]) -> Constant | None:
    """Its result, if each of its inputs is known."""
    operator, result = equation.operator, equation.result
    sources = [each for each in inputs if each]
    if not sources or len(sources) < len(inputs) or len(equation.results) > 1 or equation.then:
        return None
    if isinstance(operator, Backward):  # Its inputs may not show the shape of its result.
        return None
    if is_symbolic(operator) or is_symbolic(result.shape):
        return None
    names = *equation.inputs, *equation.results
    make = partial(_evaluated, operator, names, result.shape, result.dtype)
    return Constant.derived(f"{operator.key} {names} {result.dtype}", make, *sources)


def _evaluated(
    operator: Operator, names: Names, shape: Ints, dtype: DType, *arrays: Array
) -> Array:
    if isinstance(operator, Viewing):
        return _viewed(operator, *arrays)
    if isinstance(operator, Concat):  # A kernel for thousands of pieces takes seconds to compile.
        return np.concatenate(arrays, operator.axis, aligned_like(Strided.dense(shape), dtype))
    tensors = dict(zip(names[:-1], map(np.atleast_1d, arrays), strict=True))
    return eager.apply(operator, tensors, names[-1:], dtype)[names[-1]].reshape(shape)


def _viewed(operator: Viewing, array: Array) -> Array:
    layout = operator.viewed(Strided.of(array))
    if layout is None:
        return _viewed(operator, array.copy())
    return _strided(array, layout.shape, layout.strides, layout.offset)


def _strided(array: Array, shape: Ints, strides: Sequence[int], offset: int) -> Array:
    if 0 in shape:
        return np.empty(shape, array.dtype)
    # As integers, because NumPy's array interface does not know bfloat16.
    size, as_strided = array.itemsize, np.lib.stride_tricks.as_strided
    first: Any = as_strided(array.view(f"u{size}"), (2,), (offset * size,))[1:]
    return as_strided(first, shape, [step * size for step in strides]).view(array.dtype)
