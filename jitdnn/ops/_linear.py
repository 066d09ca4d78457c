"""`linear` and `matmul`."""

from functools import lru_cache
from math import prod
from typing import Any

from numpy.typing import ArrayLike

from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.core.tags import MAX_RANK
from jitdnn.graph.arrays.shaping import broadcast_to
from jitdnn.graph.quantized_weight import QuantizedWeight, parts_of
from jitdnn.graph.tracer import Tracer
from jitdnn.operators import eager
from jitdnn.operators.inner_product import InnerProduct
from jitdnn.operators.matmul import MatMul
from jitdnn.operators.operator import Operator
from jitdnn.operators.reduction import Reduction
from jitdnn.ops._apply import remembered
from jitdnn.ops._arguments import Array, floats, refusal
from jitdnn.ops._epilogue import EpilogueLike, apply_product
from jitdnn.ops._gradients import differentiable
from jitdnn.ops._packing import Weight, snapshot
from jitdnn.ops._tape import Tracked, plain

_INNER_PRODUCT, _MATMUL = InnerProduct(), MatMul()


@differentiable("input", "weight", "bias")
def linear(
    input: ArrayLike,
    weight: Weight | QuantizedWeight,
    bias: ArrayLike | None = None,
    *,
    epilogue: EpilogueLike = None,
    out: Array | None = None,
) -> Array:
    """`input @ weight.T + bias`, for input (..., in), weight (out, in) and bias (out,)."""
    operator: Operator = _INNER_PRODUCT
    if type(w := plain(weight)) is QuantizedWeight:
        x, b = floats("linear", ("bias",), input=input, bias=bias)
        operator, weights = parts_of(w)
    else:
        x, w, b = floats("linear", ("bias",), input=input, weight=snapshot(weight), bias=bias)
        weights = {"weights": w.reshape(1, w.size) if w.ndim == 1 else w}
    x_shape, w_shape = x.shape, w.shape
    if len(w_shape) not in (1, 2) or x_shape[-1:] != w_shape[-1:]:
        raise _mismatch(x_shape, w_shape)
    if b is not None and b.shape != w_shape[:-1]:
        if len(w_shape) == 1 or b.shape not in ((), (1,), (1, 1), (1, w.shape[0])):
            raise refusal(
                "linear", f"bias has shape {b.shape}, but weight {w.shape} needs {w.shape[:-1]}"
            )
        b = b.reshape(-1) if b.size == w.shape[0] else _repeated(b.reshape(1), w.shape[0])
    shape = x_shape[:-1] + w_shape[:-1]
    if len(w_shape) == 1 and b is not None:
        b = b.reshape(1)
    tensors = {"src": _rows(x), **weights, "bias": b}
    return apply_product("linear", operator, tensors, epilogue, out, shape)


@differentiable("input", "other")
def matmul(
    input: Weight, other: Weight, *, epilogue: EpilogueLike = None, out: Array | None = None
) -> Array:
    """`input @ other`. Leading axes broadcast, and a 1-D operand is a vector, as in NumPy."""
    a, b = floats("matmul", input=snapshot(input), other=snapshot(other))
    shape, a_dims, b_dims = remembered(_matmul_shapes, a, b)(a.shape, b.shape)
    if type(b) is eager.Constant and b.ndim == 2:  # Only the inner product packs weights.
        tensors = {"src": _rows(a), "weights": b.swapaxes(0, 1)}
        return apply_product("matmul", _INNER_PRODUCT, tensors, epilogue, out, shape)
    if not a.ndim == b.ndim > 1:
        a, b = a.reshape(a_dims), b.reshape(b_dims)
    return apply_product("matmul", _MATMUL, {"src": a, "weights": b}, epilogue, out, shape)


def _rows(x: Any) -> Any:
    return x if x.ndim == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _repeated(value: Any, count: int) -> Any:
    if type(value) is Tracer:
        return broadcast_to(value, count)
    copies = plain(value).repeat(count)
    if type(value) is not Tracked:
        return copies
    return value.derived(copies, lambda dy: eager.apply(Reduction((0,)), {"src": dy})["dst"])


def _mismatch(x: Ints, w: Ints) -> Exception:
    if len(w) not in (1, 2):
        return refusal("linear", f"weight has shape {w}, but must be (out, in) or (in,)")
    complaint = f"input has shape {x}, but weight {w} needs its last axis to be {w[-1]}"
    if len(w) == 2 and x[-1:] == w[:1]:
        complaint += "; weight is (out, in), so pass weight.T"
    return refusal("linear", complaint)


@lru_cache(maxsize=1024)
def _matmul_shapes(a: Ints, b: Ints) -> tuple[Ints, Ints, Ints]:
    """The result's shape, and then both operands as stacks of matrices of one rank."""
    operands = f"input has shape {a} and other {b}"
    if not (1 <= len(a) <= MAX_RANK and 1 <= len(b) <= MAX_RANK):
        raise refusal("matmul", f"{operands}, but each needs 1 to {MAX_RANK} axes")
    rank, matrices = max(len(a), len(b), 2), (a, b if len(b) > 1 else (*b, 1))
    a_dims, b_dims = ((1,) * (rank - len(dims)) + dims for dims in matrices)
    if a_dims[-1] != b_dims[-2]:
        raise refusal(
            "matmul", f"{operands}, but the summed axes differ: {a_dims[-1]} and {b_dims[-2]}"
        )
    batch = broadcast_dims(a_dims[:-2], b_dims[:-2])
    if batch is None:
        raise refusal("matmul", f"{operands}, whose leading axes do not broadcast")
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ()), a_dims, b_dims
