"""Sums, extremes, products and norms along some dims."""

import math
from dataclasses import dataclass

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.target import Target
from jitdnn.core import traced_reductions as along
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.layout import Ints
from jitdnn.core.traced_math import maximum
from jitdnn.core.tracing import Number, Traced
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import any_axes, like, row_major, spelled_dims
from jitdnn.operators.operator import AnyShape, Descs, Shapes
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import INTEGERS, check_float_types

# Each with its result for no elements.
PLAIN = {
    Algorithm.reduction_max: (along.maximum, -math.inf),
    Algorithm.reduction_min: (along.minimum, math.inf),
    Algorithm.reduction_sum: (along.sum, 0),
    Algorithm.reduction_mul: (along.product, 1),
    Algorithm.reduction_mean: (along.mean, math.nan),
}
# How each joins the sum of powers with eps, and whether it then takes the root.
NORMS = {
    Algorithm.reduction_norm_lp_max: (maximum, True),
    Algorithm.reduction_norm_lp_sum: (Traced.__add__, True),
    Algorithm.reduction_norm_lp_power_p_max: (maximum, False),
    Algorithm.reduction_norm_lp_power_p_sum: (Traced.__add__, False),
}


@dataclass(frozen=True)
class Reduction(AnyShape):
    """Reduces src along `dims`, where dst has a size of 1. Only the norms have `p` and `eps`."""

    dims: Ints
    algorithm: Algorithm = Algorithm.reduction_sum
    p: float = 1
    eps: float = 0

    kind = name = "reduction"
    direction = "undef"
    takes_epilogue = True

    def shapes(self, given: Shapes) -> Shapes:
        return {"dst": tuple(1 if dim in self.dims else n for dim, n in enumerate(given["src"]))}

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        check_float_types(tensors, INTEGERS)
        src = row_major(tensors["src"])
        is_block_reduced = any(dim in self.dims for dim, _ in src.inner_blocks)
        dst = row_major(tensors["dst"]) if is_block_reduced else like(tensors["dst"], src)
        return {"src": src, "dst": dst}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("src")))
        src, dst = tensors.view("src", axes), tensors.view("dst", axes)
        over = [axes[dim] for dim in self.dims]
        is_empty = any(src[axis].size == 0 for axis in over)

        def reduced(src: Traced) -> dict[str, Number]:
            if self.algorithm in PLAIN:
                reduce, of_nothing = PLAIN[self.algorithm]
                return {"dst": of_nothing if is_empty else reduce(src, over)}
            join, takes_root = NORMS[self.algorithm]
            total = join(along.sum(abs(src) ** self.p, over), self.eps)
            return {"dst": total ** (1 / self.p) if takes_root else total}

        dtype = compute_type(src.dtype, dst.dtype)
        plan_rows(schedule, reduced, {"src": src}, {"dst": dst}, tensors.epilogue(dst), dtype)

    def notation(self, shapes: Shapes) -> str:
        return spelled_dims(shapes["src"], shapes["dst"])


def unit_dims(shape: Ints) -> Ints:
    """The dims along which a tensor of this shape broadcasts, and so its gradient is summed."""
    return tuple(dim for dim, size in enumerate(shape) if size == 1)
