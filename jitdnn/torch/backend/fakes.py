"""The sizes and layouts of the fake tensors that PyTorch leaves on nodes as examples."""

from typing import Any

import torch
from torch import Tensor

from jitdnn.core.layout import Ints
from jitdnn.operators.views import Strided
from jitdnn.torch import private

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
NUMBERS = *SYMBOLIC, int, float


def hint(number: Any) -> Any:
    """Its value in the example, with no guard on it."""
    return private.hint(number) if isinstance(number, SYMBOLIC) else number


def shape_of(example: Tensor) -> tuple[int, ...]:
    return tuple(map(hint, example.shape))


def layout_of(example: Tensor) -> Strided:
    return Strided(shape_of(example), tuple(map(hint, example.stride())))


def order_of(example: Tensor) -> Ints:
    """Its axes from the outermost in memory, at any size.

    A size that varies but is 1 in the example would hide its axis's place, so it is enlarged.
    """
    layout = layout_of(example)
    if any(isinstance(size, torch.SymInt) and hint(size) < 2 for size in example.shape):
        shape, strides = (tuple(map(_enlarged, each)) for each in (example.shape, example.stride()))
        if all(new >= old for new, old in zip(shape, layout.shape, strict=True)):
            layout = Strided(shape, strides)
    return layout.order


def _enlarged(number: int | torch.SymInt) -> int:
    return number if isinstance(number, int) else private.scaled_hint(number, 16)
