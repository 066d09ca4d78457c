"""A package that a command lacks is named, with a command that installs it from anywhere."""

import sys

import pytest


@pytest.fixture
def model(cli):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["": 17]> net (float[3] x) => (float[3] y) {y = Relu(x)}'
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    return "net.onnx"


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
def test_a_model_is_measured_without_a_missing_peer(cli, model, monkeypatch, peer):
    monkeypatch.setitem(sys.modules, peer, None)
    run = cli(f"bench {model} --vs {peer} --time 0 --json")
    assert [row["side"] for row in run.json["results"]] == ["jitdnn"]
    assert "install it with `pip install " in run.err
    assert run.err.endswith(f" {peer}`\n")


def test_a_plot_needs_matplotlib(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`pip install matplotlib`" in cli("bench ip ic3oc4 --plot speeds.png").complaint


def test_a_model_needs_onnx(cli, model, monkeypatch):
    monkeypatch.delitem(sys.modules, "jitdnn.onnx", raising=False)
    monkeypatch.setattr("onnx.__version__", "1.17.0")
    assert "pip install 'onnx>=" in cli(f"bench {model}").complaint
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install 'onnx>=" in cli(f"bench {model}").complaint
