"""Leaves padding to the convolution or pooling that reads it, which then needs no padded copy."""

from dataclasses import replace
from math import inf
from operator import add
from typing import NamedTuple

from jitdnn.core.layout import Ints
from jitdnn.graph.graph import Equation, Graph, Value
from jitdnn.graph.queries import number_in
from jitdnn.graph.rewriting import Rewrite, after_views, inputs_of, rewritten
from jitdnn.graph.sizes import examples_of, is_symbolic
from jitdnn.graph.tracer import Tracer
from jitdnn.operators.convolution import Convolution
from jitdnn.operators.copies import Concat
from jitdnn.operators.operator import Operator
from jitdnn.operators.pooling import AveragePooling, MaxPooling
from jitdnn.operators.views import Broadcast, Transpose


class _Padded(NamedTuple):
    image: Tracer
    # For each spatial axis.
    before: Ints
    after: Ints


def fold_padding(graph: Graph) -> Graph:
    return rewritten(graph, _folded)


def _folded(trace: Rewrite, equation: Equation) -> list[Tracer] | None:
    operator = equation.operator
    if not isinstance(operator, Convolution | AveragePooling | MaxPooling):
        return None
    fill: float | None = -inf if isinstance(operator, MaxPooling) else 0
    if "src_zero" in equation.inputs:
        fill = number_in(equation.inputs["src_zero"])
    padded = None if fill is None else _unpadded(trace, equation.inputs["src"], fill)
    wider = _with_padding(operator, padded) if padded and len(equation.results) == 1 else None
    if padded is None or wider is None:
        return None
    tensors, dtype = inputs_of(trace, equation) | {"src": padded.image}, equation.result.dtype
    return [trace.apply(wider, tensors, dtype=dtype, name=equation.names[0])["dst"]]


def _with_padding(
    operator: Convolution | AveragePooling | MaxPooling, padded: _Padded
) -> Operator | None:
    image, before, after = padded
    if isinstance(operator, Convolution):
        if operator.transposed:
            return None
        before, after = _sums(operator.before, before), _sums(operator.after, after)
        return replace(operator, before=before, after=after)
    if operator.windows is None:
        return None
    windows = operator.windows._replace(padding=_sums(operator.windows.padding, before))
    if isinstance(operator, AveragePooling):
        # The zeros count as data, and the operator can only count as many at each end.
        counts_all = operator.counts_padding or not any(operator.windows.padding)
        is_same = counts_all and before == after
        return replace(operator, windows=windows, counts_padding=True) if is_same else None
    # Every window must hold some of the image.
    axes = zip(image.shape[2:], operator.sizes, *windows, strict=True)
    for size, count, kernel, stride, padding, dilation in axes:
        if dilation > 1 or padding >= kernel or (count - 1) * stride - padding >= size:
            return None
    return replace(operator, windows=windows)


def _unpadded(trace: Rewrite, value: Value, fill: float) -> _Padded | None:
    """Padding is a concatenation with constants along each axis. A transpose may follow."""
    rank, view = len(value.shape), trace.producers.get(value)
    axes, views = tuple(range(rank)), []
    if view and isinstance(view.operator, Transpose):
        axes, views, value = view.operator.axes, [view], view.inputs["src"]
    widths: dict[int, tuple[int, int]] = {}
    while (concat := trace.producers.get(value)) and isinstance(concat.operator, Concat):
        axis, pieces = concat.operator.axis, [*concat.inputs.values()]
        if axes.index(axis) < 2 or axis in widths or len(pieces) > 3:
            break
        data = [n for n, piece in enumerate(pieces) if not is_filled(trace, piece, fill)]
        if len(data) != 1 or not all(examples_of(pieces[data[0]].shape)):
            break
        lengths = [piece.shape[axis] for piece in pieces]
        own = sum(lengths[: data[0]]), sum(lengths[data[0] + 1 :])
        if is_symbolic(own):
            break
        widths[axis], value = own, pieces[data[0]]
    if not widths:
        return None
    before, after = zip(*(widths.get(axis, (0, 0)) for axis in axes[2:]), strict=True)
    return _Padded(after_views(views, Tracer(trace, value)), before, after)


def is_filled(trace: Rewrite, piece: Value, fill: float) -> bool:
    """Whether it is a constant, all of whose elements are this number."""
    view = trace.producers.get(piece)
    source = view.inputs["src"] if view and isinstance(view.operator, Broadcast) else piece
    return source.constant is not None and bool((source.constant.array == fill).all())


def _sums(a: Ints, b: Ints) -> Ints:
    return tuple(map(add, a, b))
