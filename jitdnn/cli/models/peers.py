"""Other runtimes, each at its best. A function opens the model, and gives one that runs it."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from jitdnn.cli.errors import PeerError
from jitdnn.cli.models.inputs import Subject
from jitdnn.operators.eager import Array

Run = Callable[[], Sequence[Array]]


def _library(name: str, command: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as missing:
        raise PeerError(f"{missing}; install it with `{command}`") from None


def onnxruntime(subject: Subject, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = _library("onnxruntime", "pip install onnxruntime")
    library.disable_telemetry_events()
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = library.InferenceSession(subject.path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, subject.feed)


def openvino(subject: Subject, threads: int) -> Run:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # or it takes bf16 unasked
        "INFERENCE_NUM_THREADS": threads,
    }
    # Without its dependencies, it has no telemetry.
    core = _library("openvino", "pip install --no-deps openvino").Core()
    model = core.read_model(subject.path)
    model.reshape({name: list(array.shape) for name, array in subject.feed.items()})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(subject.feed, share_inputs=True, share_outputs=True).to_tuple()


def reference(subject: Subject, threads: int) -> Run:
    """ONNX's own evaluator, which is slow but needs no further package."""
    evaluator: Any = import_module("onnx.reference").ReferenceEvaluator(str(subject.path))
    return partial(evaluator.run, None, subject.feed)


PEERS = {"onnxruntime": onnxruntime, "openvino": openvino}
