import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.drivers.weighted import InnerProduct
from jitdnn.cli.measure.results import Creation, Outcome, Result, Suite
from jitdnn.cli.peers import array_libraries
from jitdnn.cli.peers.onednn_library import find_library
from jitdnn.cli.problems.options import Settings
from jitdnn.tuning.timing import Ratio

CHECK = "--check --time=0 --json"
ALL_DIRECTIONS = "--dir=fwd,bwd_d,bwd_w,FWD_I,BWD_W"
SELECTIONS = [
    f"ip mb5ic7oc9 mb3ic4ih2iw3oc5 {ALL_DIRECTIONS} --layout=any,plain,last",
    "matmul m3n5k7 2x3x7:2x7x5 2x3x7:1x7x5 --dir=fwd,FWD_D --wtag=any,axb",
    "reorder 2x17x3x3 --stag=nchw,nhwc --ddt=f32,bf16",
]
BLOCKED = "ip mb3ic20ih2oc5 --stag=nChw8c --dir=fwd,bwd_d"
CONVOLUTIONS = [
    f"conv g2ic4oc6ih8kh3sh2ph1iw7kw2dw1 {ALL_DIRECTIONS} --layout=any,last",
    "conv ic3oc5iw9kw3 ic2oc3id4kd2 --dir=fwd,bwd_d,bwd_w --layout=plain",
    f"deconv g2ic4oc6ih4oh8kh3sh2ph1iw5kw2dw1 {ALL_DIRECTIONS} --layout=any,last",
    "deconv ic3oc5iw9kw3 --dir=fwd,bwd_d,bwd_w --layout=plain",
]
BLOCKED_GROUPS = "conv g2ic16oc16ih5kh3 --stag=nChw8c --wtag=gOIhw8i8o --dir=fwd,bwd_w"


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def passed(run, library):
    return {result["libraries"][library]["passed"] for result in run.json["results"]}


@pytest.mark.parametrize(
    "selection",
    [
        *SELECTIONS,
        *CONVOLUTIONS,
        BLOCKED,
        "ip mb0ic3oc4 mb3ic3oc4 --dtype=f64 --dir=fwd,bwd_d,bwd_w --threads=1,2",
        "reorder 2x17x3 --sdt=f32,s8 --ddt=u8,f16 --dtag=aBc8b",
    ],
)
def test_jitdnn_passes_its_check(cli, selection):
    assert passed(cli(f"bench {selection} {CHECK}"), "jitdnn") == {True}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_numpy_passes_the_check(cli, selection):
    assert passed(cli(f"bench {selection} --vs=numpy {CHECK}"), "numpy") == {True}


@needs("torch")
@pytest.mark.parametrize(
    "selection", [*SELECTIONS, *(f"{each} --dtype=f32,f64" for each in CONVOLUTIONS)]
)
def test_pytorch_passes_the_check(cli, selection):
    assert passed(cli(f"bench {selection} --vs=torch {CHECK}"), "torch") == {True}


@pytest.mark.parametrize("selection", [*SELECTIONS, *CONVOLUTIONS, BLOCKED, BLOCKED_GROUPS])
def test_onednn_passes_the_check(vs_onednn, selection):
    assert passed(vs_onednn(f"bench {selection} {CHECK}"), "onednn") == {True}


@pytest.mark.skipif(not find_library(), reason="needs oneDNN")
def test_the_command_itself_loads_onednn(cli_process):
    assert passed(cli_process(f"bench ip ic3oc4 --vs=onednn {CHECK}"), "onednn") == {True}


@needs("torch")
def test_pytorch_is_left_out_of_lopsided_padding(cli):
    run = cli("bench conv ic1oc1iw5ow5kw3pw0 --vs=torch --time=0")
    assert "cannot pad by [0] on the left and [2] on the right" in run.out


