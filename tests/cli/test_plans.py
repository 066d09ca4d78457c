"""`tune`, `--plan`, `--no-tuned` and `--vs jitdnn=PATH`."""

import shutil
from pathlib import Path

import pytest

import jitdnn
from jitdnn import algorithm
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.peers.onednn_problems import onednn_arguments
from jitdnn.cli.problems.options import Settings
from jitdnn.runtime import plan_revision, tuning_records
from jitdnn.tuning.search import Search

PROBLEM = "ip mb5ic70oc9"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path / "cache"))
    plan_revision.advance()
    yield
    plan_revision.advance()


@pytest.fixture
def pd():
    return DRIVERS["ip"](PROBLEM.split()[1], Settings()).primitive_desc(jitdnn.engine())


@pytest.fixture
def other(pd):
    """A field, and a value that is not its default."""
    return next((f, c.alternatives[0]) for f, c in pd.__lowered__.choices.items() if c.alternatives)


def libraries(run):
    return run.json["results"][0]["libraries"]


def test_tuning_lasts_until_it_is_cleared(cli, cli_process, monkeypatch):
    neighbours = Search.neighbours
    monkeypatch.setattr(Search, "neighbours", lambda search: [next(neighbours(search))])
    run = cli(f"tune {PROBLEM} --time=600 --threads=1 --json")
    [result] = run.json["results"]
    assert (run.json["version"], run.json["threads"], result["tried"]) == (1, 1, 1)
    assert "times the best so far" in run.err

    assert "Tuned    1" in cli("cache clear").lines
    assert "Tuned    1" in cli("cache info").lines
    own = libraries(cli_process(f"bench {PROBLEM} --check --time=0 --json"))["jitdnn"]
    assert (own["plan"], own["plan_origin"], own["passed"]) == (result["plan"], "tuned", True)
    assert "tuned: " in cli(f"bench {PROBLEM} --time=0").out
    assert "tuned" not in cli(f"bench {PROBLEM} --time=0 --no-tuned").out
    assert "plan (default):" in cli(f"dump {PROBLEM} --no-tuned").lines

    assert "Tuned    0" in cli("cache clear --tuned").lines
    assert not Path(result["path"]).exists()
    assert "plan (default):" in cli(f"dump {PROBLEM}").lines


def test_tune_says_when_there_was_nothing_to_try(cli):
    assert "no other plan was tried" in cli(f"tune {PROBLEM} --time=1e-9").out


def test_plans_are_timed_side_by_side(cli, pd, other):
    forced = "{}={}".format(*other)
    line = f"{PROBLEM} --plan default --plan {forced}"
    run = cli(f"bench {line} --check --time=0.01 --json")
    first, second = libraries(run)["jitdnn"], libraries(run)[f"jitdnn:{forced}"]
    assert (first["plan"], first["plan_origin"]) == (pd.plan, "default")
    assert other in second["plan"].items()
    assert (second["plan_origin"], second["passed"]) == ("forced", True)
    assert list(run.json["suites"][0]["ratios"]) == [f"jitdnn:{forced}"]
    assert f"vs jitdnn:{forced}" in cli(f"bench {line} --time=0.01").out
    assert {"plan (default):", "plan (forced):"} <= set(cli(f"dump {line}").lines)


def test_another_checkout_runs_its_own_code(cli, pd, other):
    shutil.copytree(Path(jitdnn.__file__).parent, "old/jitdnn")
    with open("old/jitdnn/__init__.py", "a") as file:
        file.write("__version__ = 'old'\nprint('noise')\n")
    tuning_records.store(pd.cache_key, pd.__lowered__.kernel.target, dict([other]))
    run = cli(f"bench {PROBLEM} --vs jitdnn=old --no-tuned --check --time=0.01 --json")
    old = libraries(run)["jitdnn=old"]
    assert run.json["libraries"]["jitdnn=old"] == "old"
    assert (old["passed"], old["plan_origin"], len(old["ratio"])) == (True, "default", 3)


@pytest.mark.parametrize(("source", "cause"), [("1 / 0", "ZeroDivision"), ("exit()", "has ended")])
def test_a_broken_checkout_is_bad_input(cli, source, cause):
    Path("old/jitdnn").mkdir(parents=True)
    Path("old/jitdnn/__init__.py").write_text(source)
    assert cause in cli(f"bench {PROBLEM} --vs jitdnn=old").complaint


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ("bench", "--plan absent=1", "no field 'absent'"),
        ("dump", "--plan absent=1", "no field 'absent'"),
        ("bench", "--plan fast", "FIELD=VALUE"),
        ("bench", "--plan a=1,a=2", "twice"),
        ("bench", "--plan tuned --no-tuned", "contradicts"),
        ("bench", "--vs jitdnn=nowhere", "no checkout"),
        ("tune", "--time 0", "positive"),
        ("tune", "--time nan", "positive"),
        ("tune", "--threads 1,2", "only one"),
    ],
)
def test_bad_input(cli, command, options, cause):
    assert cause in cli(f"{command} {PROBLEM} {options}").complaint


@pytest.mark.parametrize(
    ("driver", "alg", "ours", "onednns"),
    [
        ("conv", "auto", "convolution_auto", "convolution_auto"),
        ("conv", "direct", "convolution_direct", "convolution_auto"),
        ("conv", "wino", "convolution_winograd", "convolution_auto"),
        ("deconv", "auto", "convolution_auto", "deconvolution_direct"),
        ("deconv", "direct", "deconvolution_direct", "deconvolution_direct"),
        ("deconv", "wino", "deconvolution_winograd", "deconvolution_direct"),
    ],
)
def test_alg_is_for_jitdnn_alone(driver, alg, ours, onednns):
    problem = DRIVERS[driver]("ic8oc8ih8kh3", Settings(alg=alg))
    assert problem.arguments({})["algorithm"] is algorithm[ours]
    assert onednn_arguments(problem, {})["algorithm"] is algorithm[onednns]


@pytest.mark.parametrize(("name", "limit"), [("jit:avx2", 2e-5), ("jit_winograd:avx2", 1e-4)])
def test_winograd_has_its_own_tolerance(cli, pd, monkeypatch, name, limit):
    monkeypatch.setattr(type(pd), "impl_info_str", lambda pd: name)
    own = libraries(cli(f"bench {PROBLEM} --check --time=0 --json"))["jitdnn"]
    assert own["tolerance"] == limit
