from types import SimpleNamespace

import pytest

import jitdnn
from jitdnn.operators.copies import Reorder
from jitdnn.runtime import plan_revision
from jitdnn.tuning import timing, tuner
from jitdnn.tuning.trial import Trial


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A cache folder for this test alone."""
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path))
    plan_revision.advance()
    yield tmp_path / "tuned"
    plan_revision.advance()


@pytest.fixture
def toy(monkeypatch):
    """Makes descriptors of a copy whose planner has fields that no real planner can outdate.

    `unroll` exists only under `method=b`, `label` changes nothing, and `method=wrong` doubles.
    """

    def plan(operator, schedule, tensors):
        choose = schedule.choose
        method = choose.among("method", ["direct", "b", "wrong"], "there are no others")
        number = choose.number("block", 8, range(1, 33), "it must fit")
        if method == "b":
            number += 100 * int(choose.among("unroll", ["1", "2"], "registers"))
        choose.among("label", ["x", "y"], "there are no others")
        schedule.constants["number"] = number
        src, dst = (tensors.view(name, ["i"]) for name in ("src", "dst"))
        schedule.map((lambda x: x + x) if method == "wrong" else (lambda x: x), dst, src)

    kind, md, engine = jitdnn.reorder.primitive_desc, jitdnn.memory.desc, jitdnn.engine()
    monkeypatch.setattr(Reorder, "plan", plan)
    data = md((37,), "f32", "x")
    yield lambda **options: kind(engine, data, engine, data, **options)
    jitdnn.cache_clear()


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in a primitive's call, which takes `clock.cost(plan)` seconds."""
    clock = SimpleNamespace(now=0.0, cost=lambda plan: 1.0, process_time=lambda: 0)
    clock.perf_counter, clock.sleep = lambda: clock.now, lambda seconds: None
    bind = Trial.call

    def timed(trial, pd):
        run = bind(trial, pd)

        def call():
            run()
            clock.now += clock.cost(pd.plan)

        return call

    monkeypatch.setattr(Trial, "call", timed)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(tuner, "time", clock)
    return clock
