"""The one helper that checks a primitive: guarded tensors in, the float64 reference out."""

import ctypes
import mmap
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

import jitdnn
from jitdnn import memory
from jitdnn.codegen.target import TARGETS
from jitdnn.core.keys import key_name
from jitdnn.core.layout import reach
from jitdnn.core.memory import has_array_form
from jitdnn.operators import lowering
from jitdnn.reference import convolution, deconvolution, inner_product, matmul
from jitdnn.reference.compare import TOLERANCE, relative_error
from jitdnn.runtime import host, launch, lowered, plan_revision

# "wide" plans for AVX-512's registers but compiles for this CPU, so those tiles run anywhere.
_BASE_ISAS = [isa for isa in host.runnable_isas() if "_" not in isa]
ISAS = (*_BASE_ISAS, *["wide"] * ("avx512" not in _BASE_ISAS))
# "spelled_out" has every dot product of AVX-512, made of ordinary operations.
DOT_ISAS = (*host.runnable_isas(), "spelled_out")
GUARD_ACCESS = 0  # mprotect's PROT_NONE
_libc = ctypes.CDLL(None)


@contextmanager
def engine_for(isa):
    if isa not in ("wide", "spelled_out"):
        yield jitdnn.engine(isa=isa)
        return
    wide = TARGETS["avx512"]
    planned_for = ("vector_bytes", "registers", "mask_registers", "l2_bytes")
    dots = TARGETS["avx512" if isa == "wide" else "avx512_bf16"].dots
    target = replace(
        host.host_target(),
        dots=tuple(replace(dot, intrinsic=None) for dot in dots),
        **{name: getattr(wide, name) for name in planned_for},
    )
    with mock.patch.object(host, "host_target", return_value=target):
        yield jitdnn.engine()


@contextmanager
def threads(count):
    """Uses this many threads, however small the problem."""
    before = jitdnn.get_num_threads()
    jitdnn.set_num_threads(count)
    try:
        with mock.patch.object(lowered.Lowered, "most_workers", count):
            yield
    finally:
        jitdnn.set_num_threads(before)


@contextmanager
def general_kernels():
    """Gives every problem the general kernel of its size class, as if its sizes had varied."""
    plan_revision.advance()
    with mock.patch.object(lowering.Problem, "_may_specialise", return_value=False):
        try:
            yield
        finally:
            plan_revision.advance()


def guarded_bytes(size, at_end=True):
    """Bytes of 0xFF, which is NaN, with an inaccessible page right after them or right before."""
    pages = -(-size // mmap.PAGESIZE) + 2
    whole = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    whole[:] = 0xFF
    for page in (0, pages - 1):
        address = ctypes.c_void_p(whole.ctypes.data + page * mmap.PAGESIZE)
        assert _libc.mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), GUARD_ACCESS) == 0
    start = len(whole) - mmap.PAGESIZE - size if at_end else mmap.PAGESIZE
    return whole[start : start + size]


def guarded(desc, at_end=True):
    """A memory that is full of NaN, padding included, and lies against a guard page."""
    if not has_array_form(desc):
        storage = guarded_bytes(desc.get_size(), at_end)
        result = memory(desc, jitdnn.engine(), storage)
        storage[:] = 0xFF
        return result
    (first, end), itemsize = reach(desc), desc.data_type.itemsize
    storage = guarded_bytes((end - first) * itemsize, at_end)
    strides = [stride * itemsize for stride in desc.strides]
    dtype = desc.data_type.numpy_dtype
    return memory.from_numpy(np.ndarray(desc.dims, dtype, storage, -first * itemsize, strides))


def fill(tensor, values):
    if not has_array_form(tensor.get_desc()):
        tensor.write(values)
    else:
        tensor.numpy()[...] = values  # Unlike write, this takes a broadcast layout.


def random_values(desc, rng):
    """Values that the layout can hold, even if it broadcasts."""
    tensor = guarded(desc)
    fill(tensor, rng.uniform(-1, 1, desc.dims).astype(desc.data_type.numpy_dtype))
    return tensor.numpy()


def padding_is_zero(tensor):
    desc = tensor.get_desc()
    clean = memory(desc, jitdnn.engine())
    clean.write(tensor.numpy())
    return has_array_form(desc) or np.array_equal(clean.get_data_handle(), tensor.get_data_handle())


def describe(kind, desc, isa=None, attr=None, plan=None):
    with engine_for(isa) as engine:
        return kind.primitive_desc(desc, attr, engine, plan=plan)


