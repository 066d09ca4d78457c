import pytest

from jitdnn.cli import main
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.selection import batch
from tests.cli.test_bench import passed

V1 = "onednn_verbose,v1,primitive,exec,cpu,"
OLD = "dnnl_verbose,exec,cpu,"
SIZES = "mb2_ic3oc4_iw6ow4kw3sw1dw0pw0"
CONV = (
    f"{V1}convolution,jit:avx2,forward_inference,src:f32::blocked:acb::f0 "
    "wei:f32:ap:blocked:Acb8a::f0 bia:f32:a:blocked:a::f0 dst:f32::blocked:acb::f0,"
    f"attr-scratchpad:user attr-post-ops:sum:0.5+eltwise_clip:0:6,alg:convolution_direct,{SIZES},7"
)
CONV_ARGUMENTS = (
    "conv --dir=FWD_I --alg=direct --post-ops=sum:0.5+eltwise_clip:0:6 "
    f"--stag=acb --wtag=any --dtag=acb --bia-dt=f32 {SIZES}"
)
ELU = (
    f"{V1}eltwise,jit:avx2,backward_data,data:f32::blocked:ab::f0 diff:f32::blocked:ab::f0,,"
    "alg:eltwise_elu alpha:1e+01 beta:0,2x8,0.5"
)
ELU_ARGUMENTS = "eltwise --dir=BWD_D --alg=elu --alpha=10.0 --tag=ab 2x8"
LSTM = (
    f"{V1}rnn,ref,forward_inference,src_layer:f32::blocked:abc::f0 src_iter:f32::blocked:abcd::f0 "
    "wei_layer:f32::rnn_packed:::f0 wei_iter:f32::rnn_packed:::f0 bias:f32::blocked:abcd::f0 "
    "dst_layer:f32::blocked:abc::f0 dst_iter:f32::blocked:abcd::f0,,alg:vanilla_lstm "
    "direction:unidirectional_right2left activation:undef flags:,l1t3mb2sic4slc8dhc4dic4,1"
)
ATTENTION = f"{V1}sdpa,ref,undef,src:f32::blocked:ab::f0,,,2x3:3x2:2x3,1"
LOG = "\n".join(
    [
        "Loading the model's weights: 100%|██████| --fast \\",
        "onednn_verbose,v1,info,oneDNN v3.12.0 (commit N/A)",
        "onednn_verbose,v1,primitive,info,template:operation,engine,primitive,implementation",
        "onednn_verbose,v1,primitive,create:dispatch,convolution,bad tag,src/cpu/conv.cpp:261",
        "onednn_verbose,v1,primitive,exec:check,primitive,unused argument (80),src/exec.cpp:136",
        "onednn_verbose,v1,graph,exec,cpu,100002,conv_post_ops,conv;relu,,in0_f32,fpm:strict,1",
        CONV.replace("exec", "create:cache_miss"),
        "step 1..." + CONV.replace("v1,", "v1,1798357627741.371094,"),
        CONV.replace("Acb8a", "Acb16a"),
        f"# {LSTM}",
        f"[rank 0] {ELU}",
    ]
)


@pytest.fixture
def logged(cli, tmp_path):
    def run(text, line="bench --list", encoding="utf-8"):
        (tmp_path / "log").write_bytes(text.encode(encoding))
        return cli(f"{line} --batch=log")

    return run


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_gives_each_layer_once(logged, ending, encoding):
    run = logged(LOG.replace("\n", ending), encoding=encoding)
    assert run.lines == [CONV_ARGUMENTS, ELU_ARGUMENTS]


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        (
            LSTM,
            "rnn --dir=FWD_I --alg=vanilla_lstm --direction=right2left --activation=undef "
            "--layout=plain --stag=abc --wtag=any --dtag=abc l1t3mb2sic4slc8dhc4",
        ),
        (
            f"{OLD}convolution,jit,forward_training,src_u8::blocked:acb:f0 "
            "wei_s8:p:blocked:Acb8a:f1 bia_undef::undef::f0 dst_s8::blocked:acb:f0,"
            "oscale:2;post_ops:'sum;eltwise_relu:0.5;';"
            f",alg:convolution_auto,{SIZES},1",
            "conv --dir=FWD_D --post-ops=sum+eltwise_relu:0.5 --attr-scales=wei:per_oc --stag=acb "
            f"--wtag=any --dtag=acb --dtype=u8:s8:s8 --bia-dt=undef {SIZES}",
        ),
        (
            f"{OLD}reorder,jit,undef,src_f32::blocked:ab:f0 dst_u8::blocked:ba:f0,"
            "attr-oscale:0:0.5 attr-zero-points:dst:0:3 ,,2x3,1",
            "reorder --attr-scales=src:0:0.5 --attr-zero-points=dst:0:3 --stag=ab --dtag=ba "
            "--dtype=u8 --sdt=f32 2x3",
        ),
        (
            f"{OLD}logsoftmax,jit,forward_inference,data_f32::blocked:ab:f0 diff_undef::undef::f0,,"
            "axis:0,2x3,1",
            "softmax --dir=FWD_I --alg=logsoftmax --axis=0 --tag=ab 2x3",
        ),
        (
            "onednn_verbose,primitive,exec,cpu,matmul,brg,undef,src_s8::blocked:ab:8x1:f0 "
            "wei_s8::blocked:ba::f0 bia_f32::blocked:ab::f0_mask1 "
            "dst_s8:a:blocked:ab::f0,,,3x4:4x5,1",
            "matmul --attr-scales=src:common:1 --stag=ab --wtag=ba --dtag=any --strides=8x1:: "
            "--dtype=s8 --bia-dt=f32 --bia-mask=1 3x4:4x5",
        ),
    ],
)
def test_a_line_is_an_argument(cli, capsys, line, arguments):
    assert main(["bench", line, "--list"]) == 0
    assert capsys.readouterr().out == f"{arguments}\n"
    assert passed(cli(f"bench {arguments} --check --time=0 --json"), "jitdnn") == {True}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (ATTENTION, "lacks the primitive sdpa"),
        (CONV.removesuffix("w0pw0,7"), "lacks some of the fields"),
        (CONV.replace("sum:0.5", "prelu:2"), "lacks the post-op prelu"),
        (CONV.replace("attr-scratchpad:user", "attr-novel:1"), "lacks the setting 'attr-novel'"),
        (CONV.replace("attr-scratchpad:user", "attr-dropout"), "lacks dropout"),
        (CONV.replace("src:f32", "src:f8_e5m2"), "lacks the type f8_e5m2"),
        (ELU.replace("diff:f32", "diff:bf16"), "that type"),
        (ELU.replace("ab::f0,", "ba::f0,"), "that layout"),
        (ELU.replace("ab::f0 ", "ab:16x1:f0 "), "--strides does not apply"),
        (ELU.replace("2x8", "*x8"), "dims given at run time"),
        (LSTM.replace("bias:f32", "attention:f32::blocked:abcd::f0 bias:f32"), "attention"),
        (LSTM.replace("src_iter:f32", "src_iter:undef"), "cannot leave out src_iter"),
    ],
)
def test_what_cannot_run_as_it_did_is_skipped(logged, line, reason):
    report = logged(f"{line}\n{line}\n{ELU}", "bench --time=0 --json").json
    [skipped] = report["skipped"]
    assert (len(report["results"]), skipped["count"]) == (1, 1)
    assert reason in skipped["reason"]


