"""Files in benchdnn's dialect: a problem runs as benchdnn means it, or is skipped and counted."""

from pathlib import Path

import pytest

from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.selection.batch import Reader

CONV = "g2ic4oc6iw5kw3pw1"
PLAIN = {"conv": CONV, "rnn": "sic4", "ip": "ic3oc4", "matmul": "2x3:3x4", "binary": "2x3:2x3"}
# oneDNN runs these too, which shows that they mean the same to it.
SHARED = [
    (
        "conv",
        "--dt=u8:s8:s8 --attr-scales=src:common:0.5+wei:per_oc+dst:common:2 "
        f"--attr-zero-points=src:common:3+dst:common:-1 --attr-post-ops=sum:0.5+relu {CONV}",
    ),
    ("matmul", "--dt=s8:s8:f32 --bia-dt=undef --attr-scales=wei:per_dim_1 2x3x5:1x5x4"),
    ("reorder", "--ddt=s8 --dtag=aBx4b --attr-scales=src:per_dim_1+dst:common:2 2x5x3"),
    ("lnorm", "--flags=CH --attr-post-ops=add:f32:per_oc 2x3x5"),
]
OTHERS = [
    ("matmul", "--bia-dt=f32 --bia_mask=4 --wtag=aby --attr-post-ops=mul:s8:6 2x3x5:1x5x4"),
    ("binary", "--inplace=true --stag=axb:any --attr-scales=src1:common:0.25 2x3x4:1x3"),
    ("sum", "--sdt=f32:s8:u8 --stag=abx:axb:abx --dtag=undef --scales=0.5 2x3x4"),
    ("concat", "--stag=aBx4b:axb --sdt=s8 --ddt=f32 2x5x3:2x2x3"),
    ("rnn", "--alg=VANILLA_LSTM --activation=UNDEF --trivial-strides=false t2sic4"),
    ("eltwise", "--alg=eltwise_gelu_erf --dir=bwd_d --inplace=true 3x5"),
    ("ip", "--dir=fwd_i --attr-post-ops=binary_add:f32:per_oc+eltwise_gelu_erf ic3oc4"),
    ("matmul", "--strides=8x1::1x6 --attr-post-ops=log 3x5:5x4"),
    ("pool", "--dt=s8 --dir=FWD_I ic3ih9kh2dh1dw1"),
    ("reorder", "--sdt=s32 --ddt=s32 --attr-scales=src:common:4e+9+dst:common:2 2x8"),
    ("reorder", "--stag=ldio --dtag=ldoi 1x2x3x4"),
]


@pytest.fixture
def listed(cli):
    def run(driver, text):
        Path("file").write_text(text)
        return cli(f"bench {driver} --list --batch file").lines

    return run


@pytest.fixture
def checked(cli):
    def run(driver, text, form="--json"):
        Path("file").write_text(text)
        return cli(f"bench {driver} --check --time=0 --batch file {form}")

    return run


def problem_of(driver, text, folder):
    (folder / "file").write_text(text)
    reader = Reader(DRIVERS[driver], {})
    reader.add_file(str(folder / "file"))
    [problem] = reader.problems
    return problem


@pytest.mark.parametrize(("driver", "text"), SHARED + OTHERS)
def test_runs_and_passes_the_check(checked, driver, text):
    report = checked(driver, text).json
    [result] = report["results"]
    assert result["libraries"]["jitdnn"]["passed"]
    assert report["skipped"] == []


@pytest.mark.parametrize(("driver", "text"), SHARED)
def test_onednn_computes_the_same(vs_onednn, driver, text):
    [result] = vs_onednn(f"bench {driver} {text} --check --time=0 --json").json["results"]
    assert result["libraries"]["onednn"]["passed"]


@pytest.mark.parametrize(
    ("driver", "options"),
    [
        ("conv", "--skip-impl=ref,x64:gemm --impl= --allow-enum-tags-only=0 -v2 --mode=P"),
        ("conv", "--attr-fpmath=strict --attr-scratchpad=user --attr-acc-mode=relaxed"),
        ("conv", "--attr-post-ops=relu --attr-post-ops= --attr-scales= --attr-zero-points="),
        ("rnn", "--trivial-strides=true --skip-nonlinear=false --with-peephole=false"),
        ("matmul", "--runtime_dims_masks=0:0 --strides=:: --encoding=::"),
        ("binary", "--inplace=false"),
    ],
)
def test_options_that_ask_for_nothing_change_nothing(listed, driver, options):
    assert listed(driver, f"{options} {PLAIN[driver]}") == listed(driver, PLAIN[driver])


