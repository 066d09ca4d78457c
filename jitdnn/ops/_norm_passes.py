"""The stateless passes of the normalizations. Each fills the arrays that it is given."""

from functools import cache

import numpy as np

from jitdnn.ops._arguments import Array
from jitdnn.ops._routines import laid_out_like, run
from jitdnn.primitives.routines import norms
from jitdnn.primitives.routines.norms import Axes


@cache
def batch_axes(rank: int) -> Axes:
    return Axes(rank, statistics=(1,), weight=(1,))


def normalize_forward(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    y: Array,
    mean: Array,
    variance: Array,
    axes: Axes,
    eps: float,
    is_given: bool,
) -> None:
    """Reads the mean and the biased variance if they are given, and otherwise writes them."""
    inputs, outputs = {"src": x, "weight": weight, "bias": bias}, {"dst": y}
    (inputs if is_given else outputs).update(means=mean, variances=variance)
    run(norms.normalize, (axes, eps, is_given, False), inputs, outputs)


def normalize_backward(
    dy: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    dx: Array,
    dweight: Array | None,
    dbias: Array | None,
    axes: Axes,
    eps: float,
    is_given: bool,
) -> None:
    """`dweight` and `dbias` are both arrays, or both None."""
    inputs = {"src": x, "diff_dst": laid_out_like(dy, x), "weight": weight}
    inputs.update(means=mean, variances=variance)
    outputs = {"diff_src": dx, "diff_weight": dweight, "diff_bias": dbias}
    run(norms.normalize, (axes, eps, is_given, True), inputs, outputs)


def update_running(
    running_mean: Array,
    running_var: Array,
    mean: Array,
    variance: Array,
    momentum: float,
    count: int,
) -> None:
    """Blends in statistics over `count` values each: one for each channel, or rows of those."""
    means, variances = (each if each.ndim == 2 else each[None] for each in (mean, variance))
    enters = momentum / len(means)
    shares = np.array([1 - momentum, enters, enters * count / (count - 1)])
    inputs = {"means": means, "variances": variances, "shares": shares}
    outputs = {"running_mean": running_mean, "running_variance": running_var}
    run(norms.update_running, (), inputs, outputs)


def local_response_pass(
    x: Array, dy: Array | None, result: Array, size: int, alpha: float, beta: float, k: float
) -> None:
    """The result is the output or, given `dy`, the gradient of the input."""
    inputs = {"source": x, "gradient": dy}
    run(norms.local_response, (x.ndim, size, alpha, beta, k), inputs, {"result": result})
