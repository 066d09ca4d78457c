import pytest

from jitdnn.cli.drivers.rnn import Rnn
from jitdnn.cli.problems.options import Settings
from tests.cli.test_bench import needs, passed

CELLS = "--alg=vanilla_rnn,vanilla_lstm,vanilla_gru,lbr_gru"
CHECK = "--dir=fwd,FWD_I,bwd --check --time=0 --json"
# An RNN is slow to compile, so these cover each value of an option, and not each combination.
BIDIRECTIONAL = [
    f"t3mb2sic5slc3 {CELLS} --direction=concat",
    "t3mb2sic5slc3 --alg=vanilla_lstm --direction=concat --layout=plain",
    "t3mb2sic5slc3dhc9dic5 --alg=vanilla_lstm --direction=concat --with-projection=true",
]


@pytest.mark.parametrize(
    ("written", "listed"),
    [
        ("sic4", "l1t1mb2sic4slc4dhc4"),
        ('l2t3mb5_sic4_n"deep" --mb=7', 'l2t3mb7sic4slc4dhc4_n"deep"'),
        ("sic4slc3dic5dlc5 --prop=FWD_I", "--dir=FWD_I l1t1mb2sic4slc3dhc5"),
        ("sic4dhc5dic5 --prop=BWD_DW --alg=LBR_GRU", "--dir=bwd --alg=lbr_gru l1t1mb2sic4slc4dhc5"),
        ("sic4dlc8 --direction=concat", "--direction=concat l1t1mb2sic4slc4dhc4"),
        (
            "sic4dic6 --alg=VANILLA_LSTM --with-projection=true",
            "--alg=vanilla_lstm --with-projection=true l1t1mb2sic4slc4dhc4dic6",
        ),
        ("sic4 --activation=TANH", "--activation=tanh l1t1mb2sic4slc4dhc4"),
    ],
)
def test_a_listed_problem_can_be_given_again(cli, written, listed):
    assert cli(f"bench rnn {written} --list").lines == [listed]
    assert cli(f"bench rnn {listed} --list").lines == [listed]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rnn t3", "sic must be given"),
        ("rnn sic4dhc4dic2", "dic must be the number of units"),
        ("rnn sic4dlc8", "dlc is 8, expected 4"),
        ("rnn l2sic4slc3", "stacked layers"),
        ("rnn sic4 --dir=bwd_w", "--dir: got 'bwd_w', expected one of fwd, FWD_I, bwd"),
        ("rnn sic4 --alg=wino", "--alg: got 'wino'"),
        ("conv ic1oc1iw3kw1 --alg=lbr_gru", "--alg: got 'lbr_gru'"),
        ("ip ic3oc4 --dir=bwd", "--dir: got 'bwd'"),
        ("matmul 2x3:3x5 --dir=bwd", "only runs forward"),
        ("ip ic3oc4 --direction=sum", "--direction does not apply to ip"),
    ],
)
def test_bad_input_gets_one_line(cli, line, cause):
    assert cause in cli(f"bench {line}").complaint


def test_flops_count_the_products():
    settings = Settings(dir="bwd", alg="vanilla_lstm", direction="sum")
    assert Rnn("t3mb5sic7slc2", settings).flops == 2 * (2 * 2 * 3 * 5 * (2 + 7) * 4 * 7)


@pytest.mark.parametrize("selection", BIDIRECTIONAL)
def test_jitdnn_passes_its_check(cli, selection):
    assert passed(cli(f"bench rnn {selection} {CHECK}"), "jitdnn") == {True}


def test_dump_shows_the_kernel(cli):
    assert "define" in cli("dump rnn t3sic4 --alg=vanilla_lstm --dir=bwd --emit=ir").out


@pytest.mark.parametrize(
    "selection",
    [
        *BIDIRECTIONAL,
        "l2t3sic5 --activation=tanh --direction=right2left --stag=ntc",
        "l2t3sic5 --activation=logistic --direction=sum --stag=ntc",
    ],
)
def test_onednn_passes_the_check(vs_onednn, selection):
    assert passed(vs_onednn(f"bench rnn {selection} {CHECK}"), "onednn") == {True}


@needs("torch")
@pytest.mark.parametrize(
    "selection",
    [
        "t3mb2sic5slc3 --alg=vanilla_rnn,vanilla_lstm,lbr_gru --direction=concat",
        "l2t3sic5 --alg=vanilla_rnn,lbr_gru --activation=tanh",
    ],
)
def test_pytorch_passes_the_check(cli, selection):
    assert passed(cli(f"bench rnn {selection} --vs=torch {CHECK}"), "torch") == {True}


@needs("torch")
@pytest.mark.parametrize(
    ("selection", "reason"),
    [
        ("sic4 --alg=vanilla_gru", "its GRU is LBR_GRU"),
        ("sic4 --activation=logistic", "no logistic RNN"),
        ("sic4 --direction=sum", "left2right and concat"),
        ("l2sic4 --direction=concat", "after every layer"),
        ("sic4dhc5", "sic to equal dhc"),
    ],
)
def test_pytorch_is_left_out_where_it_differs(cli, selection, reason):
    assert reason in cli(f"bench rnn {selection} --vs=torch --time=0").out
