"""The gradient of a linear layer's weights, as that of a convolution with one tap.

That step reads the source in place and sums the bias as it goes, where a matrix product takes a
pass for each. Here the axes are batch, feature and output.
"""

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.view import Axis, View
from jitdnn.kernels import costs
from jitdnn.kernels.convolution.layer import Layer
from jitdnn.kernels.convolution.weight_gradient_planner import plan_weight_gradient
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.product.planner import is_product_forced
from jitdnn.kernels.register_tiles import most_rows, panel_vectors
from jitdnn.kernels.schedule import Schedule

# How much slower a step along K may be in place than on a packed source.
_TOLERANCE = 1.05


def suits_linear_gradient(schedule: Schedule, src: View, dst: View, weights: View) -> bool:
    """Whether the weights lie in panels, and the data in rows that are cheap to step through.

    A plan that names a form of the matrix product gets that product.
    """
    has_blocks = any(axis.blocks for view in (src, dst) for axis in view.axes.values())
    has_rows = src["feature"].step == dst["output"].step == 1 and not has_blocks
    if not (has_rows and weights["output"].blocks and schedule.elements(src)):
        return False
    if is_product_forced(schedule, src, dst, weights, axes=("feature", "output", "batch")):
        return False
    target, vectors = schedule.target, panel_vectors(schedule.target)
    step = costs.micro_kernel_cycles(target, most_rows(target, vectors), vectors)
    # A row's length stands in for its stride, which may vary within a size class.
    pitch = schedule.value(src["feature"].size) * src.dtype.itemsize
    return costs.striding_cycles(target, step, pitch) <= _TOLERANCE * step


def plan_linear_gradient(
    schedule: Schedule, src: View, dst: View, weights: View, bias: View | None
) -> None:
    rows, one = src["batch"].size, Axis(1, 0)
    window = Window("width", rows, rows, taps=1, stride=1, dilation=1, padding=0)
    src, dst = (view.renamed(batch="width").with_axes(batch=one, group=one) for view in (src, dst))
    weights = weights.with_axes(group=one, **{window.tap: one})
    src, weights = (view.renamed(feature="input") for view in (src, weights))
    bias = bias and bias.with_axes(group=one)
    plan_weight_gradient(schedule, Layer((window,), src, weights, dst, bias, Epilogue()))
