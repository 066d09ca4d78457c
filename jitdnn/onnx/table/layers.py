"""Products and convolutions."""

from typing import Any

import numpy as np

from jitdnn import ops
from jitdnn.core.data_types import is_float
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.onnx.table.windows import WINDOW, Sliding, padding_of
from jitdnn.onnx.translation import translates
from jitdnn.onnx.values import check_broadcast
from jitdnn.operators.convolution import Convolution
from jitdnn.runtime.settings import convolution_algorithm


@translates("MatMul")
def matmul(a: Any, b: Any) -> Any:
    return np.matmul(a, b, dtype=a.dtype)


@translates("Gemm")
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    if is_float(a.dtype) and alpha == beta == 1 and c is not None and c.shape == b.shape[1:]:
        return ops.linear(a, b.T, c)
    product = matmul(a, b) if alpha == 1 else alpha * matmul(a, b)
    if c is not None and beta != 0:
        check_broadcast("input C", c, product.shape)
        product = product + (c if beta == 1 else beta * c)
    return product.astype(a.dtype, copy=False)


@translates("Einsum")
def einsum(*operands: Any, equation: str) -> Any:
    return np.einsum(equation, *operands).astype(operands[0].dtype, copy=False)


def convolution_of(window: Sliding, transposed: bool) -> Convolution:
    return Convolution(*window[1:], transposed, convolution_algorithm())


def _convolved(
    x: Any, weights: Any, bias: Any, window: Sliding, group: int, transposed: bool
) -> Any:
    operator = convolution_of(window, transposed)
    tensors = {"src": x, "weights": operator.from_pytorch(weights, group), "bias": bias}
    shapes = operator.shapes(
        {name: each.shape for name, each in tensors.items() if each is not None}
    )
    if shapes["src"] != x.shape or any(size < 1 for size in shapes["dst"][1:]):
        raise InvalidArgumentsError(f"an input {x.shape} does not suit weights {weights.shape}")
    return x.trace.apply(operator, tensors, name="conv_transpose" if transposed else "conv")["dst"]


@translates("Conv", attributes=WINDOW)
def conv(x: Any, weights: Any, bias: Any = None, *, group: int = 1, **sliding: Any) -> Any:
    return _convolved(x, weights, bias, Sliding.of(x, weights, **sliding), group, transposed=False)


@translates("ConvTranspose", attributes=WINDOW)
def conv_transpose(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Any = None,
    output_shape: Any = None,
    **sliding: Any,
) -> Any:
    window, sizes, auto_pad = Sliding.of(x, weights, **sliding), x.shape[2:], padding_of(auto_pad)
    extra = output_padding or [0] * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        scaled = [size * stride for size, stride in zip(sizes, window.stride, strict=True)]
        wanted = output_shape[-len(sizes) :] if output_shape else scaled
        axes = zip(scaled, window.stride, window.spans, extra, wanted, strict=True)
        totals = [int(n - stride + span + more - own) for n, stride, span, more, own in axes]
        # A result that is larger than the whole one is extended at the far end.
        window = window.sharing([max(total, 0) for total in totals], auto_pad)
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
    after = tuple(own - more for own, more in zip(window.after, extra, strict=True))
    return _convolved(x, weights, bias, window._replace(after=after), group, transposed=True)
