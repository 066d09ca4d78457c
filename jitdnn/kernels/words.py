"""Views neighbouring elements along K as one word, which a dot-product instruction takes whole.

Planners then see a shorter K and a wider type, such as 16 words of s8x4 for 64 elements of s8.
"""

from dataclasses import replace

from jitdnn.codegen.elements import INTEGERS, Element, operand_type, word_of
from jitdnn.codegen.index import Index, alignment, constant_part, round_up
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.kernels.schedule import Schedule

# Without words, integers are summed in f32, which is exact up to this.
_EXACT_IN_F32 = 1 << 24


def terms_per_word(
    target: Target, a: Element, b: Element, run: int, terms: int, shortest_run: int = 2
) -> int:
    """The elements in a word, or 1 for none, if K is `terms` long and one axis has `run` of it."""
    is_exact = a not in INTEGERS or INTEGERS[a] * INTEGERS[b] * terms <= _EXACT_IN_F32
    if run < shortest_run and is_exact:
        return 1
    for dot in target.dots:
        words = [word_of(element, dot.left.count) for element in (a, b)]
        if [word and operand_type(word) for word in words] == [dot.left, dot.right]:
            return dot.left.count
    assert is_exact, f"{target.isa} has no dot product for integers"
    return 1


def in_words(
    schedule: Schedule, a: View, b: View, axis: str, terms: int, has_zero_point: bool = False
) -> tuple[View, View]:
    """Both factors with `axis` counted in words, if the target has an instruction for them."""
    run = schedule.value(a[axis].size)
    if has_zero_point:  # Its correction may be twice as large as the sum itself.
        terms *= 3
    count = schedule.settle("word", terms_per_word(schedule.target, a.dtype, b.dtype, run, terms))
    if count == 1:
        return a, b
    return _words_of(schedule, a, axis, count), _words_of(schedule, b, axis, count)


def _words_of(schedule: Schedule, view: View, axis: str, count: int) -> View:
    """The view as words: in place if it can be, or else in a copy that zeros pad to whole words."""
    if words := as_words(view, axis, count):
        return words
    size = view[axis].size
    padded = round_up(size, count)
    others = {name: length for name, length in view.sizes.items() if name != axis}
    space = scratch(f"words_{view.buffer.name}", view.dtype, others | {axis: padded})
    padding = space.at(**{axis: Span(padded - count, count)}) if padded != size else None
    schedule.pack(view, space.resized(view.sizes), padding)
    words = as_words(space, axis, count)
    assert words
    return words


def as_words(view: View, name: str, count: int) -> View | None:
    """The same memory as words of `count` elements along one axis; None if they are not whole."""

    def divides(*indices: Index) -> bool:
        return all(alignment(i, count) == count and constant_part(i) % count == 0 for i in indices)

    along = view[name]
    if along.step != 1 or not divides(along.size, along.start, view.offset):
        return None
    stride: Index = count
    blocks = along.blocks[:-1]
    if along.blocks:
        stride, run = along.stride, along.blocks[-1][0]
        if run % count:
            return None
        if run > count:
            blocks += ((run // count, count),)
    axes = {**view.axes, name: Axis(along.size // count, stride, blocks, along.start // count)}
    # Strides have counted elements so far, and now count words.
    for other, axis in axes.items():
        if not divides(axis.stride, *(stride for _, stride in axis.blocks)):
            return None
        blocks = tuple((size, stride // count) for size, stride in axis.blocks)
        axes[other] = replace(axis, stride=axis.stride // count, blocks=blocks)
    buffer = replace(view.buffer, read_as=word_of(view.dtype, count))
    return View(buffer, axes, view.offset // count)