def desc_of(pd, key):
    return pd.query_md(jitdnn.query.exec_arg_md, key)


def run_guarded(kind, pd, values):
    """The outputs for these values, which must be the same bits on one thread and on three.

    Tensors and scratch lie against guard pages, and all that `values` leaves out starts as NaN.
    """
    results = []
    for count, at_end in (1, True), (3, False):
        args = {key: guarded(desc_of(pd, key), at_end) for key in pd.inputs + pd.outputs}
        for key, value in values.items():
            fill(args[key], value)
        with threads(count):
            size = pd.query_s64(jitdnn.query.memory_consumption_s64)
            scratch = guarded_bytes(size, at_end)
            space = mock.Mock(space=(size, scratch.ctypes.data, scratch))
            jitdnn.cache_clear()  # A cached primitive remembers how many threads it is worth.
            with mock.patch.object(launch, "_scratch", space):
                kind(pd)(args)
        assert all(padding_is_zero(args[key]) for key in pd.outputs), pd.explain()
        assert all(args[key].numpy().tobytes() == values[key].tobytes() for key in pd.inputs)
        results.append({key: args[key].numpy() for key in pd.outputs})
    for one, three in zip(*(outputs.values() for outputs in results), strict=True):
        assert one.tobytes() == three.tobytes(), pd.explain()
    return results[0]


def assert_same_bits(kind, desc, isa=None):
    """Compares the specialised kernel with the general one, and gives the latter's descriptor."""
    rng, specialised = np.random.default_rng(0), describe(kind, desc, isa)
    with general_kernels():
        general = describe(kind, desc, isa)
    assert general.__lowered__.sizes
    assert not specialised.__lowered__.sizes
    inputs = {key: random_values(desc_of(general, key), rng) for key in general.inputs}
    results = (run_guarded(kind, pd, inputs).values() for pd in (specialised, general))
    for one, other in zip(*results, strict=True):
        assert one.tobytes() == other.tobytes(), general.explain()
    return general


def check_general(kind, desc, reference):
    """As `check`, on the general kernel, which must give the bits that the specialised one does."""
    check(kind, assert_same_bits(kind, desc), reference)


@contextmanager
def small_tasks():
    """Plans for a tiny cache, so that small images are cut into several tasks."""
    with mock.patch.object(
        host, "host_target", return_value=replace(host.host_target(), l2_bytes=8 << 10)
    ):
        yield


def check_post_ops(kind, make_pd, reference):
    """Scales, then a binary, a sum, an activation and a function, after whatever the kind computes.

    `make_pd(attr)` gives the primitive descriptor, and `reference` is as for `check`.
    """
    rng, dst = np.random.default_rng(1), make_pd(None).dst_desc()
    axis = min(1, dst.ndims - 1)
    along_axis = [size if dim == axis else 1 for dim, size in enumerate(dst.dims)]
    along_last = [1] * (dst.ndims - 1) + [dst.dims[-1]]
    scales, ops, attr = rng.uniform(1, 2, along_axis), jitdnn.post_ops(), jitdnn.primitive_attr()
    ops.append_binary(jitdnn.algorithm.binary_sub, memory.desc(along_last, dst.data_type))
    ops.append_sum(0.5)
    ops.append_eltwise(2, jitdnn.algorithm.eltwise_relu, 0.25)
    ops.append_function(lambda x, y: x + y * y, memory.desc(dst.dims, dst.data_type))
    attr.set_post_ops(ops)
    attr.set_output_scales(1 << axis, scales.ravel())
    pd = make_pd(attr)

    values = {key: random_values(desc_of(pd, key), rng) for key in (*pd.inputs, jitdnn.DST)}
    result = run_guarded(kind, pd, values)[jitdnn.DST]
    *own, row, whole, old = values.items()
    assert row[0] == jitdnn.ATTR_MULTIPLE_POST_OP(0) | jitdnn.SRC_1
    assert whole[0] == jitdnn.ATTR_MULTIPLE_POST_OP(3) | jitdnn.MULTIPLE_SRC
    plain = reference(**{argument_name(key): value for key, value in own})
    summed = (plain[0] if isinstance(plain, tuple) else plain) * scales - row[1] + 0.5 * old[1]
    expected = 2 * np.where(summed > 0, summed, 0.25 * summed) + np.float64(1) * whole[1] * whole[1]
    assert relative_error(result, expected) <= TOLERANCE[dst.data_type.name], pd.explain()


def argument_name(key):
    number = key - jitdnn.MULTIPLE_SRC
    return f"multiple_src_{number}" if 0 <= number < 1024 else key_name(key).lower()


