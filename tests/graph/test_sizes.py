"""Symbolic sizes follow Python's integers, and their guards admit only sizes that do."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from jitdnn.graph.sizes import Symbols, resolved

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
steps = st.lists(
    st.tuples(st.sampled_from(OPERATIONS), st.sampled_from([1, 2, 3, 8, "n", "m"])), max_size=5
)
sizes = st.fixed_dictionaries({name: st.integers(2, 40) for name in "nm"})


def computed(steps, values):
    result = values["n"]
    for operation, operand in steps:
        result = operation(result, values.get(operand, operand))
    return result


@given(steps, sizes, sizes)
def test_arithmetic_holds_for_all_sizes_that_pass_the_guards(steps, example, other):
    symbols = Symbols()
    size = computed(steps, {name: symbols.new(name, value) for name, value in example.items()})
    assert symbols.admit(example)
    for values in filter(symbols.admit, [example, other]):
        assert resolved(size, values) == eval(repr(size), {}, values) == computed(steps, values)


def test_halving_again_and_again_stays_short():
    size = Symbols().new("n", 224)
    for _ in range(5):
        size = (size + 2 - 3) // 2 + 1
    assert repr(size) == "(n+31)//32"


def test_using_the_value_ties_the_graph_to_it():
    symbols = Symbols()
    assert len(range(symbols.new("n", 5))) == 5
    assert not symbols.admit({"n": 6})
