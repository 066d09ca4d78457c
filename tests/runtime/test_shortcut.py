import ctypes
import pickle
import subprocess
import sys
import threading
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import jitdnn
from jitdnn import BIAS, DST, SCRATCHPAD, SRC, WEIGHTS, InvalidArgumentsError, memory
from jitdnn.runtime import shortcut
from tests.check import guarded_bytes, inner_product_desc

CPU = jitdnn.engine()
PLAIN = memory.desc((2, 3), "f32")


def copier(src=PLAIN, dst=PLAIN):
    return jitdnn.reorder(jitdnn.reorder.primitive_desc(CPU, src, CPU, dst))


def numbers(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def new_shortcut(primitive):
    code = primitive._compiled
    return shortcut.Shortcut(code.lowered.parameters, code.lowered.in_place, code.executable)


def takes_shortcut(primitive, args):
    """Makes the call, and says whether the checks in Python were spared."""
    signature = primitive._compiled.signature
    with mock.patch.object(signature, "bind", wraps=signature.bind) as bind:
        primitive(args)
    return not bind.called


@pytest.mark.parametrize(
    "wrap", [np.asarray, memory.from_numpy, lambda array: pickle.loads(pickle.dumps(array))]
)
@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("bf16", ml_dtypes.bfloat16)])
def test_usual_arguments_take_the_shortcut(wrap, name, dtype):
    src, dst = wrap(read_only(numbers(2, 3, dtype=dtype))), wrap(zeros(2, 3))
    assert takes_shortcut(copier(memory.desc((2, 3), name)), {DST: dst, SRC: src})
    assert np.array_equal(dst, numbers(2, 3))


def test_negative_zero_and_idle_strides_take_the_shortcut():
    src, dst = np.broadcast_to(numbers(3)[::-1], (2, 1, 3)), zeros(2, 3)[:, None]
    primitive = copier(memory.desc((2, 1, 3), "f32", (0, 7, -1)), memory.desc((2, 1, 3), "f32"))
    assert takes_shortcut(primitive, {SRC: src, DST: dst})
    assert np.array_equal(dst, src)


def test_a_blocked_layout_takes_a_memory_and_no_array():
    dst = memory(memory.desc((2, 3), "f32", "aB8b"), CPU)
    primitive = copier(dst=dst.get_desc())
    assert takes_shortcut(primitive, {SRC: numbers(2, 3), DST: dst})
    assert np.array_equal(dst, numbers(2, 3))
    for array in zeros(2, 3), zeros():
        with pytest.raises(InvalidArgumentsError, match="dst"):
            primitive({SRC: numbers(2, 3), DST: array})


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (SRC, None, "is missing"),
        (SRC, [[1.0] * 3] * 2, "is of type list"),
        (SRC, numbers(2, 3, dtype=np.int32), "has type int32"),
        (SRC, numbers(2, 3, dtype=">f4"), "swapped byte order"),
        (SRC, numbers(1, 3), "has dims"),
        (SRC, numbers(2, 3, 1), "has dims"),
        (SRC, numbers(3, 2).T, "has strides"),
        (SRC, np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3), "not aligned"),
        (SRC, memory(memory.desc((2, 3), "s32"), CPU), "has type int32"),
        (SRC, memory(memory.desc((2, 3), "f32", "ba"), CPU), "has the layout"),
        (DST, read_only(zeros(2, 3)), "read-only"),
        (DST, memory(PLAIN, CPU, bytes(24)), "read-only"),
        (BIAS, zeros(3), "BIAS is not used"),
    ],
)
def test_every_check_still_holds(key, value, cause):
    dst = zeros(2, 3)
    with pytest.raises(InvalidArgumentsError, match=cause):
        copier()({SRC: numbers(2, 3), DST: dst, key: value})
    assert not dst.any()


def test_a_wrong_key_in_place_of_a_right_one_is_refused():
    with pytest.raises(InvalidArgumentsError, match="dst is missing"):
        copier()({SRC: numbers(2, 3), BIAS: zeros(2, 3)})


@pytest.mark.parametrize("distance", range(-6, 7))
def test_an_output_may_touch_an_input_but_not_overlap_it(distance):
    line = numbers(18)
    args = {SRC: line[6:12].reshape(2, 3), DST: line[6 + distance : 12 + distance].reshape(2, 3)}
    if abs(distance) == 6:
        assert takes_shortcut(copier(), args)
    else:
        with pytest.raises(InvalidArgumentsError, match="overlaps"):
            copier()(args)