def check(kind, pd, reference):
    """Compares on random inputs. `reference` takes them by name, and gives the outputs in order."""
    rng = np.random.default_rng(0)
    inputs = {key: random_values(desc_of(pd, key), rng) for key in pd.inputs}
    results = run_guarded(kind, pd, inputs)
    expected = reference(**{argument_name(key): value for key, value in inputs.items()})
    expected = expected if isinstance(expected, tuple) else (expected,)
    for (key, result), right in zip(results.items(), expected, strict=False):
        tolerance = TOLERANCE.get(desc_of(pd, key).data_type.name, 0)
        assert relative_error(result, right) <= tolerance, pd.explain()
    return pd


DIRECTIONS = ("forward", "backward_data", "backward_weights")


def weighted_desc(family, direction, src, weights, bias, dst, *geometry, algorithm=None):
    """The primitive class and the descriptor for one direction of a layer."""
    kind = getattr(jitdnn, f"{family}_{direction}")
    head = [jitdnn.prop_kind.forward] * (direction == "forward") + [algorithm] * bool(algorithm)
    tensors = (src, weights, dst) if direction == "backward_data" else (src, weights, bias, dst)
    return kind, kind.desc(*head, *tensors, *geometry)


def four_types(dtype):
    """Those of src, weights, bias and dst, from one name or four."""
    return [dtype] * 4 if isinstance(dtype, str) else dtype


def inner_product_desc(direction, src, outputs, tags=((), (), ()), dtype="f32", bias=True):
    dims = src, (outputs, *src[1:]), (src[0], outputs)
    *types, bias_type, dst_type = four_types(dtype)
    x, w, y = map(memory.desc, dims, (*types, dst_type), tags)
    b = memory.desc((outputs,), bias_type) if bias else None
    return weighted_desc("inner_product", direction, x, w, b, y)


def check_inner_product(direction, *problem, isa=None, **options):
    kind, desc = inner_product_desc(direction, *problem, **options)
    return check(kind, describe(kind, desc, isa), getattr(inner_product, direction))


def check_matmul(src, weights, bias=None, tags=((), (), ()), dtype="f32", isa=None):
    dims = src, weights, (*np.broadcast_shapes(src[:-2], weights[:-2]), src[-2], weights[-1])
    x, w, y = (memory.desc(size, dtype, tag) for size, tag in zip(dims, tags, strict=True))
    desc = jitdnn.matmul.desc(x, w, bias and memory.desc(bias, dtype), y)
    return check(jitdnn.matmul, describe(jitdnn.matmul, desc, isa), matmul.forward)


def convolution_desc(
    direction,
    src,
    outputs,
    taps,
    strides=1,
    dilates=0,
    left=0,
    right=None,
    *,
    groups=None,
    family="convolution",
    tags=((), (), ()),
    dtype="f32",
    bias=True,
    algorithm="direct",
):
    """The class, the descriptor and the reference. One number stands for all spatial axes."""
    right = left if right is None else right
    axes = np.broadcast_arrays(src[2:], taps, strides, dilates, left, right)
    size, taps, strides, dilates, left, right = axes
    extent = (taps - 1) * (dilates + 1) + 1
    if family == "convolution":
        result = (size + left + right - extent) // strides + 1
    else:
        result = (size - 1) * strides + extent - left - right
    channels = outputs // (groups or 1), src[1] // (groups or 1)
    weights = (*[groups] * bool(groups), *channels, *taps.tolist())
    dims = src, weights, (src[0], outputs, *result.tolist())
    *types, bias_type, dst_type = four_types(dtype)
    x, w, y = (
        memory.desc(size, type, tag(size) if callable(tag) else tag)
        for size, type, tag in zip(dims, (*types, dst_type), tags, strict=True)
    )
    geometry = [tuple(values.tolist()) for values in (strides, dilates, left, right)]
    b = memory.desc((outputs,), bias_type) if bias else None
    algorithm = jitdnn.algorithm[f"{'convolution' if algorithm == 'auto' else family}_{algorithm}"]
    kind, desc = weighted_desc(family, direction, x, w, b, y, *geometry, algorithm=algorithm)
    reference = getattr(convolution if family == "convolution" else deconvolution, direction)
    return kind, desc, partial(reference, geometry=convolution.Geometry(*dims, *geometry[:3]))


def check_convolution(*problem, isa=None, plan=None, **options):
    kind, desc, reference = convolution_desc(*problem, **options)
    return check(kind, describe(kind, desc, isa, plan=plan), reference)
