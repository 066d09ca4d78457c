"""What the commands say of timings that something else has disturbed."""

import itertools
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jitdnn.cli.peers.checkout import Checkout
from jitdnn.core import system

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=[False, True], ids=["idle", "busy"])
def is_busy(request, monkeypatch):
    step = 1e6 if request.param else 0
    monkeypatch.setattr(system, "busy_seconds", itertools.count(0, step).__next__)
    return request.param


def test_tables_and_plots_mark_the_rows(cli, is_busy):
    pytest.importorskip("matplotlib")
    table = cli("bench ip ic3oc4 --time=0.01 --plot=speed.svg").out
    for text in table, Path("speed.svg").read_text():
        assert ("fwd*" in text) == ("Run these again" in text) == is_busy


@pytest.mark.parametrize(
    ("problem", "yardstick"), [("ip ic3oc4", "peak_share"), ("reorder 4x4", "copy_seconds")]
)
def test_yardsticks_are_withheld(cli, is_busy, problem, yardstick):
    [result] = cli(f"bench {problem} --time=0.01 --json").json["results"]
    assert (result[yardstick] is None) == is_busy


def test_an_impossible_share_of_the_peak_is_withheld(cli, monkeypatch):
    monkeypatch.setattr(system, "busy_seconds", lambda: None)
    monkeypatch.setattr("jitdnn.cli.measure.run.fma_loop", lambda _: (lambda: None, 1e-9))
    [result] = cli("bench ip ic3oc4 --time=0.01 --json").json["results"]
    assert result["peak_share"] is None


def test_tune_warns(cli, is_busy):
    run = cli("tune ip ic3oc4 --time=0.001")
    assert ("was busy" in run.err) == ("ic3oc4*" in run.out) == is_busy
    [result] = cli("tune ip ic3oc4 --time=0.001 --json").json["results"]
    assert (result["interference"] > 0.1) == is_busy


def test_another_checkout_is_no_interference(cli, monkeypatch):
    ask, clock = Checkout._ask, [0.0]

    def ask_a_hard_worker(self, method, *arguments):
        if method == "turn":
            clock[0] += 1000
        return clock[0] if method == "cpu_seconds" else ask(self, method, *arguments)

    monkeypatch.setattr(Checkout, "_ask", ask_a_hard_worker)
    monkeypatch.setattr(system, "busy_seconds", lambda: clock[0] + time.process_time())
    [result] = cli(f"bench ip ic3oc4 --vs=jitdnn={ROOT} --time=0.01 --json").json["results"]
    assert result["interference"] < 0.1


def test_no_import_counts_as_time_to_create():
    script = """
import sys, types
from jitdnn.cli import main
from jitdnn.cli.measure import own_side
seen = []
own_side.time = types.SimpleNamespace(perf_counter=lambda: seen.append(set(sys.modules)) or 0)
main("bench ip ic3oc4 --dtype=bf16 --time=0".split())
assert seen[0] == seen[1], seen[1] - seen[0]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
