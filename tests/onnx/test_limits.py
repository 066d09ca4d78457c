"""The limits on size, nesting and versions, and the functions that count towards them."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import jitdnn
from jitdnn.onnx import InferenceSession
from jitdnn.onnx.inlining import MOST_DEPTH
from jitdnn.onnx.specification import OPSETS
from tests.onnx.models import model_of

HEAD = "g (float[1] x, bool c) => (float[1] y)"
FEED = {"x": np.float32([2]), "c": np.array(True)}


def refused(message, kind=jitdnn.InvalidArgumentsError):
    return pytest.raises(kind, match=message)


def run(model):
    return InferenceSession(model.SerializeToString()).run(None, FEED)[0].tolist()


def function(signature, body):
    return f'<domain: "own", opset_import: ["" : 17, "own" : 1]> {signature} => (b) {{ {body} }}'


@pytest.mark.parametrize("node", ["ConstantOfShape(sizes)", "Range(zero, size, one)"])
def test_a_tensor_past_the_limit(node):
    numbers = {"zero": np.float32(0), "one": np.float32(1), "size": np.float32(2**40)}
    model = model_of(f"g () => (float[n] y) {{ y = {node} }}", sizes=[2**40], **numbers)
    with refused("past the limit"):
        InferenceSession(model.SerializeToString()).run(None, {})


def test_functions_that_stand_for_too_many_nodes():
    text = "g (float[1] x) => (float[1] y) { y = own.F25(x) }"
    for n in range(26):
        body = f"c = own.F{n - 1}(a)  b = own.F{n - 1}(c)" if n else "b = Neg(a)"
        text += function(f"F{n} (a)", body)
    with refused("nodes, past the limit"):
        InferenceSession(model_of(text).SerializeToString())


def nested_branches(depth):
    model = model_of(HEAD + "{ y = Neg(x) }")
    node = model.graph.node[0]
    for level in range(depth):
        node.op_type, node.input[0] = "If", "c"
        for name in "else_branch", "then_branch":
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = graph.output.add(name=f"{name}{level}").name
            graph.node.add(op_type="Neg", input=["x"], output=[graph.name])
        node = graph.node[0]
    return model


def nested_functions(depth):
    bodies = ["b = Neg(a)", *(f"b = own.F{n}(a)" for n in range(depth - 1))]
    functions = "".join(function(f"F{n} (a)", body) for n, body in enumerate(bodies))
    return model_of(f"{HEAD} {{ y = own.F{depth - 1}(x) }} {functions}")


@pytest.mark.parametrize("nested", [nested_branches, nested_functions])
def test_nesting(nested):
    assert run(nested(MOST_DEPTH)) == [-2]
    for depth in MOST_DEPTH + 1, 1000:
        with refused(f"nested past the limit of {MOST_DEPTH} levels"):
            run(nested(depth))


def with_defaults(call):
    body = "negative = Neg(a) b = LeakyRelu<alpha: float = @slope>(negative)"
    functions = [
        function("Leaky <slope: float = 0.5> (a)", body),
        function("Plain (a)", "b = own.Leaky(a)"),
        function("Steep <own: float = 3.0> (a)", "b = own.Leaky<slope: float = @own>(a)"),
        function("Open <own> (a)", "b = own.Leaky<slope: float = @own>(a)"),
    ]
    return model_of(f"{HEAD} {{ y = own.{call}(x) }} {''.join(functions)}")


@pytest.mark.parametrize(
    ("call", "y"),
    [
        ("Leaky", -1),
        ("Leaky<slope = 2.0>", -4),
        ("Plain", -1),
        ("Steep", -6),
        ("Open<own = 4.0>", -8),
    ],
)
def test_a_function_has_the_defaults_of_its_attributes(call, y):
    assert run(with_defaults(call)) == [y]


def test_a_default_behind_an_unset_attribute_is_not_dropped():
    with refused("pass on an unset attribute, as to Leaky", jitdnn.UnimplementedError):
        run(with_defaults("Open"))


def test_a_function_that_calls_itself():
    with refused("its function F calls itself"):
        run(model_of(HEAD + "{ y = own.F(x) }" + function("F (a)", "b = own.F(a)")))


def test_a_function_that_takes_a_subgraph():
    call = "{ y = own.F<part = own () => (float[1] z) { z = Neg(x) }>(c) }"
    body = "b = If<then_branch: graph = @part, else_branch: graph = @part>(a)"
    with refused("functions that take a subgraph", jitdnn.UnimplementedError):
        run(model_of(HEAD + call + function("F <part> (a)", body)))


def test_too_many_axes():
    with refused("at most 12 axes, but 'x' has 70"):
        run(model_of(f"g (float{[1] * 70} x) => (float[] y) {{ y = Neg(x) }}"))
    with refused("Reshape node .* at most 12 axes, but one has 70"):
        run(model_of(HEAD + "{ y = Reshape(x, shape) }", shape=[1] * 70))


@pytest.mark.parametrize("opset", [OPSETS[""][0] - 1, OPSETS[""][-1] + 1])
@pytest.mark.parametrize("operator", ["Neg", "NotYetInvented"])
def test_an_unknown_opset_is_not_guessed_at(opset, operator):
    with refused(f"it has opset {opset}, but jitdnn knows 7 to", jitdnn.UnimplementedError):
        run(model_of(f"{HEAD} {{ y = {operator}(x) }}", opset))


def test_an_unknown_version_of_another_domain_matters_only_if_it_is_used():
    unused = model_of(HEAD + "{ y = Neg(x) }")
    used = model_of(HEAD + "{ y = com.microsoft.DequantizeLinear(q, x) }", q=np.uint8([3]))
    assert run(used) == [6]
    unused.opset_import[1].version = used.opset_import[1].version = 2
    assert run(unused) == [-2]
    with refused("lacks opset 2 of com.microsoft", jitdnn.UnimplementedError):
        run(used)


def test_an_onnx_package_that_is_too_old():
    program = "import onnx; onnx.__version__ = '1.23.2'; import jitdnn.onnx"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: jitdnn.onnx needs a later onnx: pip install 'onnx>=1.24'" in done.stderr


def test_two_opsets_at_once():
    model = model_of(HEAD + "{ y = Softmax(x) }", 11)
    model.opset_import.add(domain="ai.onnx", version=13)
    with refused("both opset 11 and 13"):
        run(model)
