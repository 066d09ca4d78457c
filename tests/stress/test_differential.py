"""A quick cut of the differential run, and proof that it notices faults."""

import os
import random
import shlex
import signal

import jitdnn
from jitdnn import cli
from jitdnn.cli.drivers import DRIVERS
from jitdnn.runtime import host
from tests.stress.differential import run
from tests.stress.differential_case import Case, draw_case, fault_of, with_random_plan
from tests.stress.differential_problems import KINDS


def test_a_problem_of_every_kind_matches_the_reference():
    assert KINDS.keys() == DRIVERS.keys()
    rng = random.Random(0)
    cases = [with_random_plan(draw_case(kind, rng), rng) for kind in KINDS]
    assert {str(case): fault for case in cases if (fault := fault_of(case))} == {}


def test_the_printed_line_runs(monkeypatch):
    case = Case(host.runnable_isas()[0], ("ip", "mb3ic20oc5", "--plan=depth=16"))
    variable, _, *arguments = shlex.split(str(case))
    monkeypatch.setenv(*variable.split("="))
    before = jitdnn.get_num_threads()
    status = cli.main(arguments)
    jitdnn.set_num_threads(before)
    assert status == 0


def test_a_wrong_value_is_a_fault(monkeypatch):
    monkeypatch.setattr(DRIVERS["reorder"], "reference", lambda _, given: {"dst": -given["src"]})
    assert fault_of(Case(host.runnable_isas()[0], ("reorder", "3x5"))).startswith("error 2 ")


def die_on_sums(case):
    if case.arguments[0] == "sum":
        os.kill(os.getpid(), signal.SIGKILL)
    return ""


def test_a_crash_is_reported_with_its_line_and_the_run_goes_on():
    crashed, passed = run(["sum", "reorder"], seed=0, jobs=1, examine=die_on_sums)
    assert crashed.fault == "the process died with status -9"
    assert " bench --check " in crashed.line
    assert passed.fault == ""
