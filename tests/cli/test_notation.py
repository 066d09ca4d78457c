import pytest


@pytest.mark.parametrize(
    ("written", "listed"),
    [
        ("ip ic3oc4", "mb2ic3oc4"),
        ("ip oc4_ic9_mb0_ic3", "mb0ic3oc4"),
        ("ip ic3iw5oc4", "mb2ic3iw5oc4"),
        ("ip ic3ih5oc4", "mb2ic3ih5iw5oc4"),
        ("ip ic3id5iw2oc4", "mb2ic3id5ih5iw2oc4"),
        ('ip ic3oc4n"net:fc1*2" --mb=7', 'mb7ic3oc4_n"net:fc1*2"'),
        ("ip ic3oc4_nplain --dir=BWD_WB --cfg=f64", '--dir=BWD_WB --dtype=f64 mb2ic3oc4_n"plain"'),
        ("conv ic3oc4iw8kw3", "mb2_ic3oc4_iw8ow6kw3sw1dw0pw0"),
        ("conv g1ic3oc4iw8kw3sw2dw1pw1", "mb2_g1ic3oc4_iw8ow3kw3sw2dw1pw1"),
        ("conv ic3oc4iw8ow8kw5 --alg=DIRECT", "--alg=direct mb2_ic3oc4_iw8ow8kw5sw1dw0pw2"),
        ("conv ic1oc1ih56oh28kh1sh2", "mb2_ic1oc1_ih56oh28kh1sh2dh0ph0_iw56ow28kw1sw2dw0pw0"),
        ("conv ic1oc1ih5kh3sh2ph1iw4kw2", "mb2_ic1oc1_ih5oh3kh3sh2dh0ph1_iw4ow3kw2sw1dw0pw0"),
        ("conv ic1oc1ih3kh2sw1pw0", "mb2_ic1oc1_ih3oh2kh2sh1dh0ph0_iw3ow2kw2sw1dw0pw0"),
        (
            "conv ic1oc1id3kd2",
            "mb2_ic1oc1_id3od2kd2sd1dd0pd0_ih3oh2kh2sh1dh0ph0_iw3ow2kw2sw1dw0pw0",
        ),
        ("deconv ic3oc4iw8kw4sw2pw1", "mb2_ic3oc4_iw8ow16kw4sw2dw0pw1"),
        ("deconv ic3oc4iw8ow16kw4sw2 --mb=5", "mb5_ic3oc4_iw8ow16kw4sw2dw0pw1"),
        ("matmul m2n3k4", "2x4:4x3"),
        ('matmul mb5m2k4_n3_n"n1"', '5x2x4:5x4x3_n"n1"'),
        ("matmul m2n3k4 --mb=6", "6x2x4:6x4x3"),
        ("matmul 5x2x4:1x4x3:5x2x3 --mb=6", "6x2x4:1x4x3"),
        ("reorder 2x16x7 --dtag=aBc8b --ddt=s8", "--dtag=aBc8b --ddt=s8 2x16x7"),
    ],
)
def test_a_listed_problem_can_be_given_again(cli, written, listed):
    assert cli(f"bench {written} --list").lines == [listed]
    assert cli(f"bench {written.split()[0]} {listed} --list").lines == [listed]


def test_lists_multiply_and_repeated_flags_add_up(cli):
    assert cli("bench ip ic3oc4 --dir fwd,bwd_d --mb 0 --mb 8 --list").lines == [
        "mb2ic3oc4",
        "mb8ic3oc4",
        "--dir=bwd_d mb2ic3oc4",
        "--dir=bwd_d mb8ic3oc4",
    ]


def test_match_selects(cli):
    assert cli("bench ip ic1oc1_nfc ic2oc2 --match f.$ --list").lines == ['mb2ic1oc1_n"fc"']


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ip", "no problems"),
        ("nonsense ic3oc4", "'nonsense' is not one of"),
        ("ip ic3", "oc must be given"),
        ("ip ic3oc4kh3", "at 'kh3'"),
        ("ip ic-3oc4", "at 'ic-3oc4'"),
        (f"ip ic3oc{'9' * 5000}", "18 digits"),
        ("ip mb999999999999ic999999999999oc1", "mb999999999999ic999999999999oc1"),
        ("ip ic3oc4 --dir=sideways", "--dir: got 'sideways'"),
        ("ip ic3oc4 --stag=nchw", "nchw"),
        ("ip ic3oc4 --wtag=qq", "qq"),
        ("ip ic3oc4 --sdt=s8", "--sdt does not apply to ip"),
        ("ip ic3oc4 --threads=0", "--threads: got 0"),
        ("ip ic3oc4 --vs=mkl", "--vs: got 'mkl'"),
        ("ip ic3oc4 --time=nan", "--time"),
        ("ip ic3oc4 --match=(", "no regular expression"),
        ("ip ic3oc4 --match=fc", "no problem matches"),
        ("ip ic3oc4 --plot=speed.doc", "must end in"),
        ("ip ic3oc4 --plot=absent/speed.png", "no folder"),
        ("ip ic3oc4 --frobnicate", "--frobnicate"),
        ("ip ic3oc4 --alg=direct", "--alg does not apply to ip"),
        ("conv ic3oc4iw5kw3 --alg=fft", "--alg: got 'fft'"),
        ("conv ic3oc4", "got sizes for no axis"),
        ("conv ic3oc4id5kd3iw5kw3", "got sizes for d and w"),
        ("conv ic3oc4ih5kh3sw2", "iw and kw must be given"),
        ("conv ic3oc4ih5kh3sh0", "sh is 0"),
        ("conv g2ic3oc4iw5kw3", "g is 2, expected a divisor"),
        ("conv g0ic3oc4iw5kw3", "g is 0"),
        ("conv ic3oc4iw2kw5", "ow comes to -2"),
        ("conv ic3oc4iw9ow2kw1", "pw comes to -3"),
        ("matmul 2x3", "MxK:KxN"),
        ("matmul 2x3:4x5", "3 columns, but weights has 4 rows"),
        ("matmul 2x3:3x5:2x6", "the product is 2x5"),
        ("matmul 2x2x3:3x3x5", "do not broadcast"),
        ("matmul 2x2x3:3x5", "same number of dims"),
        ("matmul 2x3:3x5 --dir=bwd_d", "only runs forward"),
        ("reorder 2xx3", "whole number"),
        (f"reorder 1{'x1' * 40}", "12"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_gets_one_line(cli, line, cause):
    assert cause in cli(f"bench {line}").complaint
