"""The memory descriptor: a tensor's dims, element type and layout."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

from numpy.typing import DTypeLike, NDArray

from jitdnn.core.data_types import NIBBLES, as_data_type, data_type_of
from jitdnn.core.data_types import data_type as DataType
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.core.layout import (
    RUNTIME_DIM_VAL,
    RUNTIME_SIZE_VAL,
    Ints,
    block_sizes,
    dense_layout,
    reach,
    reshaped_layout,
    with_runtime_names,
)
from jitdnn.core.outline import Outline, dense_outline, outlined
from jitdnn.core.tags import MAX_RANK, Blocks, format_tag, parse_tag, spell_tag

# Below this size, generated code can scale and add offsets without overflowing 64 bits.
SIZE_LIMIT = 2**56
# What `_assembled` makes a descriptor from.
_FIELDS = "dims", "data_type", "strides", "padded_dims", "inner_blocks", "offset0", "_is_submemory"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MemoryDesc:
    """A tensor's dims, element type and layout; known to users as `memory.desc`.

        memory.desc((8, 3, 32, 32), "f32", "nhwc")     # by tag
        memory.desc((8, 100), np.float32, (128, 1))    # by strides, in elements
        memory.desc((8, 100), "f32", "any")            # the primitive chooses
        memory.desc()                                  # the zero descriptor: an absent tensor

    Without a tag or strides the layout is row-major. Equality ignores the strides of unpadded
    size-1 axes, which address nothing. For matmul and reorder, a dim or a stride may be
    `RUNTIME_DIM_VAL`, and each call's argument then gives it. A layout of s4 or u4 has no gaps.

    Attributes:
        dims: The logical sizes, in an order that does not depend on the layout.
        data_type: The type of the elements.
        strides: For each dim, the elements between its outer blocks. Empty for `any`.
        padded_dims: The dims, rounded up to whole blocks. The padding holds zeros.
        inner_blocks: The dense innermost tile as (dim, size) pairs, outermost first.
        offset0: Where a submemory starts in its parent, in elements.
        has_runtime_dims: Whether a dim or a stride is `RUNTIME_DIM_VAL`.
    """

    dims: Ints
    data_type: DataType
    strides: Ints
    padded_dims: Ints
    inner_blocks: Blocks
    offset0: int
    has_runtime_dims: bool
    # Only a submemory takes a larger memory as its argument, even when it starts at offset 0.
    _is_submemory: bool
    _identity: tuple[object, ...]
    # What `reach` and `outlined` give. A descriptor with run-time dims has none.
    # The reach of 4-bit elements counts bytes, so that `itemsize` scales every reach alike.
    _reach: tuple[int, int]
    _outline: Outline
    _measures: Ints

    def __init__(
        self,
        dims: Sequence[int] = (),
        dtype: DataType | DTypeLike = DataType.undef,
        tag_or_strides: format_tag | str | Sequence[int] = (),
    ) -> None:
        dims, dtype = _integers("dims", dims), as_data_type(dtype)
        layout = tag_or_strides.name if isinstance(tag_or_strides, format_tag) else tag_or_strides
        if not isinstance(layout, str):
            layout = _integers("strides", layout)
        vars(self).update(vars(described(dims, dtype, layout)))

    @property
    def ndims(self) -> int:
        """The number of dims."""
        return len(self.dims)

    @property
    def is_any(self) -> bool:
        """Whether the layout is left for a primitive to choose."""
        return bool(self.dims) and not self.strides

    @property
    def tag(self) -> str:
        """The axis order and blocks as a letter tag, such as "aBcd16b"; or "any" or "undef"."""
        if not self.strides:
            return "any" if self.dims else "undef"
        blocks = block_sizes(self.ndims, self.inner_blocks)

        def depth(dim: int) -> tuple[bool, int, bool]:
            # Empty axes go first. Of two with equal strides, one with a single block is inner.
            size = self.padded_dims[dim]
            return size != 0, -abs(self.strides[dim]), 0 <= size <= blocks[dim]

        return spell_tag(tuple(sorted(range(self.ndims), key=depth)), self.inner_blocks)

    def is_zero(self) -> bool:
        """Whether this is the zero descriptor, which marks an absent tensor."""
        return not self.dims

    def get_size(self) -> int:
        """The bytes that a buffer needs. As in DNNL, 0 for `any` and when `offset0` is set."""
        if self.has_runtime_dims:
            return RUNTIME_SIZE_VAL
        if not self.strides or 0 in self.dims or self.offset0:
            return 0
        first, end = self._reach
        if self.data_type in NIBBLES:
            return end
        blocks = block_sizes(self.ndims, self.inner_blocks)
        whole_steps = (
            size // block * stride
            for size, block, stride in zip(self.padded_dims, blocks, self.strides, strict=True)
            if size > block
        )
        return max([end - first, *whole_steps]) * self.data_type.itemsize

    def identity(self) -> tuple[object, ...]:
        """Plain values that are equal exactly when descriptors are, in any process."""
        return self._identity

    def reshape(self, dims: Sequence[int]) -> MemoryDesc:
        """The same elements under other dims, where that needs no data to move."""
        self._require_sizes("reshape")
        dims = _checked_dims(dims)
        if prod(dims) != prod(self.dims) or bool(dims) != bool(self.dims):
            raise InvalidArgumentsError(
                f"reshape: dims {dims} do not hold as many elements as {self.dims}"
            )
        if not self.strides or 0 in dims:
            return MemoryDesc(dims, self.data_type, "any" if self.is_any else ())
        if (layout := reshaped_layout(self, dims)) is None:
            raise InvalidArgumentsError(
                f"reshape: {self} cannot be seen as {dims} without moving data; "
                "reorder it to a row-major layout first"
            )
        padded, strides, blocks = layout
        return self._replace(dims=dims, padded_dims=padded, strides=strides, inner_blocks=blocks)

    def permute_axes(self, permutation: Sequence[int]) -> MemoryDesc:
        """The same elements with dim `i` moved to `permutation[i]`: the inverse of NumPy's rule."""
        self._require_sizes("permute_axes")
        target = _integers("permutation", permutation)
        if sorted(target) != list(range(self.ndims)):
            raise InvalidArgumentsError(
                f"permute_axes: {target} is not a permutation of {tuple(range(self.ndims))}"
            )

        def moved(values: Ints) -> Ints:
            return tuple(values[target.index(dim)] for dim in range(len(values)))

        return self._replace(
            dims=moved(self.dims),
            padded_dims=moved(self.padded_dims),
            strides=moved(self.strides),
            inner_blocks=tuple((target[dim], size) for dim, size in self.inner_blocks),
        )

    def submemory_desc(self, dims: Sequence[int], offsets: Sequence[int]) -> MemoryDesc:
        """The region of size `dims` that starts at `offsets`, laid out as it is in this tensor."""
        self._require_sizes("submemory_desc")
        if not self.strides:
            raise InvalidArgumentsError(f"submemory_desc: {self} has no layout to take a region of")
        dims = _one_per_dim("sizes", _checked_dims(dims), self.dims)
        offsets = _one_per_dim("offsets", _integers("offsets", offsets), self.dims)
        padded, offset0 = [], self.offset0
        for dim, block in enumerate(block_sizes(self.ndims, self.inner_blocks)):
            size, start = dims[dim], offsets[dim]
            region = f"submemory_desc: the range {start}:{start + size} of dim {dim}"
            if start < 0 or start + size > self.dims[dim]:
                raise InvalidArgumentsError(f"{region} is not within its size {self.dims[dim]}")
            at_far_edge = size > 0 and start + size == self.dims[dim]
            if start % block or (size % block and size > block and not at_far_edge):
                raise UnimplementedError(f"{region} cuts through its blocks of {block}")
            padded.append(self.padded_dims[dim] - start if at_far_edge else size)
            offset0 += start // block * self.strides[dim]
        if dims == self.dims:
            return self
        return self._replace(
            dims=dims, padded_dims=tuple(padded), offset0=offset0, _is_submemory=True
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MemoryDesc):
            return NotImplemented
        return self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        if self.is_zero():
            return "memory.desc()"
        layout = repr(self.tag)
        if self.strides:
            padded, gapless = dense_layout(self.dims, *parse_tag(self.tag))
            if _live_strides(self.strides, self.padded_dims) != _live_strides(gapless, padded):
                layout = f"{layout}, strides=" if self.inner_blocks else ""
                layout += str(self.strides)
        offset = f", offset0={self.offset0}" if self._is_submemory else ""
        return f"memory.desc({self.dims}, {self.data_type.name!r}, {layout}{offset})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_FIELDS, "_identity")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(_assembled(*[state[name] for name in _FIELDS])))

    def _replace(self, **changes: Any) -> MemoryDesc:
        return _assembled(*[changes.get(name, getattr(self, name)) for name in _FIELDS])

    def _require_sizes(self, method: str) -> None:
        if self.has_runtime_dims:
            raise InvalidArgumentsError(
                f"{method}: {self} has dims or strides that only a call gives; "
                "make a new descriptor instead"
            )


