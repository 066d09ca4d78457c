"""Whatever an op runs can be explained, dumped, tuned and exported, as a primitive can."""

import numpy as np
import pytest

import jitdnn
from jitdnn import memory, ops
from jitdnn.runtime import tuning_records

X = np.linspace(-1, 1, 6 * 40, dtype=np.float32).reshape(6, 40)


def training_step():
    _, pullback = ops.vjp(ops.cross_entropy, ops.layer_norm(X, 40), np.arange(6))
    pullback(1.0)
    ops.layer_norm(X, 40)


def test_each_kernel_is_listed_once_and_shows_its_code():
    kernels = ops.kernels(training_step)
    names = "layer_norm_forward", "cross_entropy_forward", "cross_entropy_backward"
    assert list(map(repr, kernels)) == [f"<{name} 6x40>" for name in names]
    assert "Compute dst from the variance, mean over dim1" in kernels[0].explain()
    assert "@layer_norm_forward.rows" in kernels[0].llvm_ir()
    assert "layer_norm_forward.rows" in kernels[0].assembly()


def test_a_failure_ends_the_watch():
    with pytest.raises(jitdnn.InvalidArgumentsError):
        ops.kernels(ops.softmax, X, 5)
    assert ops.kernels(len, X) == []


def test_a_kernel_can_be_exported(tmp_path):
    [kernel] = ops.kernels(ops.softmax, X, -1)
    code, header = jitdnn.export(kernel, tmp_path / "scores.o")
    assert b"scores_scratch_bytes" in code.read_bytes()
    assert "const float *src,\n    float *dst," in header.read_text()


def test_a_tuned_plan_reaches_the_op_and_the_primitive(tmp_path, monkeypatch):
    monkeypatch.setenv("JITDNN_CACHE_DIR", str(tmp_path))
    [kernel] = ops.kernels(ops.linear, X, X)
    assert jitdnn.tune(kernel, seconds=0.01).default_plan == kernel.plan
    tuning_records.store(kernel.cache_key, kernel.kernel.target, {"depth": 16})
    try:
        [kernel] = ops.kernels(ops.linear, X, X)
        kind, x, y = jitdnn.inner_product_forward, *(memory.desc((6, n), "f32") for n in (40, 6))
        pd = kind.primitive_desc(kind.desc(jitdnn.prop_kind.forward, x, x, y), jitdnn.engine())
        assert kernel.plan["depth"] == pd.plan["depth"] == 16
    finally:
        tuning_records.clear()


def test_an_activation_serves_as_a_traced_function():
    expected, y = ops.celu(X, 0.5), np.empty_like(X)
    np.testing.assert_allclose(
        ops.matmul(X, np.eye(40, dtype="f4"), epilogue=ops.tanh), np.tanh(X), 1e-6
    )
    kind, data = jitdnn.eltwise_forward, memory.desc(X.shape, "f32")
    desc = kind.desc(jitdnn.prop_kind.forward, lambda x: ops.celu(x, 0.5), data)
    kind(kind.primitive_desc(desc, jitdnn.engine()))({jitdnn.SRC: X, jitdnn.DST: y})
    np.testing.assert_array_equal(y, expected)
