import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from jitdnn.onnx import InferenceSession
from tests.onnx.models import from_onnxruntime, model_of, normal
from tests.sweeps import pairwise


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def kernels_and_result(model, feed):
    session = InferenceSession(model.SerializeToString())
    return [k.label.name for k in session.kernels(feed)], session.run(None, feed)[0]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_dynamically_quantized_layer_is_an_integer_product(dtype):
    text = """g (float[2, 5, 64] x) => (float[2, 5, 24] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero, w_zero)
        real = Cast<to = 1>(sums)
        both = Mul(scale, w_scale)
        y = Mul(real, both)
    }"""
    weights = {"w": integers(dtype, 64, 24), "w_zero": integers(dtype, 24), "w_scale": normal(24)}
    model, feed = model_of(text, **weights), {"x": normal(2, 5, 64)}
    kernels, y = kernels_and_result(model, feed)
    np.testing.assert_allclose(y, ReferenceEvaluator(model).run(None, feed)[0], rtol=1e-6)
    assert kernels[-1] == "inner_product_forward", "the cast and the scales are its epilogue"


def test_integer_sums_are_exact_past_the_digits_of_f32():
    text = "g (uint8[1, 2001] x) => (int32[1, 2] y) { y = MatMulInteger(x, w) }"
    model = model_of(text, w=np.full((2001, 2), 127, np.int8))
    _, y = kernels_and_result(model, {"x": np.full((1, 2001), 255, np.uint8)})
    assert y.tolist() == [[2001 * 255 * 127] * 2]


def test_quantized_operators_stay_in_8_bits():
    pytest.importorskip("onnxruntime")
    text = """g (uint8[1, 8, 6, 6] x) => (uint8[1, 8, 6, 6] y) {
        a = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, w, w_scale, w_zero, s, z, bias)
        y = com.microsoft.QLinearAdd(a, s, z, x, s, z, wider, z)
    }"""
    # In 7 bits, because ONNX Runtime's sums saturate on some CPUs.
    weights = {"w": integers(np.int8, 8, 8, 3, 3) // 2, "bias": np.arange(8, dtype=np.int32) * 500}
    weights |= {"w_scale": np.linspace(1e-3, 2e-3, 8, dtype="f"), "w_zero": np.zeros(8, np.int8)}
    numbers = {"s": np.float32(0.1), "wider": np.float32(0.23), "z": np.uint8(120)}
    model, feed = model_of(text, **weights, **numbers), {"x": integers(np.uint8, 1, 8, 6, 6)}
    kernels, y = kernels_and_result(model, feed)
    assert abs(y.astype(int) - from_onnxruntime(model, feed)[0]).max() <= 1
    assert kernels == ["convolution_forward"]


@pairwise
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("terms", [96, 80])
@pytest.mark.parametrize("zeros", ["", "zeros"])
@pytest.mark.parametrize("level", [0, 4])
def test_weights_in_a_few_bits(bits, terms, zeros, level):
    pytest.importorskip("onnxruntime")
    settings = f"K = {terms}, N = 20, bits = {bits}, block_size = 32, accuracy_level = {level}"
    text = f"""g (float[2, 3, {terms}] x) => (float[2, 3, 20] y) {{
        y = com.microsoft.MatMulNBits<{settings}>(x, w, scales, {zeros}, , bias)
    }}"""
    weights = {
        "w": integers(np.uint8, 20, 3, 4 * bits),
        "scales": normal(20, 3),
        "bias": normal(20),
    }
    weights["zeros"] = integers(np.uint8, 20, 3 if bits == 8 else 2)
    model, feed = model_of(text, **weights), {"x": normal(2, 3, terms)}
    exact = model_of(text.replace(f"level = {level}", "level = 0"), **weights)
    [expected], (_, y) = from_onnxruntime(exact, feed), kernels_and_result(model, feed)
    assert np.linalg.norm(y - expected) < (1e-2 if level else 1e-5) * np.linalg.norm(expected)
