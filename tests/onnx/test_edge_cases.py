"""Single nodes in each opset, against ONNX Runtime, ONNX's reference and the specification."""

import random
import warnings
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import jitdnn
from jitdnn.onnx import InferenceSession
from jitdnn.onnx.specification import OPSETS
from tests.onnx.edge_cases import IMAGE, INTEGERS, KINDS, X, case, f32, f64, i64, u8
from tests.onnx.models import from_onnxruntime, model_of, normal

INVALID = onnx.checker.ValidationError, onnx.shape_inference.InferenceError
SCHEMAS = onnx.defs.get_all_schemas_with_history()


def model_for(node, inputs, opset, constants=False):
    """A model with no outputs yet, and its feed. With `constants`, only the first input is fed."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    feed = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    weights = {name: feed.pop(name) for name in [*feed][1:] if constants}
    model = model_of(f"g () => () {{ {node}() }}", opset, **weights)
    model.graph.node[0].input.extend(names)
    for name, x in feed.items():
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, [None] * x.ndim))
    return model, feed


def with_outputs(model):
    """This fails if the model's opset does not allow its node."""
    onnx.checker.check_model(model)
    typed = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    for info in typed.graph.value_info:
        element = info.type.tensor_type.elem_type
        model.graph.output.append(helper.make_tensor_value_info(info.name, element, None))
    return model


def valid_models(node, inputs, constants):
    for opset in opsets_to_try(node):
        model, feed = model_for(node, inputs, opset, constants)
        with suppress(*INVALID):
            yield opset, with_outputs(model), feed


def is_same(found, expected):
    expected = np.asarray(expected)
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if found.dtype.kind != "f":
        return np.array_equal(found, expected)
    rtol = 1e-3 if found.dtype == np.float16 else 1e-4
    return np.allclose(found, expected, rtol, 1e-5, equal_nan=True)


def from_reference(model, feed):
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def has_support(found, model, feed):
    """Each of the two lacks some versions and types, and departs from the text in a few places."""
    for other in from_reference, from_onnxruntime:
        with suppress(Exception):
            if all(map(is_same, found, other(model, feed))):
                return True
    return False


def after_other_sizes(session, feed):
    """So the first input's sizes are symbols, in as many axes as its node lets vary."""
    for name, x in [*feed.items()][:1]:
        for more in 3 * np.eye(x.ndim, dtype=int):
            with suppress(jitdnn.error, IndexError):
                session.run(None, feed | {name: np.resize(x, x.shape + more)})
    return session.run(None, feed)


def opsets_to_try(node):
    """Those in which the operator changed, and one long after that."""
    name = node.partition("= ")[2].partition("<")[0]
    schemas = (each for each in SCHEMAS if each.name == name)
    return sorted({max(each.since_version, 7) for each in schemas} & {*OPSETS[""]} | {24})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("constants", [False, True])
def test_against_other_runtimes(kind, constants, stress):
    pytest.importorskip("onnxruntime")
    cases, wrong, count = list(kind()), [], 0
    for node, inputs in cases if stress else random.Random(constants).sample(cases, 8):
        for turn, (opset, model, feed) in enumerate(valid_models(node, inputs, constants)):
            session, count = InferenceSession(model.SerializeToString()), count + 1
            varies = stress and constants and turn == 0
            found = after_other_sizes(session, feed) if varies else session.run(None, feed)
            if not has_support(found, model, feed):
                wrong.append((node, opset, inputs, found))
    print(f"{len(cases)} cases, {count} models")
    assert wrong == []
    assert count >= (len(cases) if stress else 8)


ONE, PAIR = f32([1]), f32([1, 5])
CEIL = "AveragePool<kernel_shape = [3], strides = [2], ceil_mode = 1>"
SAME = 'ConvTranspose<auto_pad = "SAME_LOWER", strides = [2]>'


