import numpy as np
import onnx
import pytest

import jitdnn
from jitdnn.onnx import InferenceSession
from tests.onnx import models
from tests.onnx.models import model_of, normal

WHOLE = models.mlp().SerializeToString()


def refused(message, kind=jitdnn.InvalidArgumentsError):
    return pytest.raises(kind, match=message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (b"", "no graph"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 9\n", "Git LFS pointer"),
    ],
    ids=["truncated", "empty", "html", "pointer"],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with refused(f"bad.onnx: .*{message}"):
        InferenceSession(tmp_path / "bad.onnx")


def test_a_name_that_is_not_text():
    model = onnx.load_from_string(WHOLE)
    model.graph.initializer[0].name = "caf?"
    with refused("the name b'caf.xe9' is not UTF-8 text"):
        InferenceSession(model.SerializeToString().replace(b"caf?", b"caf\xe9"))


def test_a_cycle():
    model = model_of("g (float[1] x) => (float[1] y) { y = Add(x, z)  z = Neg(y) }")
    with refused("a cycle through '[yz]'"):
        InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("location", ["missing", "../secret", "{secret}", "link", "short"])
def test_external_data_that_is_missing_or_elsewhere(tmp_path, location):
    folder, secret = tmp_path / "model", tmp_path / "secret"
    folder.mkdir()
    secret.write_bytes(bytes(4096))
    (folder / "link").symlink_to(secret)
    (folder / "short").write_bytes(bytes(4))
    model = models.mlp()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=location.format(secret=secret))
    (folder / "mlp.onnx").write_bytes(model.SerializeToString())
    with refused("the external data of the tensor 'w1'"):
        InferenceSession(folder / "mlp.onnx")
    with refused("must be given as a path"):
        InferenceSession(model.SerializeToString())


def test_all_that_is_lacking_is_listed_at_once():
    text = """g (float[2, 2] x, string[1] s) => (float y, float[2, 2] z) {
        y = Det(x)
        z = own.Magic(x)
    }"""
    with refused("type string.* Det.* own.Magic", NotImplementedError):
        InferenceSession(model_of(text).SerializeToString())


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"X": normal(2, 8)}, r"no input 'X', but only \['x'\]"),
        (None, {}, "lacks 'x'"),
        (None, [normal(2, 8)], "must be a dict"),
        (None, {"x": np.ones((2, 8))}, "'x' has type float64, but must be float32"),
        (None, {"x": normal(8)}, r"shape \[8\], but must be \['batch', 8\], of rank 2"),
        (None, {"x": normal(2, 7)}, r"shape \[2, 7\]"),
        (["z"], {"x": normal(2, 8)}, "no output 'z'"),
    ],
)
def test_wrong_arguments_to_run(names, feed, message):
    with refused(message):
        InferenceSession(WHOLE).run(names, feed)


def test_an_index_out_of_range():
    with refused("index 50 is out of bounds", IndexError):
        InferenceSession(models.encoder().SerializeToString()).run(None, {"ids": [[1, 50]]})


@pytest.mark.parametrize(
    ("names", "x", "message"),
    [
        (None, [1.5, 2], "has type float64"),
        (None, [2**40, 2], "has type int64"),
        (None, ["1", "2"], "has type <U1"),
        (None, [[1], [1, 2]], "'x' cannot be read as an array"),
        (None, np.ma.array(np.int32([1, 2]), mask=[1, 0]), "masked"),
        ("y", [1, 2], "list of names"),
        (3, [1, 2], "list of names"),
        ([["y"]], [1, 2], "list of names"),
    ],
)
def test_a_run_changes_no_value_to_make_it_fit(names, x, message):
    model = model_of("g (int32[2] x) => (int32[2] y) { y = Neg(x) }")
    session = InferenceSession(model.SerializeToString())
    assert session.run(None, {"x": np.int32([1, 2])})[0].tolist() == [-1, -2]
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        session.run(names, {"x": x})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Shape(x)", "output 'y': it is declared as float32"),
        ("own = Shape(x) shape = Div(own, zero) y = Reshape(x, shape)", "divide by zero"),
    ],
)
def test_a_model_that_contradicts_itself(nodes, message):
    model = model_of(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", zero=np.int64([0]))
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        InferenceSession(model.SerializeToString()).run(None, {"x": np.float32([1, 2])})
