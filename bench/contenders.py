"""The ways to run a whole network, each at its best: jitdnn, and its peers.

Each takes a model of its own and an input, and gives a function that runs the one on the other.
"""

import logging
import os
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch._inductor.config
from torch import Tensor, nn

Run = Callable[[], Tensor]


def jitdnn(model: nn.Module, x: Tensor) -> Run:
    options = {"freeze": not model.training, "fallback": False}
    return partial(torch.compile(model, backend="jitdnn", options=options, dynamic=False), x)


def eager(model: nn.Module, x: Tensor) -> Run:
    return partial(model, x)


def channels_last(model: nn.Module, x: Tensor) -> Run:
    layout = torch.channels_last
    return partial(model.to(memory_format=layout), x.to(memory_format=layout))


def inductor(model: nn.Module, x: Tensor) -> Run:
    if model.training:
        return partial(torch.compile(model, dynamic=False), x)
    run = partial(torch.compile(model, options={"cpp_wrapper": True}, dynamic=False), x)
    # Dynamo reads this setting too, so it cannot be an option, and must not outlast the compiling.
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        run()
    return run


def onnxruntime(model: nn.Module, x: Tensor) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = ort.InferenceSession(_exported(model, x), options, ["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: x.numpy()}
    return lambda: torch.from_numpy(session.run(None, inputs)[0])


def openvino(model: nn.Module, x: Tensor) -> Run:
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # or it takes bf16 unasked
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    core = ov.Core()
    compiled = core.compile_model(core.read_model(_exported(model, x)), "CPU", settings)
    infer = partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)
    inputs = [x.numpy()]
    return lambda: torch.from_numpy(infer(inputs)[0])


def _exported(model: nn.Module, x: Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(model, (x,), verbose=False).model_proto.SerializeToString()


PEERS = {
    "eager": eager,
    "channels-last": channels_last,
    "inductor": inductor,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
}
CONTENDERS = {"jitdnn": jitdnn, **PEERS}
# The others only do inference.
IN_PYTORCH = "eager", "channels-last", "inductor"
