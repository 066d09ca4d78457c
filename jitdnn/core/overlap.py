"""Whether strided tensors share bytes: exact, with bounded effort."""

from collections.abc import Sequence

import numpy as np

from jitdnn.core.buffers import array_at
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.layout import flat_factors

# The question is NP-hard. Slices of real arrays take a few steps; this many take milliseconds.
_MAX_WORK = 100_000

Region = tuple[int, Sequence[tuple[int, int]], int]
"""The address of element 0, the (size, stride in elements) of each axis, and the item size."""


def may_overlap(a: MemoryDesc, a_address: int, b: MemoryDesc, b_address: int) -> bool:
    """Whether two tensors share a byte, or are too intricately interleaved to tell."""
    return _may_intersect(
        (a_address, flat_factors(a), a.data_type.itemsize),
        (b_address, flat_factors(b), b.data_type.itemsize),
    )


def may_overlap_itself(desc: MemoryDesc) -> bool:
    """Whether two elements of a tensor with positive strides may share an address."""
    axes = sorted((axis for axis in flat_factors(desc) if axis[0] > 1), key=lambda axis: axis[1])
    base, last = 1, 0  # any address but null will do
    for count, (size, stride) in enumerate(axes):
        # A stride longer than the span of the inner axes cannot overlap them. Otherwise, compare
        # the first slice along this axis with the others.
        inner = axes[:count]
        if stride <= last and _may_intersect(
            (base, inner, 1), (base + stride, [(size - 1, stride), *inner], 1)
        ):
            return True
        last += (size - 1) * stride
    return False


def _may_intersect(*regions: Region) -> bool:
    # These arrays only carry addresses to NumPy's solver, which never reads them.
    a, b = (
        array_at(address, [n for n, _ in axes], [step * itemsize for _, step in axes], itemsize)
        for address, axes, itemsize in regions
    )
    try:
        return np.shares_memory(a, b, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True