@pytest.mark.parametrize(
    ("driver", "text", "reason"),
    [
        ("conv", f"--dt=f8_e4m3 {CONV}", "the type f8_e4m3"),
        ("conv", f"--dt=u8:s8:f64 {CONV}", "the supported types are"),
        ("conv", f"--attr-post-ops=relu+dw:k3s1p1 {CONV}", "the post-op dw"),
        ("conv", f"--attr-post-ops=dw_k3s1p1:s8 {CONV}", "the post-op dw"),
        ("conv", f"--dt=s8 --attr-post-ops=sum:1:0:u8 {CONV}", "reads dst in another type"),
        ("conv", f"--dir=BWD_D --attr-post-ops=relu {CONV}", "needs a forward pass"),
        ("conv", f"--stag=nchw {CONV}", "nchw is for tensors of 4 dims"),
        ("conv", f"--attr-rounding-mode=dst:stochastic {CONV}", "stochastic rounding"),
        ("matmul", "--runtime_dims_masks=1:0 2x3:3x4", "a benchmark of dims given at run time"),
        ("matmul", "--attr-scales=wei:per_ocic:e8m0:2x1 2x4:4x4", "in e8m0"),
        ("matmul", "--attr-scales=dst:mx 2x4:4x4", "that the primitive computes"),
        ("matmul", "--attr-post-ops=add:f32:3:ab 2x2x3:2x3x4", "ab is for tensors of 2 dims"),
        ("matmul", "--grouped=0:2:1+3 4x3:2x3x4", "grouped matmul"),
        ("rnn", "--alg=VANILLA_GRU --with-peephole=true sic4", "only vanilla_lstm"),
        ("rnn", "--skip-nonlinear=true sic4", "without their activations"),
        ("rnn", "--cfg=u8u8u8f32 sic4", "int8"),
        ("binary", "--inplace=true 1x3:2x3", "--inplace needs"),
        ("eltwise", "--alg=clip_v2 --alpha=1 --beta=-1 2x3", "not below --alpha"),
        ("eltwise", "--alg=elu_dst --alpha=-1 2x3", "not negative"),
        ("lnorm", "--stat_tag=abx 5", "one dim"),
        ("lnorm", "--inplace=true 5", "one dim"),
        ("softmax", "--dir=BWD_D --sdt=f32 --ddt=bf16 2x3", "another type"),
        ("pool", "--alg=avg_np ic2iw3ow6kw2pw2", "wholly in the padding"),
        ("pool", "--alg=avg_np ic2iw2ow4kw3dw2pw6", "wholly in the padding"),
        ("reorder", "--oflag=zp_comp:1 2x3", "compensation"),
    ],
)
def test_what_cannot_run_is_skipped_with_its_reason(checked, driver, text, reason):
    report = checked(driver, text).json
    [skipped] = report["skipped"]
    assert (report["results"], skipped["count"]) == ([], 1)
    assert reason in skipped["reason"]


@pytest.mark.parametrize(
    ("driver", "text"),
    [
        ("binary", "--alg=GE 2x9:1x9"),
        ("binary", "--alg=SELECT --sdt=f32:f32:u8 2x9:2x9:2x1"),
        ("binary", "--alg=SELECT --inplace=true --sdt=bf16:bf16 --ddt=bf16 2x9:1x9"),
        ("eltwise", "--alg=tanh_dst --dir=BWD_D 2x9"),
        ("eltwise", "--alg=linear --alpha=1.5 --beta=2 --dt=u8 --dir=FWD_I 2x9"),
        ("matmul", "--attr-post-ops=select:f32.per_oc:3.ba+pow:2:2+gt:f32:per_oc 4x3:3x9"),
    ],
)
def test_comparisons_select_and_the_later_activations_pass_their_checks(checked, driver, text):
    run = checked(driver, text)
    assert (run.status, len(run.json["results"]), run.json["skipped"]) == (0, 1, [])


def test_the_rest_of_a_file_runs_and_the_skipped_are_counted(checked):
    lines = checked("binary", "--dt=f8_e4m3,f32,f8_e5m2 2x3:2x3 --dt=f8_e4m3 4:4", form="").lines
    assert [" ".join(line.split()) for line in lines[-3:]] == [
        "Skipped 3 of 4 problems:",
        "2 jitdnn lacks the type f8_e4m3",
        "1 jitdnn lacks the type f8_e5m2",
    ]


