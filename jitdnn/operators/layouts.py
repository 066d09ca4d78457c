"""Layouts for the tensors whose callers leave them open, and names for a tensor's axes."""

from collections.abc import Mapping, Sequence
from math import prod

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.layout import Ints
from jitdnn.core.tags import Blocks, spell_tag


def laid_out(desc: MemoryDesc, order: Sequence[int], blocks: Blocks = ()) -> MemoryDesc:
    """The descriptor itself, or if it is `any`, one with its dims in this order."""
    if not desc.is_any:
        return desc
    return MemoryDesc(desc.dims, desc.data_type, spell_tag(tuple(order), blocks))


def row_major(desc: MemoryDesc) -> MemoryDesc:
    return laid_out(desc, range(desc.ndims))


def like(desc: MemoryDesc, model: MemoryDesc) -> MemoryDesc:
    """The descriptor itself, or if it is `any`, one with the order and blocks of `model`."""
    return MemoryDesc(desc.dims, desc.data_type, model.tag) if desc.is_any else desc


def alike(tensors: Mapping[str, MemoryDesc]) -> dict[str, MemoryDesc]:
    """Each `any` takes the layout of the first tensor that has one, if it has that rank."""
    model = row_major(min(tensors.values(), key=lambda desc: desc.is_any))
    return {
        name: like(desc, model) if desc.ndims == model.ndims else row_major(desc)
        for name, desc in tensors.items()
    }


def any_axes(rank: int) -> list[str]:
    """Names for the dims of a tensor whose axes have no special meaning, but for the first."""
    return ["batch", *(f"dim{dim}" for dim in range(1, rank))]


def spatial_axes(rank: int) -> list[str]:
    """The names of the axes that follow batch and channel in a tensor of this rank."""
    return ["depth", "height", "width"][5 - rank :]


def image_axes(rank: int) -> list[str]:
    return ["batch", "channel", *spatial_axes(rank)]


def channels_last(rank: int) -> list[int]:
    """The dims of (batch, channels, space...) in that layout, from the outermost in memory."""
    return [0, *range(2, rank), 1]


def is_channels_last(shape: Ints, strides: Ints) -> bool:
    """Whether axis 1 of (batch, channels, space...) lies inside the spatial axes."""
    if len(shape) < 3 or prod(shape[1:]) <= 1:
        return False
    channel = abs(strides[1])
    if shape[1] == 1:
        return 0 < channel <= min(map(abs, strides[2:]))
    if prod(shape[2:]) == 1:
        return 0 < channel < min(map(abs, strides[2:]))
    for axis in range(2, len(shape)):
        if shape[axis] > 1 and abs(strides[axis]) <= channel:
            return False
    return channel > 0


def spelled_dims(*shapes: Ints) -> str:
    """In benchdnn's notation, such as "2x3:3x4"."""
    return ":".join("x".join(map(str, shape)) for shape in shapes)


def spelled_image(dims: Ints) -> str:
    """In benchdnn's notation, such as "mb8ic3ih5iw5"."""
    keys = ["mb", "ic", *(f"i{axis[0]}" for axis in spatial_axes(len(dims)))]
    return "".join(f"{key}{size}" for key, size in zip(keys, dims, strict=True))
