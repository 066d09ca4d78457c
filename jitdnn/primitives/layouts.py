"""The layouts that primitives put in place of `any`, and names for a tensor's axes."""

from collections.abc import Sequence

from jitdnn.core.descriptor import MemoryDesc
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


def any_axes(rank: int) -> list[str]:
    """Names for the dims of a tensor whose axes have no special meaning, but for the first."""
    return ["batch", *(f"dim{dim}" for dim in range(1, rank))]
