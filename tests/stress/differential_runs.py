"""Runs the kernels of one problem between guard pages, and compares their results."""

from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest import mock

import jitdnn
from jitdnn.cli.measure import own_side
from jitdnn.cli.problems import tensor
from jitdnn.runtime import launch
from tests.check import guarded_bytes

THREADS = 3


class _GuardedScratch:
    """Never has room, so that each call gets exactly the bytes that it asks for."""

    space = -1, 0, None

    def __init__(self, allocate):
        self._allocate = allocate

    def grow(self, size):
        scratch = self._allocate(size)
        return size, scratch.ctypes.data, scratch


@contextmanager
def _guard_pages(at_end):
    """Puts the benchmark's tensors, workspace and scratch against a page that faults."""
    allocate = partial(guarded_bytes, at_end=at_end)
    with (
        mock.patch.object(tensor, "allocate", allocate),
        mock.patch.object(own_side, "allocate", allocate),
        mock.patch.object(launch, "_scratch", _GuardedScratch(allocate)),
    ):
        yield


def fault_among(kernels, make_inputs, run, judge):
    """What is wrong with the results, or nothing. Each kernel runs against each guard.

    `run(kernel, inputs)` gives the outputs, and `judge(kernel, outputs)` their error and its limit.
    All runs must give the same bits.
    """
    originals, first = _bits(make_inputs()), None
    for name, (count, at_end) in product(kernels, [(THREADS, True), (1, False)]):
        jitdnn.set_num_threads(count)
        with _guard_pages(at_end):
            inputs = make_inputs()
            outputs = run(kernels[name], inputs)
        error, limit = judge(kernels[name], outputs)
        this = f"the {name} kernel with {count} thread(s)"
        if not error <= limit:
            return f"error {error:.3g} is over {limit:.3g} in {this}"
        if _bits(inputs) != originals:
            return f"an input was overwritten by {this}"
        first = first or _bits(outputs)
        if _bits(outputs) != first:
            return f"{this} gives other bits than the specialised one with {THREADS}"
    return ""


def _bits(arrays):
    return [array.tobytes() for array in arrays.values()]
