"""A source's zero point corrects the sums, and is exact whichever plan is taken."""

from functools import partial

import pytest

import jitdnn
from jitdnn import SRC
from jitdnn.codegen.target import TARGETS
from tests.check import describe
from tests.primitives.test_convolution import ANY, LAST, PLAIN
from tests.primitives.test_int8 import check_int8, conv_desc, every_isa, linear_desc, matmul_desc
from tests.sweeps import pairwise
from tests.targets import planning_for

LAYERS = {
    "panels": partial(linear_desc, (50, 72), 40, tags=ANY),
    "dot products": partial(linear_desc, (9, 131), 3),
    "parts": partial(linear_desc, (6, 9000), 5),
    "matmul": partial(matmul_desc, 25, 33, 21, batch=(2,)),
    "padded": partial(conv_desc, (2, 20, 18, 9), 35, 3, 1, 0, 1, tags=ANY),
    "K blocks": partial(conv_desc, (2, 600, 7, 6), 8, 3, 2, 0, 1, tags=LAST),
    "colours": partial(conv_desc, (1, 3, 19, 19), 16, 5, 2, 0, 2, tags=PLAIN),
    "depthwise": partial(conv_desc, (2, 24, 9, 9), 24, 3, 1, 0, 1, groups=24, tags=LAST),
    "groups": partial(conv_desc, (2, 12, 9, 9), 18, 3, 1, 0, 1, groups=3, tags=PLAIN),
    "pointwise": partial(conv_desc, (1, 16, 12, 12), 10, 1, tags=PLAIN),
}


@pairwise
@every_isa
@pytest.mark.parametrize(("src", "zero"), [("u8", 131), ("s8", -128), ("u8", -255)])
@pytest.mark.parametrize("layer", LAYERS)
def test_sums_are_exact(isa, src, zero, layer):
    made = LAYERS[layer](dtype=(src, "s8", "s32", "s32"))
    check_int8(*made, isa, zero_points={SRC: zero})


@pytest.mark.parametrize("layer", ["panels", "padded", "colours"])
def test_the_source_keeps_its_bytes_and_their_instruction(layer):
    kind, desc, _ = LAYERS[layer](dtype=("u8", "s8", "s32", "u8"))
    attr = jitdnn.primitive_attr()
    attr.set_zero_points(SRC, 0, [7])
    with planning_for(TARGETS["avx512_vnni"]):
        pd = describe(kind, desc, attr=attr)
    assert "centred" not in pd.explain()
    assert "vpdpbusd" in pd.assembly()
    assert "vpdpwssd" not in pd.assembly()
