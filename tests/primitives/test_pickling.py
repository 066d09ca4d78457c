import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, SRC, WEIGHTS, memory
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.problems.options import Settings
from tests.check import convolution_desc, describe

PROBLEMS = {
    "conv": "mb2ic8oc8ih6kh3",
    "deconv": "ic4oc4iw5kw2sw2",
    "ip": "mb2ic3oc4",
    "matmul": "2x3:3x4",
    "rnn": "l1t2mb2sic4",
    "pool": "ic4ih4kh2",
    "lrn": "ic4ih4",
    "bnorm": "mb2ic4ih4",
    "gnorm": "g2mb2ic4ih4",
    "resampling": "ic4ih4oh8",
    **dict.fromkeys(["reorder", "eltwise", "softmax", "lnorm", "shuffle", "sum"], "2x4x3"),
    **dict.fromkeys(["binary", "concat"], "2x4:2x4"),
    **dict.fromkeys(["prelu", "reduction"], "2x4:1x4"),
}


def layer():
    kind, desc, _ = convolution_desc("forward", (1, 2, 5), 3, 3, bias=False)
    ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
    ops.append_function(lambda x: x * x)
    attr.set_post_ops(ops)
    attr.set_output_scales(0, [0.5])
    return kind(describe(kind, desc, attr=attr))


def run(primitive):
    src, weights, dst = (np.ones(dims, np.float32) for dims in [(1, 2, 5), (3, 2, 3), (1, 3, 3)])
    primitive({SRC: src, WEIGHTS: weights, DST: dst})
    return set(dst.flat)


@pytest.mark.parametrize("driver", DRIVERS)
def test_every_kind_of_descriptor_comes_back_equal(driver):
    pd = DRIVERS[driver](PROBLEMS[driver], Settings()).primitive_desc(jitdnn.engine())
    again = pickle.loads(pickle.dumps(pd))
    assert (type(again), again.cache_key, again.explain()) == (type(pd), pd.cache_key, pd.explain())
    assert {again._desc} == {pd._desc}


def test_a_spawned_worker_compiles_for_its_own_cpu(monkeypatch):
    primitive, weakest = layer(), jitdnn.runtime.host.runnable_isas()[0]
    assert len(pickle.dumps(primitive)) < 3000
    monkeypatch.setenv("JITDNN_MAX_ISA", weakest)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        work = "(p.get_primitive_desc().impl_info_str(), __import__('copy').copy(p))"
        implementation, returned = pool.apply(eval, (work, {"p": primitive}))
    assert (implementation, run(returned)) == (f"jit:{weakest}", {9})


def test_a_worker_that_lacks_the_instruction_set_answers_with_an_error():
    primitive = layer()
    foreign = "neon" if "sse2" in jitdnn.runtime.host.runnable_isas() else "sse2"
    pd = primitive.get_primitive_desc()
    primitive._pd = type(pd)(pd._desc, jitdnn.engine(isa=foreign))  # as if made on another machine
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with pytest.raises(jitdnn.UnimplementedError, match=f"cannot run {foreign} code"):
            pool.apply_async(eval, ("p({})", {"p": primitive})).get(60)
        assert pool.apply(repr, (primitive,)) == repr(primitive)


def test_what_cannot_be_planned_fails_when_used_and_travels_on_whole(monkeypatch):
    pd = layer().get_primitive_desc()
    stored = pickle.dumps(jitdnn.convolution_forward(type(pd)(pd, plan={"depth": 32})))
    with monkeypatch.context() as patch:
        patch.setenv("JITDNN_MAX_ISA", "none")
        primitive = pickle.loads(stored)
        for use in primitive.get_primitive_desc().dst_desc, lambda: run(primitive):
            with pytest.raises(jitdnn.InvalidArgumentsError, match="JITDNN_MAX_ISA"):
                use()
    again = pickle.loads(pickle.dumps(primitive))
    assert (run(again), again.get_primitive_desc().plan["depth"]) == ({9}, 32)


def test_a_forced_plan_stays_forced():
    pd = layer().get_primitive_desc()
    assert pickle.loads(pickle.dumps(type(pd)(pd, plan={"depth": 32}))).plan["depth"] == 32


def test_a_pickle_of_version_1_still_opens():
    """If this fails, users lose what they stored: mend the code, and leave the file as it is."""
    primitive, tensor = pickle.loads(Path(__file__).with_name("version_1.pickle").read_bytes())
    assert run(primitive) == {9}
    assert tensor.get_desc() == memory.desc((1, 3, 2), "bf16", "aBc8b")
    assert tensor.numpy().ravel().tolist() == [0, 1, 2, 3, 4, 5]


def test_a_forced_plan_that_does_not_suit_the_receiver_gives_way():
    pd = layer().get_primitive_desc()
    stored = pickle.dumps(type(pd)(pd, plan={"form": "pixels"})).replace(b"pixels", b"voxels")
    with pytest.warns(RuntimeWarning, match="form must be one of.*using the default plan"):
        assert pickle.loads(stored).plan == pd.plan


def test_a_strided_memory_takes_only_its_own_elements():
    whole = np.arange(90_000, dtype=np.float32).reshape(300, 300)
    stored = pickle.dumps(memory.from_numpy(whole[::-1, 5:6]))
    assert len(stored) < 3000
    assert (pickle.loads(stored).numpy() == whole[::-1, 5:6]).all()
