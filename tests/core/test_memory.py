import copy
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given

from jitdnn.core.buffers import address_of
from jitdnn.core.engine import engine
from jitdnn.core.errors import InvalidArgumentsError, OutOfMemoryError
from jitdnn.core.memory import memory
from tests.core.layouts import offsets, tagged_descs

CPU = engine()
PLAIN, BLOCKED = memory.desc((2, 3), "f32", "ab"), memory.desc((2, 3), "f32", "aB4b")


def test_allocation_is_zeroed_and_aligned():
    raw = memory(BLOCKED, CPU).get_data_handle()
    assert raw.tobytes() == bytes(32)
    assert address_of(raw) == raw.ctypes.data
    assert address_of(raw) % 64 == 0


def test_impossible_allocation():
    with pytest.raises(OutOfMemoryError, match="could not allocate"):
        memory(memory.desc((2**56 - 1,), "u8"), CPU)


@given(tagged_descs())
def test_values_land_at_their_offsets_and_padding_is_zeroed(desc):
    buffer = np.full(desc.get_size() // 4, np.nan, np.float32)
    mem = memory(desc, CPU, buffer)
    assert np.isnan(buffer[offsets(desc)]).all()
    values = offsets(desc) + 1.0
    mem.write(values)
    assert np.array_equal(buffer[offsets(desc)], values)
    assert np.count_nonzero(buffer) == values.size
    assert np.array_equal(mem.numpy(), values)


def test_an_update_through_numpy_is_never_lost():
    plain = memory(PLAIN, CPU)
    plain.numpy()[1, 2] = 7
    assert np.asarray(plain)[1, 2] == 7
    with pytest.raises(ValueError, match="read-only"):
        memory(BLOCKED, CPU).numpy()[1, 2] = 7


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::-1, ::-2],
        lambda a: a[:, 1],
        lambda a: a[:0],
        lambda a: np.broadcast_to(a[1], (5, 4)),
    ],
)
def test_from_numpy_wraps_views_as_they_lie(view):
    base = np.zeros((3, 4))
    mem = memory.from_numpy(view(base))
    base += np.arange(12).reshape(3, 4)
    assert np.array_equal(mem.numpy(), view(base))
    assert mem.numpy().flags.writeable == view(base).flags.writeable
    assert np.array_equal(pickle.loads(pickle.dumps(mem)).numpy(), view(base))


def test_submemory_writes_only_its_region():
    parent = memory(memory.desc((2, 16), "s32", "aB8b"), CPU)
    parent.write(np.ones((2, 16)))
    region = parent.get_desc().submemory_desc((1, 3), (1, 8))
    memory(region, CPU, parent.get_data_handle()).write([[2, 3, 4]])
    assert parent.numpy().tolist() == [[1] * 16, [1] * 8 + [2, 3, 4] + [1] * 5]


def test_a_buffer_lives_until_it_is_replaced():
    buffer = np.ones(6, np.float32)
    alive, mem = weakref.ref(buffer), memory(PLAIN, CPU, buffer)
    del buffer
    assert alive() is not None
    mem.set_data_handle(bytearray(24))
    assert alive() is None
    assert not mem.numpy().any()


def test_a_copy_has_its_own_buffer():
    mem = memory(PLAIN, CPU)
    copy.deepcopy(mem).write(np.ones((2, 3)))
    assert not mem.numpy().any()


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_dlpack_shares_memory_both_ways(dtype):
    mem = memory(memory.desc((2, 3), dtype, "ba"), CPU)
    twin = memory.from_numpy(mem)
    mem.write([[1, 2, 3], [4, 5, 6]])
    assert twin.get_desc() == mem.get_desc()
    assert twin.numpy().tolist() == [[1, 2, 3], [4, 5, 6]]
    twin.write(np.zeros((2, 3)))
    assert not mem.numpy().any()
    with pytest.raises(BufferError, match="blocked"):
        np.from_dlpack(memory(BLOCKED, CPU))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: memory(memory.desc((2,), "f32", "any"), CPU), "no layout yet"),
        (lambda: memory(np.ones(3), CPU), "from_numpy"),
        (lambda: memory(PLAIN, np.ones(6)), "expected a jitdnn.engine"),
        (lambda: memory(PLAIN, CPU, bytearray(23)), "23 bytes.* needs 24"),
        (lambda: memory(PLAIN, CPU, np.ones(12)[::2]), "not contiguous"),
        (lambda: memory(PLAIN, CPU, np.ones(25, np.uint8)[1:]), "not aligned"),
        (lambda: memory(PLAIN, CPU, np.empty(6, object)), "Python objects"),
        (lambda: memory(PLAIN, CPU, 4096), "type int"),
        (lambda: memory(BLOCKED, CPU, b"\1" * 32), "padding"),
        (lambda: memory(PLAIN, CPU, bytes(24)).write(np.ones((2, 3))), "read-only"),
        (lambda: memory(PLAIN, CPU).write(np.ones(3)), r"shape \(3,\)"),
        (lambda: memory(PLAIN, CPU).write(np.ones((2, 3), complex)), "real numbers"),
        (lambda: memory(memory.desc((1,), "u8"), CPU).write([256]), "cannot hold"),
        (lambda: memory(memory.desc(), CPU).numpy(), "zero descriptor"),
        (lambda: memory.from_numpy(np.ones(())), "no dims"),
        (lambda: memory.from_numpy(np.ones(4, "f4, u1")["f0"]), "not aligned"),
    ],
)
def test_refusals_name_the_cause(action, cause):
    with pytest.raises(InvalidArgumentsError, match=cause):
        action()
