from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import jitdnn
from jitdnn.onnx import InferenceSession, NodeArg, SessionOptions
from jitdnn.runtime import openmp
from tests.onnx import models
from tests.onnx.models import EXAMPLES, from_onnxruntime, model_of, normal


def session_of(model, *options):
    return InferenceSession(model.SerializeToString(), *options)


@pytest.mark.parametrize("make", EXAMPLES)
def test_it_agrees_with_onnxruntime_as_sizes_change(make):
    pytest.importorskip("onnxruntime")
    session = session_of(make())
    for feed in map(EXAMPLES[make], (3, 5, 6, 7)):
        found, expected = session.run(None, feed), from_onnxruntime(make(), feed)
        for own, right in zip(found, expected, strict=True):
            np.testing.assert_allclose(own, right, rtol=1e-4, atol=1e-5, strict=True)
            assert own.flags.c_contiguous


def test_shapes_are_worked_out_while_tracing_and_attention_is_fused():
    session = session_of(models.encoder())
    graphs = [str(session.graphs({"ids": models.ids(2, n)})) for n in (5, 9, 12)]
    assert graphs[1] == graphs[2], "a symbol stands for the length"
    assert graphs[2].count("return") == graphs[2].count("attention(") == 1
    assert "concat" not in graphs[2]


def test_a_length_that_the_data_decide_is_a_symbol_too():
    session = session_of(models.durations())
    graphs = [session.graphs({"x": np.float32([n, 2, -1])}) for n in (5, 9, 12)]
    assert len(graphs[0]) > 1
    assert str(graphs[1]) == str(graphs[2])


def test_a_script_for_onnxruntime_runs(tmp_path):
    import jitdnn.onnx as ort

    model = models.mlp()
    onnx.helper.set_model_props(model, {"labels": "a,b,c"})
    onnx.save(model, tmp_path / "mlp.onnx")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(
        tmp_path / "mlp.onnx", sess_options=options, providers=ort.get_available_providers()
    )
    assert session.get_inputs() == [NodeArg("x", "tensor(float)", ["batch", 8])]
    assert [each.name for each in session.get_outputs()] == ["y", "hidden"]
    assert session.get_modelmeta().custom_metadata_map == {"labels": "a,b,c"}
    y, hidden = session.run([], {"x": normal(2, 8)})
    found = session.run(["hidden", "y", "y"], {"x": normal(2, 8).tolist()})
    for own, expected in zip(found, [hidden, y, y], strict=True):
        np.testing.assert_array_equal(own, expected)
    assert not np.shares_memory(found[1], found[2])


def test_the_options_set_the_threads_of_its_runs_alone(monkeypatch):
    counts, original = [], openmp.with_workers
    monkeypatch.setattr(openmp, "with_workers", lambda n: counts.append(n) or original(n))
    before, session = jitdnn.get_num_threads(), session_of(models.mlp(), SessionOptions(3))
    session.run(None, {"x": normal(20_000, 8)})
    assert (counts[-1], jitdnn.get_num_threads()) == (3, before)


def test_threads_may_share_a_session():
    session, feeds = session_of(models.decoder()), [*map(EXAMPLES[models.decoder], [5, 6] * 8)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda feed: session.run(None, feed)[0], feeds))
    for own, feed in zip(found, feeds, strict=True):
        np.testing.assert_array_equal(own, session.run(None, feed)[0])


def test_functions_are_inlined_and_nodes_may_come_in_any_order():
    text = """main (float[4] x) => (float[4] y) {
        y = own.Twice(small)
        small = Celu(x)
    }
    <domain: "own", opset_import: ["" : 17]>
    Twice (a) => (b) { b = Add(a, a) }"""
    x = normal(4)
    [y] = session_of(model_of(text)).run(None, {"x": x})
    np.testing.assert_allclose(y, 2 * np.where(x > 0, x, np.expm1(x)), rtol=1e-5)


def test_softmax_before_opset_13_flattens():
    model = model_of("g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }", opset=11)
    [y] = session_of(model).run(None, {"x": normal(2, 3, 4)})
    np.testing.assert_allclose(y.sum((1, 2)), 1, rtol=1e-5)


def test_normal_numbers_are_drawn_anew_in_each_run():
    text = "g (float[n] x) => (float[n] y) { y = RandomNormalLike<mean = 3.0, scale = 2.0>(x) }"
    model = model_of(text.replace("mean", "seed = 1.0, mean"))
    session, feed = session_of(model), {"x": normal(40_000)}
    [first], [second] = session.run(None, feed), session.run(None, feed)
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.04)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02
    np.testing.assert_array_equal(session_of(model).run(None, feed)[0], first)


def test_external_data_is_read_from_the_models_folder(tmp_path):
    feed, path = {"x": normal(2, 8)}, tmp_path / "mlp.onnx"
    onnx.save(models.mlp(), path, save_as_external_data=True, size_threshold=0, location="data")
    expected = session_of(models.mlp()).run(None, feed)[0]
    np.testing.assert_array_equal(InferenceSession(path).run(None, feed)[0], expected)


def test_a_feed_that_follows_a_right_one_is_checked_too():
    session, x = session_of(models.mlp()), normal(2, 8)
    first = session.run(None, {"x": x})
    for wrong in {"z": x}, {"x": x, "z": x}, {}, {"x": x.astype(float)}, {"x": x.T}, {"x": None}:
        with pytest.raises(jitdnn.InvalidArgumentsError):
            session.run(None, wrong)
    for same in x, x.astype(">f4"), x, np.asfortranarray(x), x.tolist(), x:
        [y, _] = session.run(None, {"x": same})
        np.testing.assert_allclose(y, first[0], rtol=1e-5)
        assert not np.shares_memory(y, first[0])
