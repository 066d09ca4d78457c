"""The input that a block of outputs reads, copied with its padding to a worker's scratch.

A kernel that reads a patch has no edge cases, and no source layout to care about.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from jitdnn.codegen.index import Index
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.primitives.convolution.window import Window


@dataclass(frozen=True)
class Patch:
    """Along each axis it holds one stretch of the input, or else a line for each tap.

    Separate lines leave out what a stride or a dilation skips, and make neighbouring outputs read
    neighbouring elements. With no `space`, the source is read in place.
    """

    windows: tuple[Window, ...]
    space: View | None

    def fill(self, k: KernelBuilder, source: View, block: Mapping[str, Span]) -> View:
        """What the block reads, with an axis of positions and one of lines for each window."""
        starts = {w.name: block[w.name].start * w.step + w.lowest for w in self.windows}
        if self.space is None:
            patch = source.at(**{name: Span(start, 1) for name, start in starts.items()})
        else:
            patch = self.space.resized({n: s for n, s in source.sizes.items() if n not in starts})
            if any(w.overhangs for w in self.windows):
                sweep(k, self.space.resized(self._used(self.space, block)))
            self._copy(k, source, patch, starts, block)
        for w in self.windows:
            stride, size = patch[w.name].stride, block[w.name].size
            if w.tap in patch.axes:
                patch = patch.resized({w.name: size})
            else:
                axes = {w.name: Axis(size, stride * w.step), w.tap: Axis(w.lines, stride * w.grain)}
                patch = patch.with_axes(**axes)
        return patch

    def describe(self, source: str) -> str:
        if self.space is None:
            return f"It reads {source} in place."
        return f"It first copies what it reads of {source}, with the padding, to a patch."

    def _used(self, space: View, block: Mapping[str, Span]) -> dict[str, Index]:
        sizes = {w: block[w.name].size for w in self.windows}
        used = {w.name: n if w.tap in space.axes else w.reach(n) for w, n in sizes.items()}
        return used | {"batch": block["batch"].size}

    def _copy(
        self,
        k: KernelBuilder,
        source: View,
        patch: View,
        starts: Mapping[str, Index],
        block: Mapping[str, Span],
    ) -> None:
        for lines in k.nest({w.tap: w.used_lines for w in self.windows if w.tap in patch.axes}):
            real, copy = source, patch.at(**lines)
            for w in self.windows:
                first, step, count = starts[w.name], 1, w.reach(block[w.name].size)
                if w.tap in lines:
                    first, step, count = (
                        first + w.used_line(lines[w.tap]) * w.grain,
                        w.step,
                        block[w.name].size,
                    )
                inside = w.inside(first, step, count)
                real = real.stepped(w.name, first + inside.start * step, inside.size, step)
                copy = copy.at(**{w.name: inside})
            sweep(k, copy, real)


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
    name: str, like: View, pixels: Mapping[str, int], channels: Mapping[str, int], lanes: str
) -> View:
    """A worker's scratch for a block, in which pixels, groups or else channels are contiguous."""
    if lanes == "group":
        channels = dict(reversed(list(channels.items())))
    sizes = {**channels, **pixels} if lanes == "pixel" else {**pixels, **channels}
    return scratch(f"{name}_{like.buffer.name}", like.dtype, sizes, per_worker=True)
