"""Groups the terms of a sum into words, so that dot-product instructions can take them.

The planners then see fewer terms of a wider type, and need to know nothing else.
"""

from __future__ import annotations

from dataclasses import replace

from jitdnn.codegen.elements import INTEGERS, Element, Word, operand_type, word_of
from jitdnn.codegen.index import Index, alignment, constant_part
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.kernels.schedule import Schedule

# With fewer terms side by side than this, words gain less than preparing them costs.
_FEWEST_TERMS = 8
_EXACT_IN_F32 = 1 << 24


def terms_per_word(target: Target, a: Element, b: Element, run: int, terms: int) -> int:
    """For sums of so many `terms`, `run` of which lie along one axis. 1 means no words."""
    is_exact = a not in INTEGERS or INTEGERS[a] * INTEGERS[b] * terms <= _EXACT_IN_F32
    if run < _FEWEST_TERMS and is_exact:
        return 1
    for dot in target.dots:
        words = [word_of(element, dot.left.count) for element in (a, b)]
        if [word and operand_type(word) for word in words] == [dot.left, dot.right]:
            return dot.left.count
    assert is_exact, f"{target.isa} has no dot product for integers"
    return 1


def in_words(schedule: Schedule, a: View, b: View, axis: str, terms: int) -> tuple[View, View]:
    """Both factors with `axis` counted in words, if the target has an instruction for them."""
    size = a[axis].size
    if not isinstance(size, int):
        return a, b
    count = terms_per_word(schedule.target, a.dtype, b.dtype, size, terms)
    if count == 1:
        return a, b
    a, b = (_as_words(v, axis, count) or _staged(schedule, v, axis, count) for v in (a, b))
    return a, b


def less_zero_point(schedule: Schedule, view: View, zero_points: View | None, finest: str) -> View:
    """The view itself, or a copy from which its zero points have been subtracted."""
    if zero_points is None:
        return view
    sizes = dict(sorted(view.sizes.items(), key=lambda item: item[0] == finest))
    centred = scratch(f"centred_{view.buffer.name}", Word.s16, sizes)
    schedule.map(lambda value, zero: value - zero, centred, view, zero_points)
    return centred


def _staged(schedule: Schedule, view: View, axis: str, count: int) -> View:
    """A copy in which the terms are side by side, and zeros fill the last word."""
    size = schedule.value(view[axis].size)
    others = {name: length for name, length in view.sizes.items() if name != axis}
    space = scratch(f"words_{view.buffer.name}", view.dtype, others | {axis: size + -size % count})
    schedule.copy(view, space.resized(view.sizes))
    schedule.copy(None, space.at(**{axis: Span(size, -size % count)}), "the padding of ")
    words = _as_words(space, axis, count)
    assert words
    return words


def _as_words(view: View, name: str, count: int) -> View | None:
    """The same memory, if its words are whole and side by side."""

    def divides(*indices: Index) -> bool:
        return all(alignment(i, count) == count and constant_part(i) % count == 0 for i in indices)

    along = view[name]
    if along.step != 1 or not divides(along.size, along.start, view.offset):
        return None
    stride, blocks = along.stride if along.blocks else count, along.blocks[:-1]
    if along.blocks and (run := along.blocks[-1][0]) != count:
        if run % count:
            return None
        blocks += ((run // count, count),)
    axes = {**view.axes, name: Axis(along.size // count, stride, blocks, along.start // count)}
    for other, axis in axes.items():
        if not divides(axis.stride, *(stride for _, stride in axis.blocks)):
            return None
        blocks = tuple((size, stride // count) for size, stride in axis.blocks)
        axes[other] = replace(axis, stride=axis.stride // count, blocks=blocks)
    buffer = replace(view.buffer, read_as=word_of(view.dtype, count))
    return View(buffer, axes, view.offset // count)
