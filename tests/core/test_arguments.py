import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitdnn.core.arguments import Parameter, Signature, check_writable_layout
from jitdnn.core.engine import engine
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.memory import memory
from tests.core.layouts import offsets

CPU = engine()
PLAIN = memory.desc((2, 3), "f32", "ab")


def signature(src=PLAIN, dst=PLAIN):
    return Signature("copy", [Parameter("src", src, False), Parameter("dst", dst, True)])


def ones(*shape):
    return np.ones(shape or (2, 3), np.float32)


def source_address(desc, value):
    return signature(desc).bind((value, ones()))[0][0]


def accepted(check, *arguments):
    try:
        check(*arguments)
    except InvalidArgumentsError:
        return False
    return True


def test_addresses_come_in_parameter_order():
    src, dst = ones(), memory(PLAIN, CPU)
    addresses, _ = signature().bind((src, dst))
    assert addresses == [src.ctypes.data, dst.numpy().ctypes.data]


def test_a_bound_buffer_outlives_its_replacement():
    buffer = ones()
    alive, dst = weakref.ref(buffer), memory(PLAIN, CPU, buffer)
    _, owners = signature().bind((ones(), dst))
    del buffer
    dst.set_data_handle(ones())
    assert alive() is not None
    owners.clear()
    assert alive() is None


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([[1.0] * 3] * 2, "is of type list"),
        (np.ones((2, 3)), "has type float64, but the primitive expects f32"),
        (ones().astype(">f4"), "has type float32 in swapped byte order"),
        (ones(3, 2), r"has dims \(3, 2\), but the primitive expects \(2, 3\)"),
        (ones(3, 2).T, r"has strides \(4, 8\) in bytes, but the primitive expects \(12, 4\)"),
        (np.ndarray((2, 3), np.float32, bytearray(25), 1), "is not aligned"),
        (np.ndarray((2, 3), np.float32, bytes(24)), "is read-only"),
        (memory(PLAIN, CPU, bytes(24)), "is read-only"),
        (memory(memory.desc(), CPU), "has the zero descriptor"),
        (memory(memory.desc((2, 3), "s32"), CPU), "has type int32"),
        (memory(memory.desc((4, 3), "f32"), CPU), r"has dims \(4, 3\)"),
        (memory(memory.desc((2, 3), "f32", "ba"), CPU), "has the layout .*'ba'.*reorder"),
    ],
)
def test_refusals_name_the_argument_and_the_cause(value, cause):
    with pytest.raises(InvalidArgumentsError, match=f"copy: dst {cause}"):
        signature().bind((ones(), value))


def test_a_blocked_layout_needs_a_memory():
    with pytest.raises(InvalidArgumentsError, match="blocked layout aB4b"):
        source_address(memory.desc((2, 4), "f32", "aB4b"), ones(2, 4))


def test_strides_that_address_nothing_are_ignored():
    row = ones(4, 8)[2:3, :3]
    assert source_address(memory.desc((1, 3), "f32"), row) == row.ctypes.data
    assert source_address(memory.desc((0, 3), "f32", "aB4b"), ones(0, 3)) == 0


@pytest.mark.parametrize("view", [ones()[::-1, ::-1], np.broadcast_to(ones(3), (2, 3))])
def test_reversed_and_broadcast_views_are_inputs_only(view):
    mem = memory.from_numpy(view)
    desc = mem.get_desc()
    assert source_address(desc, view) == source_address(desc, mem) == view.ctypes.data
    with pytest.raises(InvalidArgumentsError, match="inputs only"):
        check_writable_layout("dst", desc)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(("row", "column"), [(0, 0), (2, 5)])
def test_submemory_takes_the_parent_or_the_slice(row, column, step):
    whole = ones(4, 8)[::step]
    parent, piece = memory.from_numpy(whole), whole[row : row + 2, column : column + 3]
    desc = parent.get_desc().submemory_desc((2, 3), (row, column))
    for value in (parent, piece, memory.from_numpy(piece)):
        assert source_address(desc, value) == piece.ctypes.data


def test_submemory_must_lie_within_the_memory():
    parent = memory.desc((4, 8), "f32")
    desc = parent.submemory_desc((2, 3), (2, 5))
    with pytest.raises(InvalidArgumentsError, match="does not contain"):
        source_address(desc, memory(memory.desc((3, 8), "f32"), CPU))
    with pytest.raises(InvalidArgumentsError, match="offset0=1"):
        source_address(desc, memory(parent.submemory_desc((2, 3), (0, 1)), CPU))


def test_only_an_output_must_not_overlap():
    x = ones()
    inputs = Signature("add", [Parameter(name, PLAIN, False) for name in "ab"])
    assert accepted(inputs.bind, (x, x))
    with pytest.raises(InvalidArgumentsError, match="dst overlaps src"):
        signature().bind((x, memory.from_numpy(x)))


slices = st.builds(slice, st.integers(0, 5), st.integers(3, 6), st.integers(1, 3))


@settings(max_examples=200)
@given(st.tuples(slices, slices), st.tuples(slices, slices), st.sampled_from([1, -1]))
def test_slices_of_one_array_pass_exactly_when_disjoint(a, b, step):
    whole = np.arange(36, dtype=np.float32).reshape(6, 6)
    src, dst = whole[a][::step], whole[b]
    bind = signature(memory.from_numpy(src).get_desc(), memory.from_numpy(dst).get_desc()).bind
    assert accepted(bind, (src, dst)) == set(src.flat).isdisjoint(dst.flat)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 12)), min_size=1, max_size=4))
def test_an_output_layout_passes_exactly_when_its_elements_are_distinct(axes):
    dims, strides = zip(*axes, strict=True)
    desc = memory.desc(dims, "f32", strides)
    distinct = np.unique(offsets(desc)).size == offsets(desc).size
    assert accepted(check_writable_layout, "dst", desc) == distinct


def test_an_output_may_have_gaps():
    desc = memory.desc((2, 2, 3, 2), "f32", (48, 100, 8, 3))
    assert accepted(check_writable_layout, "dst", desc)


def test_torch_tensors_are_shared_or_refused():
    torch = pytest.importorskip("torch")
    src, dst = torch.ones(3, 2, dtype=torch.bfloat16).T, torch.ones(2, 3)
    bind = signature(memory.desc((2, 3), "bf16", "ba")).bind
    assert bind((src, dst))[0] == [src.data_ptr(), dst.data_ptr()]
    assert torch.equal(torch.from_dlpack(memory.from_numpy(src)), src)

    freed = torch.ones(2, 3)
    freed.untyped_storage().resize_(0)
    for unusable in (freed, dst.requires_grad_(), torch.ones(2, 3, device="meta")):
        with pytest.raises(InvalidArgumentsError, match="dst could not be shared"):
            bind((src, unusable))
