"""`matmul`, with NumPy's rules for vectors and for broadcasting."""

from collections.abc import Set
from functools import partial
from math import prod

import numpy as np

from jitdnn.core.engine import Engine
from jitdnn.core.layout import Ints
from jitdnn.core.tags import MAX_RANK
from jitdnn.ops import _linear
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
from jitdnn.ops._packing import PackedWeight, Weight, unpacked
from jitdnn.primitives.matmul import matmul as matmul_primitive


def matmul(
    input: Weight, other: Weight, *, epilogue: EpilogueLike = None, out: Array | None = None
) -> Array:
    """`input @ other`. Leading axes broadcast, and a 1-D operand is a vector, as in NumPy."""
    values, packed = unpacked(other)
    a, b = floats("matmul", input=unpacked(input)[0], other=values)
    return forward(a, b, checked_epilogue("matmul", epilogue, a), out, packed=packed)


@gradient_of(matmul)
def _matmul_vjp(
    wanted: Set[str], input: object, other: object, epilogue: object, out: object
) -> tuple[Array, Pullback]:
    values, packed = unpacked(other)
    a, b = floats("matmul", input=unpacked(input)[0], other=values)

    def pullback(dy: Array) -> dict[str, Array | None]:
        return {
            "input": backward_input(dy, a, b) if "input" in wanted else None,
            "other": backward_other(dy, a, b) if "other" in wanted else None,
        }

    run = partial(forward, a, b, packed=packed)
    return differentiated(
        "matmul", run, pullback, checked_epilogue("matmul", epilogue, a), out, a.dtype
    )


def forward(
    a: Array,
    b: Array,
    epilogue: Epilogue = NO_EPILOGUE,
    out: object = None,
    *,
    packed: PackedWeight | None = None,
    dtype: DType | None = None,
) -> Array:
    shape, a_dims, b_dims, dims = _shapes(a, b)
    if packed is not None and b.ndim == 2:  # Only the inner product has a packed layout.
        return _linear.forward(a, b.T, None, epilogue, out, packed=packed, dtype=dtype, op="matmul")
    if not a.ndim == b.ndim > 1:
        a, b = a.reshape(a_dims), b.reshape(b_dims)
    operands = epilogue.viewed("matmul", shape, dims) if epilogue.operands else ()
    call = _plan(a, b, dims, a.dtype if dtype is None else dtype, epilogue.function, *operands)
    return call.result("matmul", shape, out, a, b, *operands)


def backward_input(dy: Array, a: Array, b: Array) -> Array:
    _, a_dims, b_dims, dims = _shapes(a, b)
    return _summed_product(dy.reshape(dims), b.reshape(b_dims).mT, a_dims, a.dtype).reshape(a.shape)


def backward_other(dy: Array, a: Array, b: Array) -> Array:
    _, a_dims, b_dims, dims = _shapes(a, b)
    return _summed_product(a.reshape(a_dims).mT, dy.reshape(dims), b_dims, b.dtype).reshape(b.shape)


def _summed_product(left: Array, right: Array, dims: Ints, dtype: DType) -> Array:
    """`left @ right`, summed over the batch axes where `dims` has 1.

    Those axes join the one that the product sums over anyway, so no larger result is ever made.
    """
    batch = range(len(dims) - 2)
    summed = [axis for axis in batch if dims[axis] == 1 and left.shape[axis] != 1]
    kept = [axis for axis in batch if axis not in summed]
    terms = prod(left.shape[axis] for axis in summed) * left.shape[-1]
    left_dims = *(left.shape[axis] for axis in kept), dims[-2], terms
    right_dims = *(right.shape[axis] for axis in kept), terms, dims[-1]
    return forward(
        left.transpose(*kept, -2, *summed, -1).reshape(left_dims),
        right.transpose(*kept, *summed, -2, -1).reshape(right_dims),
        dtype=dtype,
    )


@per_shape
def _shapes(a: Array, b: Array) -> tuple[Ints, Ints, Ints, Ints]:
    """The result's shape; then both operands and the result as stacks of matrices of one rank."""
    operands = f"input has shape {a.shape} and other {b.shape}"
    if not (1 <= a.ndim <= MAX_RANK and 1 <= b.ndim <= MAX_RANK):
        raise refusal("matmul", f"{operands}, but each needs 1 to {MAX_RANK} axes")
    rank = max(a.ndim, b.ndim, 2)
    a_dims, b_dims = (
        (1,) * (rank - len(dims)) + dims
        for dims in (a.shape, b.shape if b.ndim > 1 else (*b.shape, 1))
    )
    if a_dims[-1] != b_dims[-2]:
        raise refusal(
            "matmul", f"{operands}, but the summed axes differ: {a_dims[-1]} and {b_dims[-2]}"
        )
    try:
        batch = np.broadcast_shapes(a_dims[:-2], b_dims[:-2])
    except ValueError:
        raise refusal("matmul", f"{operands}, whose leading axes do not broadcast") from None
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    return shape, a_dims, b_dims, (*batch, a_dims[-2], b_dims[-1])


@per_shape
def _plan(
    a: Array, b: Array, dims: Ints, dtype: DType, function: Function, *operands: Array
) -> Call:
    kind = matmul_primitive
    desc = kind.desc(describe(a), describe(b), dense(dims, dtype))
    return Call(kind, kind.primitive_desc(desc, attributes(function, operands), Engine()))
