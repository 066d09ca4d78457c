"""Indices and addresses in loops, which the builder hoists and turns into moving pointers."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jitdnn.codegen.index import maximum, minimum, symbol
from jitdnn.codegen.value import I64
from tests.codegen.harness import blank, run

# Each is a function of two loop counters and of a run-time value.
INDICES = {
    "constant strides": lambda i, j, n: 7 * i + j + 3,
    "run-time strides": lambda i, j, n: i * n + j * (n + 1) * 2,
    "backwards": lambda i, j, n: 90 - 7 * i - j * n,
    "all negated": lambda i, j, n: 200 - 3 * (i + j + n),
    "product of counters": lambda i, j, n: i * j + j * j + i,
    "blocked": lambda i, j, n: j // 2 * 20 + j % 2 + i * 2,
    "clamped": lambda i, j, n: minimum(i + j, n) * 5 + maximum(j - i, 0) + (i < j) * j,
}


@pytest.mark.parametrize("rows", [0, 1, 4])
@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_an_index_has_the_same_value_as_an_integer_and_in_an_address(index, rows):
    counting = np.arange(256)
    loaded, computed = blank(4, 5, dtype=np.int64), blank(4, 5, dtype=np.int64)

    def emit(k):
        for i in k.range("i", symbol("rows")):
            for j in k.range("j", 5):
                at, place = index(i, j, symbol("n")), 8 * (5 * i + j)
                element = k.define(I64, f"load i64, {k.address('counting', 8 * at)}")
                k.emit(f"store {element}, {k.address('loaded', place)}")
                k.emit(f"store {k.integer(at)}, {k.address('computed', place)}")

    run(emit, rows=rows, n=6, counting=counting, loaded=loaded, computed=computed)
    expected = blank(4, 5, dtype=np.int64)
    for i, j in itertools.product(range(rows), range(5)):
        expected[i, j] = index(i, j, 6)
    assert_array_equal(loaded, expected)
    assert_array_equal(computed, expected)
