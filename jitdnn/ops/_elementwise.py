"""What the activations share, and softmax, PReLU, dropout and `stop_gradient`."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.data_types import wide_type
from jitdnn.core.errors import checked_number
from jitdnn.core.layout import Ints
from jitdnn.core.tags import MAX_RANK
from jitdnn.core.traced_math import where
from jitdnn.core.tracing import Formula
from jitdnn.graph.arrays.computing import compute
from jitdnn.graph.arrays.shaping import viewed
from jitdnn.graph.tracer import Tracer, active
from jitdnn.operators.elementwise import Elementwise
from jitdnn.operators.prelu import leaky
from jitdnn.operators.softmax import Softmax
from jitdnn.operators.views import Alias
from jitdnn.ops._apply import apply
from jitdnn.ops._arguments import (
    Array,
    check_rank,
    checked_out,
    floats,
    integer,
    refusal,
)
from jitdnn.ops._composed import Composed
from jitdnn.ops._gradients import differentiable
from jitdnn.ops._tape import plain
from jitdnn.ops._trees import mapped

_IDENTITY = Elementwise(Formula.of(lambda x: x, 1))
# The noise is uniform from 0 to 1. The two numbers are operands, so that they compile nothing.
_DROPOUT = Elementwise(
    Formula.of(lambda x, noise, p, scale: x * where(noise < p, 0, scale), 4), operand_count=3
)


@differentiable("input")
def softmax(input: ArrayLike, dim: int, *, out: Array | None = None) -> Array:
    """exp(input) / sum(exp(input)) along `dim`, without overflow."""
    return _softmax("softmax", input, dim, out)


@differentiable("input")
def log_softmax(input: ArrayLike, dim: int, *, out: Array | None = None) -> Array:
    """input - log(sum(exp(input))) along `dim`, without overflow."""
    return _softmax("log_softmax", input, dim, out)


@differentiable("input", "weight")
def prelu(input: ArrayLike, weight: ArrayLike, *, out: Array | None = None) -> Array:
    """input where it is positive, and else weight * input: one weight, or one for each channel."""
    op = "prelu"
    x, w = floats(op, input=input, weight=weight)
    check_rank(op, x, 0)
    channels = x.shape[1] if x.ndim > 1 else 1
    if w.ndim > 1 or w.size not in (1, channels):
        raise refusal(op, f"weight has shape {w.shape}, but input needs (1,) or ({channels},)")
    return _PRELU(None, x, w, out=out)


def _leaky(settings: None, x: Any, weight: Any) -> Any:
    slopes = weight.reshape([weight.size if axis == 1 else 1 for axis in range(x.ndim)])
    return compute("prelu", leaky, x, slopes, dtype=x.dtype)


_PRELU = Composed("prelu", _leaky)


@differentiable("input")
def dropout(
    input: ArrayLike,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rng: np.random.Generator | int | None = None,
    out: Array | None = None,
) -> Array:
    """In training, zeroes each element with probability `p`, and divides the rest by 1 - p.

    `rng` is a Generator, which advances, or a seed. With the shape, it alone decides the mask.
    """
    op = "dropout"
    (x,) = floats(op, input=input)
    if not 0 <= (p := checked_number(f"{op}: p", p)) <= 1:
        raise refusal(op, f"p is {p}, but must be from 0 to 1")
    out = inplace_or_out(op, plain(input), inplace, out)
    if not training or not p:
        return apply_elementwise(op, _IDENTITY, x, out=out)
    if out is not None and type(x) is not Tracer:  # A refused call must not advance the generator.
        checked_out(op, out, x.shape, x.dtype)
    noise = _noise(rng, x.shape)
    scale, ones = 1 / (1 - p) if p < 1 else 0, (1,) * x.ndim
    settings = (np.full(ones, each, wide_type(x.dtype)) for each in (np.float32(p), scale))
    return apply_elementwise(op, _DROPOUT, x, noise, *settings, out=out)


def stop_gradient(input: Any) -> Any:
    """`input` itself, as a value that no gradient passes through. It may nest, as `jit` allows."""
    return mapped(_stopped, input)


def _stopped(leaf: Any) -> Any:
    if type(leaf) is not Tracer:
        return leaf
    stopped = viewed(leaf, Alias(passes_gradient=False)).as_view_of(leaf)
    stopped.is_weak = leaf.is_weak
    return stopped


def apply_elementwise(op: str, operator: Elementwise, x: Any, *operands: Array, out: Any) -> Array:
    arrays = [x, *operands]
    if not 1 <= x.ndim <= MAX_RANK:
        arrays = [each.reshape(-1) for each in arrays]
    return apply(op, operator, dict(zip(operator.inputs, arrays, strict=True)), out, x.shape)[0]


def _softmax(op: str, input: object, dim: Any, out: object) -> Array:
    (x,) = floats(op, input=input)
    check_rank(op, x, 0)
    shape, rank = x.shape, max(x.ndim, 1)
    if not -rank <= (dim := integer(op, "dim", dim, -(2**31))) < rank:
        raise refusal(op, f"dim is {dim}, but input has shape {shape}")
    dim %= rank
    if x.flags.c_contiguous:  # Any number of rows then shares a kernel.
        x = x.reshape(prod(shape[:dim]), prod(shape[dim : dim + 1]), prod(shape[dim + 1 :]))
        dim = 1
    return apply(op, Softmax.of(dim, op == "log_softmax"), {"src": x}, out, shape)[0]


def _noise(rng: Any, shape: Ints) -> Any:
    """In a traced function it is drawn again for each call, as it would be without `jit`."""
    generator, trace = _generator(rng), active.get()
    if trace is None or isinstance(rng, int | np.integer):
        return generator.random(shape, np.float32)
    sizes = tuple(map(int, shape))
    return trace.hidden_input(
        sizes, np.dtype(np.float32), None, lambda: generator.random(sizes, np.float32)
    )


def _generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise refusal(
            "dropout", f"rng is {rng!r}, but must be a NumPy Generator, a seed from 0 up, or None"
        ) from None


def inplace_or_out(op: str, input: object, inplace: object, out: Any) -> Any:
    if not inplace:
        return out
    if out is not None:
        raise refusal(op, "takes inplace or out, but not both")
    if type(input) is Tracer:  # The op refuses it.
        return input
    if not isinstance(input, np.ndarray) or not input.flags.writeable:
        raise refusal(op, "inplace needs input to be a writable NumPy array")
    return input
