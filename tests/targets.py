"""Lets a test of plans, kernel counts or cache keys see every CPU, whichever one it runs on."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest

import jitdnn
from jitdnn.codegen.kernel import Kernel
from jitdnn.codegen.target import TARGETS
from jitdnn.runtime import code, host, plan_revision

# Plans follow the caches too, so the smallest and the largest of today's CPUs join the table.
CPUS = TARGETS | {
    "avx2_small_caches": replace(TARGETS["avx2"], l2_bytes=256 << 10),
    "avx512_large_caches": replace(TARGETS["avx512"], l1_bytes=48 << 10, l2_bytes=2 << 20),
}

every_target = pytest.mark.parametrize("kernels", CPUS, indirect=True)
# For slow tests in f32 or f64, whose plans the dot products do not change.
every_float_target = pytest.mark.parametrize(
    "kernels", [name for name, target in CPUS.items() if not target.extends], indirect=True
)


@contextmanager
def planning_for(target):
    """Makes `target` the host's, and gives the set of all kernels that are wanted meanwhile.

    An empty kernel stands in for each, so a call checks its arguments but writes nothing.
    """
    nothing = code.kernel_code(Kernel("nothing", host.host_target(), False, (), (), ()))
    wanted = set()

    def record(kernel):
        wanted.add(repr(kernel))
        return nothing

    _forget_plans()
    with (
        mock.patch.object(host, "host_target", return_value=target),
        mock.patch.object(code, "kernel_code", record),
    ):
        try:
            yield wanted
        finally:
            _forget_plans()


def typical(kind, desc, isa):
    """A primitive descriptor that owes nothing to this host's caches or scheduling."""
    with mock.patch.object(host, "host_target", return_value=TARGETS[isa]):
        return kind.primitive_desc(desc, jitdnn.engine())


def _forget_plans():
    plan_revision.advance()
    jitdnn.cache_clear()
