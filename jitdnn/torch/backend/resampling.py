"""`interpolate` as an operator of our own, since PyTorch would spell it as lookups."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitdnn.torch import private

_MODES = "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic"


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Dynamo has tried the call, so its arguments are valid."""
    axes, given = input.dim() - 2, scale_factor if size is None else size
    numbers = list(given) if isinstance(given, Sequence) else [given] * axes
    kinds = (int, float) if size is None else (int, torch.SymInt)
    is_ours = (
        mode in _MODES
        and input.is_floating_point()
        and not antialias
        and all(isinstance(each, kinds) for each in numbers)
        and not private.is_transformed()
        and not private.is_forward_mode()
    )
    if not is_ours:
        settings = mode, align_corners, recompute_scale_factor, antialias
        return functional.interpolate(input, size, scale_factor, *settings)
    if size is not None:
        return resample(input, numbers, None, mode, align_corners)  # type: ignore[no-any-return]
    sizes = [_scaled(*pair) for pair in zip(input.shape[2:], numbers, strict=True)]
    factors = None if recompute_scale_factor else [*map(float, numbers)]
    return resample(input, sizes, factors, mode, align_corners)  # type: ignore[no-any-return]


def _scaled(size: int, factor: float) -> int:
    """A whole factor leaves a symbolic size free of floats."""
    return size * int(factor) if factor == int(factor) else math.floor(size * factor)


def _in_pytorch(
    x: Tensor, sizes: list[int], factors: list[float] | None, mode: str, align_corners: bool | None
) -> Any:
    return functional.interpolate(x, None if factors else sizes, factors, mode, align_corners)


@torch.library.custom_op("jitdnn::resample", mutates_args=())
def resample(
    x: Tensor, sizes: list[int], factors: list[float] | None, mode: str, align_corners: bool | None
) -> Tensor:
    return _resized(x, sizes).copy_(_in_pytorch(x, sizes, factors, mode, align_corners))


@torch.library.custom_op("jitdnn::resample_backward", mutates_args=())
def resample_backward(
    dy: Tensor, sizes: list[int], factors: list[float] | None, mode: str, align_corners: bool | None
) -> Tensor:
    """`sizes` are those of the input."""
    axes, dx = len(sizes), _resized(dy, sizes)
    if mode == "nearest-exact":
        operator = private.aten(f"upsample_nearest_exact{axes}d_backward")
    else:
        operator = getattr(torch.ops.aten, f"upsample_{mode}{axes}d_backward")
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    return dx.copy_(operator(dy, dy.shape[2:], dx.shape, *corners, *factors or ()))


def _resized(x: Tensor, sizes: Sequence[int], *settings: object) -> Tensor:
    memory_format = private.suggest_memory_format(x)
    shape = *x.shape[:2], *sizes
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)


def _note_settings(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.settings = list(inputs[0].shape[2:]), *inputs[2:]


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return resample_backward(dy, *ctx.settings), None, None, None, None


resample.register_fake(_resized)
resample_backward.register_fake(_resized)
resample.register_autograd(_gradients, setup_context=_note_settings)
