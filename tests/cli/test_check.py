"""`--check` must be able to fail: each test hands it the results of a slightly wrong kernel."""

import numpy as np
import pytest

from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.measure.check import judge, random_inputs
from jitdnn.cli.problems.options import Settings
from jitdnn.reference.reorder import convert

PRODUCT = "mb8ic2048oc32"
SCALES = "src:common:0.25+wei:per_oc"


def passes(problem, actual, expected):
    rounded = {name: convert(actual[name], t.numpy_dtype) for name, t in problem.outputs.items()}
    error, limit = judge(problem, "", rounded, expected)
    return error <= limit


@pytest.mark.parametrize(
    ("driver", "sizes", "asked", "wrong_sizes", "wrong"),
    [
        ("lrn", "ic16ih5", {}, "ic16ih5alpha0", {}),
        ("lrn", "ic16ih5", {"dir": "bwd", "dtype": "bf16"}, "ic16ih5ls3", {}),
        ("lrn", "ic16ih5alpha1e-4k2", {"dtype": "f16"}, "", {"alg": "within"}),
        ("eltwise", "9x40", {"alg": "brelu", "alpha": 6}, "", {"alg": "relu", "alpha": 0}),
        ("eltwise", "9x40", {"alg": "clip", "alpha": -9, "beta": 1}, "", {"alpha": -99}),
        ("pool", "ic8ih9kh3ph1", {"alg": "avg_p", "dtype": "f32:s8"}, "", {"alg": "avg_np"}),
        ("ip", PRODUCT, {"dtype": "u8"}, "", {"attr_zero_points": "dst:common:1"}),
        ("ip", PRODUCT, {"dtype": "s8"}, "", {"attr_zero_points": "src:common:1"}),
        (
            "ip",
            PRODUCT,
            {"dtype": "u8:s8:f32", "attr_scales": SCALES, "post_ops": "sum"},
            "",
            {"post_ops": ""},
        ),
    ],
)
def test_another_problems_results_fail(driver, sizes, asked, wrong_sizes, wrong):
    problem = DRIVERS[driver](sizes, Settings(**asked))
    other = DRIVERS[driver](wrong_sizes or sizes, Settings(**asked | wrong))
    inputs = random_inputs(problem)
    expected = problem.reference(inputs)
    assert passes(problem, expected, expected)
    assert not passes(problem, other.reference(inputs), expected)


@pytest.mark.parametrize(
    ("driver", "sizes", "settings"),
    [
        ("pool", "ic8ih56kh56", {"dtype": "s8"}),
        ("pool", "ic8ih56kh56", {"dtype": "bf16"}),
        ("ip", PRODUCT, {"dtype": "u8", "post_ops": "logistic"}),
        ("ip", "mb8ic0oc32", {"dir": "FWD_I", "post_ops": "sum"}),
        ("ip", "mb8ic5oc32", {"dir": "bwd_w"}),
        ("bnorm", "ic8ih5", {"flags": "S", "dir": "bwd"}),
        ("lnorm", "8x30", {}),
        ("rnn", "t3sic4", {"alg": "vanilla_lstm", "dir": "bwd"}),
    ],
)
def test_every_output_fails_if_its_elements_are_misplaced(driver, sizes, settings):
    problem = DRIVERS[driver](sizes, Settings(**settings))
    expected = problem.reference(random_inputs(problem))
    for name in problem.outputs:
        assert not passes(problem, expected | {name: np.roll(expected[name], 1)}, expected)


@pytest.mark.parametrize(("driver", "sizes"), [("ip", PRODUCT), ("binary", "8x30:8x30")])
def test_an_integer_that_is_rounded_down_fails(driver, sizes):
    alg = "div" if driver == "binary" else "auto"
    problem = DRIVERS[driver](sizes, Settings(dtype="s8", alg=alg))
    expected = problem.reference(random_inputs(problem))
    assert not passes(problem, {"dst": np.floor(expected["dst"])}, expected)
    assert passes(problem, {"dst": expected["dst"] - 0.01}, expected)