def test_a_driver_or_a_pattern_selects(logged):
    assert logged(LOG, "bench eltwise --list").lines == [ELU_ARGUMENTS.removeprefix("eltwise ")]
    assert logged(LOG, "bench --list --match=elu").lines == [ELU_ARGUMENTS]
    assert "no problems for pool in log" in logged(LOG, "bench pool").complaint


def test_options_replace_those_of_a_line(logged):
    assert logged(CONV, "bench --list --mb=5 --layout=plain --dtype=bf16 --post-ops=").lines == [
        "conv --dir=FWD_I --alg=direct --layout=plain --dtype=bf16 --bia-dt=f32 mb5" + SIZES[3:]
    ]


def test_a_log_has_no_limit_and_a_comment_makes_none(logged, monkeypatch):
    monkeypatch.setattr(batch, "MAX_BYTES", 1000)
    assert logged(f"{CONV}\n" * 20 + ELU).lines == [CONV_ARGUMENTS, ELU_ARGUMENTS]
    assert logged(f"# {CONV}\nic3oc4", "bench ip --list").lines == ["mb2ic3oc4"]


def test_an_argument_must_be_a_whole_line(cli):
    assert "in quotes" in cli(f"bench {CONV}").complaint
    assert "a file needs --batch" in cli("bench model.log").complaint


def test_the_other_commands_read_logs(logged, tmp_path):
    log = f"{ATTENTION}\n{ELU}"
    assert "skipped: jitdnn lacks the primitive sdpa" in logged(log, "dump").lines
    [tuned] = logged(log, "tune --time=0.01 --json").json["results"]
    assert tuned["arguments"] == ELU_ARGUMENTS
    assert logged(log, "export --match=elu -o elu.o").status == 0
    assert (tmp_path / "elu.h").exists()


ROUND_TRIPS = {
    "conv": "g2ic8oc8iw9kw3sw2dw1 --dir=FWD_I --post-ops=relu:0.5",
    "deconv": "ic8iw4oc4kw2sw2 --dir=bwd_w",
    "ip": "ic8iw2oc5 --dir=bwd_d",
    "matmul": "2x3x4:1x4x5",
    "reorder": "2x17x3 --dtag=aBc16b --ddt=s8",
    "rnn": "t3sic8 --alg=lbr_gru --direction=concat",
    "eltwise": "2x8 --alg=elu --alpha=0.5 --dir=bwd",
    "softmax": "2x8x3 --alg=logsoftmax --axis=2",
    "pool": "ic8iw6kw3sw2pw1 --alg=avg_np",
    "lrn": "ic8ih3ls3beta0.6",
    "bnorm": "ic8ih3 --flags=CHR",
    "lnorm": "2x3x8 --flags=CM --dir=bwd",
    "gnorm": "g2ic8ih3 --flags=CH --dir=bwd",
    "prelu": "2x8x3:1x8x1 --dir=bwd",
    "reduction": "2x8x3:2x1x3 --alg=norm_lp_sum --p=2 --eps=0.5",
    "shuffle": "2x8x3 --group=2",
    "resampling": "ic8iw4ow6 --alg=linear",
    "binary": "2x8:1x8 --alg=mul",
    "sum": "2x8 --scales=1:1:1",
    "concat": "2x3:4x3 --axis=0",
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_onednn_logs_the_problem_that_it_was_given(onednn_logged, logged, driver):
    run, log = onednn_logged(f"bench {driver} {ROUND_TRIPS[driver]} --time=0 --json")
    [asked] = run.json["results"]
    report = logged(log, f"bench {driver} --check --time=0 --json").json

    def computed(result):
        options = "alpha", "axis", "group", "flags", "direction", "scales", "p", "eps"
        return result["problem"], result["bytes"], *map(result["options"].get, options)

    assert computed(asked) in map(computed, report["results"])
    assert not report["skipped"]
