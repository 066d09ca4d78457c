"""jitdnn itself in f32, which shows what a narrow type gains."""

import re
from dataclasses import replace

import jitdnn
from jitdnn.cli.drivers.convolution import Convolution
from jitdnn.cli.errors import PeerError, PlanError
from jitdnn.cli.measure.own_side import create, own_side
from jitdnn.cli.peers.peer import Peer, Side
from jitdnn.cli.problems.plans import PlanRequest
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays
from jitdnn.cli.problems.types import ANY_TYPE


class OwnF32(Peer):
    name = "f32"
    version = jitdnn.__version__

    def __init__(self, uses_tuned: bool) -> None:
        self._plan = PlanRequest(None if uses_tuned else {})

    def set_threads(self, count: int) -> None:
        jitdnn.set_num_threads(count)

    def sides(self, problem: Problem, inputs: Arrays) -> list[Side]:
        stated = problem.settings
        sdt, bia_dt = (re.sub(ANY_TYPE, "f32", each) for each in (stated.sdt, stated.bia_dt))
        settings = replace(stated, dtype="f32", sdt=sdt, ddt="", bia_dt=bia_dt)
        settings = replace(settings, attr_scales="", attr_zero_points="")
        if isinstance(problem, Convolution):  # `auto` may choose differently for each type.
            is_winograd = "wino" in problem.primitive_desc(jitdnn.engine()).impl_info_str()
            settings = replace(settings, alg="wino" if is_winograd else "direct")
        wide = type(problem)(problem.text, settings)
        try:
            primitive, _ = create(wide, self._plan)
        except (jitdnn.error, PlanError) as refusal:
            raise PeerError(str(refusal)) from None
        widened = {
            name: tensor.array(inputs[name])
            for reader in filter(None, (wide.forward_pass, wide))
            for name, tensor in reader.inputs.items()
        }
        return [replace(own_side(wide, primitive, widened), library=self.name, is_checked=False)]
