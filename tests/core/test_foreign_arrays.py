"""Arrays and tensors whose memory does not hold what they stand for."""

import numpy as np
import pytest

import jitdnn
from jitdnn import DST, SRC, memory, ops
from jitdnn.core.errors import InvalidArgumentsError

CPU = jitdnn.engine()
PAIR = memory.desc((2,), "f32")
MASKED = np.ma.array([1, 2], np.float32, mask=[False, True])


def copy(src, dst):
    jitdnn.reorder(jitdnn.reorder.primitive_desc(CPU, PAIR, CPU, PAIR))({SRC: src, DST: dst})


def written(values, md=PAIR):
    (target := memory(md, CPU)).write(values)
    return target.numpy()


SHARING = {
    "input": lambda value: copy(value, np.zeros(2, np.float32)),
    "output": lambda value: copy(np.zeros(2, np.float32), value),
    "buffer": lambda value: memory(PAIR, CPU, value),
    "from_numpy": memory.from_numpy,
}
READING = {
    "op": ops.relu,
    "op on a list": lambda value: ops.relu([(value,)])[0, 0],
    "write": written,
    "write a list": lambda value: written([value], memory.desc((1, 2), "f32"))[0],
}
USES = SHARING | READING


@pytest.mark.parametrize("use", USES)
def test_a_masked_array_is_refused(use):
    with pytest.raises(InvalidArgumentsError, match="is a masked array"):
        USES[use](MASKED)


def test_a_masked_element_and_an_endless_list_are_refused():
    with pytest.raises(InvalidArgumentsError, match=r"input\[\.\.\.\] is a masked array"):
        ops.relu([1.0, np.ma.masked])
    endless = []
    endless.append(endless)
    with pytest.raises(InvalidArgumentsError, match="cannot be read as an array"):
        ops.relu(endless)


@pytest.mark.parametrize("use", USES)
def test_a_negative_bit_is_resolved_or_refused(use):
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1 - 2j, 1 - 3j]).conj().imag
    if use in READING:
        assert USES[use](negated).tolist() == [2, 3]
    else:
        with pytest.raises(InvalidArgumentsError, match="negative bit is set"):
            USES[use](negated)
    with pytest.raises(InvalidArgumentsError, match="conjugate bit"):
        USES[use](torch.tensor([1j, 2j]).conj())


@pytest.mark.parametrize("size", [0, 20])
@pytest.mark.parametrize("use", USES)
def test_a_tensor_that_outgrows_its_storage_is_refused(use, size):
    torch = pytest.importorskip("torch")
    whole = torch.ones(6)
    views = whole[4:], whole[1::4], torch._neg_view(whole[4:])
    whole.untyped_storage().resize_(size)
    for view in views:
        with pytest.raises(InvalidArgumentsError, match="freed or shrunk"):
            USES[use](view)
