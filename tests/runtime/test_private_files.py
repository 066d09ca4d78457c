import os

import pytest

from jitdnn.runtime import private_files
from tests.interrupts import after_each_interrupt


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_interrupt_anywhere_leaves_no_descriptor_open(tmp_path):
    path, before = tmp_path / "entry", len(os.listdir("/proc/self/fd"))

    def work():
        private_files.write_whole(path, b"code")
        assert private_files.read_private(path, 4) == b"code"

    for _ in after_each_interrupt(work):
        assert len(os.listdir("/proc/self/fd")) <= before
