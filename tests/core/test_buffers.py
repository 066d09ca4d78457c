import os
import re
from pathlib import Path

import pytest

from jitdnn.core.buffers import HUGE_PAGE, address_of, allocate
from jitdnn.core.errors import OutOfMemoryError


@pytest.mark.parametrize(
    ("size", "alignment"), [(HUGE_PAGE - 1, 64), (HUGE_PAGE, HUGE_PAGE), (5_000_001, HUGE_PAGE)]
)
def test_buffers_are_aligned_zeroed_and_writable(size, alignment):
    buffer = allocate(size)
    assert address_of(buffer) % alignment == 0
    assert (buffer.size, buffer.any(), buffer.flags.writeable) == (size, False, True)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs THP")
def test_a_large_buffer_is_private_and_asks_for_huge_pages():
    buffer = allocate(HUGE_PAGE)
    smaps = Path(f"/proc/{os.getpid()}/smaps").read_text()
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps, re.MULTILINE | re.DOTALL)
    [flags] = (f.split() for a, b, f in mappings if int(a, 16) <= address_of(buffer) < int(b, 16))
    assert "hg" in flags
    assert "sh" not in flags  # or a forked child would write to its parent's tensors


@pytest.mark.parametrize("size", [2**55, 2**70])
def test_a_size_that_cannot_be_had_is_an_error(size):
    with pytest.raises(OutOfMemoryError, match="could not allocate"):
        allocate(size)
