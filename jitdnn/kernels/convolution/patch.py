"""The input that a block of outputs reads, copied with its padding to a worker's scratch.

A kernel that reads a patch has no edge cases, and no source layout to care about.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, magnitude
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, View
from jitdnn.kernels.convolution.window import Window
from jitdnn.kernels.zero_points import ZeroPoint


@dataclass(frozen=True)
class Patch:
    """Along each axis it is one stretch of the input, or else *unfolded*, as im2col would do it.

    An unfolded axis has a copy of the input for each shift of the window. That leaves out what a
    stride or a dilation skips, and makes neighbouring outputs read neighbouring elements.
    With no `space` nothing is copied, and the source is read in place.
    """

    windows: tuple[Window, ...]
    space: View | None

    def fill(
        self,
        k: KernelBuilder,
        source: View,
        block: Mapping[str, Span],
        zero: ZeroPoint | None = None,
    ) -> View:
        """Copies what the block reads, with zeros for padding, and returns `over` it."""
        if self.space:
            patch = self._sized(self.space, source)
            clear = zero.fill if zero else sweep
            for padding in self._padding(k, self.space.resized(self._used(patch, block)), block):
                clear(k, padding)
            unfolded = {w.tap: w.used_shifts for w in self.windows if w.tap in patch.axes}
            for shifts in k.nest(unfolded):
                sweep(k, *self._overlap(patch, [source], block, shifts))
        return self.over(source, block)

    def drain(
        self, k: KernelBuilder, destination: View, block: Mapping[str, Span], then: Epilogue
    ) -> None:
        """Copies from the patch to a tensor, through an epilogue, and without the padding."""
        assert self.space
        patch = self._sized(self.space, destination)
        patch, real, *operands = self._overlap(patch, [destination, *then.operands], block, {})
        sweep(k, real, patch, *operands, function=then.function)

    def over(self, tensor: View, block: Mapping[str, Span]) -> View:
        """What the block reads, with an axis of positions and one of shifts for each window."""
        if self.space:
            patch = self._sized(self.space, tensor)
        else:
            firsts = {w.name: w.first_input(block[w.name].start) for w in self.windows}
            patch = tensor.at(**{name: Span(first, 1) for name, first in firsts.items()})
        for w in self.windows:
            stride, size = patch[w.name].stride, block[w.name].size
            if w.tap in patch.axes:
                patch = patch.resized({w.name: size})
            else:
                positions, shifts = Axis(size, stride * w.step), Axis(w.shifts, stride * w.spacing)
                patch = patch.with_axes(**{w.name: positions, w.tap: shifts})
        return patch

    def footprint(self, tensor: View, block: Mapping[str, Span]) -> View:
        """What to prefetch of a tensor for the block. It may run past the tensor's edges."""
        for w in self.windows:
            first, size = w.first_input(block[w.name].start), block[w.name].size
            if first == w.origin and size == w.positions and w.step <= w.shifts:
                continue  # The block reads the whole axis.
            if w.shifts == 1:
                tensor = tensor.stepped(w.name, first, size, w.step)
            else:
                tensor = tensor.at(**{w.name: Span(first, w.reach(size))})
        return tensor

    def describe(self, source: str) -> str:
        if self.space is None:
            return f"It reads {source} in place."
        return f"It first copies what it reads of {source}, with the padding, to a patch."

    def _sized(self, space: View, tensor: View) -> View:
        """The scratch, cut down to as many images and channels as the tensor has."""
        spatial = [w.name for w in self.windows]
        return space.resized({n: size for n, size in tensor.sizes.items() if n not in spatial})

    def _used(self, patch: View, block: Mapping[str, Span]) -> dict[str, Index]:
        sizes = {w: block[w.name].size for w in self.windows}
        used = {w.name: n if w.tap in patch.axes else w.reach(n) for w, n in sizes.items()}
        return used | {"batch": patch["batch"].size}

    def _padding(self, k: KernelBuilder, used: View, block: Mapping[str, Span]) -> Iterator[View]:
        """Boxes of the patch that cover its padding. Thin ones pay only if they hold vectors."""
        padded = [w for w in self.windows if w.reads_padding]
        is_unfolded = any(w.tap in used.axes for w in self.windows)
        is_thin = magnitude(used[self.windows[-1].name].stride) < k.target.lanes(used.dtype)
        if padded and (is_unfolded or is_thin):
            yield used
            return
        for w in padded:
            size = used[w.name].size
            inside = w.inside(w.first_input(block[w.name].start), 1, size)
            for is_end in k.range("end", 2):
                length = inside.start + is_end * (size - inside.stop - inside.start)
                yield used.at(**{w.name: Span(is_end * inside.stop, length)})

    def _overlap(
        self,
        patch: View,
        tensors: Sequence[View],
        block: Mapping[str, Span],
        shifts: Mapping[str, Index],
    ) -> list[View]:
        """The patch and the tensors, each narrowed to the elements that are not padding."""
        patch = patch.at(**shifts)
        for w in self.windows:
            first, step, count = w.first_input(block[w.name].start), 1, w.reach(block[w.name].size)
            if w.tap in shifts:
                first += w.used_shift(shifts[w.tap]) * w.spacing
                step, count = w.step, block[w.name].size
            inside = w.inside(first, step, count)
            start = first + inside.start * step
            tensors = [tensor.stepped(w.name, start, inside.size, step) for tensor in tensors]
            patch = patch.at(**{w.name: inside})
        return [patch, *tensors]
