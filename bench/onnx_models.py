"""Time the networks of networks.py as ONNX files, beside ONNX Runtime and OpenVINO.

PyTorch exports each network once, to a folder that later runs use again. ONNX Runtime's tools make
the two int8 files. Every side's outputs are compared with jitdnn's first, and a speed-up is the
median of paired ratios. Then a second process opens each file, and answers once.

It needs the `bench` extra, `pip install --no-deps openvino`, and Linux for the peak memory.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from jitdnn.cli.models.comparison import compare, difference_of
from jitdnn.cli.models.inputs import Subject
from jitdnn.onnx import InferenceSession

FLOATS = "resnet50", "resnet18", "mobilenet", "minilm-short", "minilm", "vit", "whisper", "mlp"
# Each has the network that it is made from. ONNX Runtime alone is their peer.
QUANTIZED = {
    "resnet50-int8": "resnet50",
    "minilm-short-int8": "minilm-short",
    "minilm-int8": "minilm",
}
# No one network may carry the mean.
MOST_SPEED_UP = 3
TOLERANCE = 1e-3
FIRST_ANSWER = """
import re, sys, numpy, {library} as library
session = library.InferenceSession(sys.argv[1])
session.run(None, {{session.get_inputs()[0].name: numpy.load(sys.argv[2])}})
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def export(name: str, model_path: Path, input_path: Path) -> None:
    import torch
    from networks import INFERENCE

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    model, x = INFERENCE[name].build(trains=False)
    np.save(input_path, x.numpy())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), model_path, external_data=False, verbose=False)


def quantize(source: Subject, path: Path) -> None:
    """In the way that ONNX Runtime advises: statically for images, and dynamically for text."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source.path)
    del model.graph.value_info[:]  # The quantizer transposes weights, and then trips over these.
    if next(iter(source.feed.values())).ndim != 4:
        quantization.quantize_dynamic(model, path)
        return

    class Calibration(quantization.CalibrationDataReader):
        feeds = iter([source.feed])

        def get_next(self):
            return next(self.feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model, path, Calibration(), per_channel=True, activation_type=unsigned
    )


def subject_of(name: str, folder: Path) -> tuple[Subject, Path]:
    model_path, input_path = folder / f"{name}.onnx", folder / f"{QUANTIZED.get(name, name)}.npy"
    if not model_path.exists() and name in QUANTIZED:
        quantize(subject_of(QUANTIZED[name], folder)[0], model_path)
    elif not model_path.exists():
        export(name, model_path, input_path)
    session = InferenceSession(model_path)
    feed = {session.get_inputs()[0].name: np.load(input_path)}
    return Subject(model_path, session, feed), input_path


def quantized_difference(subject: Subject) -> tuple[float, float]:
    """From ONNX Runtime with exact sums, and the most that is allowed.

    By default its sums saturate on CPUs without VNNI. Even with exact ones, a rounding that falls
    the other way changes all that follows, so the measure is how far its own two ways differ.
    """
    import onnxruntime

    results, levels = [], onnxruntime.GraphOptimizationLevel
    for level in levels.ORT_ENABLE_ALL, levels.ORT_DISABLE_ALL:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        options.add_session_config_entry("session.x64quantprecision", "1")
        results.append(onnxruntime.InferenceSession(subject.path, options).run(None, subject.feed))
    ours = subject.session.run(None, subject.feed)
    return difference_of(ours, results[0]), max(1.5 * difference_of(*results), TOLERANCE)


def first_answer(library: str, threads: int, *paths: Path) -> tuple[float, float]:
    """The seconds of a whole second process, and its peak memory in MB."""
    command = [sys.executable, "-c", FIRST_ANSWER.format(library=library), *paths]
    settings = {"JITDNN_NUM_THREADS": str(threads), "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.check_output(command, env=os.environ | settings)
    started = time.perf_counter()
    kilobytes = subprocess.check_output(command, env=os.environ | settings)
    return time.perf_counter() - started, int(kilobytes) / 1024


def main() -> None:
    known = [*FLOATS, *QUANTIZED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--folder", type=Path, help="for the files; by default a temporary one")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=10, help="of turns, for each network")
    options = parser.parse_args()
    for name in set(options.names).difference(known):
        parser.error(f"no network is called {name}; there are {', '.join(known)}")

    print("| Network | jitdnn, ms | ONNX Runtime | OpenVINO | Speed-up | Difference ", end="")
    print("| Second process, s | ONNX Runtime | Peak memory, MB | ONNX Runtime |")
    print("|---|" + "--:|" * 9)
    speed_ups = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.names or known:
            subject, input_path = subject_of(name, folder)
            peers = ["onnxruntime"] if name in QUANTIZED else ["onnxruntime", "openvino"]
            ours, *others = compare(subject, peers, options.threads, options.seconds, check=True)
            speed_up = min(row.ratio for row in others)
            if name in FLOATS:
                speed_ups.append(min(speed_up, MOST_SPEED_UP))
                error, allowed = max(row.difference for row in others), TOLERANCE
            else:
                error, allowed = quantized_difference(subject)
            if not error <= allowed:
                sys.exit(f"{name}: the outputs differ by {error:.1e}, past {allowed:.1e}")
            times = {row.side: f"{1e3 * row.seconds:.4g}" for row in others}
            cells = [name, f"{1e3 * ours.seconds:.4g}"]
            cells += [times.get(peer, "-") for peer in ("onnxruntime", "openvino")]
            cells += [f"{speed_up:.2f}", f"{error:.0e}"]
            starts = [
                first_answer(library, options.threads, subject.path, input_path)
                for library in ("jitdnn.onnx", "onnxruntime")
            ]
            cells += [f"{seconds:.1f}" for seconds, _ in starts] + [f"{mb:.0f}" for _, mb in starts]
            print("|", " | ".join(cells), "|", flush=True)
    if speed_ups:
        print(f"\nThe geometric mean in f32 is {statistics.geometric_mean(speed_ups):.2f}.")


if __name__ == "__main__":
    main()
