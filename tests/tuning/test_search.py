import itertools
import json
import math

import pytest

import jitdnn
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.problems.options import Settings
from jitdnn.tuning.search import SCREENING_ROUNDS
from jitdnn.tuning.trial import Trial

AMPLE = 1e9
DEFAULT = {"method": "direct", "block": 8, "label": "x"}


def slope(plan):
    """Least at method=b, block=32, unroll=2, which is four changes from the default."""
    method = {"direct": 1, "b": 0.8, "wrong": 2}[plan["method"]]
    return method * (1 + 8 / plan["block"]) / int(plan.get("unroll", 1))


def test_it_descends_through_fields_that_depend_on_others(toy, clock):
    clock.cost, lines = slope, []
    before = toy()
    result = jitdnn.tune(before, AMPLE, lines.append)
    assert result.plan == {"method": "b", "block": 32, "unroll": "2", "label": "x"}
    assert (result.default_seconds, result.seconds, result.speedup) == pytest.approx((2, 0.5, 4))
    assert len(lines) == len(set(lines)) == result.tried
    assert not any("label=y" in line for line in lines)
    assert before.plan == result.default_plan == DEFAULT
    assert toy().plan == json.loads(result.path.read_text())["plan"] == result.plan
    assert "plan (tuned)" in toy().explain()
    assert toy(plan={}).plan == DEFAULT


def test_a_gain_within_the_margin_does_not_win(toy, clock):
    clock.cost = lambda plan: 1 if plan == DEFAULT else 0.99
    result = jitdnn.tune(toy(), AMPLE)
    assert (result.plan, result.speedup) == (DEFAULT, 1)


def test_a_lucky_spell_does_not_win(toy, clock):
    luck = itertools.chain([0.5] * 2 * SCREENING_ROUNDS, itertools.repeat(1))
    clock.cost, lines = lambda plan: next(luck) if plan["block"] == 16 else 1, []
    assert jitdnn.tune(toy(), AMPLE, lines.append).plan == DEFAULT
    assert not any("kept" in line for line in lines)


def test_a_wrong_plan_does_not_win(toy, clock):
    clock.cost = lambda plan: 0.1 if plan["method"] == "wrong" else 1
    result = jitdnn.tune(toy(), AMPLE)
    assert (result.plan, result.rejected) == (DEFAULT, (DEFAULT | {"method": "wrong"},))


@pytest.mark.parametrize(("seconds", "tried"), [(0.5, 0), (2, 1), (20, 2)])
def test_no_plan_is_begun_after_the_budget(toy, clock, seconds, tried):
    result = jitdnn.tune(toy(), seconds)
    assert (result.tried, result.path is not None) == (tried, tried > 0)


def test_a_short_run_does_not_lose_what_a_long_one_found(toy, clock):
    clock.cost = slope
    best = jitdnn.tune(toy(), AMPLE).plan
    assert jitdnn.tune(toy(plan={}), 0.1).plan == toy().plan == best


def test_it_works_without_a_cache_folder(toy, clock, monkeypatch):
    monkeypatch.setenv("JITDNN_CACHE_DIR", "")
    clock.cost = slope
    result = jitdnn.tune(toy(), AMPLE)
    assert (result.path, result.plan["method"], toy().plan) == (None, "b", DEFAULT)


def test_an_unusable_folder_is_refused_before_the_search(toy, clock, folder):
    folder.write_text("in the way")
    with pytest.raises(jitdnn.InvalidArgumentsError, match="cannot keep records"):
        jitdnn.tune(toy(), AMPLE)
    assert clock.now == 0


@pytest.mark.parametrize(
    "bad", [{"pd": 3}, {"progress": True}, *({"seconds": s} for s in (0, math.nan, math.inf, "1"))]
)
def test_bad_arguments_are_refused(toy, bad):
    with pytest.raises(jitdnn.InvalidArgumentsError, match="tune: "):
        jitdnn.tune(**{"pd": toy()} | bad)


@pytest.mark.parametrize(
    ("driver", "problem", "settings"),
    [
        ("ip", "mb5ic70oc9", {"post_ops": "sum"}),
        ("conv", "ic8oc8ih6kh3", {"stag": "nChw8c"}),
        ("rnn", "t3mb2sic5", {"alg": "vanilla_lstm", "dir": "bwd"}),
        ("pool", "ic3ih6kh2", {"dir": "bwd"}),
        ("bnorm", "ic3ih4", {"flags": "G"}),
        ("reorder", "3x5", {"sdt": "s8", "ddt": "bf16"}),
    ],
)
def test_trials_give_finite_outputs_that_repeat(driver, problem, settings):
    pd = DRIVERS[driver](problem, Settings(**settings)).primitive_desc(jitdnn.engine())
    trial = Trial(pd.__lowered__)
    trial.call(pd.__lowered__)()
    assert trial.agrees(pd.__lowered__)
    assert all(0 < abs(values).max() < math.inf for values in trial._expected.values())


def test_each_plan_gets_a_scratchpad_of_its_own_size(clock):
    attr = jitdnn.primitive_attr()
    attr.set_scratchpad_mode(jitdnn.scratchpad_mode.user)
    shapes = (40, 90), (90, 40), (40, 40)  # With gaps between elements, so they must be packed.
    a, b, c = (jitdnn.memory.desc(dims, "f32", (200, 2)) for dims in shapes)
    pd = jitdnn.matmul.primitive_desc(jitdnn.matmul.desc(a, b, c), attr, jitdnn.engine())
    assert not pd.scratchpad_desc().is_zero()
    clock.cost = lambda plan: 1 if plan == pd.plan else 0.5
    result = jitdnn.tune(pd, 2)
    assert (result.speedup, result.rejected) == (2, ())
