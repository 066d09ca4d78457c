"""Which instruction set a CPU gets, and what was stored under another one."""

import pickle
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

import jitdnn
from jitdnn import WEIGHTS
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.problems.options import Settings
from jitdnn.codegen.target import TARGETS
from jitdnn.runtime import host, llvm, plan_revision, tuning_records
from tests.check import desc_of, describe, inner_product_desc
from tests.targets import every_target

AVX2, AVX512 = set(TARGETS["avx2"].features), set(TARGETS["avx512"].features)
FEATURES = {
    "haswell": AVX2,
    "haswell without f16c": AVX2 - {"f16c"},
    "alder lake": AVX2 | {"avxvnni"},
    "skylake": AVX512,
    "ice lake": AVX512 | {"avx512vnni"},
    "sapphire rapids": AVX512 | {"avxvnni", "avx512vnni", "avx512bf16", "amx-bf16"},
    "zen 5": AVX512 | {"avxvnni", "avx512vnni", "avx512bf16", "sse4a"},
}


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Gives a function that makes the host seem to be another CPU, whose code must not be run."""

    def become(name, max_isa=""):
        cpu = llvm.Host("x86_64-unknown-linux-gnu", "generic", frozenset(FEATURES[name]))
        monkeypatch.setattr(host, "llvm", SimpleNamespace(host=lambda: cpu))
        monkeypatch.setattr(host, "_native_targets", cache(host._native_targets.__wrapped__))
        monkeypatch.setenv("JITDNN_MAX_ISA", max_isa)

    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path))
    yield become
    plan_revision.advance()


@pytest.mark.parametrize(
    ("cpu", "max_isa", "expected", "in_version_1"),
    [
        ("haswell", "", "avx2", "avx2"),
        ("alder lake", "", "avx2_vnni", "avx2"),
        ("alder lake", "avx512", "avx2_vnni", "avx2"),
        ("skylake", "", "avx512", "avx512"),
        ("ice lake", "", "avx512_vnni", "avx512"),
        ("ice lake", "avx512_bf16", "avx512_vnni", "avx512"),
        ("ice lake", "avx2_vnni", "avx2", "avx2"),
        ("sapphire rapids", "", "avx512_vnni", "avx512"),
        ("sapphire rapids", "avx512_bf16", "avx512_bf16", "avx512_bf16"),
        ("zen 5", "", "avx512_bf16", "avx512"),
        ("zen 5", "avx512_vnni", "avx512_vnni", "avx512_vnni"),
        ("zen 5", "avx512", "avx512", "avx512"),
        ("zen 5", "sse2", "sse2", "sse2"),
    ],
)
def test_dot_products_are_defaults_where_they_pay(pretend, cpu, max_isa, expected, in_version_1):
    pretend(cpu, max_isa)
    assert host.host_target().isa == expected
    assert host.version_1_target().isa == in_version_1


@pytest.mark.parametrize(("cpu", "old"), [("zen 5", "avx512"), ("alder lake", "avx2")])
@pytest.mark.parametrize("dtype", ["f32", "bf16", ("u8", "s8", "s32", "u8")])
def test_a_plan_tuned_without_dot_products_still_applies(pretend, cpu, old, dtype):
    pretend(cpu)
    made = inner_product_desc("forward", (64, 512), 256, ("any",) * 3, dtype)
    tuned = describe(*made, old, plan={"depth": 48})
    tuning_records.store(tuned.cache_key, host.target_for(old), tuned.plan)
    assert describe(*made).impl_info_str() != tuned.impl_info_str()
    assert "plan (tuned)" in describe(*made).explain()
    assert describe(*made).plan["depth"] == 48

    tuning_records.store(tuned.cache_key, host.host_target(), {"depth": 96})
    assert (describe(*made).plan["depth"], describe(*made, old).plan["depth"]) == (96, 48)


@pytest.mark.parametrize("cpu", ["skylake", "ice lake", "zen 5"])
def test_weights_pickled_before_vnni_was_a_default_still_fit_their_primitive(pretend, cpu):
    """If this fails, users lose what they stored: mend the code, and leave the file as it is."""
    pretend(cpu)
    stored = Path(__file__).with_name("version_1_int8_avx512.pickle").read_bytes()
    pd, weights = pickle.loads(stored)
    assert (weights.numpy() == 1).all()
    for each in pd, pickle.loads(pickle.dumps(pd)), type(pd)(pd, plan={}):
        assert desc_of(each, WEIGHTS) == weights.get_desc()


def test_a_new_pickle_gets_the_dot_products(pretend):
    pretend("ice lake")
    pd = describe(*inner_product_desc("forward", (4, 64), 64, dtype=("u8", "s8", "s32", "u8")))
    assert pickle.loads(pickle.dumps(pd)).impl_info_str() == "jit:avx512_vnni"


@every_target
@pytest.mark.parametrize(
    ("driver", "problem", "start"),
    [
        ("ip", "mb64ic512oc256", "bf4c1b278748f959"),
        ("conv", "ic64oc64ih28kh3ph1", "231a539224120fef"),
        ("rnn", "t3mb2sic5", "7d036322249d3149"),
        ("softmax", "8x100", "3358525710f671c5"),
    ],
)
def test_cache_keys_are_the_same_on_every_cpu_and_in_every_release(driver, problem, start, kernels):
    pd = DRIVERS[driver](problem, Settings()).primitive_desc(jitdnn.engine())
    assert pd.cache_key.startswith(start)


@pytest.mark.parametrize(("setting", "is_typical"), [("generic", True), ("native", False)])
def test_a_generic_target_owes_nothing_to_the_model(pretend, monkeypatch, setting, is_typical):
    monkeypatch.setenv("JITDNN_CPU", setting)
    monkeypatch.setattr(host.system, "cache_sizes", lambda: (48 << 10, 2 << 20))
    pretend("sapphire rapids", "avx2")
    assert (host.host_target() == TARGETS["avx2"]) == is_typical


@pytest.mark.parametrize(
    ("cpu", "isa", "instructions"),
    [
        ("haswell", "avx2", ["vcvtph2ps", "vcvtps2ph"]),
        ("skylake", "avx512", ["vcvtph2ps", "vcvtps2ph"]),
        ("haswell", "neon", ["fcvtl", "fcvtn"]),
        ("haswell", "sse2", []),
        ("haswell without f16c", "avx2", []),
    ],
)
def test_f16_is_converted_by_the_instructions_that_the_cpu_has(pretend, cpu, isa, instructions):
    pretend(cpu)
    engine = jitdnn.engine(isa=isa)

    def assembly(*types):
        src, dst = (jitdnn.memory.desc((37,), each) for each in types)
        return jitdnn.reorder.primitive_desc(engine, src, engine, dst).assembly()

    both, from_f64 = assembly("f16", "f32") + assembly("f32", "f16"), assembly("f64", "f16")
    known = "vcvtph2ps", "vcvtps2ph", "fcvtl", "fcvtn"
    assert [each for each in known if each in both] == instructions
    assert "vcvtps2ph" not in from_f64
    for library_call in "__trunc", "__extend", "__gnu_":
        assert library_call not in both + from_f64 + assembly("f16", "f64")
