"""Compiling side by side: the same code as alone, and no process left over."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import jitdnn
from jitdnn import memory
from jitdnn.codegen.kernel import generate
from jitdnn.runtime import code, compiler_process, compilers, host, llvm
from tests.stress.service import check_copy, needs_linux, run

pytestmark = needs_linux

SIDE_BY_SIDE = {"JITDNN_CACHE_DIR": "", "JITDNN_COMPILE_JOBS": "2"}


def copy_kernel(width):
    """The kernel that `check_copy` runs."""
    src, dst = memory.desc((2, width), "f32", (width + 1, 1)), memory.desc((2, width), "f32")
    engine = jitdnn.engine()
    return jitdnn.reorder.primitive_desc(engine, src, engine, dst).__lowered__.kernel


def copy_job(width):
    return compilers.Job(generate(copy_kernel(width)).llvm_ir, host.host_target())


def children():
    """Those of any thread, zombies included."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        if process_status(stat.parent.name)[1:2] == [str(os.getpid())]:
            found.append(int(stat.parent.name))
    return found


def process_status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def compile_on_a_worker():
    """Nobody waits for these jobs, so this process never takes them."""
    jobs = [copy_job(2), copy_job(3)]
    for job in jobs:
        compilers.submit(job)
    wait_until(lambda: all(job.code for job in jobs))
    return jobs


def same_bytes_and_then_no_worker():
    for job in compile_on_a_worker():
        assert job.code == llvm.object_code(job.ir, job.target)
    wait_until(lambda: not children())


def test_a_worker_gives_the_same_bytes_and_ends_once_it_is_idle():
    run(same_bytes_and_then_no_worker, **SIDE_BY_SIDE)


def many_kernels():
    check_copy(2)
    widths = [3, 2, 4, 3, 5]
    codes = code.kernel_codes(map(copy_kernel, widths))
    assert codes == [code.kernel_code(copy_kernel(width)) for width in widths]
    for width in widths:
        check_copy(width)
    return jitdnn.cache_info().compiles, jitdnn.cache_info().disk_hits


def test_many_kernels_are_compiled_once_each_and_kept_on_disk(tmp_path):
    variables = SIDE_BY_SIDE | {"JITDNN_CACHE_DIR": str(tmp_path)}
    assert [run(many_kernels, **variables) for _ in range(2)] == [(4, 0), (0, 4)]


def count_processes(widths):
    with mock.patch.object(subprocess, "Popen", wraps=subprocess.Popen) as start:
        code.kernel_codes(map(copy_kernel, widths))
    return start.call_count


@pytest.mark.parametrize(
    ("widths", "jobs", "processes"),
    [([2], 8, 0), ([2, 3], 1, 0), ([2, 3], 8, 1), ([2, 3, 4], 2, 1)],
)
def test_a_process_starts_only_for_a_job_that_would_wait(widths, jobs, processes):
    variables = SIDE_BY_SIDE | {"JITDNN_COMPILE_JOBS": str(jobs)}
    assert run(count_processes, widths, **variables) == processes


def two_threads():
    """The first thread's compile lasts until the second has its result."""
    check_copy(2)
    has_begun, may_end, compile_here = threading.Event(), threading.Event(), llvm.object_code

    def slowly(ir, target):
        has_begun.set()
        assert may_end.wait(60)
        return compile_here(ir, target)

    with mock.patch.object(llvm, "object_code", slowly), ThreadPoolExecutor(1) as other:
        first = other.submit(check_copy, 3)
        has_begun.wait()
        check_copy(4)
        may_end.set()
        first.result()


def test_two_threads_compile_at_the_same_time():
    run(two_threads, **SIDE_BY_SIDE)


def with_a_stand_in(executable):
    sys.executable = executable
    assert count_processes([2, 3, 4, 5]) <= 1
    check_copy(5)
    assert jitdnn.cache_info().compiles == 4
    compilers.dismiss_workers()
    assert children() == []


