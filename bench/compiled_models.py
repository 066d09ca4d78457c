"""Time whole networks under `torch.compile(backend="jitdnn")`, beside the peers at their best.

Results are checked against eager PyTorch's first. A speed-up is the median of paired ratios, from
short alternating turns in one process. A training step is the forward pass, a squared loss and the
backward pass. First calls are timed in new processes: with every cache empty, and then again.

It needs the `bench` extra, `pip install --no-deps openvino` (which leaves out its telemetry), g++
for Inductor, and Linux with glibc for the peak memory.
"""

import argparse
import copy
import ctypes
import gc
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from contenders import CONTENDERS, IN_PYTORCH, PEERS
from networks import INFERENCE, TRAINING
from torch import Tensor, nn

SUITES = {"inference": INFERENCE, "training": TRAINING}
# No one network may carry the mean.
MOST_SPEED_UP = 3
M_MMAP_THRESHOLD = -3


class Job(NamedTuple):
    suite: str
    name: str
    threads: int

    @property
    def title(self) -> str:
        return SUITES[self.suite][self.name].title

    def build(self) -> tuple[nn.Module, Tensor]:
        torch.set_num_threads(self.threads)
        return SUITES[self.suite][self.name].build(trains=self.suite == "training")


class Side:
    def __init__(self, contender: str, model: nn.Module, x: Tensor) -> None:
        self.model, self.run = model, CONTENDERS[contender](model, x)
        self.parameters = list(model.parameters()) if model.training else []

    def step(self) -> Tensor:
        if not self.model.training:
            return self.run()
        self.drop_gradients()
        output = self.run()
        (output - 0.5).square().mean().backward()
        return output.detach()

    def drop_gradients(self) -> None:
        for each in self.parameters:
            each.grad = None

    def results(self) -> dict[str, Tensor]:
        found = {"output": self.step().clone()}
        if gradients := [each.grad.flatten() for each in self.parameters if each.grad is not None]:
            found["gradient"] = torch.cat(gradients)
        return found


def check(job: Job, contender: str, side: Side, expected: dict[str, Tensor]) -> None:
    found = side.results()
    for name, right in expected.items():
        # Rounding flips a few ReLUs, each of which changes gradients by far more than itself.
        limit = 1e-3 if name == "output" else 5e-2
        error = (found[name] - right).double().norm() / right.double().norm()
        if not error < limit:
            sys.exit(f"{job.title}: {contender}'s {name} differs from eager's by {error:.1e}")


def turns(job: Job, peers: list[str], seconds: float) -> dict[str, list[float]]:
    """For each contender that suits the network, its time in each round."""
    from jitdnn.tuning.timing import alternate, turn_of

    model, x = job.build()
    torch.set_grad_enabled(model.training)
    # On so small a network, PyTorch's guards alone cost more than a whole run outside PyTorch.
    if model.training or job.name == "mlp":
        peers = [peer for peer in peers if peer in IN_PYTORCH]
    if x.dim() != 4:
        peers = [peer for peer in peers if peer != "channels-last"]
    expected, sides = Side("eager", copy.deepcopy(model), x).results(), {}
    for name in "jitdnn", *peers:
        sides[name] = Side(name, copy.deepcopy(model), x)
        check(job, name, sides[name], expected)
    times = alternate([turn_of(side.step) for side in sides.values()], seconds, rounds=7)
    return dict(zip(sides, times, strict=True))


class Start(NamedTuple):
    """A new process: its first call, jitdnn's part of that, and a later step's peak memory."""

    seconds: float
    own_seconds: float
    megabytes: float


class Stopwatch:
    """Adds up the time that jitdnn takes to load, cut up graphs, and make and run programs."""

    def __init__(self) -> None:
        started = time.perf_counter()
        from jitdnn.torch import backend
        from jitdnn.torch.backend.part import Part

        self.seconds = time.perf_counter() - started
        backend.with_parts, Part.run = self._timed(backend.with_parts), self._timed(Part.run)

    def _timed(self, function: Callable) -> Callable:
        def timed(*arguments, **keywords):
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            self.seconds += time.perf_counter() - started
            return result

        return timed


def start(job: Job, contender: str) -> Start:
    model, x = job.build()
    torch.set_grad_enabled(model.training)
    started = time.perf_counter()
    if contender == "jitdnn":
        import_module("torch._functorch.aot_autograd")  # Its time is PyTorch's, not ours.
    own = Stopwatch() if contender == "jitdnn" else None
    side = Side(contender, model, x)
    side.step()
    times = time.perf_counter() - started, own.seconds if own else 0
    return Start(*times, peak_megabytes(side) if model.training else 0)


