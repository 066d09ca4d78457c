"""`conv` and `conv_transpose`, in one to three dimensions."""

from collections.abc import Sequence, Set
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import Engine
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import prop_kind
from jitdnn.core.errors import UnimplementedError
from jitdnn.core.layout import Ints
from jitdnn.ops._arguments import Array, DType, floats, refusal
from jitdnn.ops._calls import Call, per_shape
from jitdnn.ops._epilogue import (
    NO_EPILOGUE,
    Epilogue,
    EpilogueLike,
    Function,
    attributes,
    checked_epilogue,
    differentiated,
)
from jitdnn.ops._geometry import Geometry, geometry, result_shape
from jitdnn.ops._gradients import Pullback, gradient_of
from jitdnn.ops._layouts import allocator, dense, dense_like, describe
from jitdnn.ops._packing import PackedWeight, Weight, describe_weight, unpacked
from jitdnn.primitives.convolution import classes

Sizes = int | Sequence[int]
Method = Literal["auto", "direct", "winograd"]

# For each direction, the primitive of a convolution and that of a transposed one.
_FORWARD = classes.convolution_forward, classes.deconvolution_forward
_BACKWARD_DATA = classes.convolution_backward_data, classes.deconvolution_backward_data
_BACKWARD_WEIGHTS = classes.convolution_backward_weights, classes.deconvolution_backward_weights


def conv(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | Literal["same", "valid"] = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    algorithm: Method = "auto",
    epilogue: EpilogueLike = None,
    out: Array | None = None,
) -> Array:
    """PyTorch's `conv1d`, `conv2d` or `conv3d`, as the rank of the weights implies.

    The input is ([batch,] in, space...), weight (out, in / groups, kernel...) and bias (out,).

    `algorithm="auto"` may choose Winograd, in which a NaN, an infinity or a huge input also spoils
    nearby outputs whose windows do not hold it. `algorithm="direct"` rules that out, and
    `JITDNN_CONV_ALGORITHM=direct` does so for the whole process.
    """
    values, packed = unpacked(weight)
    x, w, b = floats("conv", ("bias",), input=input, weight=values, bias=bias)
    g = geometry(w.shape, stride, padding, dilation, groups, algorithm)
    return forward(x, w, b, g, checked_epilogue("conv", epilogue, x), out, packed=packed)


def conv_transpose(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | Literal["same", "valid"] = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    algorithm: Method = "auto",
    epilogue: EpilogueLike = None,
    out: Array | None = None,
) -> Array:
    """PyTorch's `conv_transpose1d`, `2d` or `3d`, as the rank of the weights implies.

    The input is ([batch,] in, space...), weight (in, out / groups, kernel...) and bias (out,).
    As in `conv`, `algorithm="auto"` may choose Winograd.
    """
    values, packed = unpacked(weight)
    x, w, b = floats("conv_transpose", ("bias",), input=input, weight=values, bias=bias)
    settings = stride, padding, dilation, groups, algorithm
    g = geometry(w.shape, *settings, transposed=True, output_padding=output_padding)
    return forward(x, w, b, g, checked_epilogue(g.op, epilogue, x), out, packed=packed)


def _vjp(
    op: str,
    wanted: Set[str],
    input: object,
    weight: object,
    bias: object,
    epilogue: object,
    out: object,
    **settings: Any,
) -> tuple[Array, Pullback]:
    values, packed = unpacked(weight)
    x, w, b = floats(op, ("bias",), input=input, weight=values, bias=bias)
    g = geometry(w.shape, transposed=op == "conv_transpose", **settings)

    def pullback(dy: Array) -> dict[str, Array | None]:
        dx = backward_data(dy, x, w, g) if "input" in wanted else None
        if wanted.isdisjoint(("weight", "bias")):
            return {"input": dx}
        dw, db = backward_weights(dy, x, w, g, "bias" in wanted)
        return {"input": dx, "weight": dw, "bias": db}

    run = partial(forward, x, w, b, g, packed=packed)
    return differentiated(op, run, pullback, checked_epilogue(op, epilogue, x), out, x.dtype)


gradient_of(conv)(partial(_vjp, "conv"))
gradient_of(conv_transpose)(partial(_vjp, "conv_transpose"))


