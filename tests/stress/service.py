"""For the tests of a long-running process: a child to run in, and work with known results."""

import gc
import mmap
import multiprocessing
import os
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, SRC, WEIGHTS, memory
from jitdnn.runtime import cache

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


# Each child is forked from a process that has only imported jitdnn, which saves a second.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["jitdnn", "pytest"])


class Child:
    """Calls a test module's function in another process, where a crash or a limit harms none."""

    _context = _context

    def __init__(self, function, *arguments, **variables):
        self._results = self._context.SimpleQueue()
        job = function, arguments, os.environ | variables, self._results
        self._process = self._context.Process(target=_serve, args=job)
        self._process.start()

    def finish(self, status=0, seconds=900):
        """What the function returned, once the process has ended with this status."""
        self._process.join(seconds)
        ended_with = self._process.exitcode
        self._process.kill()
        assert ended_with == status
        return None if status else self._results.get()


class FreshChild(Child):
    """It is no fork, so its kernels may run on PyTorch's threads."""

    _context = multiprocessing.get_context("spawn")


def _serve(function, arguments, environment, results):
    os.environ.update(environment)
    threading.excepthook = _abort
    results.put(function(*arguments))


def _abort(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def run(function, *arguments, **variables):
    return Child(function, *arguments, **variables).finish()


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Product:
    """An inner product of small integers, so that its result is exact."""

    def __init__(self, batch=96, inputs=700, outputs=200):
        rng = np.random.default_rng(batch)
        self.x, self.w = (
            rng.integers(-3, 4, (rows, inputs)).astype(np.float32) for rows in (batch, outputs)
        )
        self.expected = self.x @ self.w.T

    def primitive_desc(self):
        kind = jitdnn.inner_product_forward
        x, w, y = (memory.desc(each.shape, "f32") for each in (self.x, self.w, self.expected))
        return kind.primitive_desc(kind.desc(jitdnn.prop_kind.forward, x, w, y), jitdnn.engine())

    def primitive(self):
        return jitdnn.inner_product_forward(self.primitive_desc())

    def arguments(self):
        return {SRC: self.x, WEIGHTS: self.w, DST: np.full_like(self.expected, np.nan)}

    def check(self, primitive=None):
        (primitive or self.primitive())(args := self.arguments())
        assert np.array_equal(args[DST], self.expected)


def check_copy(width):
    """Runs the cheapest of kernels, which is another for each width."""
    x = np.arange(2 * (width + 1), dtype=np.float32).reshape(2, -1)[:, :width]
    src, dst = memory.from_numpy(x), memory.from_numpy(np.zeros(x.shape, np.float32))
    cache.first_sizes.clear()  # Otherwise the widths would share a general kernel.
    jitdnn.reorder(src, dst)({SRC: src, DST: dst})
    assert np.array_equal(dst.numpy(), x)