def peak_megabytes(side: Side) -> float:
    """What a step adds to the resident memory. In a new thread, that includes jitdnn's scratch."""

    def status(field: str) -> float:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    from jitdnn.core import heap

    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 16)  # Freed tensors then go back to the system at once.
    side.drop_gradients()
    gc.collect()
    libc.malloc_trim(0)
    heap.trim()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(side.step).result()
    return status("VmHWM") - before


def in_new_process(function: Callable, job: Job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, job, *arguments).result()


def measure(job: Job, options: argparse.Namespace) -> tuple[dict[str, Start], dict[str, list]]:
    starts = {}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ):
        os.environ["OMP_NUM_THREADS"] = os.environ["JITDNN_NUM_THREADS"] = str(job.threads)
        if not options.speed_only:
            # Inductor keeps its precompiled headers in the temporary folder.
            for variable in "JITDNN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR":
                os.environ[variable] = tempfile.mkdtemp(dir=folder)
            for name in "jitdnn", "inductor":
                if name in ("jitdnn", *options.peers):
                    starts[name] = in_new_process(start, job, name)
                    starts[f"{name} again"] = in_new_process(start, job, name)
            if job.suite == "training":
                starts["eager"] = in_new_process(start, job, "eager")
        return starts, in_new_process(turns, job, options.peers, options.seconds)


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_headings(first: str, *others: str) -> None:
    print()
    print_row([first, *others])
    print("|---|" + "--:|" * len(others))


def speed_up(times: dict[str, list[float]]) -> float:
    """Over the best peer."""
    pairs = (zip(own, times["jitdnn"], strict=True) for n, own in times.items() if n != "jitdnn")
    return min(statistics.median(theirs / ours for theirs, ours in each) for each in pairs)


def report(suite: str, jobs: list[Job], options: argparse.Namespace) -> None:
    peers = [peer for peer in options.peers if suite == "inference" or peer in IN_PYTORCH]
    columns, starts, speed_ups = ["jitdnn", *peers], {}, []
    print_headings(f"{suite.capitalize()}, ms", *columns, "Speed-up over the best")
    for job in jobs:
        starts[job], times = measure(job, options)
        medians = {name: f"{1e3 * statistics.median(own):.4g}" for name, own in times.items()}
        cells = [job.title, *(medians.get(name, "-") for name in columns), "-"]
        if len(times) > 1:
            speed_ups.append(speed_up(times))
            cells[-1] = f"{speed_ups[-1]:.2f}"
        print_row(cells)
    if speed_ups:
        mean = statistics.geometric_mean(min(each, MOST_SPEED_UP) for each in speed_ups)
        print_row(["Geometric mean", *[""] * len(columns), f"{mean:.2f}"])
    if not options.speed_only:
        report_first_calls(starts)
        if suite == "training":
            report_memory(starts)


def report_first_calls(starts: dict[Job, dict[str, Start]]) -> None:
    shares = "PyTorch's tracing", "jitdnn's part"
    print_headings(
        "First call, s", "Cold", *shares, "Second process", *shares, "Inductor, cold", "Second"
    )
    for job, found in starts.items():
        cells = [job.title]
        for whole, own, _ in found["jitdnn"], found["jitdnn again"]:
            cells += [f"{seconds:.1f}" for seconds in (whole, whole - own, own)]
        for name in "inductor", "inductor again":
            cells.append(f"{found[name].seconds:.1f}" if name in found else "-")
        print_row(cells)


def report_memory(starts: dict[Job, dict[str, Start]]) -> None:
    names = "jitdnn", "eager", "inductor"
    print_headings("A step's peak memory, MB", *names)
    for job, found in starts.items():
        print_row([job.title, *(f"{found[n].megabytes:.0f}" if n in found else "-" for n in names)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    networks = list(INFERENCE | TRAINING)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(networks)}; by default all")
    parser.add_argument("--suite", choices=SUITES, help="by default both")
    parser.add_argument(
        "--peers", type=lambda text: text.split(","), default=[*PEERS], help=",".join(PEERS)
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="of turns, for each network")
    parser.add_argument("--speed-only", action="store_true", help="skip first calls and memory")
    options = parser.parse_args()
    for kind, given, known in ("network", options.names, networks), ("peer", options.peers, PEERS):
        for name in set(given).difference(known):
            parser.error(f"no {kind} is called {name}; there are {', '.join(known)}")
    if options.suite != "training":
        for peer in set(options.peers).difference(IN_PYTORCH):
            if not find_spec(peer):
                parser.error(f"{peer} is not installed; install it, or leave it out of --peers")

    for suite in [options.suite] if options.suite else SUITES:
        names = [name for name in SUITES[suite] if name in (options.names or networks)]
        if names:
            report(suite, [Job(suite, name, options.threads) for name in names], options)


if __name__ == "__main__":
    main()