@pytest.mark.parametrize(
    ("opset", "given", "expected"),
    [
        (9, case("OneHot", i64([-1, 1]), i64(2), PAIR), f32([[1, 1], [1, 5]])),
        (11, case("OneHot", i64([-1, -3]), i64(2), PAIR), f32([[1, 5], [1, 1]])),
        (7, case("y, mask = Dropout", PAIR), f32([1, 1])),
        (10, case("y, mask = Dropout", PAIR), [True, True]),
        (10, case("ThresholdedRelu", PAIR), f32([0, 5])),
        (11, case("Clip", f32(-1), ONE), f32(1)),
        (13, case("Gemm<beta = 1.0>", *i64([[[2**30]], [[2**30]], [[1]]])), i64([[2**60 + 1]])),
        (13, case("Shrink", i64([2**60 + 1])), i64([2**60 + 1])),
        (14, case("Trilu", i64([[1, 2], [3, 4]]), None), i64([[1, 2], [0, 4]])),
        (15, case("BatchNormalization<epsilon = 0.0>", PAIR, 2 * ONE, *[ONE] * 3), f32([1, 9])),
        (10, case(CEIL, PAIR[None, None]), f32([[[3]]])),
        (11, case('Conv<auto_pad = "">', PAIR[None, None], PAIR[None, None]), f32([[[26]]])),
        (11, case(SAME, PAIR[None, None], f32([[[2]]])), f32([[[2, 0, 10, 0]]])),
        (13, case('Resize<mode = "linear">', u8([100] * 3), None, f32([7])), u8([100] * 21)),
        (13, case('Resize<mode = "cubic">', u8([0, 255]), None, f32([2])), u8([0, 58, 197, 255])),
        (20, case("Gelu", f32([-np.inf, np.inf])), f32([0, np.inf])),
    ],
)
def test_the_last_output(opset, given, expected):
    model, feed = model_for(*given, opset)
    found = InferenceSession(with_outputs(model).SerializeToString()).run(None, feed)
    np.testing.assert_array_equal(found[-1], expected, strict=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (case("Add", X, f64(1)), "types float32 and float64, but must agree"),
        (case("Concat<axis = 0>", ONE, ONE, i64([1])), "types float32 and int64"),
        (case("Sqrt", INTEGERS), "its input X cannot have the type int32"),
        (case("Gather", X, ONE), "its input indices cannot have the type float32"),
        (case("Compress", ONE, ONE), "its input condition cannot have"),
        (case("Constant<value_int = 1, value_float = 1.0>"), "2 values"),
        (case("Conv<kernel_shape = [2, 2]>", IMAGE, normal(2, 2, 3, 3)), "kernel_shape"),
        (case("MaxPool<kernel_shape = [2]>", IMAGE), "does not suit"),
        (case("RNN<hidden_size = 3>", X, normal(1, 2, 4), normal(1, 2, 2)), "input R"),
        (case("RNN<hidden_size = 2>", X, normal(2, 2, 4), normal(2, 2, 2)), "input R"),
        (case("Flatten<axis = 4>", X), "axis 4 is out of bounds"),
        (case("Reshape", X, i64([-2, 2])), "is not a shape"),
        (case("Tile", X, i64([2])), "1 repeats for 3 axes"),
        (case("Slice", X, *i64([[0, 1], [2, 2], [2, -1]])), "repeated axis"),
        (case("y, z = Split<axis = 1>", X, i64([1, 1, 1])), "another number of parts"),
        (case("y, z = Split<num_outputs = 3>", X), "another number of parts"),
        (case("Gemm", normal(1, 2), normal(2, 2), normal(3, 2)), "input C"),
        (case("PRelu", ONE, PAIR), "slope"),
        (case("LayerNormalization", X[0], X), "scale"),
        (case("OneHot", i64([0]), i64(2), f32([0, 1, 2])), "must be a pair"),
        (case("GatherElements", X[0, :, :1], i64([[0, 0]])), "do not fit"),
        (case("ScatterElements", PAIR, i64([0, 1]), ONE), "updates have shape"),
        (case("ScatterND", X, i64([[0]]), ONE), "updates have shape"),
        (case("ReverseSequence", X, i64([1])), "lengths have shape"),
        (case("Resize", PAIR, None, ONE, i64([2])), "both sizes and scales"),
        (case("DequantizeLinear<axis = 0, block_size = 2>", u8([1, 2]), PAIR), "do not suit"),
    ],
)
def test_an_invalid_node_is_refused(given, message):
    model, feed = model_for(*given, 21)
    model.graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    with pytest.raises(jitdnn.InvalidArgumentsError, match=f"node 'y': .*{message}"):
        InferenceSession(model.SerializeToString()).run(None, feed)


def test_erf_of_integers_is_refused():
    model, feed = model_for(*case("Erf", INTEGERS), 9)
    with pytest.raises(jitdnn.UnimplementedError, match="Erf of integers"):
        InferenceSession(with_outputs(model).SerializeToString()).run(None, feed)
