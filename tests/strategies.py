"""Hypothesis strategies for layouts."""

from hypothesis import strategies as st

from jitdnn.core.tags import spell_tag


@st.composite
def tags(draw, rank):
    block = st.tuples(st.integers(0, rank - 1), st.sampled_from([2, 3, 4, 8, 16]))
    order = draw(st.permutations(range(rank)))
    return spell_tag(tuple(order), tuple(draw(st.lists(block, max_size=2))))


@st.composite
def strides(draw, dims, is_input):
    """With gaps; for an input, also reversed or broadcast."""
    result, step = [0] * len(dims), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(len(dims)))):
        result[dim] = step * (draw(st.sampled_from([1, 1, 1, -1, 0])) if is_input else 1)
        step = step * max(dims[dim], 1) + draw(st.sampled_from([0, 0, 3]))
    return tuple(result)


def layouts(dims, is_input, allow_any=True):
    named = st.sampled_from([(), "any"] if allow_any else [()])
    return st.one_of(named, tags(len(dims)), strides(dims, is_input))
