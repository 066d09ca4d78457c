import pytest

import jitdnn
from jitdnn.runtime import settings


def test_info_needs_no_optional_package(cli_process):
    run = cli_process("info", PYTHONPROFILEIMPORTTIME="1")
    assert run.lines[0].split() == ["jitdnn", jitdnn.__version__]
    imported = {line.split()[-1] for line in run.err.splitlines()}
    assert imported & {"numpy", "torch", "matplotlib"} == {"numpy"}


def test_a_malformed_environment_value_is_bad_input(cli, monkeypatch):
    monkeypatch.setenv("JITDNN_NUM_THREADS", "many")
    assert "JITDNN_NUM_THREADS" in cli("info").complaint


def test_the_cache_fills_serves_and_empties(cli, cli_process, tmp_path, monkeypatch):
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path))

    def creation(run):
        return run("bench ip ic3oc4 --time=0 --json").json["results"][0]["creation"]["source"]

    jitdnn.cache_clear()
    assert [creation(cli), creation(cli_process)] == ["compiled", "disk"]
    assert "Entries  0" not in cli("cache info").lines
    assert cli("cache clear").status == 0
    assert "Entries  0" in cli("cache info").lines


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--emit=plan", "tile"),
        ("--emit=ir", "define "),
        ("--emit=opt-ir", "define "),
        ("--emit=loops", "spills"),
        ("--emit=asm --isa=avx512", "zmm"),
        ("--emit=asm --isa=neon --dir=bwd_w", "fmla"),
        ("--dir=fwd,bwd_d --threads=1", "==> --threads=1 --dir=bwd_d mb32ic64oc64 <=="),
    ],
)
def test_dump(cli, options, expected):
    assert any(expected in line for line in cli(f"dump ip mb32ic64oc64 {options}").lines)


@pytest.mark.parametrize("driver", ["conv", "deconv"])
def test_dump_takes_convolutions(cli, driver):
    assert "define " in cli(f"dump {driver} ic3oc4ih5kh3 --dir=bwd_d --alg=direct --emit=ir").out


def test_dump_refuses_an_unknown_instruction_set(cli):
    assert "mmx" in cli("dump ip ic3oc4 --isa=mmx").complaint


@pytest.mark.parametrize(
    "problem",
    [
        "ip mb2ic3iw5oc4",
        "matmul 2x8x3:1x3x4",
        "reorder 2x16x7",
        "conv mb2_g2ic4oc6_ih7oh4kh3sh2dh0ph1_iw5ow1kw3sw1dw1pw0",
        "deconv mb2_ic3oc4_iw8ow16kw4sw2dw0pw1",
    ],
)
def test_verbose_lines_hold_the_problem_as_bench_takes_it(cli, monkeypatch, problem):
    monkeypatch.setattr(settings, "_verbose_level", 1)
    run = cli(f"bench {problem} --check --time=0")
    assert f",{problem.split()[1]}," in run.out