# For the rest of the package, which needs them in a hurry.
reach_of: Callable[[MemoryDesc], tuple[int, int]] = operator.attrgetter("_reach")
outline_of: Callable[[MemoryDesc], Outline] = operator.attrgetter("_outline")
measures_of: Callable[[MemoryDesc], Ints] = operator.attrgetter("_measures")


def describe(array: NDArray[Any]) -> MemoryDesc:
    """An array as it lies."""
    shape, dtype = array.shape, data_type_of(array.dtype)
    # The strides of empty arrays and of axes of 1 mean nothing, and must not sway a planner.
    if array.flags.c_contiguous:
        return dense(shape, dtype, None)
    return described(shape, dtype, tuple([step // dtype.itemsize for step in array.strides]))


@lru_cache(maxsize=1024)
def described(dims: Ints, dtype: DataType, layout: str | Ints) -> MemoryDesc:
    """`MemoryDesc` for plain integers. Cached, as the same few tensors come again and again."""
    if len(dims) > MAX_RANK or (dims and min(dims) < 0):
        dims = _checked_dims(dims, may_be_runtime=True)
    if not dims or layout == "undef":
        return _assembled((), DataType.undef, (), ())
    if dtype is DataType.undef:
        raise InvalidArgumentsError(f"memory.desc: dims {dims} need a data type, such as f32")
    if layout == "any":
        if RUNTIME_DIM_VAL in dims:
            raise InvalidArgumentsError(
                f"memory.desc: dims {dims} need a tag or strides; any needs all dims to be known"
            )
        return _assembled(dims, dtype, (), dims)
    if not isinstance(layout, str):
        if not layout:
            return dense(dims, dtype, None)
        return _assembled(dims, dtype, _one_per_dim("strides", layout, dims), dims)
    order, blocks = parse_tag(layout)
    if len(order) != len(dims):
        raise InvalidArgumentsError(
            f"memory.desc: tag {layout!r} has rank {len(order)}, "
            f"but dims {dims} have rank {len(dims)}"
        )
    if not blocks:
        return dense(dims, dtype, order)
    padded, strides = dense_layout(dims, order, blocks)
    return _assembled(dims, dtype, strides, padded, blocks)


@lru_cache(maxsize=1024)
def dense(dims: Ints, dtype: DataType, order: Ints | None) -> MemoryDesc:
    """With no gaps or blocks, and the dims in this order from the outermost; None is row-major.

    Every new size makes some, so the usual case takes one short loop.
    """
    rank = len(dims)
    if not 0 < rank <= MAX_RANK:
        return described(dims, dtype, ())
    strides, live, inside_out, step = [1] * rank, [0] * rank, [], 1
    for dim in reversed(order or range(rank)):
        strides[dim] = step
        if dims[dim] > 1:
            live[dim] = step
            inside_out.append(dim)
        step *= dims[dim]
    if min(dims) < 1 or step * dtype.itemsize >= SIZE_LIMIT or dtype in NIBBLES:
        dims = _checked_dims(dims, may_be_runtime=True)
        padded, usual_strides = dense_layout(dims, order or range(rank), ())
        return _assembled(dims, dtype, usual_strides, padded)
    desc = _with_fields(tuple(live), dims, dtype, tuple(strides), dims)
    derived = desc.__dict__
    derived["_reach"], derived["_measures"] = (0, step), dims
    derived["_outline"] = dense_outline(dtype, rank, *inside_out)
    return desc


def _assembled(dims: Ints, dtype: DataType, strides: Ints, padded: Ints, *rest: Any) -> MemoryDesc:
    """From the values of `_FIELDS`."""
    if RUNTIME_DIM_VAL in dims or RUNTIME_DIM_VAL in strides:
        strides = with_runtime_names(strides)
        desc = _with_fields(strides, dims, dtype, strides, padded, *rest)
        vars(desc)["has_runtime_dims"] = True
        return desc
    desc = _with_fields(_live_strides(strides, padded), dims, dtype, strides, padded, *rest)
    derived = desc.__dict__
    derived["_reach"] = reach(desc)
    _check_size(desc)
    derived["_outline"], derived["_measures"] = outlined(desc, dtype)
    if dtype in NIBBLES and strides:
        _check_gapless(desc)
        derived["_reach"] = 0, (desc._reach[1] + 1) // 2
    return desc


def _check_gapless(desc: MemoryDesc) -> None:
    """Elements that share bytes are packed and unpacked as one run."""
    is_spaced = any(sign < 0 or gap != 0 for _, sign, gap in desc._outline.strides)
    if is_spaced or desc._is_submemory or desc._reach != (0, prod(desc.padded_dims)):
        raise UnimplementedError(
            f"memory.desc: {desc.data_type.name} takes no gaps, repeats or submemories, "
            f"but got dims {desc.dims} with strides {desc.strides}"
        )


def _with_fields(
    live_strides: Ints,
    dims: Ints,
    dtype: DataType,
    strides: Ints,
    padded: Ints,
    blocks: Blocks = (),
    offset0: int = 0,
    is_submemory: bool = False,
) -> MemoryDesc:
    desc, name = object.__new__(MemoryDesc), dtype._name_
    fields = desc.__dict__
    fields["dims"] = dims
    fields["data_type"] = dtype
    fields["strides"] = strides
    fields["padded_dims"] = padded
    fields["inner_blocks"] = blocks
    fields["offset0"] = offset0
    fields["has_runtime_dims"] = False
    fields["_is_submemory"] = is_submemory
    fields["_identity"] = dims, name, live_strides, padded, blocks, offset0, int(is_submemory)
    return desc


def _check_size(desc: MemoryDesc) -> None:
    count, strides = prod(filter(None, desc.padded_dims)), desc.strides
    first, end = desc._reach
    extent = max(end - first, max(strides), -min(strides)) if strides else count
    if count >= SIZE_LIMIT or extent * desc.data_type.itemsize >= SIZE_LIMIT:
        spaced = f" with strides {strides}" if strides else ""
        raise InvalidArgumentsError(
            f"memory.desc: the size of dims {desc.dims}{spaced} overflows; "
            "the element count and the extent in bytes must stay below 2**56"
        )


def _live_strides(strides: Ints, padded_dims: Ints) -> Ints:
    """The strides, with 0 for axes of size 1, whose strides address nothing."""
    if 1 not in padded_dims:
        return strides
    return tuple([0 if padded_dims[dim] == 1 else stride for dim, stride in enumerate(strides)])


def _integers(name: str, values: Iterable[int]) -> Ints:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InvalidArgumentsError(
            f"memory.desc: {name} must be a sequence of integers, but got {values!r}"
        ) from None


def _checked_dims(values: Iterable[int], may_be_runtime: bool = False) -> Ints:
    dims = with_runtime_names(_integers("dims", values))
    if len(dims) > MAX_RANK:
        raise InvalidArgumentsError(f"memory.desc: rank {len(dims)} is above the limit, {MAX_RANK}")
    if any(size < 0 and not (may_be_runtime and size == RUNTIME_DIM_VAL) for size in dims):
        raise InvalidArgumentsError(f"memory.desc: dims {dims} must not be negative")
    return dims


def _one_per_dim(name: str, values: Ints, dims: Ints) -> Ints:
    if len(values) != len(dims):
        raise InvalidArgumentsError(
            f"memory.desc: got {len(values)} {name} {values} for the {len(dims)} dims {dims}"
        )
    return values
