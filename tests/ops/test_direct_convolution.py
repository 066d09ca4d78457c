"""`JITDNN_CONV_ALGORITHM`."""

import pickle

import numpy as np
import pytest

import jitdnn
from jitdnn import algorithm, memory, ops
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.runtime import plan_revision, tuning_records

VARIABLE = "JITDNN_CONV_ALGORITHM"


def planned(method, kind=jitdnn.convolution_forward, **options):
    image, weights = memory.desc((1, 64, 28, 28), "f32"), memory.desc((64, 64, 3, 3), "f32")
    ones = 1, 1
    desc = kind.desc(jitdnn.prop_kind.forward, method, image, weights, image, ones, ones, ones)
    return kind.primitive_desc(desc, jitdnn.engine(isa="avx2"), **options)


@pytest.mark.parametrize("family", ["convolution", "deconvolution"])
def test_auto_becomes_the_direct_problem(monkeypatch, family):
    kind = getattr(jitdnn, f"{family}_forward")
    before = planned(algorithm.convolution_auto, kind)
    assert before.plan["method"] == "winograd"
    monkeypatch.setenv(VARIABLE, "direct")
    direct = planned(algorithm[f"{family}_direct"], kind)
    for pd in planned(algorithm.convolution_auto, kind), pickle.loads(pickle.dumps(before)):
        assert (pd.cache_key, pd.plan) == (direct.cache_key, direct.plan)
    assert planned(algorithm[f"{family}_winograd"], kind).plan["method"] == "winograd"
    assert planned(algorithm.convolution_auto, kind, plan=before.plan).plan == before.plan


def test_a_tuned_winograd_plan_is_passed_over(monkeypatch):
    before = planned(algorithm.convolution_auto)
    records = {before.cache_key: dict(before.plan)}
    monkeypatch.setattr(tuning_records, "load", lambda key, *_: records.get(key))
    monkeypatch.setattr(tuning_records, "exist", lambda: True)
    monkeypatch.setenv(VARIABLE, "direct")
    plan_revision.advance()
    assert planned(algorithm.convolution_auto).plan["method"] == "direct"


def test_nan_stays_in_its_windows_even_after_an_auto_call(monkeypatch):
    x, w = np.ones((1, 16, 66), np.float32), np.ones((16, 16, 3), np.float32)
    x[..., 63:] = np.nan
    ops.conv(x, w)
    monkeypatch.setenv(VARIABLE, "direct")
    assert (ops.conv(x, w)[..., :61] == 48).all()


def test_another_value_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "fft")
    with pytest.raises(InvalidArgumentsError, match=f"{VARIABLE} is 'fft'"):
        planned(algorithm.convolution_auto)
