"""The private kernels behind `ops` give in bf16 what they give in f32, rounded once."""

import ml_dtypes
import numpy as np
import pytest

import jitdnn
from jitdnn import algorithm, memory, prop_kind
from jitdnn.kernels.recurrence.cells import Cell
from jitdnn.primitives.rnn.layer import PARAMETERS, parameter_name, rnn_layer
from jitdnn.primitives.routines import losses, norms
from jitdnn.primitives.routines.routine import Routine
from tests.check import describe, run_guarded
from tests.primitives.test_narrow_layers import assert_rounded_once

BF16 = ml_dtypes.bfloat16
rng = np.random.default_rng(0)


def random(*shape, low=-1):
    return rng.uniform(low, 1, shape).astype(BF16)


def described(arrays):
    return {name: memory.desc(array.shape, array.dtype) for name, array in arrays.items()}


def check_routine(plan, settings, inputs, shapes):
    results = []
    for dtype in BF16, np.float32:
        given = {name: a.astype(dtype) if a.dtype == BF16 else a for name, a in inputs.items()}
        outputs = {name: np.empty(shape, dtype) for name, shape in shapes.items()}
        routine = Routine(
            "test", lambda lowering: plan(lowering, *settings), *map(described, (given, outputs))
        )
        routine((*given.values(), *outputs.values()))
        results.append(outputs.values())
    for narrow, wide in zip(*results, strict=True):
        assert_rounded_once(narrow, wide)


def test_cross_entropy():
    target = rng.integers(-1, 300, 70, np.int32)
    inputs = {"logits": random(70, 300), "target": target, "weight": random(300, low=0)}
    check_routine(losses.cross_entropy, (2, "mean", 0.1), inputs, {"loss": 1, "divisor": 1})
    inputs |= {"gradient": random(1), "divisor": np.float32([33.3])}
    check_routine(losses.cross_entropy_backward, (2, "mean", 0.1), inputs, {"result": (70, 300)})


def test_narrow_statistics_and_gradients_are_not_read_back():
    axes, x = norms.Axes(2, (1,), (1,)), random(90, 20, low=0)
    inputs, shapes = {"src": x, "weight": random(20)}, {"means": 20, "variances": 20}
    check_routine(norms.normalize, (axes, 1e-5, False, False), inputs, shapes | {"dst": x.shape})
    inputs |= {"means": random(20), "variances": random(20, low=0), "diff_dst": random(90, 20)}
    shapes = {"diff_src": x.shape, "diff_weight": 20, "diff_bias": 20}
    check_routine(norms.normalize, (axes, 1e-5, False, True), inputs, shapes)


def layer_pd(prop, arrays):
    cell = Cell(algorithm.vanilla_lstm, algorithm.undef, 0.0)
    return describe(rnn_layer, rnn_layer.desc(prop, cell, tuple(described(arrays).items())))


def layer_inputs(dtype):
    shapes = dict(zip(PARAMETERS, [(40, 7), (40, 10), (40,), (40,)], strict=True))
    shapes = {parameter_name(name, way): shapes[name] for way in range(2) for name in shapes}
    values = np.random.default_rng(1)
    return {
        name: values.uniform(-0.5, 0.5, shape).astype(BF16).astype(dtype)
        for name, shape in ({"src_layer": (6, 3, 7), "diff_dst_layer": (6, 3, 20)} | shapes).items()
    }


def run_layer(prop, inputs, outputs):
    pd = layer_pd(prop, inputs | outputs)
    values = dict(zip(pd.inputs, inputs.values(), strict=True))
    return dict(zip(outputs, run_guarded(rnn_layer, pd, values).values(), strict=True))


def test_a_recurrent_layer():
    results = []
    for dtype in BF16, np.float32:
        inputs, workspace = layer_inputs(dtype), np.empty((2, 8, 3, 60), np.float32)
        dy = inputs.pop("diff_dst_layer")
        outputs = run_layer(prop_kind.forward, inputs, {"dst_layer": dy, "workspace": workspace})
        inputs |= {"workspace": outputs.pop("workspace"), "diff_dst_layer": dy}
        shapes = {"src_layer": (6, 3, 7), "bias": (2, 2, 40)}
        shapes |= {"weights_layer": (2, 40, 7), "weights_iter": (2, 40, 10)}
        gradients = {f"diff_{name}": np.empty(shape, dtype) for name, shape in shapes.items()}
        results.append((outputs | run_layer(prop_kind.backward, inputs, gradients)).values())
    for narrow, wide in zip(*results, strict=True):
        assert_rounded_once(narrow, wide)


def test_a_narrow_workspace_is_refused():
    arrays = layer_inputs(BF16) | {"workspace": random(2, 8, 3, 60)}
    with pytest.raises(jitdnn.InvalidArgumentsError, match="workspace is bf16, not f32"):
        layer_pd(prop_kind.backward, arrays)