@pytest.mark.parametrize("command", ["dump", "tune --time=0.01"])
def test_other_commands_skip_too(cli, command):
    run = cli(f"{command} ip --dt=f8_e5m2,f32 ic2oc2")
    assert run.status == 0
    assert "jitdnn lacks the type f8_e5m2" in run.out + run.err


def test_a_problem_that_outgrows_the_memory_is_skipped(checked, monkeypatch):
    monkeypatch.setattr("jitdnn.cli.measure.run.memory_bytes", lambda: 1 << 30)
    report = checked("reorder", "50000000 8").json
    assert [result["problem"] for result in report["results"]] == ["8"]
    assert "1 GB of memory" in report["skipped"][0]["reason"]


def test_reset_clears_match(listed):
    text = '--match=.*kept.* ic1oc1n"kept" ic2oc2 --reset ic3oc3'
    assert listed("ip", text) == ['mb2ic1oc1_n"kept"', "mb2ic3oc3"]


def test_match_sees_the_completed_problem(listed):
    [line] = listed("conv", "--match=oc4oh3kh3ph0 oc4ic2kh3ih5 oc4ic2kh3ih6")
    assert "ih5" in line
    assert listed("ip", "--mb=7 --match=mb3 mb3ic1oc1 --match=mb7 mb3ic2oc2") == ["mb7ic2oc2"]


@pytest.mark.parametrize(("prop", "kind"), [("FWD_D", "training"), ("FWD_I", "inference")])
def test_an_rnns_fwd_d_is_training(tmp_path, prop, kind):
    assert problem_of("rnn", f"--prop={prop} sic4", tmp_path).prop.name == f"forward_{kind}"


def test_a_repeated_dilation_leaves_a_window_square(listed):
    assert listed("pool", "ic3ih9kh2dh1dw1") == listed("pool", "ic3_ih9kh2dh1_iw9kw2dw1")


def test_the_shorter_source_of_a_binary_gains_dims_at_its_end(listed):
    assert listed("binary", "4x3x2:4x3 4x3x2:1") == ["4x3x2:4x3x1", "4x3x2:1x1x1"]


def test_a_list_goes_on_after_a_backslash_of_its_own(listed):
    lines = listed("eltwise", "--alg=abs, \\\n      exp 3")
    assert lines == ["--alg=abs 3", "--alg=exp 3"]


@pytest.mark.parametrize(
    ("driver", "text", "dims"),
    [
        ("conv", f"--attr-scales=wei:per_oc {CONV}", (2, 3, 1, 1)),
        ("matmul", "--attr-scales=wei:per_oc 2x3x5:2x5x4", (1, 1, 4)),
        ("matmul", "--attr-scales=wei:per_dim_1 2x3x5:2x5x4", (1, 1, 4)),
        ("matmul", "--attr-scales=dst:per_ocic 2x3x5:2x5x4", (1, 3, 4)),
        ("matmul", "--attr-scales=src:2 2x3x5:2x5x4", (1, 3, 1)),
        ("reorder", "--attr-scales=src:per_dim_1 2x3x5", (1, 3, 1)),
    ],
)
def test_a_policy_means_the_dims_that_it_does_in_benchdnn(tmp_path, driver, text, dims):
    [scales] = problem_of(driver, text, tmp_path).attributes.scales.values()
    assert scales.values.shape == dims


@pytest.mark.parametrize(
    ("driver", "sizes", "dims"),
    [("lnorm", "2x3x5", (1, 1, 5)), ("matmul", "2x3x4:2x4x5", (1, 3, 1))],
)
def test_the_axis_of_a_per_oc_operand(tmp_path, driver, sizes, dims):
    problem = problem_of(driver, f"--attr-post-ops=add:f32:per_oc {sizes}", tmp_path)
    assert problem.attributes.operands[0].tensor.dims == dims


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--post-ops add", "expected add:TYPE[:POLICY[:TAG]], such as add:f32:per_oc"),
        ("--alg eltwise_gelu_erf", "expected one of auto, direct, wino"),
    ],
)
def test_a_refusal_names_what_this_driver_takes(cli, arguments, cause):
    assert cli(f"bench conv {CONV} {arguments}").complaint.endswith(cause)
