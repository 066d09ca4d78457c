import ctypes
import ctypes.util
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import threadpoolctl

import jitdnn
from jitdnn.core.system import usable_cpus
from jitdnn.graph.passes import optimized
from jitdnn.graph.program import Programs
from jitdnn.graph.tracer import Trace
from jitdnn.operators.views import Strided
from jitdnn.runtime import openmp
from tests.stress.service import Product, needs_linux, run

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


@pytest.mark.parametrize(("team", "workers"), [(3, 3), (3, 2), (2, 5), (1, 2)])
def test_a_program_runs_in_one_team_of_any_size(team, workers):
    torch = pytest.importorskip("torch")
    x, mirror = np.arange(1 << 17, dtype="f").reshape(-1, 64), np.eye(64, dtype="f")[::-1]
    trace, y, before = Trace(), np.zeros_like(x), torch.get_num_threads()
    with trace.running():
        graph = trace.graph([(trace.input(x.shape, x.dtype) @ mirror @ mirror @ mirror).value])
    program = Programs(optimized(graph)).at({}, [Strided.of(x)])
    torch.set_num_threads(team)
    try:
        with openmp.borrowed(workers):
            program.run_at([x.ctypes.data, y.ctypes.data])
    finally:
        torch.set_num_threads(before)
    assert (y == x[:, ::-1]).all()


@needs_linux
def test_pytorchs_runtime_is_borrowed_and_no_other(tmp_path):
    pytest.importorskip("torch")
    loaded = threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers
    if not loaded:
        pytest.skip("needs a PyTorch with GNU's OpenMP")
    # Environments are often named after PyTorch. One copy is loaded before it, one after.
    others = [tmp_path / "torch" / f"libgomp-{name}.so" for name in ("first", "last")]
    others[0].parent.mkdir()
    for other in others:
        other.write_bytes(Path(loaded[0].filepath).read_bytes().replace(b"libgomp", b"libgamp"))
    load = [f"import ctypes; ctypes.CDLL({str(other)!r})\n" for other in others]
    script = f"{load[0]}{SETUP}{load[1]}before = threads(); double(3); assert threads() == before"
    subprocess.run([sys.executable, "-c", script], timeout=200, check=True)


def run_beside_bound_threads(runtime):
    count, cpus = usable_cpus(), os.sched_getaffinity(0)
    ctypes.CDLL(runtime)
    bound = os.sched_getaffinity(0)
    assert len(bound) == 1
    assert usable_cpus() == count
    product = Product()
    before = set(os.listdir("/proc/self/task"))
    product.check()
    workers = set(os.listdir("/proc/self/task")) - before
    assert [os.sched_getaffinity(int(worker)) for worker in workers] == [cpus] * 2
    assert os.sched_getaffinity(0) == bound


@needs_linux
def test_workers_do_not_inherit_the_place_that_openmp_binds_the_caller_to():
    if not (runtime := ctypes.util.find_library("gomp")) or usable_cpus() < 2:
        pytest.skip("needs GNU's OpenMP and two CPUs")
    run(run_beside_bound_threads, runtime, OMP_PROC_BIND="true", JITDNN_NUM_THREADS="3")


def test_threadpoolctl_needs_no_installed_package():
    missing = metadata.PackageNotFoundError
    with mock.patch.object(metadata.Distribution, "from_name", side_effect=missing):
        [pool] = [p for p in threadpoolctl.threadpool_info() if p["user_api"] == "jitdnn"]
    assert pool["version"] == jitdnn.__version__


def test_threadpoolctl_sees_and_limits_the_pool():
    before = jitdnn.get_num_threads()
    with threadpoolctl.threadpool_limits(7, user_api="jitdnn"):
        [pool] = [p for p in threadpoolctl.threadpool_info() if p["user_api"] == "jitdnn"]
        assert pool["num_threads"] == jitdnn.get_num_threads() == 7
    assert jitdnn.get_num_threads() == before