def test_in_place_means_the_very_same_tensor():
    kind, line = jitdnn.eltwise_forward, -numbers(7)
    desc = kind.desc(jitdnn.prop_kind.forward, jitdnn.algorithm.eltwise_abs, PLAIN)
    primitive, data = kind(kind.primitive_desc(desc, CPU)), line[:6].reshape(2, 3)
    with pytest.raises(InvalidArgumentsError, match="overlaps"):
        primitive({SRC: data, DST: line[1:].reshape(2, 3)})
    assert takes_shortcut(primitive, {SRC: data, DST: data})
    assert np.array_equal(data, numbers(2, 3))


def test_unusual_arguments_work_too():
    subclass = numbers(2, 3).view(np.recarray)
    for extra in {SRC: subclass}, {SRC: numbers(2, 3), BIAS: None}:
        dst = zeros(2, 3)
        assert takes_shortcut(copier(), {DST: dst, **extra}) == (BIAS in extra)
        assert np.array_equal(dst, numbers(2, 3))


def test_values_can_be_given_in_order():
    quick, dst = copier()._compiled._shortcut, zeros(2, 3)
    assert not quick.run((numbers(2, 3),))
    assert quick.run((numbers(2, 3), dst))
    assert np.array_equal(dst, numbers(2, 3))


def test_an_unaligned_scratchpad_takes_the_shortcut():
    kind, desc = inner_product_desc("forward", (40, 50), 70, bias=False)
    attr = jitdnn.primitive_attr()
    attr.set_scratchpad_mode(jitdnn.scratchpad_mode.user)
    pd = kind.primitive_desc(desc, attr, CPU)
    scratchpad = guarded_bytes(pd.scratchpad_desc().get_size() + 1)[:-1]
    args = {SRC: zeros(40, 50) + 1, WEIGHTS: zeros(70, 50) + 1, DST: zeros(40, 70)}
    assert takes_shortcut(kind(pd), args | {SCRATCHPAD: scratchpad})
    assert (args[DST] == 50).all()
    assert (scratchpad != 0xFF).any()


def test_no_reference_is_kept_or_lost():
    src, primitive = memory(PLAIN, CPU), copier()
    before = sys.getrefcount(src._storage)
    for dst in zeros(2, 3), zeros(3, 2):
        primitive._compiled._shortcut.run((src, dst))
    after = sys.getrefcount(src._storage)
    assert after == before


def test_buffers_outlive_their_replacement_while_other_threads_run():
    """The kernel's stand-in is Python, which needs the GIL and drops every other reference."""
    args = {SRC: numbers(2, 3), DST: memory(PLAIN, CPU)}
    watched, seen = [weakref.ref(args[SRC]), weakref.ref(args[DST]._storage.raw)], []

    def drop():
        args[DST].set_data_handle(zeros(2, 3))
        args.clear()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def kernel(table):
        other = threading.Thread(target=drop)
        other.start()
        other.join()
        seen.extend(buffer() is not None for buffer in watched)

    primitive = copier()
    address = ctypes.cast(kernel, ctypes.c_void_p).value
    with mock.patch.object(primitive._compiled.executable, "address", address):
        assert new_shortcut(primitive).run(tuple(args.values()))
    assert seen == [True, True]
    assert [buffer() for buffer in watched] == [None, None]


@pytest.mark.parametrize("field", ["type", "length", "tuple_items", "data", "dims", "dtype"])
def test_objects_of_another_layout_turn_the_shortcut_off(monkeypatch, field):
    layout = shortcut._LAYOUT
    monkeypatch.setattr(shortcut, "_LAYOUT", layout._replace(**{field: getattr(layout, field) + 8}))
    monkeypatch.setattr(shortcut, "_entry_point", shortcut._entry_point.__wrapped__)
    primitive, dst = copier(), zeros(2, 3)
    primitive._compiled._shortcut = new_shortcut(primitive)
    assert not takes_shortcut(primitive, {SRC: numbers(2, 3), DST: dst})
    assert np.array_equal(dst, numbers(2, 3))


def call_for_ever_in_daemon_threads():
    primitive, started = copier(), threading.Semaphore(0)

    def call():
        args = {SRC: numbers(2, 3), DST: zeros(2, 3)}
        while True:
            primitive(args)
            started.release()

    for _ in range(3):
        threading.Thread(target=call, daemon=True).start()
    for _ in range(1000):
        started.acquire()


def test_the_interpreter_exits_while_daemon_threads_call():
    script = "from tests.runtime.test_shortcut import *; call_for_ever_in_daemon_threads()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
