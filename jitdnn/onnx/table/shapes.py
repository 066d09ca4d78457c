"""Shapes, views, and the copies that only move elements."""

from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.arrays.rearranging import padded_or_cropped
from jitdnn.onnx.translation import Role, choice, translates
from jitdnn.onnx.values import check_size, listed, number, sizes_array


@translates("If")
def branch(condition: Any, *, then_branch: Any, else_branch: Any) -> Any:
    raise AssertionError("a segment ends before each If, and the next begins with one branch")


@translates("Shape", role=Role.MEASURES)
def shape_of(x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return sizes_array(x.shape[start:end])


@translates("Size", role=Role.MEASURES)
def size_of(x: Any) -> Any:
    return sizes_array([x.size]).reshape(())


@translates("Identity", role=Role.REARRANGES)
def identity(x: Any, *, declared: Any = None) -> Any:
    if declared is not None and x.dtype != declared:
        raise InvalidArgumentsError(f"it is declared as {declared}, but its nodes give {x.dtype}")
    return x


@translates("Reshape", known="shape", role=Role.REARRANGES)
def reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    if any(n < -1 for n in listed(shape)):
        raise InvalidArgumentsError(f"{listed(shape)} is not a shape")
    sizes = enumerate(listed(shape))
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in sizes])


@translates("Flatten", role=Role.REARRANGES)
def flatten(x: Any, *, axis: int = 1) -> Any:
    if abs(axis) > x.ndim:
        raise InvalidArgumentsError(f"axis {axis} is out of bounds for a tensor of {x.ndim} axes")
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@translates("Squeeze", known="axes", role=Role.REARRANGES)
def squeeze(x: Any, axes: Any = None) -> Any:
    return x.squeeze(None if axes is None else tuple(listed(axes)))


@translates("Unsqueeze", known="axes", role=Role.REARRANGES)
def unsqueeze(x: Any, axes: Any) -> Any:
    return np.expand_dims(x, tuple(listed(axes)))


@translates("Transpose", role=Role.REARRANGES)
def transpose(x: Any, *, perm: Any = None) -> Any:
    return np.transpose(x, perm)


@translates("Concat", role=Role.REARRANGES)
def concat(*parts: Any, axis: int) -> Any:
    return np.concatenate(parts, axis)


@translates("Expand", known="shape", role=Role.FOLDS)
def expand(x: Any, shape: Any) -> Any:
    given = listed(shape)
    rank = max(x.ndim, len(given))
    pairs = zip(*([1] * (rank - len(each)) + [*each] for each in (x.shape, given)), strict=True)
    return np.broadcast_to(x, [own if size == 1 else size for own, size in pairs])


@translates("Tile", known="repeats")
def tile(x: Any, repeats: Any) -> Any:
    if repeats.size != x.ndim:
        raise InvalidArgumentsError(f"it has {repeats.size} repeats for {x.ndim} axes")
    return np.tile(x, listed(repeats))


@translates("Slice", known="starts ends axes steps", role=Role.SELECTS)
def sliced(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, key = listed(starts), [slice(None)] * x.ndim
    axes = normalize_axis_tuple([*range(len(starts))] if axes is None else listed(axes), x.ndim)
    steps = [1] * len(starts) if steps is None else listed(steps)
    for axis, start, end, step in zip(axes, starts, listed(ends), steps, strict=True):
        # Going backwards from before the first element, ONNX takes that one and Python none.
        key[axis] = slice(0 if step < 0 and start < -x.shape[axis] else start, end, step)
    return x[tuple(key)]


@translates("Split", known="split", role=Role.SELECTS)
def split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    whole = x.shape[axis]
    if split is None:
        even = (whole + outputs - 1) // outputs
        sizes = [even] * (outputs - 1) + [whole - even * (outputs - 1)]
    else:
        sizes = listed(split)
    if len(sizes) != outputs or num_outputs not in (0, outputs):
        raise InvalidArgumentsError(f"it has {outputs} outputs, but another number of parts")
    if sum(sizes) != whole or any(size < 0 for size in sizes):
        raise InvalidArgumentsError(f"an axis of {whole} cannot be split into {sizes}")
    ends, before = accumulate(sizes), [slice(None)] * axis
    return [x[*before, end - size : end] for size, end in zip(sizes, ends, strict=True)]


@translates("Pad", known="pads value axes")
def pad(x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    pads, widths = listed(pads), [(0, 0)] * x.ndim
    axes = range(x.ndim) if axes is None else listed(axes)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        # Cropping more than the whole axis goes on into what the other end adds.
        size = x.shape[axis]
        if mode == "constant" and min(before, after) < -size:
            before, after = -size, size + before + after
        widths[axis] = before, after
    modes = {each: each for each in ("constant", "reflect", "edge", "wrap")}
    check_size([max(pads, default=0)], is_known=True)
    fill = np.array(0 if value is None else number(value), x.dtype)
    return padded_or_cropped(x, widths, choice("mode", mode, modes), fill)


@translates("DepthToSpace")
def depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    ways = {"DCR": ((*block, depth), (3, 4, 1, 5, 2)), "CRD": ((depth, *block), (1, 4, 2, 5, 3))}
    parts, order = choice("mode", mode, ways)
    blocks = x.reshape(batch, *parts, height, width).transpose(0, *order)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@translates("SpaceToDepth")
def space_to_depth(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = choice("mode", mode, {"DCR": (3, 5, 1), "CRD": (1, 3, 5)})
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    return blocks.transpose(0, *order, 2, 4).reshape(batch, channels * blocksize**2, rows, columns)
