"""What ONNX's node cases do not reach: older opsets, rare types, and the edges of ranges."""

import numpy as np
import onnx
import pytest

import jitdnn
from jitdnn.onnx import InferenceSession
from tests.onnx.models import from_onnxruntime, model_of, normal

TYPES = {"float32": "float", "float16": "float16", "int32": "int32", "int64": "int64"}


def model_with(nodes, x, opset=17, result=None, **weights):
    """The nodes make y from x, whose sizes are left open."""
    own, sizes = TYPES[x.dtype.name], ", ".join("?" * x.ndim)
    text = f"g ({own}[{sizes}] x) => ({result or own}[] y) {{ {nodes} }}"
    return model_of(text, opset, **weights)


def run(model, x):
    return InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def check(nodes, x, opset=17, **weights):
    pytest.importorskip("onnxruntime")
    model = model_with(nodes, x, opset, **weights)
    [expected] = from_onnxruntime(model, {"x": x})
    np.testing.assert_allclose(run(model, x), expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("scales", [(0.7, 1.3), (1.2, 1.6)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_scale_is_taken_in_f32(mode, scales):
    way = f'mode = "{mode}", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"'
    check(f"y = Resize<{way}>(x, , s)", normal(1, 1, 10, 10), s=np.float32([1, 1, *scales]))


def test_a_rounding_that_opset_10_leaves_open_is_refused():
    x = normal(1, 1, 10, 10)
    with pytest.raises(jitdnn.UnimplementedError, match="before opset 11"):
        run(model_with("y = Resize(x, s)", x, 10, s=np.float32([1, 1, 0.6, 1])), x)


def test_older_opsets():
    check("y = Hardmax(x)", normal(2, 3, 4), 12)
    check("y = Clip<min = 0.0>(x)", np.float32([np.inf, -1]), 10)


def test_f16_is_not_rounded_on_the_way():
    check("y = Mean(x, x)", np.float16([60_000]))
    check("y = Pow(x, n)", np.float16([-1, -1]), n=np.int64([2049, 2]))


@pytest.mark.parametrize("outputs", ["y", "all, y"])
def test_an_lstm_with_peepholes_and_a_sequence_of_no_steps(outputs):
    weights = {"w": normal(2, 16, 5), "r": normal(2, 16, 4), "p": normal(2, 12)}
    layer = 'LSTM<direction = "bidirectional", hidden_size = 4>(x, w, r, , n, h, h, p)'
    check(f"{outputs} = {layer}", normal(3, 2, 5), n=np.int32([2, 0]), h=normal(2, 2, 4), **weights)


@pytest.mark.parametrize("length", [9, 300])
@pytest.mark.parametrize(("largest", "dtype"), [(1, np.float32), (0, np.int32)])
def test_top_k_takes_the_first_of_equals(length, largest, dtype):
    x = normal(length, 2).round().astype(dtype)
    x[1:, 1] = -np.inf if largest else 2**31 - 1
    nodes = f"values, y = TopK<axis = 0, largest = {largest}>(x, k)"
    found = run(model_with(nodes, x, result="int64", k=np.int64([4])), x)
    np.testing.assert_array_equal(found, np.argsort(-x if largest else x, 0, stable=True)[:4])


@pytest.mark.parametrize("length", [5, 300])
def test_top_k_takes_nan_first(length):
    x = np.resize(np.float32([1, 2]), length)
    x[[2, 4]] = np.nan
    model = model_with("values, y = TopK(x, k)", x, result="int64", k=np.int64([3]))
    assert run(model, x).tolist() == [2, 4, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    ("name", "ufunc"), [("mul", np.multiply), ("max", np.maximum), ("min", np.minimum)]
)
def test_a_scatter_joins_repeated_targets(name, ufunc, dtype):
    x, terms = ((9 * normal(rows, 19)).astype(dtype) for rows in (4, 3))
    places, expected = np.int64([1, -3, 0]), x.copy()
    ufunc.at(expected, places, terms)
    nodes = f'y = ScatterND<reduction = "{name}">(x, places, terms)'
    found = run(model_with(nodes, x, 18, places=places[:, None], terms=terms), x)
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def four_bits(nodes, x, **options):
    model = model_with(nodes, x, 21, **options)
    model.graph.initializer.append(
        onnx.helper.make_tensor("w", onnx.TensorProto.INT4, (4, 4), range(-8, 8))
    )
    return model


def test_weights_of_four_bits_are_dequantized():
    x, scales = normal(3, 4), normal(2, 4)
    nodes = "real = DequantizeLinear<axis = 0, block_size = 2>(w, scales) y = MatMul(x, real)"
    expected = x @ (np.arange(-8, 8).reshape(4, 4) * scales.repeat(2, 0))
    np.testing.assert_allclose(run(four_bits(nodes, x, scales=scales), x), expected, atol=1e-5)


def test_rounding_to_four_bits_is_refused():
    x = normal(4, 4)
    nodes = "q = QuantizeLinear<block_size = 1>(x, x, w) y = DequantizeLinear<block_size = 1>(q, x)"
    with pytest.raises(jitdnn.UnimplementedError, match="int4"):
        run(four_bits(nodes, x), x)


def test_a_size_stays_a_symbol_through_a_division():
    nodes = """size = Size(x) rows = Div(size, two) first = Unsqueeze(rows, axes)
        shape = Concat<axis = 0>(first, rest) pairs = Reshape(x, shape) y = Neg(pairs)"""
    numbers = {"two": np.int64(2), "axes": np.int64([0]), "rest": np.int64([-1])}
    session = InferenceSession(model_with(nodes, normal(3, 4), **numbers).SerializeToString())
    for rows in 3, 5, 7:
        [y] = session.run(None, {"x": normal(rows, 4)})
        np.testing.assert_array_equal(y, -normal(rows, 4).reshape(-1, 2))
    assert "[2*n,2]" in str(session.graphs({"x": normal(9, 4)})[0])


@pytest.mark.parametrize(("fill", "is_fused"), [(0, True), (1, False)])
def test_attention_as_pytorch_exports_it(fill, is_fused):
    nodes = """keys = Transpose<perm = [0, 2, 1]>(x) products = MatMul(x, keys)
        scores = Add(products, mask) weights = Softmax(scores) is_nan = IsNaN(weights)
        cleared = Where(is_nan, fill, weights) y = MatMul(cleared, x)"""
    x, mask = normal(2, 5, 8), np.where(np.tri(5, k=-1), normal(5, 5), -np.inf)
    numbers = {"mask": mask, "fill": np.float32(fill)}
    check(nodes, x, **numbers)
    session = InferenceSession(model_with(nodes, x, **numbers).SerializeToString())
    assert ("attention(" in str(session.graphs({"x": x})[0])) == is_fused
