"""PReLU: a leaky ReLU whose slopes are learned."""

from dataclasses import dataclass

from jitdnn.codegen.target import Target
from jitdnn.core import traced_reductions as along
from jitdnn.core.traced_math import where
from jitdnn.core.tracing import Number, Traced
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.attributes import check_broadcasts
from jitdnn.operators.layouts import any_axes, like, row_major, spelled_dims
from jitdnn.operators.operator import AnyShape, Descs, Pass, Shapes
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import INTEGERS, check_float_types


def leaky(x: Traced, slope: Traced) -> Traced:
    return where(x > 0, x, x * slope)


@dataclass(frozen=True)
class Prelu(AnyShape):
    """dst = leaky(src, weights). The weights have the rank of src, and broadcast to it."""

    kind = "prelu"
    inputs = "src", "weights"
    in_place = (("src", "dst"),)
    takes_epilogue = True
    passes = (Pass((*inputs, "diff_dst"), ("diff_src", "diff_weights"), direction="backward"),)

    def shapes(self, given: Shapes) -> Shapes:
        check_broadcasts("weights", given["weights"], given["src"])
        return {"dst": given["src"], "weights": given["weights"]}

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        check_float_types(tensors, INTEGERS if "dst" in tensors else ())
        src, weights = row_major(tensors["src"]), tensors["weights"]
        is_block_shared = any(weights.dims[dim] == 1 for dim, _ in src.inner_blocks)
        weights = row_major(weights) if is_block_shared else like(weights, src)
        return {n: like(md, weights if "weights" in n else src) for n, md in tensors.items()}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("src")))
        src, dst = tensors.view("src", axes), tensors.view("dst", axes)
        schedule.map(leaky, dst, src, tensors.operand("weights", axes), then=tensors.epilogue(dst))

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("src")))
        inputs = tensors.views(("src", "weights", "diff_dst"), axes)
        shared = [axis for axis in axes if inputs["weights"][axis].size == 1]

        def backward(src: Traced, weights: Traced, diff_dst: Traced) -> dict[str, Number]:
            return {
                "diff_src": where(src > 0, diff_dst, diff_dst * weights),
                "diff_weights": along.sum(where(src > 0, 0, diff_dst * src), shared),
            }

        plan_rows(schedule, backward, inputs, tensors.views(("diff_src", "diff_weights"), axes))

    def notation(self, shapes: Shapes) -> str:
        return spelled_dims(shapes["src"], shapes["weights"])
