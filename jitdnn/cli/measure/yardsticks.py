"""What is timed beside a problem to show how near its limit it is."""

from dataclasses import replace

import numpy as np

from jitdnn.cli.drivers.reorder import Reorder
from jitdnn.cli.errors import PlanError
from jitdnn.cli.measure.own_side import create, own_side
from jitdnn.cli.problems.options import Settings
from jitdnn.cli.problems.plans import PlanRequest
from jitdnn.cli.problems.problem import Call, Problem
from jitdnn.cli.problems.tensor import Arrays


def copies(nbytes: int) -> list[Call]:
    """Ways to read and write `nbytes` in all: the C library's, and jitdnn's on every thread."""
    copy = Reorder(str(nbytes // 8), Settings())
    src, dst = copy.src.array(), copy.dst.array()
    src.fill(1)
    return [lambda: np.copyto(dst, src), own_side(copy, create(copy)[0], {"src": src}).call]


def without_post_ops(problem: Problem, inputs: Arrays, plan: PlanRequest) -> Call:
    bare = type(problem)(problem.text, replace(problem.settings, post_ops=""))
    try:
        primitive, _ = create(bare, plan)
    except PlanError:
        primitive, _ = create(bare, PlanRequest({}))
    return own_side(bare, primitive, inputs).call
