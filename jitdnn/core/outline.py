"""A layout less its sizes: what the tensors have in common that one general kernel can serve."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

from jitdnn.core.data_types import data_type
from jitdnn.core.layout import Ints, Layout, block_sizes
from jitdnn.core.tags import Blocks

# A stride of up to this, as in `x[::2]`, is part of the outline even if it leaves gaps.
_SHORT_STRIDE = 4


@dataclass(frozen=True, eq=False)
class Outline:
    """It gives the layout together with the measures: the dims, and then the long gaps.

    Equal ones are nearly always one object, and compare by identity so as to make quick keys.
    """

    data_type: data_type
    # For each dim 0, 1, or 2 for any more.
    dims: Ints
    # How far each blocked dim is padded.
    padding: Ints
    inner_blocks: Blocks
    # (dim, sign, gap) from the innermost dim outwards; a dim with one element or block has none.
    # The stride is `sign` times the extent of the dims inside plus the gap. A long gap is None.
    strides: tuple[tuple[int, int, int | None], ...]
    # Whether the elements fill their range of memory, once each and with no negative stride.
    is_dense: bool


_shared = lru_cache(maxsize=1024)(Outline)


def outlined(layout: Layout, dtype: data_type) -> tuple[Outline, Ints]:
    """The outline and the measures."""
    dims, padded = layout.dims, layout.padded_dims
    blocks = block_sizes(len(dims), layout.inner_blocks)
    extent, measures = prod(blocks), list(dims)
    strides: list[tuple[int, int, int | None]] = []
    is_forward = True
    for step, dim in sorted(zip(map(abs, layout.strides), range(len(dims)), strict=False)):
        count = -(-padded[dim] // blocks[dim])
        if count <= 1 or not step or 0 in dims:
            continue
        sign, gap = 1 if layout.strides[dim] > 0 else -1, step - extent
        if gap > 0 and step > _SHORT_STRIDE:
            strides.append((dim, sign, None))
            measures.append(gap)
        else:
            strides.append((dim, sign, gap))
        is_forward = is_forward and sign > 0 and not gap
        extent = step * count
    outline = _shared(
        dtype,
        tuple([size if size < 2 else 2 for size in dims]),
        tuple([padded[dim] - size for dim, size in enumerate(dims)]),
        layout.inner_blocks,
        tuple(strides),
        is_forward and bool(layout.strides) and extent == prod(dims),
    )
    return outline, tuple(measures)


@lru_cache(maxsize=1024)
def dense_outline(dtype: data_type, rank: int, *inside_out: int) -> Outline:
    """That of a tensor with no gaps or blocks, whose dims of more than 1 lie in this order."""
    dims = tuple([2 if dim in inside_out else 1 for dim in range(rank)])
    strides = tuple([(dim, 1, 0) for dim in inside_out])
    return _shared(dtype, dims, (0,) * rank, (), strides, True)
