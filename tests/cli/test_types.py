import numpy as np
import pytest

import jitdnn
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.drivers.weighted import InnerProduct
from jitdnn.cli.measure.check import random_inputs
from jitdnn.cli.problems.options import Settings
from jitdnn.tuning.trial import Trial
from tests.cli.test_bench import passed

CHECK = "--check --time=0 --json"
INT8 = [
    "ip mb5ic70oc9 --dt=int8,s8:s8:f32,u8s8s32",
    "matmul 2x3x70:1x70x5 --dt=s8 --post-ops=sum+relu",
    "conv g2ic32oc32ih5kh3ph1 --dt=s8",
    "deconv ic8oc6iw4kw3sw2 --dt=u8",
    "pool ic5ih6kh2sh2 --dt=u8 --dir=FWD_I --alg=max,avg_p",
    "binary 3x20:1x20 --dt=s8 --alg=mul",
]
SCALED = [
    "matmul 3x64:64x32 --dt=f32:s4:f32 --wtag=ab --attr-scales=wei:per_ocic:f16:32x1 "
    "--attr-zero-points=wei:per_oc:s8",
    "reorder 8x32 --sdt=f32 --ddt=u4",
    "softmax 8x32 --dir=FWD_I --sdt=s8 --ddt=u8 --attr-scales=src:common:64+dst:common:0.5",
    "concat 2x4:2x6 --sdt=s8 --ddt=f32 --attr-scales=msrc0:common:1.5+msrc1:common:2.5",
]


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("--dtype=int8", "u8"),
        ("--cfg=u8s8u8", "u8"),
        ("--cfg=bf16bf16bf16", "bf16"),
        ("--cfg=s8s8f32", "s8:s8:f32"),
        ("--dt=f16:f16:f32", "f16:f16:f32"),
    ],
)
def test_spellings(cli, spelling, dtype):
    assert cli(f"bench ip ic3oc4 {spelling} --list").lines == [f"--dtype={dtype} mb2ic3oc4"]


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        ("ip ic3oc4 --dt=u8:s8", "such as u8:s8:f32"),
        ("ip ic3oc4 --dt=u8:u8:u8", "with weights s8"),
        ("ip ic3oc4 --dt=int8 --dir=bwd_w", "src u8"),
        ("softmax 2x3 --dt=u8:s8:f32", "softmax takes one type"),
        ("softmax 2x3 --dt=u8 --dir=bwd", "dst u8"),
    ],
)
def test_bad_types_are_explained(cli, selection, cause):
    assert cause in cli(f"bench {selection}").complaint


@pytest.mark.parametrize(
    "selection",
    [
        *INT8,
        *SCALED,
        "ip mb5ic7oc9 --dt=bf16,f16:f16:f32 --dir=bwd_w",
        "softmax 3x20 --dt=bf16 --dir=bwd",
        "bnorm ic3ih4 --dt=f16 --flags=S",
        "rnn t3sic4 --dt=bf16",
    ],
)
def test_narrow_types_pass_the_check(cli, selection):
    assert passed(cli(f"bench {selection} {CHECK}"), "jitdnn") == {True}


@pytest.mark.parametrize("selection", INT8[:3] + SCALED)
def test_onednn_computes_the_same_int8(vs_onednn, selection):
    assert passed(vs_onednn(f"bench {selection} {CHECK}"), "onednn") == {True}


@pytest.mark.parametrize(
    ("dtype", "steps", "status"), [("u8", 0.015, 0), ("u8", 0.5, 1), ("u8s8s32", 1, 1)]
)
def test_the_check_counts_steps(cli, monkeypatch, dtype, steps, status):
    right = InnerProduct.reference
    monkeypatch.setattr(InnerProduct, "reference", lambda *a: {"dst": right(*a)["dst"] + steps})
    assert cli(f"bench ip mb5ic70oc9 --dt={dtype} {CHECK}").status == status


@pytest.mark.parametrize("text", ["mb50ic4oc30", "mb50ic9000oc30"])
def test_few_checked_results_saturate(text):
    problem = DRIVERS["ip"](text, Settings(dtype="s8"))
    dst = problem.reference(random_inputs(problem))["dst"]
    assert dst.std() > 10
    assert np.mean(np.abs(dst) > 127) < 0.1


def test_f32_is_timed_as_a_peer_but_is_no_rival(cli):
    report = cli("bench ip mb5ic70oc9 --dt=u8 --vs=f32 --check --time=0.01 --json").json
    own_f32 = report["results"][0]["libraries"]["f32"]
    assert own_f32["seconds"] > 0
    assert own_f32["passed"] is None
    assert report["suites"][0]["ratios"].keys() == {"f32"}


def test_f32_takes_the_same_algorithm(cli):
    [result] = cli("bench conv ic64oc64ih14kh3ph1 --dt=u8 --vs=f32 --time=0 --json").json["results"]
    assert "wino" not in result["libraries"]["f32"]["implementation"]


def test_a_verbose_line_keeps_its_groups_and_math_mode(cli, tmp_path):
    tensors = "src:f32::blocked:ab::f0 wei:u4::blocked:ab::f0 dst:f32::blocked:ab::f0"
    attributes = "attr-fpmath:bf16:true attr-scales:wei:3:f16:8x1 attr-zero-points:wei:2:s8"
    line = f"primitive,exec,cpu,matmul,ref:any,undef,{tensors},{attributes},,2x16:16x4,0.1"
    (log := tmp_path / "log").write_text(f"onednn_verbose,v1,{line}\n")
    options = "--attr-scales=wei:3:f16:8x1 --attr-zero-points=wei:2:s8 --attr-fpmath=bf16:true"
    assert options in cli(f"bench --batch {log} --list").out


def test_array_libraries_are_left_out(cli):
    assert "only f32 and f64" in cli("bench ip mb5ic70oc9 --dt=u8 --vs=numpy --time=0").out


def test_dump_and_info_name_the_dot_products(cli):
    assert "vpdpbusd" in cli("dump ip mb8ic64oc32 --dt=int8 --isa=avx2_vnni --emit=asm").out
    assert any(line.startswith("Dot products") for line in cli("info").lines)


@pytest.mark.parametrize("dtype", ["u8", "s8:s8:s32", "bf16", "f16", "f32:s4:f32"])
def test_tuning_tells_right_outputs_from_wrong(dtype):
    def describe(**settings):
        problem = DRIVERS["ip"]("mb5ic70oc9", Settings(dtype=dtype, **settings))
        return problem.primitive_desc(jitdnn.engine()).__lowered__

    trial = Trial(describe())
    assert trial.agrees(describe())
    assert not trial.agrees(describe(post_ops="linear:0.5"))


def test_an_unsupported_row_is_skipped_and_the_others_run(cli):
    run = cli("bench ip mb2ic9oc10 --dtype int8,bf16 --dir fwd,bwd_w --check --time 0")
    assert (run.status, run.err.count("skipped")) == (0, 1)
    assert cli("bench ip mb2ic9oc10 --dtype int8 --dir bwd_w --time 0").status == 2
