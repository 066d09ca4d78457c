"""Concatenation, and the gradient of slices, which is a concatenation too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.graph.arrays.shaping import (
    broadcast_to,
    copy,
    expand_dims,
    ravel,
    reshape,
    with_rank,
    with_size,
)
from jitdnn.graph.arrays.slicing import between, flip
from jitdnn.graph.tracer import Tracer, all_lifted, implements
from jitdnn.operators.copies import Concat
from jitdnn.operators.views import Slice

# A piece of an axis: where it starts, and its elements.
_Piece = tuple[int, Tracer]


@implements(np.concatenate)
def concatenate(
    arrays: Iterable[Any], axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tracer:
    pieces = all_lifted(*arrays)
    if axis is None:
        pieces, axis = [*map(ravel, pieces)], 0
    first = pieces[0]
    if first.ndim == 0:
        raise InvalidArgumentsError("concatenate: arrays with no axes cannot be joined; use stack")
    axis = normalize_axis_index(axis, first.ndim)
    for piece in pieces:
        if piece.ndim != first.ndim or (
            with_size(piece.shape, axis, 0) != with_size(first.shape, axis, 0)
        ):
            raise InvalidArgumentsError(
                f"concatenate: the shapes {first.shape} and {piece.shape} must be equal but for "
                f"axis {axis}"
            )
    dtype = np.result_type(*{piece.dtype for piece in pieces}) if dtype is None else dtype
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or [first]
    pieces = [piece.astype(dtype, casting=casting, copy=False) for piece in pieces]
    if len(pieces) == 1:
        return copy(pieces[0])
    operator = Concat(axis, len(pieces))
    return first.trace.apply(operator, dict(zip(operator.inputs, pieces, strict=True)))["dst"]


@implements(np.stack)
def stack(arrays: Iterable[Any], axis: int = 0, **types: Any) -> Tracer:
    pieces = all_lifted(*arrays)
    for piece in pieces:
        if piece.shape != pieces[0].shape:
            raise InvalidArgumentsError(
                f"stack: the shapes {pieces[0].shape} and {piece.shape} must be equal"
            )
    return concatenate([expand_dims(piece, axis) for piece in pieces], axis, **types)


@implements(np.hstack)
def hstack(tup: Iterable[Any], **types: Any) -> Tracer:
    pieces = [with_rank(piece, 1) for piece in all_lifted(*tup)]
    return concatenate(pieces, 0 if pieces[0].ndim == 1 else 1, **types)


@implements(np.vstack)
def vstack(tup: Iterable[Any], **types: Any) -> Tracer:
    return concatenate([with_rank(piece, 2) for piece in all_lifted(*tup)], 0, **types)


def unsliced(terms: Sequence[tuple[Slice, Tracer]], shape: Ints, axis: int = 0) -> Tracer:
    """The gradient of an array from those of its slices. It adds only where slices overlap.

    Along the axes before `axis`, all the slices are the same, and `shape` is theirs.
    """
    if axis == len(shape):
        return reduce(add, [gradient for _, gradient in terms])
    # The slices that take every step-th element of one stretch of the axis, by their offset in it.
    stretches: dict[str, dict[int, _Piece]] = defaultdict(dict)
    steps = {}
    for group in _grouped(terms, lambda s: (s.starts[axis], s.shape[axis], s.steps[axis])):
        view = group[0][0]
        start, length, step = view.starts[axis], view.shape[axis], view.steps[axis]
        piece = unsliced(group, with_size(shape, axis, length), axis + 1)
        if step < 0:
            start, step, piece = start + (length - 1) * step, -step, flip(piece, axis)
        offset = int(start % step)
        key = repr((start - offset, length, step))
        if offset in stretches[key]:
            piece = piece + stretches[key][offset][1]
        stretches[key][offset], steps[key] = (start - offset, piece), step
    pieces = [_interleaved(stretches[key], steps[key], axis, shape[axis]) for key in stretches]
    return _laid_along(pieces, axis, shape[axis])


def _grouped(
    terms: Sequence[tuple[Slice, Tracer]], key: Callable[[Slice], object]
) -> Iterable[list[tuple[Slice, Tracer]]]:
    """By their keys as text, which ties the graph to no symbolic size."""
    groups = defaultdict(list)
    for term in terms:
        groups[repr(key(term[0]))].append(term)
    return groups.values()


def _interleaved(pieces: dict[int, _Piece], step: int, axis: int, size: int) -> _Piece:
    start, first = next(iter(pieces.values()))
    if step == 1:
        return start, first
    columns = [(offset, expand_dims(piece, axis + 1)) for offset, (_, piece) in pieces.items()]
    whole = _laid_along(columns, axis + 1, step)
    whole = reshape(whole, with_size(first.shape, axis, first.shape[axis] * step))
    return start, between(whole, axis, 0, size - start)


def _laid_along(pieces: Sequence[_Piece], axis: int, size: int) -> Tracer:
    """The sum of pieces of an axis, with zeros round them. Each layer is one concatenation."""
    first = pieces[0][1]
    zero = first.trace.lifted(np.zeros((), first.dtype))
    layers: list[list[Tracer]] = []
    ends: list[int] = []

    def fill(layer: int, stop: int) -> None:
        if stop > ends[layer]:
            layers[layer].append(
                broadcast_to(zero, with_size(first.shape, axis, stop - ends[layer]))
            )

    for start, piece in sorted(pieces, key=lambda each: each[0]):
        layer = next((n for n, end in enumerate(ends) if end <= start), len(ends))
        if layer == len(ends):
            layers.append([])
            ends.append(0)
        fill(layer, start)
        layers[layer].append(piece)
        ends[layer] = start + piece.shape[axis]
    for layer in range(len(layers)):
        fill(layer, size)
    return reduce(add, [concatenate(own, axis) if own[1:] else own[0] for own in layers])
