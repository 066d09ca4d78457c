"""What else jitdnn runs beside a problem, to put its speed in proportion."""

import re
from dataclasses import replace

import numpy as np

import jitdnn
from jitdnn.cli.drivers.combining import Reorder
from jitdnn.cli.errors import PeerError, PlanError
from jitdnn.cli.measure.own_side import create, own_side
from jitdnn.cli.peers.peer import Call, Side
from jitdnn.cli.problems.notation import ANY_TYPE
from jitdnn.cli.problems.options import Settings
from jitdnn.cli.problems.plans import DEFAULT_PLAN, TUNED_PLAN, PlanRequest
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays


def copies(nbytes: int) -> list[Call]:
    """Ways to read and write `nbytes` in all: the C library's, and jitdnn's on every thread."""
    copy = Reorder(str(nbytes // 8), Settings())
    src, dst = copy.inputs["src"].array(), copy.outputs["dst"].array()
    src.fill(1)
    return [lambda: np.copyto(dst, src), own_side(copy, create(copy)[0], {"src": src}).call]


def without_post_ops(problem: Problem, inputs: Arrays, plan: PlanRequest) -> Call:
    bare = problem.with_settings(post_ops="")
    try:
        primitive, _ = create(bare, plan)
    except PlanError:
        primitive, _ = create(bare, DEFAULT_PLAN)
    return own_side(bare, primitive, inputs).call


class OwnF32:
    """jitdnn itself in f32, as a peer that shows what a narrow type gains."""

    name = "f32"
    version = jitdnn.__version__

    def __init__(self, uses_tuned: bool) -> None:
        self._plan = TUNED_PLAN if uses_tuned else DEFAULT_PLAN

    def sides(self, problem: Problem, inputs: Arrays, threads: int) -> list[Side]:
        changes = {"dtype": "f32", "ddt": "", "attr_scales": "", "attr_zero_points": ""}
        changes["attr_fpmath"] = ""
        for name in "sdt", "bia_dt":
            changes[name] = re.sub(ANY_TYPE, "f32", getattr(problem.settings, name))
        if problem.driver in ("conv", "deconv"):  # `auto` may choose differently for each type.
            is_winograd = "wino" in problem.primitive_desc(jitdnn.engine()).impl_info_str()
            changes["alg"] = "wino" if is_winograd else "direct"
        wide = problem.with_settings(**changes)
        try:
            primitive, _ = create(wide, self._plan)
        except (jitdnn.error, PlanError) as refusal:
            raise PeerError(str(refusal)) from None
        tensors = (wide.forward_pass or wide).inputs | wide.inputs
        widened = {name: tensor.array(inputs[name]) for name, tensor in tensors.items()}
        return [replace(own_side(wide, primitive, widened), library=self.name, is_checked=False)]