@pytest.mark.parametrize(
    ("driver", "problem", "flops"),
    [
        ("conv", "mb3g2ic4oc6ih5kh3ph1", 2 * 3 * 12 * 13**2),
        ("conv", "mb1ic1oc1iw1ow100kw3pw100", 2 * 2),
        ("deconv", "mb1ic1oc1iw4kw4sw2pw1", 2 * 14),
    ],
)
def test_flops_leave_out_the_padding(driver, problem, flops):
    assert DRIVERS[driver](problem, Settings()).flops == flops


def test_a_peer_that_cannot_run_a_problem_says_why(cli):
    assert "no blocked layouts" in cli(f"bench {BLOCKED} --vs=numpy --time=0").out


def test_a_missing_peer_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "jitdnn.cli.peers.pytorch", raising=False)
    monkeypatch.setenv("JITDNN_ONEDNN_LIB", "./absent.so")
    run = cli("bench ip ic3oc4 --vs=onednn,torch --time=0 --json")
    assert list(run.json["libraries"]) == ["jitdnn"]
    assert "pip install torch" in run.err
    assert "conda-forge onednn" in run.err


def test_a_failed_check_exits_1(cli, monkeypatch):
    monkeypatch.setattr(InnerProduct, "reference", lambda *_: {"dst": np.full((2, 4), 9)})
    run = cli("bench ip ic3oc4 --check")
    assert run.status == 1
    assert re.search("FAILED: jitdnn .* mb2ic3oc4", run.out)


def test_a_wrong_peer_is_not_timed(cli, monkeypatch):
    monkeypatch.setattr(array_libraries, "product", lambda *_: array_libraries.Work(lambda: None))
    run = cli("bench ip ic3oc4 --check --vs=numpy")
    assert run.status == 1
    assert "FAILED: numpy" in run.out
    assert "geometric mean" not in run.out


def test_json_holds_the_measurements(cli):
    report = cli('bench ip mb2ic3oc4_n"fc" --vs=numpy --threads=1,2 --time=0.01 --json').json
    assert report["version"] == 1
    assert report["libraries"]["numpy"] == np.__version__
    assert [suite["threads"] for suite in report["suites"]] == [1, 2]
    result, suite = report["results"][1], report["suites"][1]
    assert (result["name"], result["flops"], result["bytes"]) == ("fc", 48, 120)
    assert result["creation"]["source"] == "memory"
    ratio = result["libraries"]["numpy"]["ratio"]
    assert ratio["low"] <= ratio["median"] <= ratio["high"]
    assert suite["ratios"]["fastest"]["worst"] == ratio["median"]


def test_ratios_are_paired_by_round():
    assert Ratio.of([2, 20, 900], [1, 10, 3]).median == 2


def test_the_fastest_peer_is_chosen_for_each_problem():
    def result(**ratios):
        outcomes = {name: Outcome("", ratio=Ratio(r, r, r)) for name, r in ratios.items()}
        return Result(InnerProduct("ic1oc1", Settings()), 1, Creation(0, "disk"), None, outcomes)

    results = [result(onednn=2, torch=8), result(onednn=8, torch=0.5)]
    figures = Suite(1, "plain", "f32", results).figures()
    means = {name: figure.geometric_mean for name, figure in figures.items()}
    assert means == pytest.approx({"onednn": 4, "torch": 2, "fastest": 1})
    assert figures["fastest"].worst is results[1]


@pytest.mark.parametrize(("problem", "unit"), [("ip ic3oc4", "GFLOP/s"), ("reorder 4x4", "GB/s")])
def test_tables_keep_names_as_text(cli, problem, unit):
    name = "[red]:smile:[/x]" + "long" * 30
    table = cli(f"bench {problem}_n{name} --time=0.01").out
    assert name in table
    assert unit in table


@needs("matplotlib")
def test_plots_keep_names_as_text(cli):
    assert cli(r"bench ip ic3oc4_n$\oops$ --time=0.01 --plot=speed.svg").status == 0
    assert r"$\oops$" in Path("speed.svg").read_text()
