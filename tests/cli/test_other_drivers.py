"""The drivers of the primitives without weights, and --post-ops."""

import importlib.util
from pathlib import Path

import pytest

import jitdnn
from jitdnn.cli.peers.onednn_problems import eltwise_arguments

SHAPES = Path(__file__).parents[2] / "bench" / "shapes"
SELECTIONS = [
    "eltwise 2x5x3 --alg=BRELU --alpha=2 --dir=fwd,bwd",
    "softmax 2x5x3 --alg=LOGSOFTMAX --axis=2 --dir=fwd,bwd",
    "pool ic3iw7kw3sw2pw1 --dir=fwd,bwd",
    "lrn ic5ih2ls3alpha0.5k2 --dir=fwd,bwd",
    "bnorm ic3iw4 --flags=S --dir=fwd,bwd --layout=last",
    "lnorm 3x5 --flags=S --dir=fwd,bwd",
    "lnorm 3x5 --flags=CM",
    "gnorm g2ic6ih5 --flags=CH --dir=fwd,bwd --layout=last",
    "prelu 2x5x3:2x1x3 --dir=fwd,bwd",
    "reduction 2x5x3:1x5x1 --alg=mean",
    "shuffle 2x6x3 --group=2 --dir=fwd,bwd",
    "resampling ic3iw3ow5 --alg=linear --dir=fwd,bwd",
    "binary 2x3x4:1x3x1 --alg=DIV",
    "sum 2x3x4 --scales=1:-2",
    "concat 2x3x4:2x1x4 --layout=last",
]
FUSED = "ip mb3ic4oc5 --post-ops=sum:2+clip:0:0.6"
BEYOND_TORCH = [
    "bnorm ic3iw4 --flags=CHR --dir=fwd,bwd",
    "lnorm 3x5 --flags=GHM --dir=fwd,bwd",
    "gnorm g2ic6iw5 --flags=H --dt=f32:s8 --dir=FWD_I",
    "reduction 2x5x3:2x1x3 --alg=norm_lp_max,norm_lp_power_p_sum --p=1.5 --eps=1",
]


def verdicts(run):
    return [
        {name: outcome["passed"] for name, outcome in result["libraries"].items()}
        for result in run.json["results"]
    ]


@pytest.mark.parametrize("selection", SELECTIONS)
def test_agrees_with_the_reference_and_with_torch(cli, selection):
    peers = ["torch"] if importlib.util.find_spec("torch") else []
    flags = " ".join(f"--vs={peer}" for peer in peers)
    run = cli(f"bench {selection} --check --time=0 --json {flags}")
    for verdict in verdicts(run):
        assert verdict == dict.fromkeys(["jitdnn", *peers], True)


@pytest.mark.parametrize("selection", [*SELECTIONS, FUSED, *BEYOND_TORCH])
def test_onednn_agrees(vs_onednn, selection):
    run = vs_onednn(f"bench {selection} --check --time=0 --json")
    for verdict in verdicts(run):
        assert verdict == {"jitdnn": True, "onednn": True}


def test_onednn_gets_the_alpha_and_beta_that_were_asked_for(vs_onednn):
    for kind in jitdnn.algorithm.eltwise_hardswish, jitdnn.algorithm.eltwise_soft_relu:
        assert eltwise_arguments(kind, 0.25, 2) == (kind.name, 0.25, 2)
    selection = "eltwise 2x40 --alg=hardswish,soft_relu --alpha=0,-0.5 --beta=0,0.25"
    run = vs_onednn(f"bench {selection} --check --time=0 --json")
    assert verdicts(run) == [{"jitdnn": True, "onednn": True}] * 8


def test_onednn_gets_the_layout_of_the_statistics(vs_onednn):
    [result] = vs_onednn("bench lnorm 2x3x5 --stat_tag=ba --time=0 --json").json["results"]
    assert "with reorders" not in result["libraries"]["onednn"]["implementation"]


def test_post_ops_are_checked_and_timed_beside_the_bare_primitive(cli):
    [result] = cli(f"bench {FUSED} --check --time=0.01 --json").json["results"]
    assert result["libraries"]["jitdnn"]["passed"]
    assert set(result["fusion"]) == {"low", "median", "high"}
    assert result["copy_seconds"] is None


def test_a_memory_bound_kind_is_shown_beside_a_copy(cli):
    lines = cli("bench sum 2x3x4 --scales=1:-2 --time=0.01").lines
    assert ["problem", "time", "GB/s", "copy", "create"] in map(str.split, lines)


def test_dump_shows_the_backward_kernel(cli):
    assert "diff_src" in cli("dump eltwise 2x5x3 --dir=bwd --emit=ir").out


@pytest.mark.parametrize(
    ("given", "listed"),
    [
        ("lrn k2_ic8ih3beta.5", "mb2ic8ih3iw3ls5alpha0.0001220703125beta0.5k2.0"),
        ("bnorm ic8eps1e-5_nlate --mb=4 --flags=CHG", '--flags=GCH mb4ic8eps1e-05_n"late"'),
        ("resampling ic8ih3oh6ow9", "mb2ic8_ih3oh6_iw3ow9"),
        ("binary 2x3:1x3 --mb=5", "5x3:1x3"),
        ("ip ic2oc3 --attr-post-ops=sum+relu", "--post-ops=sum+relu mb2ic2oc3"),
    ],
)
def test_notation(cli, given, listed):
    assert cli(f"bench {given} --list").lines == [listed]
    assert cli(f"bench {given.split()[0]} {listed} --list").lines == [listed]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("pool ic3iw7kw3 --alg=relu", "expected one of auto, max, avg_np, avg_p"),
        ("softmax 2x3 --axis=2", "axis"),
        ("shuffle 2x6 --group=4", "group_size"),
        ("eltwise 2x3 --dir=bwd_w", "--dir"),
        ("eltwise 2x3 --alpha=nan", "finite number"),
        ("shuffle 2x3 --post-ops=relu", "takes no post-ops"),
        ("lnorm 2x3 --flags=R", "R applies to bnorm"),
        ("bnorm ic3 --flags=X", "letters from G"),
        ("resampling ic3ih4", "both its sizes"),
        ("binary 2x3", "two sources"),
        ("concat 2x3:2", "same number of dims"),
        ("concat 2x3:2x3 --axis=2", "expected 0 to 1"),
        ("ip ic2oc3 --post-ops=sum+", "expected sum[:SCALE]"),
        ("ip ic2oc3 --post-ops=relu --dir=bwd_d", "needs a forward pass"),
    ],
)
def test_bad_input(cli, given, cause):
    assert cause in cli(f"bench {given}").complaint


@pytest.mark.parametrize("driver", [selection.split()[0] for selection in SELECTIONS])
def test_listed_shapes_parse(cli, driver):
    assert len(cli(f"bench {driver} --batch={SHAPES / driver}.txt --list").lines) >= 2


def test_a_batch_goes_on_past_an_average_over_nothing(cli):
    run = cli("bench pool ic2iw5kw3pw3 --alg=avg_np,max --check --time=0 --json")
    assert verdicts(run) == [{"jitdnn": True}]
    assert "nothing to average" in run.err
