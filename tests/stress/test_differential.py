"""A quick cut of the differential run, and proof that it notices faults."""

import os
import shlex
import signal
from itertools import count

from click.testing import CliRunner

import jitdnn
from jitdnn import cli
from jitdnn.cli.drivers import DRIVERS
from jitdnn.runtime import host
from tests.stress import differential
from tests.stress.differential_case import Case
from tests.stress.differential_draw import OPERATORS, SHARES, Draw, fault_of, features_of

BASELINE = host.runnable_isas()[0]


def draws_of(kind):
    return (draw for number in count() if (draw := Draw(0, number)).kind == kind)


def test_a_problem_of_every_kind_matches_the_reference():
    assert SHARES.keys() == DRIVERS.keys() | OPERATORS.keys()
    draws = [next(draws_of(kind)) for kind in SHARES]
    cases = [draw.with_random_plan(draw.case()) for draw in draws]
    assert {str(case): fault for case in cases if (fault := fault_of(case))} == {}


def test_a_problem_with_each_variation_matches_the_reference():
    for kind, *wanted in (
        ("pool", "binary post-ops", "negative strides"),
        ("rnn", "sequence lengths"),
        ("matmul", "RUNTIME_DIM_VAL", "weights in groups"),
    ):
        cases = (draw.case() for draw in draws_of(kind))
        case = next(case for case in cases if set(wanted) <= set(features_of(case)))
        assert fault_of(case) == "", str(case)


def test_the_printed_line_runs(monkeypatch):
    case = Case(BASELINE, ("ip", "mb3ic20oc5"), {"depth": 16}, steps={"src": (1, -1)})
    variable, _, *arguments = shlex.split(str(case), comments=True)
    monkeypatch.setenv(*variable.split("="))
    before = jitdnn.get_num_threads()
    status = cli.main(arguments)
    jitdnn.set_num_threads(before)
    assert status == 0


def test_a_wrong_value_is_a_fault(monkeypatch):
    monkeypatch.setattr(DRIVERS["reorder"], "reference", lambda _, given: {"dst": -given["src"]})
    assert fault_of(Case(BASELINE, ("reorder", "3x5"))).startswith("error 2 ")


def die_on_sums(case):
    if case.arguments[0] == "sum":
        os.kill(os.getpid(), signal.SIGKILL)
    return ""


def test_a_crash_is_reported_with_its_line_and_the_run_goes_on():
    draws = [next(draws_of("sum")), next(draws_of("reorder"))]
    crashed, passed = differential.run(draws, jobs=1, examine=die_on_sums)
    assert crashed.fault == "the process died with status -9"
    assert crashed.line == str(draws[0].with_random_plan(draws[0].case()))
    assert passed.fault == ""


def test_a_resumed_run_repeats_only_what_failed_and_counts_all(monkeypatch, tmp_path):
    tried = []

    def fail_once(draws, _):
        for draw in draws:
            fault = "wrong" * (draw.number == 6 and 6 not in tried)
            tried.append(draw.number)
            yield differential.Trial(0, draw.number, draw.kind, draw.isa, fault=fault)

    monkeypatch.setattr(differential, "run", fail_once)
    arguments = ["--first=5", "--count=3", f"--log={tmp_path / 'log'}"]
    first, second = (CliRunner().invoke(differential.main, arguments) for _ in range(2))
    assert (first.exit_code, second.exit_code, tried) == (1, 0, [5, 6, 7, 6])
    assert "--seed 0 --first 6 --count 1" in first.output
    assert second.output.split()[-5:] == ["All", "3", "0", "0", "0.0"]
