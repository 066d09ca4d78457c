import subprocess
import sys

import pytest
import threadpoolctl

import jitdnn

SETUP = """
import os, sys, threading
import numpy as np, torch

def threads():
    return len(os.listdir("/proc/self/task"))

def double(count):
    import jitdnn
    from jitdnn.runtime import openmp
    x, y = np.arange(1 << 21, dtype=np.float32), np.zeros(1 << 21, np.float32)
    md, op = jitdnn.memory.desc(x.shape, "f32"), jitdnn.binary
    add = op(op.primitive_desc(op.desc(jitdnn.algorithm.binary_add, md, md, md), jitdnn.engine()))
    with openmp.borrowed(count):
        add({jitdnn.SRC_0: x, jitdnn.SRC_1: x, jitdnn.DST: y})
    assert (y == 2 * x).all()

def in_child():
    if not (pid := os.fork()):
        double(3)
        os._exit(threads())
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3

torch.set_num_threads(3)
torch.ones(1 << 20).exp()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_calls_share_pytorchs_threads_except_after_fork():
    pytest.importorskip("torch")
    script = """
in_child()  # before jitdnn is imported
before = threads()
for count in 3, 2, 5:
    double(count)
assert threads() == before
in_child()
callers = [threading.Thread(target=double, args=[3]) for _ in range(3)]
threading.excepthook = lambda failure: os._exit(1)
[caller.start() for caller in callers], [caller.join() for caller in callers]
"""
    done = subprocess.run([sys.executable, "-c", SETUP + script], timeout=200, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_threadpoolctl_sees_and_limits_the_pool():
    before = jitdnn.get_num_threads()
    with threadpoolctl.threadpool_limits(7, user_api="jitdnn"):
        [pool] = [p for p in threadpoolctl.threadpool_info() if p["user_api"] == "jitdnn"]
        assert pool["num_threads"] == jitdnn.get_num_threads() == 7
    assert jitdnn.get_num_threads() == before
