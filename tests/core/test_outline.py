import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jitdnn.core.descriptor import MemoryDesc, measures_of, outline_of, reach_of
from tests.core.layouts import offsets
from tests.strategies import layouts


@st.composite
def descs(draw):
    dims = draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    return MemoryDesc(dims, "f32", draw(layouts(dims, is_input=True, allow_any=False)))


@given(descs())
def test_the_quick_way_to_a_descriptor_agrees_with_the_general_one(desc):
    again = pickle.loads(pickle.dumps(desc))  # A pickle is assembled from its fields.
    assert (again, reach_of(again), measures_of(again)) == (desc, reach_of(desc), measures_of(desc))
    assert vars(outline_of(again)) == vars(outline_of(desc))


@given(descs())
def test_a_dense_tensor_has_each_offset_once(desc):
    is_dense = sorted(np.ravel(offsets(desc))) == list(range(np.prod(desc.dims)))
    if desc.dims == desc.padded_dims:
        assert outline_of(desc).is_dense == is_dense
    else:
        assert not outline_of(desc).is_dense


def test_sizes_and_long_gaps_are_no_part_of_an_outline():
    def of(dims, strides):
        return outline_of(MemoryDesc(dims, "f32", strides))

    assert of((3, 5), (8, 1)) is of((9, 6), (100, 1))
    assert measures_of(MemoryDesc((9, 6), "f32", (100, 1))) == (9, 6, 94)
    others = of((3, 5), (5, 1)), of((3, 5), (1, 8)), of((3, 5), (-8, 1)), of((1, 5), (8, 1))
    assert len({of((3, 5), (8, 1)), *others}) == 5
