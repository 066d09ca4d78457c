import numpy as np
import pytest

import jitdnn
from jitdnn import DST, SRC, query
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.problems.options import Settings
from tests.sweeps import each_value
from tests.targets import every_float_target

PROBLEMS = [
    *(("ip", "mb40ic300oc70", way) for way in ("fwd", "bwd_d", "bwd_w")),
    *(("conv", "ic64oc64ih28kh3ph1", way) for way in ("fwd", "bwd_d", "bwd_w")),
    *(("conv", "g8ic8oc8ih9kh3", way) for way in ("fwd", "bwd_w")),
    ("ip", "mb1ic3oc1", "fwd"),
    ("deconv", "ic8oc3ih7kh4sh2", "fwd"),
    ("matmul", "2x9x33:2x33x5", "fwd"),
    ("rnn", "t3mb2sic5", "bwd"),
    ("pool", "ic3ih6kh2", "fwd"),
    ("reorder", "3x5", "fwd"),
    ("sum", "3x5", "fwd"),
    ("concat", "3x5:3x2", "fwd"),
]


@pytest.fixture(params=PROBLEMS, ids=" ".join)
def pd(request, kernels):
    driver, problem, direction = request.param
    return DRIVERS[driver](problem, Settings(dir=direction)).primitive_desc(jitdnn.engine())


@each_value
@every_float_target
def test_a_plan_passed_back_gives_the_same_kernel(pd):
    again = type(pd)(pd, plan=pd.plan)
    assert (again.__lowered__.kernel, again.__lowered__.key) == (
        pd.__lowered__.kernel,
        pd.__lowered__.key,
    )


@each_value
@every_float_target
def test_alternatives_are_legal_and_change_neither_layouts_nor_the_hash(pd):
    def described(pd):
        keys = pd.inputs + pd.outputs
        return pd.cache_key, {key: pd.query_md(query.exec_arg_md, key) for key in keys}

    assert "plan (default)" in pd.explain()
    for field, choice in pd.__lowered__.choices.items():
        for value in choice.alternatives[:2]:
            other = type(pd)(pd, plan={field: value})
            assert (other.plan[field], described(other)) == (value, described(pd))
            assert (
                type(pd)(pd, plan=other.plan).__lowered__.key
                == other.__lowered__.key
                != pd.__lowered__.key
            )


def test_each_plan_gets_its_own_primitive(toy):
    src, dst = np.ones((2, 37), np.float32)
    for method, expected in ("direct", 1), ("wrong", 2), ("direct", 1):
        jitdnn.reorder(toy(plan={"method": method}))({SRC: src, DST: dst})
        assert (dst == expected).all()


def test_a_forced_plan_shows(toy):
    pd = toy(plan={"method": "b", "block": np.int64(4)})
    assert "plan (forced):\n  method=b (or direct, wrong)\n  block=4" in pd.explain()
    assert pd.impl_info_str() == toy().impl_info_str().replace("jit:", "jit_b:")
    assert type(pd)(pd).plan == pd.plan
    with pytest.raises(TypeError):
        pd.plan["block"] = 2


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"block": 33}, "from 1 to 32: it must fit"),
        ({"block": "big"}, "from 1 to 32"),
        ({"unroll": 2}, "no field 'unroll'; it has method, block, label"),
        ({"block": 4.0}, "integers or strings"),
        ({"block": True}, "integers or strings"),
        ({4: 4}, "names"),
        ("block=4", "got str"),
    ],
)
def test_an_illegal_plan_names_its_constraint(toy, plan, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        toy(plan=plan, allow_empty=True)


@pytest.mark.parametrize(("kind", "setting"), [(jitdnn.sum, [1, 1]), (jitdnn.concat, 0)])
def test_descriptors_with_their_own_forms_take_a_plan(kind, setting):
    srcs = [jitdnn.memory.desc((3,), "f32", "x")] * 2
    with pytest.raises(jitdnn.InvalidArgumentsError, match="no field 'absent'"):
        kind.primitive_desc(setting, srcs, jitdnn.engine(), plan={"absent": 1})
