"""The input that a block of outputs reads, copied with its padding to a worker's scratch.

A kernel that reads a patch has no edge cases, and no source layout to care about.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from jitdnn.codegen.elements import Element
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.kernels.convolution.window import Window


@dataclass(frozen=True)
class Patch:
    """Along each axis it holds one stretch of the input, or else a line for each tap.

    Separate lines leave out what a stride or a dilation skips, and make neighbouring outputs read
    neighbouring elements. With no `space`, the source is read in place.
    """

    windows: tuple[Window, ...]
    space: View | None

    def fill(self, k: KernelBuilder, source: View, block: Mapping[str, Span]) -> View:
        """Copies what the block reads, and gives that as `over` does."""
        if self.space:
            patch = self._sized(self.space, source)
            if any(w.overhangs for w in self.windows):
                sweep(k, self.space.resized(self._used(patch, block)))
            for lines in k.nest({w.tap: w.used_lines for w in self.windows if w.tap in patch.axes}):
                sweep(k, *self._overlap(patch, [source], block, lines))
        return self.over(source, block)

    def drain(
        self, k: KernelBuilder, destination: View, block: Mapping[str, Span], then: Epilogue
    ) -> None:
        """Copies the other way, through an epilogue, and leaves the padding behind."""
        assert self.space
        patch = self._sized(self.space, destination)
        patch, real, *operands = self._overlap(patch, [destination, *then.operands], block, {})
        sweep(k, real, patch, *operands, function=then.function)

    def over(self, tensor: View, block: Mapping[str, Span]) -> View:
        """The block's elements, with an axis of positions and one of lines for each window."""
        if self.space:
            patch = self._sized(self.space, tensor)
        else:
            patch = tensor.at(**{w.name: Span(_start(w, block), 1) for w in self.windows})
        for w in self.windows:
            stride, size = patch[w.name].stride, block[w.name].size
            if w.tap in patch.axes:
                patch = patch.resized({w.name: size})
            else:
                axes = {w.name: Axis(size, stride * w.step), w.tap: Axis(w.lines, stride * w.grain)}
                patch = patch.with_axes(**axes)
        return patch

    def footprint(self, tensor: View, block: Mapping[str, Span]) -> View:
        """The part of the tensor that the block touches, but for the padding at the end of rows."""
        for w in self.windows:
            first, length = _start(w, block), w.reach(block[w.name].size)
            if first == w.lowest and block[w.name].size == w.positions and w.step <= w.lines:
                continue
            if w.lines == 1:
                tensor = tensor.stepped(w.name, first, block[w.name].size, w.step)
            else:
                tensor = tensor.at(**{w.name: Span(first, length)})
        return tensor

    def describe(self, source: str) -> str:
        if self.space is None:
            return f"It reads {source} in place."
        return f"It first copies what it reads of {source}, with the padding, to a patch."

    def _sized(self, space: View, tensor: View) -> View:
        spatial = [w.name for w in self.windows]
        return space.resized({n: size for n, size in tensor.sizes.items() if n not in spatial})

    def _used(self, patch: View, block: Mapping[str, Span]) -> dict[str, Index]:
        sizes = {w: block[w.name].size for w in self.windows}
        used = {w.name: n if w.tap in patch.axes else w.reach(n) for w, n in sizes.items()}
        return used | {"batch": patch["batch"].size}

    def _overlap(
        self,
        patch: View,
        tensors: Sequence[View],
        block: Mapping[str, Span],
        lines: Mapping[str, Index],
    ) -> list[View]:
        """The patch and the tensors, each narrowed to the elements that are not padding."""
        patch = patch.at(**lines)
        for w in self.windows:
            first, step, count = _start(w, block), 1, w.reach(block[w.name].size)
            if w.tap in lines:
                first += w.used_line(lines[w.tap]) * w.grain
                step, count = w.step, block[w.name].size
            inside = w.inside(first, step, count)
            start = first + inside.start * step
            tensors = [tensor.stepped(w.name, start, inside.size, step) for tensor in tensors]
            patch = patch.at(**{w.name: inside})
        return [patch, *tensors]


def _start(w: Window, block: Mapping[str, Span]) -> Index:
    return block[w.name].start * w.step + w.lowest


def patch_sizes(
    windows: Sequence[Window], lengths: Mapping[str, int], separate: Sequence[str]
) -> dict[str, int]:
    """The pixels of a patch: lines first, for the `separate` axes and wherever they are smaller."""
    lines, positions = {}, {"batch": lengths["batch"]}
    for w in windows:
        length = lengths[w.name]
        positions[w.name] = stretch = cast(int, w.reach(length))
        if w.name in separate or w.used_lines * length < stretch:
            lines[w.tap], positions[w.name] = w.used_lines, length
    return lines | positions


def pixel_space(
    name: str, dtype: Element, pixels: Mapping[str, int], channels: Mapping[str, int], lanes: str
) -> View:
    """A worker's scratch for a block, in which pixels, groups or else channels are contiguous."""
    if lanes == "group":
        channels = dict(reversed(list(channels.items())))
    sizes = {**channels, **pixels} if lanes == "pixel" else {**pixels, **channels}
    return scratch(name, dtype, sizes, per_worker=True)
