"""Carries what PyTorch knows of its symbolic sizes over to ours.

Passes compare sizes by their spelling. So a mask's length must be written as the cache's plus one,
and not as a symbol of its own that happens to be equal.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch

from jitdnn.core.layout import Ints
from jitdnn.graph.sizes import is_size
from jitdnn.torch import private


def varying(examples: Sequence[Sequence[Any]]) -> list[tuple[int, int]]:
    """The number of the shape, and the axis, of each size that is symbolic."""
    return [
        (number, axis)
        for number, shape in enumerate(examples)
        for axis, size in enumerate(shape)
        if isinstance(size, torch.SymInt)
    ]


def related(shapes: Sequence[Ints], examples: Sequence[Sequence[Any]]) -> list[Ints]:
    """The shapes, with each size written in the others as it is in PyTorch's examples."""
    pairs = [[*zip(*each, strict=True)] for each in zip(shapes, examples, strict=True)]
    symbols: dict[Any, int] = {}
    for size, example in (pair for each in pairs for pair in each):
        if isinstance(example, torch.SymInt) and private.expression(example).is_Symbol:
            symbols.setdefault(private.expression(example), size)

    def respelled(size: int, example: Any) -> int:
        if not is_size(size) or not isinstance(example, torch.SymInt):
            return size
        own = _value(private.expression(example), symbols)
        # The comparison leaves a guard, so nothing rests on PyTorch's word.
        return own if own is not None and own == size else size

    return [tuple(respelled(*pair) for pair in each) for each in pairs]


def _value(expression: Any, symbols: Mapping[Any, int]) -> int | None:
    """None if it needs a symbol that no size shows, or an operation that ours lack."""
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return symbols.get(expression)
    operands: list[Any] = [_value(each, symbols) for each in expression.args]
    if any(each is None for each in operands):
        return None
    if expression.is_Add:
        return sum(operands)
    if expression.is_Mul:
        return prod(operands)
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return prod([operands[0]] * operands[1])
    return operands[0] // operands[1] if private.is_floor_division(expression) else None
