"""A server's life: threads answer requests of many sizes, amid forks, interrupts and evictions.

`pytest tests/stress/test_serving.py --stress -s` prints what happened.
"""

import faulthandler
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import jitdnn
from jitdnn.runtime import cache, compilers, disk_cache, settings
from tests.stress.served_model import FRONT_ENDS, reference
from tests.stress.service import FreshChild, needs_linux, resident_bytes
from tests.sweeps import slow

THREADS = 8
TOLERANCE = 1e-4  # Scores reach about 10, and rounding moves them by about 3e-6.
PATIENCE = 600  # The seconds after which a round or a forked child counts as hung.
MB = 1 << 20
PACKAGE = os.path.dirname(jitdnn.__file__)


class Load(NamedTuple):
    front_ends: tuple[str, ...]
    batches: range
    sides: range
    rounds: int
    # In each round: the requests, and how many of them follow each kind of disturbance.
    requests: int
    disturbances: dict[str, int]
    ballast_bytes: int


FULL = Load(
    front_ends=("jit", "torch", "onnx"),
    batches=range(1, 9),
    sides=range(12, 37),
    rounds=10,
    requests=10_000,
    disturbances={
        "fork": 10,
        "fork_outside_dynamo": 5,
        "clear_memory": 1,
        "squeeze_memory": 1,
        "crowd_disk": 1,
        "reload": 1,
    },
    ballast_bytes=4096 * MB,
)
SHORT = Load(
    front_ends=("jit", "onnx"),
    batches=range(2, 4),
    sides=range(13, 16),
    rounds=1,
    requests=200,
    disturbances=dict.fromkeys(FULL.disturbances, 1),
    ballast_bytes=16 * MB,
)


class Usage(NamedTuple):
    resident_mb: int
    mappings: int
    threads: int
    descriptors: int
    objects: int

    @staticmethod
    def now():
        compilers.dismiss_workers()  # They would end within a second.
        return Usage(
            resident_bytes() // MB,
            len(Path("/proc/self/maps").read_text().splitlines()),
            len(os.listdir("/proc/self/task")),
            len(os.listdir("/proc/self/fd")),
            sys.getallocatedblocks(),
        )


class Requests:
    """Batches of images whose answers are known. Most have one of a few usual sizes."""

    def __init__(self, load):
        rng, self._batches, self._known = np.random.default_rng(1), load.batches, {}
        for size in itertools.product(load.sides, repeat=2):
            images = rng.standard_normal((3, 3, *size), np.float32)
            self._known[size] = images, reference(images).astype(np.float32)
        self._sizes = list(self._known)
        self._usual = self._sizes[:: len(self._sizes) // 4]

    def draw(self, rng):
        size = rng.choice(self._usual if rng.random() < 0.85 else self._sizes)
        return self.of_size(rng.choice(self._batches), size, rng)

    def extremes(self, rng):
        """Those after which Dynamo has seen every axis vary, and traces no more."""
        batches = *self._batches[:2], self._batches[-1]
        for batch, size in itertools.product(batches, (self._sizes[1], self._sizes[-2])):
            yield self.of_size(batch, size, rng)

    def of_size(self, batch, size, rng):
        images, scores = self._known[size]
        chosen = rng.choices(range(len(images)), k=batch)
        return images[chosen], scores[chosen]


class Tally:
    def __init__(self):
        self.counts, self._lock = Counter(), threading.RLock()

    def add(self, event, count=1):
        with self._lock:
            self.counts[event] += count


class Interrupter:
    """Has a timer's signal raise `KeyboardInterrupt` within the main thread's calls.

    It waits until jitdnn is on the stack, because Dynamo takes an exception in a guard for a miss.
    """

    def __init__(self, tally):
        self._tally, self._is_armed = tally, False
        # Where the interrupt that has not yet arrived was raised, and all that never arrived.
        self._pending, self.lost = None, Counter()
        signal.signal(signal.SIGALRM, self._on_signal)
        sys.unraisablehook = self._on_unraisable

    def call(self, model, images, rng):
        """Calls until one call is left to end. The delays span a cached call and a compile."""
        while True:
            try:
                try:
                    self._is_armed = True
                    signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5, 0))
                    scores = model(images)
                finally:
                    self._is_armed = False
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                self._pending = None
                self._tally.add("interrupts")
                continue
            if self._pending:
                self.lost[self._pending] += 1
                self._pending = None
            return scores

    def _on_signal(self, number, frame):
        if not self._is_armed:
            return
        if _is_within_jitdnn(frame):
            self._is_armed, self._pending = False, f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 1e-4)

    def _on_unraisable(self, failure):
        """Python drops an exception that is raised in a finalizer."""
        if failure.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(failure)
            os._exit(1)
        self._pending = None
        self._tally.add("interrupts in finalizers")


def _is_within_jitdnn(frame):
    while frame and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame is not None


def check(scores, expected):
    assert (scores.shape, scores.dtype) == (expected.shape, expected.dtype)
    assert np.abs(scores - expected).max() < TOLERANCE


