"""One of a convolution's three tensors, and its way to or from Winograd's points."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from jitdnn.codegen import linear
from jitdnn.codegen.access import Vectors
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
    """Weights count as an image of one Winograd tile, so all three tensors are treated alike."""

    view: View
    samplings: tuple[Sampling, ...]
    patch: Patch
    vector_axis: str
    # How many vectors are transformed before the other axes move on; 0 for all of them.
    run: int
    # Scratch for a task's transformed block. If shared it has all blocks, from an earlier phase.
    points: View
    is_shared: bool

    @property
    def spelled_points(self) -> str:
        return f"Winograd's {' x '.join(str(len(s.matrix)) for s in self.samplings)} points"

    def points_of(self, numbers: Mapping[str, Index], block: Mapping[str, Span]) -> View:
        """Where a block's points lie. Shared weights have all the outputs as one axis."""
        points = self.points.at(**numbers)
        if self.is_shared and self.vector_axis == "output":
            return points.at(output=block["output"])
        return points

    def to_points(self, k: KernelBuilder, block: Mapping[str, Span], points: View) -> None:
        block = self._own(block)
        view = self._channels(self.view, block)
        if self.patch.space:
            with k.routine(f"copy_{view.buffer.name}"):
                self.patch.fill(k, view, block)
        self._transform(k, self._tiled(view, block), points, Epilogue(), is_inverse=False)

    def from_points(self, k: KernelBuilder, block: Mapping[str, Span], then: Epilogue) -> None:
        block = self._own(block)
        view = self._channels(self.view, block)
        then = then.viewed(lambda operand: self._channels(operand, block))
        if self.patch.space:
            self._transform(k, self._tiled(view, block), self.points, Epilogue(), is_inverse=True)
            with k.routine(f"copy_{view.buffer.name}"):
                self.patch.drain(k, view, block, then)
        else:
            then = then.viewed(lambda operand: self._tiled(operand, block))
            self._transform(k, self._tiled(view, block), self.points, then, is_inverse=True)

    def elements(self, block: Mapping[str, Span]) -> View:
        """What `to_points` has transformed of a block, tile by tile."""
        return self._tiled(self._channels(self.view, block), block)

    def footprint(self, block: Mapping[str, Span]) -> View:
        block = self._own(block)
        return self.patch.footprint(self._channels(self.view, block), block)

    def _own(self, block: Mapping[str, Span]) -> Mapping[str, Span]:
        """The block as this tensor has it: for the weights, their one tile."""
        if "batch" in self.view.axes:
            return block
        return {**block, **{s.name: Span(0, 1) for s in self.samplings}}

    def _channels(self, view: View, block: Mapping[str, Span]) -> View:
        spatial = [s.name for s in self.samplings]
        return view.at(**{name: span for name, span in block.items() if name not in spatial})

    def _tiled(self, view: View, block: Mapping[str, Span]) -> View:
        """The block's patch, with each axis of shifts as two: interleaved tiles, and elements."""
        patch = self.patch.over(view, block)
        for s in self.samplings:
            stride = patch[s.window.tap].stride
            elements = Axis(len(s.matrix[0]), stride * s.ways)
            axes = {s.way_axis: Axis(s.ways, stride), s.point: elements}
            if s.pieces > 1:
                axes[s.piece_axis] = Axis(s.pieces, stride * s.piece_step)
            first = (s.pieces - 1) * max(-s.piece_step, 0)
            patch = patch.at(**{s.window.tap: first}).with_axes(**axes)
        return patch

    def _transform(
        self, k: KernelBuilder, elements: View, points: View, then: Epilogue, is_inverse: bool
    ) -> None:
        """From elements to points, or back. It takes whole vectors, as scratch is padded for it."""
        matrices, sizes = {s.point: s.matrix for s in self.samplings}, elements.sizes
        source, result = elements, points
        if is_inverse:
            matrices = {name: tuple(zip(*rows, strict=True)) for name, rows in matrices.items()}
            source, result = points, elements
        axis, lanes = self.vector_axis, k.target.lanes(self.points.dtype)
        shape = TileShape(k, {axis: lanes}, axis, lanes, self.points.dtype)
        loops = {name: size for name, size in sizes.items() if name not in (*matrices, axis)}
        vectors = ceil_div(sizes[axis], lanes)
        runs = {"run": ceil_div(vectors, self.run)} if self.run else {}
        with k.routine(f"transform_{self.view.buffer.name}"):
            for where in k.nest({**runs, **loops, "vector": self.run or vectors}):
                first = (where.get("run", 0) * self.run + where["vector"]) * lanes
                where[axis] = Span(first, lanes)
                inputs, results = (Vectors(k, view.at(**where), axis) for view in (source, result))
                load = partial(inputs.load, position=0, count=lanes, width=lanes, to=shape.dtype)
                last = then.at(**where)
                for place, vector in _in_passes(load, matrices, k.target.registers):
                    if last:
                        vector = last.at(**place)(shape.split(vector)).joined()
                    results.store(place, 0, lanes, vector)


def _in_passes(
    load: Callable[[Place], Value], matrices: Mapping[str, Matrix], registers: int
) -> Iterator[tuple[Place, Value]]:
    """Takes a few rows of the last matrix at a time. Loading again is cheaper than spilling."""
    *outer, (axis, last) = matrices.items()
    # The other half of the registers is for factors, and for the values within a stage.
    room = registers // 2 // math.prod(len(matrix[0]) for _, matrix in outer)
    # Fewer results than points would each need all the loads and butterflies again.
    is_cut = room > 1 and len(last) >= len(last[0])
    for rows in linear.row_groups(last, room if is_cut else len(last)):
        own = tuple(last[row] for row in rows)
        for place, vector in _transformed(load, {}, [*outer, (axis, own)]):
            yield place | {axis: rows[place[axis]]}, vector


def _transformed(
    load: Callable[[Place], Value], outer: Place, matrices: Sequence[tuple[str, Matrix]]
) -> Iterator[tuple[Place, Value]]:
    """Applies a matrix along each axis. To spare registers, it loads late and yields early."""
    if not matrices:
        yield {}, load(outer)
        return
    (axis, matrix), *inner = matrices
    rows = [list(_transformed(load, {**outer, axis: i}, inner)) for i in range(len(matrix[0]))]
    for column in zip(*rows, strict=True):
        places, vectors = zip(*column, strict=True)
        for i, vector in enumerate(linear.multiply(matrix, vectors)):
            yield {**places[0], axis: i}, vector
