"""Random layouts, and the address rule in its plainest form to check them against."""

import numpy as np
from hypothesis import strategies as st

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.tags import spell_tag


@st.composite
def tagged_descs(draw):
    dims = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6, 8]), min_size=1, max_size=4))
    axes = range(len(dims))
    blocks = draw(st.lists(st.tuples(st.sampled_from(axes), st.integers(2, 4)), max_size=2))
    return MemoryDesc(dims, "f32", spell_tag(draw(st.permutations(axes)), blocks))


def offsets(desc):
    """The offset of every element, by logical index."""
    index = list(np.indices(desc.dims))
    offset, step = desc.offset0, 1
    for dim, size in reversed(desc.inner_blocks):
        offset = offset + index[dim] % size * step
        index[dim] = index[dim] // size
        step *= size
    return offset + sum(i * stride for i, stride in zip(index, desc.strides, strict=True))
