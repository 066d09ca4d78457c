"""What every primitive offers, shown on inner product."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

import jitdnn
from jitdnn import DIFF_BIAS, DIFF_DST, DIFF_WEIGHTS, SRC, memory, query
from jitdnn import inner_product_backward_weights as backward
from jitdnn import inner_product_forward as forward
from jitdnn.runtime import host
from tests.check import inner_product_desc

ENGINE = jitdnn.engine()
X, W, B, Y = (memory.desc(dims, "f32") for dims in [(4, 5), (3, 5), (3,), (4, 3)])
TRAINING = jitdnn.prop_kind.forward_training


def arguments():
    inputs = {SRC: np.ones((4, 5), np.float32), DIFF_DST: np.ones((4, 3), np.float32)}
    return inputs | {DIFF_WEIGHTS: np.zeros((3, 5), np.float32), DIFF_BIAS: np.zeros(3, np.float32)}


@pytest.fixture
def pd():
    return backward.primitive_desc(backward.desc(X, W, B, Y), ENGINE)


def test_all_forms_of_a_descriptor_are_equal():
    forms = {
        forward.desc(TRAINING, X, W, Y),
        forward.desc(TRAINING, X, W, None, Y),
        forward.desc(TRAINING, X, W, memory.desc(), Y),
        forward.desc(TRAINING, X, W, dst_desc=Y),
        forward.desc(dst_desc=Y, weights_desc=W, src_desc=X, prop_kind=TRAINING),
    }
    assert len(forms) == 1
    assert forward.desc(TRAINING, X, W, B, Y) not in forms
    assert "weights_desc=memory.desc((3, 5), 'f32', 'ab')" in repr(forms.pop())


def test_descriptors_are_immutable():
    with pytest.raises(AttributeError):
        forward.desc(TRAINING, X, W, Y).src_desc = Y


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: forward.desc(X, W, Y), r"takes \(prop_kind, src_desc, weights_desc, \[bias_desc"),
        (lambda: forward.desc(TRAINING, X, W, Y, colour=1), "colour="),
        (lambda: forward.desc(TRAINING, X, W, dst_desc=(4, 3)), "must be a memory.desc"),
        (
            lambda: forward.desc(jitdnn.prop_kind.backward, X, W, Y),
            "prop_kind .* must be one of forward_training",
        ),
        (lambda: forward.primitive_desc(backward.desc(X, W, Y), ENGINE), "expected inner_prod"),
        (lambda: backward.primitive_desc(backward.desc(X, W, Y)), "expected a jitdnn.engine"),
        (lambda: backward.primitive_desc(backward.desc(X, W, Y), ENGINE, 7), "stray int"),
        (lambda: forward(None), "expected inner_product_forward.primitive_desc"),
    ],
)
def test_wrong_forms_are_named(make, message):
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        make()


def test_queries_by_name_index_and_key(pd):
    assert (pd.inputs, pd.outputs) == ((SRC, DIFF_DST), (DIFF_WEIGHTS, DIFF_BIAS))
    assert (pd.src_desc(), pd.diff_weights_desc(), pd.diff_dst_desc()) == (X, W, Y)
    assert pd.diff_bias_desc() == pd.diff_weights_desc(1) == B
    assert pd.query_md(query.diff_weights_md, 1) == pd.query_md(query.exec_arg_md, DIFF_BIAS) == B
    absent = pd.weights_desc(), pd.workspace_desc(), pd.scratchpad_desc(), pd.src_desc(-1)
    assert all(desc.is_zero() for desc in absent)
    assert pd.query_s64(query.num_of_outputs_s32) == 2


def test_hints_and_rewrapping(pd):
    hint = forward.primitive_desc(forward.desc(TRAINING, X, W, B, Y), ENGINE)
    hinted = backward.primitive_desc(
        backward.desc(X, W, B, Y), jitdnn.primitive_attr(), ENGINE, hint
    )
    assert hinted.cache_key == pd.cache_key
    assert backward.primitive_desc(backward(pd).get_primitive_desc()).diff_bias_desc() == B
    with pytest.raises(jitdnn.InvalidArgumentsError, match="of this kind"):
        forward.primitive_desc(pd)
    with pytest.raises(jitdnn.InvalidArgumentsError, match="hint_fwd_pd"):
        backward.primitive_desc(backward.desc(X, W, Y), ENGINE, pd)


def test_an_unsupported_type_is_an_error_or_an_empty_descriptor():
    desc = backward.desc(memory.desc((4, 5), "f64"), W, Y)
    with pytest.raises(jitdnn.UnimplementedError, match=r"got src f64.*types are all f64"):
        backward.primitive_desc(desc, ENGINE)
    empty = backward.primitive_desc(desc, ENGINE, allow_empty=True)
    assert not empty
    with pytest.raises(jitdnn.InvalidArgumentsError, match="is empty"):
        backward(empty)


def test_kinds(pd):
    assert backward(pd).kind is jitdnn.primitive.kind.inner_product
    assert isinstance(backward(pd), jitdnn.primitive)


def test_execute_is_a_call(pd):
    args = arguments()
    backward(pd).execute(jitdnn.stream(ENGINE), args)
    assert (args[DIFF_WEIGHTS] == 4).all()
    assert (args[DIFF_BIAS] == 4).all()


def test_a_refused_call_writes_nothing(pd):
    args = arguments() | {DIFF_BIAS: np.zeros(3, np.float64)}
    with pytest.raises(jitdnn.InvalidArgumentsError, match="diff_bias"):
        backward(pd)(args)
    assert not args[DIFF_WEIGHTS].any()


def test_code_for_another_cpu_can_be_read_but_not_run():
    isa = "avx2" if "neon" in host.runnable_isas() else "neon"
    foreign = backward.primitive_desc(backward.desc(X, W, Y), jitdnn.engine(isa=isa))
    assert "inner_product_backward_weights.multiply" in foreign.assembly()
    with pytest.raises(jitdnn.UnimplementedError, match=f"cannot run {isa}"):
        backward(foreign)


def test_arguments_are_a_mapping_with_a_value_for_each_key_and_no_other():
    data = jitdnn.memory.desc((2, 3), "f32")
    src, dst = (jitdnn.memory(data, jitdnn.engine()) for _ in range(2))
    copy, args = jitdnn.reorder(src, dst), {jitdnn.SRC: src, jitdnn.DST: dst}
    copy(
        args
        | {jitdnn.BIAS: None, jitdnn.MEAN: jitdnn.memory(jitdnn.memory.desc(), jitdnn.engine())}
    )
    for wrong, cause in [
        ([src, dst], "got list"),
        (args | {jitdnn.DST: None}, "dst is missing; a call needs the keys SRC, DST"),
        (args | {jitdnn.BIAS: src}, "BIAS is not used"),
    ]:
        with pytest.raises(jitdnn.InvalidArgumentsError, match=f"reorder: .*{cause}"):
            copy(wrong)


def test_inspection():
    kind, desc = inner_product_desc("forward", (64, 256), 128, ("any",) * 3)
    pd = kind.primitive_desc(desc, jitdnn.engine(isa="avx2"))
    assert "register tiles of 6 x 16 outer products" in " ".join(pd.explain().split())
    for promise in "<8 x float>", "llvm.fma", "noalias", "phi i64":
        assert promise in pd.llvm_ir()
    assert "alloca <8 x float>" in pd.llvm_ir()
    assert "alloca <8 x float>" not in pd.llvm_ir(optimized=True)
    loop = pd.hot_loops()[0]
    assert (loop.fmas, loop.loads, loop.stores, loop.spills) == (48, 32, 0, 0)


def test_the_cache_key_is_the_same_in_another_process(pd):
    script = (
        "from tests.primitives.test_interface import *;"
        "print(backward.primitive_desc(backward.desc(X, W, B, Y), ENGINE).cache_key)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    other = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert other.strip() == pd.cache_key
    assert backward.primitive_desc(backward.desc(X, W, Y), ENGINE).cache_key != pd.cache_key


def test_verbose_lines_have_dnnls_fields(pd, capsys):
    jitdnn.set_verbose(2)
    try:
        backward(pd)(arguments())
    finally:
        jitdnn.set_verbose(0)
    create, call = (line.split(",") for line in capsys.readouterr().out.splitlines()[-2:])
    assert create[1].startswith("create:cache_")
    assert call[:4] == ["jitdnn_verbose", "exec", "cpu", "inner_product"]
    assert (len(call), call[5], call[9]) == (11, "backward_weights", "mb4ic5oc3")


def test_dump_writes_ir_and_assembly_on_a_cache_hit_too(pd, tmp_path, monkeypatch):
    backward(pd)
    monkeypatch.setenv("JITDNN_DUMP", str(tmp_path / "new"))
    backward(pd)
    ir, assembly = sorted((tmp_path / "new").iterdir())
    assert (ir.read_text(), assembly.read_text()) == (pd.llvm_ir(), pd.assembly())


def test_a_model_that_holds_a_primitive_can_be_copied(pd):
    layer, args = copy.deepcopy((backward(pd), arguments()))
    layer(args)
    assert (args[DIFF_BIAS] == 4).all()


def test_the_base_class_names_the_one_to_use(pd):
    with pytest.raises(jitdnn.InvalidArgumentsError, match="use inner_product_backward_weights"):
        jitdnn.primitive(pd)


def test_an_index_may_be_a_numpy_integer(pd):
    assert pd.diff_weights_desc(np.int64(1)) == B


def test_there_is_no_next_implementation():
    pd = forward.primitive_desc(forward.desc(TRAINING, X, W, B, Y), ENGINE)
    before = pd.explain()
    assert pd.next_impl() is False
    assert pd.explain() == before


def test_scratch_and_both_ends_of_a_reorder_are_on_the_engine_given():
    engine = jitdnn.engine(isa=host.runnable_isas()[0])
    pd = jitdnn.reorder.primitive_desc(engine, X, engine, memory.desc(X.dims, "f32", "ba"))
    assert pd.scratchpad_engine() is engine
    assert pd.get_src_engine() is engine
    assert pd.get_dst_engine() is engine