def forward(
    x: Array,
    w: Array,
    b: Array | None,
    g: Geometry,
    epilogue: Epilogue = NO_EPILOGUE,
    out: object = None,
    *,
    packed: PackedWeight | None = None,
    dtype: DType | None = None,
) -> Array:
    missing_axes = w.ndim - x.ndim
    x, operands = _batched(x, w, g), []
    if epilogue.operands:
        dims = _result_shape(x, w, b, g)
        operands = epilogue.viewed(g.op, dims[missing_axes:], dims)
    settings = g, x.dtype if dtype is None else dtype, packed is not None, epilogue.function
    call, dims, layout = _plan_forward(x, w, b, *settings, *operands)
    weights = _grouped(w, g) if packed is None else packed._laid_out(_grouped(w, g), layout)
    return call.result(g.op, dims[missing_axes:], out, x, weights, b, *operands)


def backward_data(dy: Array, x: Array, w: Array, g: Geometry) -> Array:
    """The gradient of the input. Only the shape and layout of `x` matter."""
    dy = _batched(dy, w, g)
    call = _plan_backward_data(dy, _batched(x, w, g), w, g)
    return call.result(g.op, x.shape, None, dy, _grouped(w, g))


def backward_weights(
    dy: Array, x: Array, w: Array, g: Geometry, has_bias: bool
) -> tuple[Array, Array | None]:
    """The gradients of the weights and the bias. Only the shape and layout of `w` matter."""
    dy, x = _batched(dy, w, g), _batched(x, w, g)
    call, allocate = _plan_backward_weights(dy, x, w, g, has_bias)
    dw, db = allocate(), [np.empty(dy.shape[1], w.dtype)] if has_bias else []
    call.run(x, dy, _grouped(dw, g), *db)
    return dw, db[0] if db else None


def _batched(data: Array, w: Array, g: Geometry) -> Array:
    if data.ndim == w.ndim:
        return data
    if data.ndim == w.ndim - 1:
        return data[None]
    raise refusal(
        g.op,
        f"input has shape {data.shape}, but weight {w.shape} needs {w.ndim} axes, "
        f"or {w.ndim - 1} without a batch",
    )


def _grouped(w: Array, g: Geometry) -> Array:
    """A view of PyTorch's weights as DNNL's: ([groups,] out, in, kernel...)."""
    if g.groups == 1:
        return w.swapaxes(0, 1) if g.transposed else w
    w = w.reshape(g.groups, -1, *w.shape[1:])
    return w.swapaxes(1, 2) if g.transposed else w


_result_shape = per_shape(result_shape)


@per_shape
def _plan_forward(
    x: Array,
    w: Array,
    b: Array | None,
    g: Geometry,
    dtype: DType,
    is_packed: bool,
    function: Function,
    *operands: Array,
) -> tuple[Call, Ints, MemoryDesc]:
    y = dense_like(x, result_shape(x, w, b, g), dtype)
    tensors = describe(x), describe_weight(_grouped(w, g), is_packed), describe(b), y
    call = _plan(_FORWARD, g, tensors, attributes(function, operands))
    return call, y.dims, call.pd.weights_desc()


@per_shape
def _plan_backward_data(dy: Array, x: Array, w: Array, g: Geometry) -> Call:
    return _plan(_BACKWARD_DATA, g, (dense_like(x), describe(_grouped(w, g)), describe(dy)))


@per_shape
def _plan_backward_weights(
    dy: Array, x: Array, w: Array, g: Geometry, has_bias: bool
) -> tuple[Call, Any]:
    allocate, db = allocator(dense_like(w)), dense(dy.shape[1:2], w.dtype) if has_bias else None
    tensors = describe(x), describe(_grouped(allocate(), g)), db, describe(dy)
    return _plan(_BACKWARD_WEIGHTS, g, tensors), allocate


def _plan(kinds: Any, g: Geometry, tensors: Sequence[object], attr: object = None) -> Call:
    kind = kinds[g.transposed]
    family = "deconvolution" if g.transposed and g.algorithm != "auto" else "convolution"
    leading: list[object] = [prop_kind.forward] if kinds is _FORWARD else []
    leading.append(Algorithm[f"{family}_{g.algorithm}"])
    gaps = [step - 1 for step in g.dilation]
    desc = kind.desc(*leading, *tensors, g.stride, gaps, g.before, g.after)
    try:
        return Call(kind, kind.primitive_desc(desc, attr, Engine()))
    except UnimplementedError as failure:
        obstacle = failure.message.partition(": ")[2]
        raise UnimplementedError(f"{g.op}: with algorithm={g.algorithm!r}, {obstacle}") from None
