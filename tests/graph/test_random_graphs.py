"""Seeded random graphs, with their gradients, against PyTorch in float64. `--stress` runs 2,000."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitdnn
from jitdnn.graph import gradient, passes
from jitdnn.graph.passes import common_code
from tests.check import threads
from tests.graph.random_graphs import JITDNN, SIZES, random_function

TOLERANCE = 1e-4


def error(found, expected):
    """Against the largest element, or 0.1, since a gradient may be a sum that cancels."""
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / max(0.1, np.abs(expected).max())


def shapes_for(seed):
    """One graph in eight is called at two more sizes: the second traces symbols for the third."""
    rng = np.random.default_rng([seed, 2**20])
    shape = rng.choice(SIZES, rng.choice([2, 3, 3, 4, 4]))
    while shape.prod() > 2000:
        shape[shape.argmax()] //= 2
    shapes, axes = [tuple(shape.tolist())], rng.choice(len(shape), rng.integers(1, 3))
    for _ in range(2 if rng.random() < 1 / 8 else 0):
        shape[axes] = np.maximum(1, shape[axes] + rng.choice([-2, 1, 2, 4]))
        shapes.append(tuple(shape.tolist()))
    return shapes


def is_well_conditioned(seed, shape):
    """Whether rounding leaves a tenth of the tolerance. At a kink, it may change a whole term."""
    import torch

    from tests.graph.in_pytorch import evaluate

    runs = [{}, {"dtype": torch.float32}, {"noise": 2e-7}, {"noise": -2e-7}]
    exact, *others = (
        [*results, *gradients.values()]
        for _, results, gradients in (evaluate(seed, shape, **run) for run in runs)
    )
    return all(
        error(*pair) <= TOLERANCE / 10 for o in others for pair in zip(o, exact, strict=True)
    )


def seed_for(number):
    """The first seed of this number's own whose function PyTorch finds well conditioned."""
    seeds = range(number, 10**7, 10**6)
    return next(s for s in seeds if all(is_well_conditioned(s, each) for each in shapes_for(s)))


def constants_among(seed, calls):
    """None, some or all of the arrays that every call has, but never the first."""
    rng = np.random.default_rng([seed, 2**21])
    share = rng.choice([0, 0.5, 1])
    return {
        number: array
        for number, array in calls[0].items()
        if number and rng.random() < share
        if all(np.array_equal(array, each.get(number)) for each in calls)
    }


def in_jitdnn(seed, constants, floats, others):
    arrays = constants | floats | others
    return random_function(seed, floats[0].shape, JITDNN, lambda number, _: arrays[number])


def arguments(arrays, constants):
    """The floats, which get gradients, and the indices and masks."""
    given = {number: each for number, each in arrays.items() if number not in constants}
    floats = {number: each for number, each in given.items() if each.dtype.kind == "f"}
    return floats, {number: each for number, each in given.items() if number not in floats}


def errors_of_graph(number):
    """That of each result and gradient in each call."""
    pytest.importorskip("torch")
    from tests.graph.in_pytorch import evaluate

    seed = seed_for(number)
    calls = [evaluate(seed, shape) for shape in shapes_for(seed)]
    constants = constants_among(seed, [arrays for arrays, _, _ in calls])
    function = partial(in_jitdnn, seed, constants)
    both = jitdnn.jit(jitdnn.value_and_grad(function, has_aux=True))
    # With no gradient to keep values for, more is folded into constants.
    forward = jitdnn.jit(lambda *args: function(*args)[1])
    errors = []
    for arrays, expected, expected_gradients in calls:
        args = arguments(arrays, constants)
        (loss, results), gradients = both(*args)
        errors += map(error, [*results, loss], expected)
        errors += [error(found, expected_gradients[n]) for n, found in gradients.items()]
        if constants:
            errors += map(error, forward(*args), expected)
    return np.array(errors)


@pytest.mark.parametrize("first", range(10))
def test_random_graphs_against_float64(first, stress):
    for number in range(first, 2000 if stress else 10, 10):
        assert errors_of_graph(number).max() <= TOLERANCE, f"graph {number}"


@pytest.mark.parametrize(
    "fault",
    [
        mock.patch.object(common_code, "_identity", lambda value: value.type),
        mock.patch.object(gradient, "add", lambda a, b: a + 0.99 * b),
    ],
    ids=["a pass confuses values of one type", "a gradient's later terms are 1% short"],
)
def test_a_planted_fault_is_found(fault):
    with fault:
        assert any(errors_of_graph(number).max() > TOLERANCE for number in range(10))


def arrays_of(seed, shape):
    """Those that a function asks for, without PyTorch."""
    arrays = {}

    def source(like, number, make):
        arrays[number] = make(np.random.default_rng([seed, number]))
        return np.asarray(arrays[number], like=like)

    def only_traced(like):
        random_function(seed, shape, JITDNN, partial(source, like))

    jitdnn.jit(only_traced)(0.0)
    return arrays


def results_and_gradients(seed, arrays):
    constants = constants_among(seed, [arrays])
    both = jitdnn.value_and_grad(partial(in_jitdnn, seed, constants), has_aux=True)
    (loss, results), gradients = jitdnn.jit(both)(*arguments(arrays, constants))
    return loss, *results, *gradients.values()


def test_threads_change_no_bit_and_passes_only_round(stress):
    for seed in range(40 if stress else 3):
        run = partial(results_and_gradients, seed, arrays_of(seed, shapes_for(seed)[0]))
        with threads(1):
            usual = run()
        with threads(3):
            for pair in zip(run(), usual, strict=True):
                assert_array_equal(*pair)
        with mock.patch.object(passes, "PASSES", ()):
            assert all(error(*pair) <= TOLERANCE for pair in zip(run(), usual, strict=True))