class Server:
    def __init__(self, load):
        self._load, self._requests = load, Requests(load)
        self._models = {name: FRONT_ENDS[name]() for name in load.front_ends}
        self._reloads = itertools.cycle(self._models.values())
        self._clearing = threading.Lock()
        # A thread holds its own while it calls the compiled module.
        self._in_dynamo = [threading.Lock() for _ in range(THREADS)]
        self.tally = Tally()
        self.interrupter = Interrupter(self.tally)
        for images, expected in self._requests.extremes(random.Random(0)):
            for model in self._models.values():
                check(model(images), expected)

    def run_round(self, helpers, rng):
        turns = list(Counter(self._load.disturbances).elements())
        turns += [None] * (self._load.requests - len(turns))
        rng.shuffle(turns)
        serve = partial(self._serve, iter(turns), rng.random())
        others = [helpers.submit(serve, thread, _plain_call) for thread in range(1, THREADS)]
        serve(0, self.interrupter.call)
        for each in others:
            each.result()

    def _serve(self, turns, seed, thread, call):
        rng, previous = random.Random(seed + thread), None
        for disturbance in turns:
            if disturbance:
                getattr(self, disturbance)(rng)
                self.tally.add(disturbance)
            name = rng.choice(self._load.front_ends)
            images, expected = self._requests.draw(rng)
            with self._in_dynamo[thread] if name == "torch" else nullcontext():
                scores = call(self._models[name], images, rng)
            check(scores, expected)
            if previous:  # No later call may write over an answer that is still held.
                check(*previous)
            previous = scores, expected
            self.tally.add(f"{name} requests")

    def fork(self, rng):
        """At any moment. Dynamo checks guards under a lock, which the child may inherit taken."""
        _wait_for(self._child([name for name in self._models if name != "torch"], rng))

    def fork_outside_dynamo(self, rng):
        with ExitStack() as paused:
            for lock in self._in_dynamo:
                paused.enter_context(lock)
            child = self._child(self._load.front_ends, rng)
        _wait_for(child)

    def _child(self, front_ends, rng):
        """Forks a process that answers two requests through each of these."""
        if child := os.fork():
            return child
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(PATIENCE // 4)
            for name in front_ends * 2:
                images, expected = self._requests.draw(rng)
                check(self._models[name](images), expected)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def clear_memory(self, rng=None):
        with self._clearing:  # The counters go too, and must be added up once.
            info = jitdnn.cache_info()
            jitdnn.cache_clear()
        self.tally.add("compiles", info.compiles)
        self.tally.add("kernels loaded from disk", info.disk_hits)

    def squeeze_memory(self, rng):
        """For a while, the caches evict nearly all that they are given."""
        jitdnn.set_primitive_cache_capacity(2)
        time.sleep(0.1)
        jitdnn.set_primitive_cache_capacity(cache.DEFAULT_CAPACITY)

    def crowd_disk(self, rng):
        """Other entries push the oldest out of the folder, as another program's would."""
        before = set(settings.cache_directory().iterdir())
        for _ in range(rng.randrange(16, 24)):
            disk_cache.store(f"another program's {rng.random()}", bytes(MB // 16))
        self.tally.add("entries evicted from disk", sum(not each.exists() for each in before))

    def reload(self, rng):
        next(self._reloads).reload()


def _plain_call(model, images, rng):
    return model(images)


def _wait_for(child):
    assert os.waitpid(child, 0)[1] == 0


def soak(load):
    """What was counted, and the process's usage after each round."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    ballast = [np.full(load.ballast_bytes // 64, number + 1, np.uint8) for number in range(64)]
    server, rng, usages = Server(load), random.Random(2), []
    with ThreadPoolExecutor(THREADS - 1) as helpers:
        for _ in range(load.rounds):
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
            server.run_round(helpers, rng)
            usages.append(Usage.now())
            print(usages[-1], flush=True)
    assert all(each.min() == each.max() == number + 1 for number, each in enumerate(ballast))
    server.clear_memory()
    assert not server.interrupter.lost, server.interrupter.lost
    server.tally.add("CPU seconds", round(sum(os.times()[:4])))
    return server.tally.counts, usages


def run_soak(load, folder):
    """Checks that every request was answered, and that every disturbance took effect."""
    variables = {"JITDNN_CACHE_MEGABYTES": "1", "JITDNN_NUM_THREADS": "2"}
    child = FreshChild(soak, load, JITDNN_CACHE_DIR=str(folder), **variables)
    counts, usages = child.finish(seconds=PATIENCE * (load.rounds + 2))
    for event, count in sorted(counts.items()):
        print(f"{event}: {count:,}")
    answered = [counts[f"{name} requests"] for name in load.front_ends]
    assert sum(answered) == load.rounds * load.requests
    assert min(answered) > sum(answered) / len(answered) / 2
    for disturbance, count in load.disturbances.items():
        assert counts[disturbance] == load.rounds * count
    for event in "interrupts", "compiles", "entries evicted from disk":
        assert counts[event] >= load.rounds
    assert all(each.resident_mb * MB > load.ballast_bytes for each in usages)
    return counts, usages


@needs_linux
def test_a_short_spell_of_serving(tmp_path):
    pytest.importorskip("onnx")
    run_soak(SHORT, tmp_path)


@slow
@needs_linux
def test_a_hundred_thousand_requests(tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("torch")
    counts, usages = run_soak(FULL, tmp_path)
    assert counts["kernels loaded from disk"] >= FULL.rounds
    # The caches fill and empty, so the most of the later rounds is held to that of the earlier.
    early, late = (Usage(*np.max(half, axis=0).tolist()) for half in (usages[:5], usages[5:]))
    print(f"first half: {early}\nsecond half: {late}")
    assert late.resident_mb <= early.resident_mb + 32
    assert late.mappings <= early.mappings * 1.15
    assert late.objects <= early.objects * 1.05
    assert late.threads <= early.threads
    assert late.descriptors <= early.descriptors
