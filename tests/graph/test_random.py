"""The generator behind dropout in whole networks."""

import numpy as np
import pytest

import jitdnn
from jitdnn.graph.arrays.random import random_bits

draw = jitdnn.jit(random_bits, static_argnums=1)


def bits(key, shape=(512, 512)):
    return draw(np.array(key, np.int32), shape).view(np.uint32)


def assert_uniform(codes, cells):
    """By Pearson's statistic, within five standard deviations on either side."""
    counts = np.bincount(codes.ravel(), minlength=cells)
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - (cells - 1)) < 5 * np.sqrt(2 * (cells - 1))


@pytest.mark.parametrize("shift", [0, 13, 26])
def test_neighbours_and_similar_keys_are_independent(shift):
    own, *others = (bits(key) >> shift & 63 for key in [(0, 0), (1, 0), (0, 1), (-(2**31), 0)])
    for other in np.roll(own, 1, 0), np.roll(own, 1, 1), np.roll(own, 256, 0)[:256], *others:
        assert_uniform(own[: len(other)] * 64 + other, 64 * 64)


def test_a_number_depends_on_its_key_and_position_alone():
    whole = bits((5, -7)).ravel()
    np.testing.assert_array_equal(bits((5, -7), (3, 7, 11)).ravel(), whole[:231])
    assert bits((5, -7), ()) == whole[0]
