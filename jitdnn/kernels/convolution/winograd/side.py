"""One of a convolution's three tensors, and its way to or from Winograd's points."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jitdnn.codegen import linear
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tile import TileShape
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import Axis, View
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.convolution.winograd.matrices import Matrix
from jitdnn.kernels.convolution.winograd.sampling import Sampling

Place = dict[str, int]


@dataclass(frozen=True)
class Side:
    """Weights count as an image of one tile, so all three tensors are treated alike."""

    view: View
    samplings: tuple[Sampling, ...]
    patch: Patch
    # The axis along the vectors, and how many vectors are taken before the other axes move on
    # (0 for all of them).
    lanes: str
    run: int
    # A task's block at the points. If shared, every block, which an earlier phase transforms.
    points: View
    is_shared: bool

    def to_points(self, k: KernelBuilder, block: Mapping[str, Span], points: View) -> None:
        block = self._own(block)
        view = self._channels(self.view, block)
        with k.routine(f"copy_{view.buffer.name}"):
            self.patch.fill(k, view, block)
        elements = self._tiled(self.patch.over(view, block))
        matrices = {s.point: s.matrix for s in self.samplings}
        self._transform(k, elements, points, matrices, elements.sizes, Epilogue())

    def from_points(self, k: KernelBuilder, block: Mapping[str, Span], then: Epilogue) -> None:
        block = self._own(block)
        view = self._channels(self.view, block)
        then = then.viewed(lambda operand: self._channels(operand, block))
        elements = self._tiled(self.patch.over(view, block))
        matrices = {s.point: tuple(zip(*s.matrix, strict=True)) for s in self.samplings}
        if self.patch.space:
            self._transform(k, self.points, elements, matrices, elements.sizes, Epilogue())
            with k.routine(f"copy_{view.buffer.name}"):
                self.patch.drain(k, view, block, then)
        else:
            then = then.viewed(lambda operand: self._tiled(self.patch.over(operand, block)))
            self._transform(k, self.points, elements, matrices, elements.sizes, then)

    def footprint(self, block: Mapping[str, Span]) -> View:
        block = self._own(block)
        return self.patch.footprint(self._channels(self.view, block), block)

    def _own(self, block: Mapping[str, Span]) -> Mapping[str, Span]:
        if "batch" in self.view.axes:
            return block
        return {**block, **{s.name: Span(0, 1) for s in self.samplings}}

    def _channels(self, view: View, block: Mapping[str, Span]) -> View:
        spatial = [s.name for s in self.samplings]
        return view.at(**{name: span for name, span in block.items() if name not in spatial})

    def _tiled(self, patch: View) -> View:
        """With each axis of lines as the elements of a tile, and the tiles that are interleaved."""
        for s in self.samplings:
            stride = patch[s.window.tap].stride
            axes = {s.way: Axis(s.ways, stride), s.point: Axis(len(s.matrix[0]), stride * s.ways)}
            patch = patch.at(**{s.window.tap: 0}).with_axes(**axes)
        return patch

    def _transform(
        self,
        k: KernelBuilder,
        source: View,
        result: View,
        matrices: Mapping[str, Matrix],
        sizes: Mapping[str, Index],
        then: Epilogue,
    ) -> None:
        """Takes whole vectors, for which patches and points have room."""
        dtype = self.points.dtype
        width = k.target.lanes(dtype)
        shape = TileShape(k, {self.lanes: width}, self.lanes, width, dtype)
        loops = {name: size for name, size in sizes.items() if name not in (*matrices, self.lanes)}
        vectors = ceil_div(sizes[self.lanes], width)
        runs = {"run": ceil_div(vectors, self.run)} if self.run else {}
        with k.routine(f"transform_{self.view.buffer.name}"):
            for where in k.nest({**runs, **loops, "vector": self.run or vectors}):
                first = (where.get("run", 0) * self.run + where["vector"]) * width
                where[self.lanes] = Span(first, width)
                elements, results, last = source.at(**where), result.at(**where), then.at(**where)
                for place, vector in _transformed(shape, elements, list(matrices.items())):
                    last.at(**place)(shape.tile(iter([vector]))).store(results.at(**place))


def _transformed(
    shape: TileShape, source: View, matrices: Sequence[tuple[str, Matrix]]
) -> Iterator[tuple[Place, Value]]:
    """Applies a matrix along each axis, loading and yielding as late and as early as it can."""
    if not matrices:
        yield {}, next(shape.vectors(source))
        return
    (axis, matrix), *inner = matrices
    lines = [
        list(_transformed(shape, source.at(**{axis: i}), inner)) for i in range(len(matrix[0]))
    ]
    for across in zip(*lines, strict=True):
        results = linear.multiply(matrix, [vector for _, vector in across])
        yield from (({**across[0][0], axis: i}, vector) for i, vector in enumerate(results))
