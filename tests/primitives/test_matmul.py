import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitdnn
from jitdnn import memory
from tests.check import ISAS, check_matmul
from tests.strategies import layouts
from tests.sweeps import examples, pairwise
from tests.targets import every_target


@pairwise
@pytest.mark.parametrize("src", ["ab", "ba"])
@pytest.mark.parametrize("weights", ["ab", "ba"])
@pytest.mark.parametrize("dst", ["ab", "ba"])
@pytest.mark.parametrize("rows", [1, 77])
def test_transposes(src, weights, dst, rows):
    check_matmul((rows, 300), (300, 91), (1, 91), (src, weights, dst))


@pytest.mark.parametrize(
    ("src", "weights", "bias"),
    [
        ((3, 7, 20), (3, 20, 33), None),
        ((3, 7, 20), (1, 20, 33), (1, 1, 33)),
        ((3, 7, 20), (1, 20, 33), (1, 7, 1)),
        ((3, 1, 20), (1, 20, 33), (3, 1, 33)),
        ((1, 7, 20), (3, 20, 33), (3, 7, 33)),
        ((2, 1, 7, 20), (1, 3, 20, 5), (1, 1, 1, 1)),
        ((2, 3, 7, 20), (2, 1, 20, 5), (1, 3, 1, 5)),
        ((2, 2, 5000), (2, 5000, 3), (2, 1, 3)),
    ],
)
def test_batches_and_bias_broadcast(src, weights, bias):
    check_matmul(src, weights, bias)


@pytest.mark.parametrize(
    ("src", "weights", "bias"),
    [
        ((0, 4), (4, 5), (1, 5)),
        ((3, 4), (4, 0), None),
        ((3, 0), (0, 5), None),
        ((3, 0), (0, 5), (1, 5)),
        ((0, 3, 4), (1, 4, 5), None),
        ((1, 3, 4), (0, 4, 5), None),
    ],
)
def test_empty_dims(src, weights, bias):
    check_matmul(src, weights, bias)


@examples(20)
@given(st.data())
def test_random_problems(data):
    batch = data.draw(st.lists(st.integers(1, 3), max_size=2))
    m, n, k = (data.draw(st.integers(1, 50)) for _ in range(3))

    def broadcast(dims):
        return tuple(data.draw(st.sampled_from([size, 1])) for size in dims)

    src, weights = (*broadcast(batch), m, k), (*broadcast(batch), k, n)
    dst = (*np.broadcast_shapes(src[:-2], weights[:-2]), m, n)
    tags = [data.draw(layouts(dims, dims is not dst)) for dims in (src, weights, dst)]
    bias = broadcast(dst) if data.draw(st.booleans()) else None
    check_matmul(src, weights, bias, tags, isa=data.draw(st.sampled_from(ISAS)))


@every_target
def test_rows_and_batches_are_run_time_values(kernels):
    def ir(batch, rows):
        descs = (memory.desc((batch, *dims), "f32") for dims in [(rows, 64), (64, 64), (rows, 64)])
        return jitdnn.matmul.primitive_desc(jitdnn.matmul.desc(*descs), jitdnn.engine()).llvm_ir()

    assert ir(5, 100) != ir(3, 96) == ir(11, 120)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([(4,), (4, 3), (), (3,)], "the same rank"),
        ([(2, 4), (5, 3), (), (2, 3)], "K must agree: 4 is not 5"),
        ([(2, 2, 4), (3, 4, 3), (), (3, 2, 3)], "equal or 1"),
        ([(2, 4), (4, 3), (), (3, 2)], r"give \(2, 3\), but dst has dims \(3, 2\)"),
        ([(2, 4), (4, 3), (3,), (2, 3)], r"bias has dims \(3,\)"),
    ],
)
def test_mismatched_dims_are_named(dims, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=f"matmul: .*{message}"):
        jitdnn.matmul.desc(*(memory.desc(size, "f32") for size in dims))
