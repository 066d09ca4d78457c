"""Compiles and runs a kernel from one `emit` function, with nothing above `codegen` and LLVM."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from jitdnn.codegen.index import evaluate
from jitdnn.codegen.kernel import Kernel, generate
from jitdnn.codegen.view import Axis, Buffer, View
from jitdnn.core.buffers import allocate
from jitdnn.core.data_types import as_data_type
from jitdnn.runtime import host, llvm

# Every host plans for 8 lanes of f32, so that the tests' sizes meet the same edges everywhere.
TARGET = replace(host.host_target(), vector_bytes=32)


def view_of(name, array, axes, **sizes):
    """The tensor `name` as `array` lies, with a word of `axes` for each axis.

    `sizes` replaces the sizes of some axes, usually by symbols.
    """
    found = {
        axis: Axis(sizes.get(axis, size), stride // array.itemsize)
        for axis, size, stride in zip(axes.split(), array.shape, array.strides, strict=True)
    }
    return View(Buffer(name, as_data_type(array.dtype)), found)


def run(emit, target=TARGET, **arguments):
    """Runs what `emit(k)` writes, on one thread. Arrays are tensors, and integers are symbols."""
    sizes = {name: value for name, value in arguments.items() if isinstance(value, int)}
    arrays = {name: value for name, value in arguments.items() if name not in sizes}
    step = SimpleNamespace(emit=emit)
    listing = generate(Kernel("test", target, False, tuple(sizes), tuple(arrays), (step,)))
    code = llvm.LoadedObject(llvm.object_code(listing.llvm_ir, target), target)
    scratch = allocate(evaluate(listing.scratch_bytes, {"workers": 1, **sizes}))
    header = [0, 0, scratch.ctypes.data, 1]  # no pool, and one worker
    table = np.array([*header, *sizes.values(), *(each.ctypes.data for each in arrays.values())])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address("run"))(table.ctypes.data)


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def blank(*shape, dtype=np.float32):
    """An output, full of a value that shows which elements were left alone."""
    return np.full(shape, 99, dtype)
