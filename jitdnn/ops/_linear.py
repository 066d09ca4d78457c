"""`linear`, on the inner product."""

from collections.abc import Set
from functools import partial
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import Engine
from jitdnn.core.enums import prop_kind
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
from jitdnn.ops._gradients import Pullback, gradient_of
from jitdnn.ops._layouts import dense, describe
from jitdnn.ops._packing import PackedWeight, Weight, describe_weight, unpacked
from jitdnn.primitives.inner_product import (
    inner_product_backward_data,
    inner_product_backward_weights,
    inner_product_forward,
)


def linear(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    epilogue: EpilogueLike = None,
    out: Array | None = None,
) -> Array:
    """`input @ weight.T + bias`, for input (..., in), weight (out, in) and bias (out,)."""
    values, packed = unpacked(weight)
    x, w, b = floats("linear", ("bias",), input=input, weight=values, bias=bias)
    return forward(x, w, b, checked_epilogue("linear", epilogue, x), out, packed=packed)


@gradient_of(linear)
def _linear_vjp(
    wanted: Set[str], input: object, weight: object, bias: object, epilogue: object, out: object
) -> tuple[Array, Pullback]:
    values, packed = unpacked(weight)
    x, w, b = floats("linear", ("bias",), input=input, weight=values, bias=bias)

    def pullback(dy: Array) -> dict[str, Array | None]:
        dx = backward_data(dy, w) if "input" in wanted else None
        if wanted.isdisjoint(("weight", "bias")):
            return {"input": dx}
        dw, db = backward_weights(dy, x, w, "bias" in wanted)
        if db is not None and db.size != b.size:  # One value served every output.
            column = dy.reshape(-1, 1)
            db = backward_weights(column, column, _zeros(w, 1, 1), True)[1]
        return {"input": dx, "weight": dw, "bias": None if db is None else db.reshape(b.shape)}

    run = partial(forward, x, w, b, packed=packed)
    return differentiated(
        "linear", run, pullback, checked_epilogue("linear", epilogue, x), out, x.dtype
    )


def forward(
    x: Array,
    w: Array,
    b: Array | None,
    epilogue: Epilogue = NO_EPILOGUE,
    out: object = None,
    *,
    packed: PackedWeight | None = None,
    dtype: DType | None = None,
    op: str = "linear",
) -> Array:
    if x.ndim == 0 or w.ndim not in (1, 2) or x.shape[-1] != w.shape[-1]:
        raise _mismatch(x, w)
    if b is not None and b.shape != w.shape[:-1]:
        if w.ndim == 1 or b.shape not in ((), (1,), (1, 1), (1, len(w))):
            raise refusal(
                op, f"bias has shape {b.shape}, but weight {w.shape} needs {w.shape[:-1]}"
            )
        b = np.ascontiguousarray(np.broadcast_to(b.reshape(-1), len(w)))
    shape = x.shape[:-1] + w.shape[:-1]
    if w.ndim == 1:
        w, b = w[None], b if b is None else b[None]
    x = _rows(x)
    if not w.size:
        x, w, packed = _zeros(x, len(x), 1), _zeros(w, len(w), 1), None
        if not w.size:  # With no outputs, any problem with an empty result will do.
            x, w, b = x[:0], _zeros(w, 1, 1), None
    operands = epilogue.viewed(op, shape, (len(x), len(w))) if epilogue.operands else ()
    dtype = x.dtype if dtype is None else dtype
    call, layout = _plan_forward(x, w, b, dtype, packed is not None, epilogue.function, *operands)
    weights = w if packed is None else packed._laid_out(w, layout)
    return call.result(op, shape, out, x, weights, b, *operands)


def backward_data(dy: Array, w: Array) -> Array:
    shape = dy.shape[: dy.ndim - w.ndim + 1] + w.shape[-1:]
    if not w.size:
        return _zeros(w, *shape)
    dy, w = _rows(dy if w.ndim == 2 else dy[..., None]), _rows(w)
    return _plan_backward_data(dy, w).result("linear", shape, None, dy, w)


def backward_weights(dy: Array, x: Array, w: Array, has_bias: bool) -> tuple[Array, Array | None]:
    """The gradients of the weights and the bias. Only the shape of `w` matters."""
    dy, x = _rows(dy if w.ndim == 2 else dy[..., None]), _rows(x)
    if not dy.shape[1]:
        return _zeros(w, *w.shape), _zeros(w, 0) if has_bias else None
    x = x if w.size else _zeros(x, len(x), 1)
    dw, *db = _plan_backward_weights(x, dy, has_bias)(x, dy)
    dw = dw.reshape(w.shape) if w.size else _zeros(w, *w.shape)
    return dw, db[0].reshape(w.shape[:-1]) if db else None


def _rows(array: Array) -> Array:
    return array if array.ndim == 2 else array.reshape(prod(array.shape[:-1]), array.shape[-1])


def _zeros(model: Array, *shape: int) -> Array:
    return np.zeros(shape, model.dtype)


def _mismatch(x: Array, w: Array) -> Exception:
    if w.ndim not in (1, 2):
        return refusal("linear", f"weight has shape {w.shape}, but must be (out, in) or (in,)")
    is_swapped = w.ndim == 2 and x.shape[-1:] == w.shape[:1]
    return refusal(
        "linear",
        f"input has shape {x.shape}, but weight {w.shape} needs its last axis to be {w.shape[-1]}"
        + "; weight is (out, in), so pass weight.T" * is_swapped,
    )


@per_shape
def _plan_forward(
    x: Array,
    w: Array,
    b: Array | None,
    dtype: DType,
    is_packed: bool,
    function: Function,
    *operands: Array,
) -> tuple[Call, MemoryDesc]:
    kind, y = inner_product_forward, dense((len(x), len(w)), dtype)
    desc = kind.desc(prop_kind.forward, describe(x), describe_weight(w, is_packed), describe(b), y)
    pd = kind.primitive_desc(desc, attributes(function, operands), Engine())
    return Call(kind, pd), pd.weights_desc()


@per_shape
def _plan_backward_data(dy: Array, w: Array) -> Call:
    kind = inner_product_backward_data
    desc = kind.desc(dense((len(dy), w.shape[1]), w.dtype), describe(w), describe(dy))
    return Call(kind, kind.primitive_desc(desc, Engine()))


@per_shape
def _plan_backward_weights(x: Array, dy: Array, has_bias: bool) -> Call:
    kind, outputs = inner_product_backward_weights, dy.shape[1]
    dw, db = dense((outputs, x.shape[1]), x.dtype), dense((outputs,), x.dtype) if has_bias else None
    return Call(kind, kind.primitive_desc(kind.desc(describe(x), dw, db, describe(dy)), Engine()))