@pytest.mark.parametrize("program", [None, "exit 1", "echo Welcome", "exec sleep 600"])
def test_a_worker_that_never_gets_ready_costs_only_time(program, tmp_path):
    if program is not None:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / "python").chmod(0o700)
    run(with_a_stand_in, str(tmp_path / "python"), **SIDE_BY_SIDE)


def test_no_application_or_other_release_is_started(monkeypatch):
    assert compiler_process.can_start()
    for executable in "/usr/bin/uwsgi", "/opt/python_service", "", None:
        with mock.patch.object(sys, "executable", executable):
            assert not compiler_process.can_start()
    monkeypatch.setattr(compiler_process, "_LLVMLITE", Path(__file__))
    assert not compiler_process.can_start()


def stopped_with_a_job():
    """A worker that has taken a job and makes no progress, and the job."""
    compilers._IDLE_SECONDS = 600
    compile_on_a_worker()
    [worker], job = children(), copy_job(4)
    os.kill(worker, signal.SIGSTOP)
    job.ir += "\n" * (1 << 20)  # more than a pipe holds
    compilers.submit(job)
    wait_until(lambda: not compilers._compilers._queue)
    return worker, job


def kill_a_busy_worker():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    worker, job = stopped_with_a_job()
    os.kill(worker, signal.SIGKILL)
    compilers.wait_for_one([job])
    assert (job.code, children()) == (llvm.object_code(job.ir, job.target), [])


def test_the_job_of_a_killed_worker_is_compiled_here():
    run(kill_a_busy_worker, **SIDE_BY_SIDE)


def fork_beside_a_busy_worker():
    _, job = stopped_with_a_job()
    if not os.fork():
        signal.alarm(60)
        compile_on_a_worker()
        compilers.dismiss_workers()
        os._exit(0)
    assert os.wait()[1] == 0
    assert (children(), len(os.listdir("/proc/self/task"))) == ([], 1)
    compilers.wait_for_one([job])
    assert job.code == llvm.object_code(job.ir, job.target)


def test_a_fork_ends_the_workers_and_both_sides_go_on():
    run(fork_beside_a_busy_worker, **SIDE_BY_SIDE)


def in_a_daemon():
    multiprocessing.current_process().daemon = True
    compile_on_a_worker()


def test_a_daemonic_process_has_workers_too():
    run(in_a_daemon, **SIDE_BY_SIDE)


def interrupt_a_list():
    def kernels():
        yield from map(copy_kernel, [2, 3, 4])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        code.kernel_codes(kernels())
    compilers.cancel([late := copy_job(5)])
    compilers.submit(late)
    assert compilers._compilers._queue == []
    check_copy(3)
    wait_until(lambda: not children())


def test_an_interrupt_drops_the_jobs_that_are_left():
    run(interrupt_a_list, **SIDE_BY_SIDE)


def bad_ir():
    jobs = [compilers.Job("nonsense", host.host_target()), copy_job(2)]
    for job in jobs:
        compilers.submit(job)
    wait_until(lambda: not children())
    with pytest.raises(RuntimeError, match="nonsense"):
        compilers.wait_for_one(jobs[:1])
    compilers.wait_for_one(jobs[1:])
    assert jobs[1].code


def test_llvms_complaint_reaches_the_caller():
    run(bad_ir, **SIDE_BY_SIDE)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_script_needs_no_guard_and_leaves_no_worker(ending):
    script = f"""
from tests.runtime.test_compilers import *
compilers._IDLE_SECONDS = 600
compile_on_a_worker()
print(*children(), flush=True)
{ending}
"""
    command, environment = [sys.executable, "-X", "dev", "-"], os.environ | SIDE_BY_SIDE
    ended = subprocess.run(command, input=script, env=environment, capture_output=True, text=True)
    assert ended.stderr == ""
    wait_until(lambda: process_status(int(ended.stdout))[:1] in ([], ["Z"]))
