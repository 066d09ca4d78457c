"""ONNX's own tests of its operators, from the installed package. `--stress` runs them all."""

import copy
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import jitdnn
from jitdnn.onnx import InferenceSession
from tests.sweeps import slow


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_array(value):
    is_tensor = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_tensor else np.asarray(value)


def is_close(found, expected, case):
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "biu":
        return (found == expected).all()
    # ONNX's own runner gives bfloat16 this tolerance.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    return np.allclose(found.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True)


def in_float32(case, feed):
    """ONNX works out its f16 results in f16, so ours may be further from those than from right."""
    wide = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in feed.items()}
    model = copy.deepcopy(case.model)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT16:
            attribute.i = onnx.TensorProto.FLOAT
        if attribute.t.data_type == onnx.TensorProto.FLOAT16:
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(as_array(attribute.t).astype("f")))
    return ReferenceEvaluator(model).run(None, wide)


def is_closer(found, expected, better, case):
    """To a result with more digits: within the tolerance of that, and nearer than ONNX's own."""
    own, theirs = (np.linalg.norm(x.astype(float) - better) for x in (found, expected))
    return is_close(found, better.astype(np.float16), case) and own < theirs


def outcome(case):
    verdict = "passed"
    try:
        session = InferenceSession(case.model.SerializeToString())
        for inputs, outputs in case.data_sets:
            names = [each.name for each in session.get_inputs()]
            feed = dict(zip(names, map(as_array, inputs), strict=True))
            found, expected = session.run(None, feed), [*map(as_array, outputs)]
            for place, (own, right) in enumerate(zip(found, expected, strict=True)):
                if is_close(own, right, case):
                    continue
                if own.dtype != np.float16 or right.dtype != np.float16:
                    return "wrong"
                if not is_closer(own, right, in_float32(case, feed)[place], case):
                    return "wrong"
                verdict = "closer than expected"
    except jitdnn.UnimplementedError:
        return "refused"
    return verdict


def outcomes(cases):
    found = {"passed": [], "refused": [], "closer than expected": [], "wrong": []}
    for case in cases:
        found[outcome(case)].append(case.name)
    print({kind: len(names) for kind, names in found.items()}, found["closer than expected"])
    return found


def test_a_sample(cases):
    found = outcomes(random.Random(0).sample(cases, 120))
    assert found["wrong"] == []
    assert len(found["passed"]) >= 85


@slow
def test_all(cases):
    found = outcomes(cases)
    assert found["wrong"] == []
    assert len(found["passed"]) >= 1770
