"""The loop nest of Winograd's algorithm. Here a tile is a Winograd tile, unless said otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jitdnn.codegen.contract import accumulate, contract, share_of_panel
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, evaluate
from jitdnn.codegen.kernel import KernelBuilder, points
from jitdnn.codegen.prefetch import Prefetcher
from jitdnn.codegen.tiling import Blocks, Span, even_tiles, loop_count
from jitdnn.codegen.view import View
from jitdnn.kernels.blocks import describe_block, next_k_block
from jitdnn.kernels.convolution.winograd.side import Side

# Blocks are numbered along these axes, which each side's shared points have too.
BLOCKS = {"tile": "tile_block", "input": "input_block", "output": "output_block"}

Numbers = Mapping[str, Index]


@dataclass(frozen=True)
class Cuts:
    """How a layer is cut into blocks."""

    groups: int
    tiles: Mapping[str, Blocks]
    inputs: Blocks
    outputs: Blocks

    @property
    def counts(self) -> dict[str, Index]:
        return {
            "tile": points(self.tiles),
            "input": self.inputs.count,
            "output": self.outputs.count,
        }

    def grid(self, *axes: str) -> dict[str, Index]:
        return {"group": self.groups, **{BLOCKS[axis]: self.counts[axis] for axis in axes}}

    def block(self, k: KernelBuilder, numbers: Numbers) -> dict[str, Any]:
        """From the numbers of blocks to their spans."""
        block: dict[str, Any] = {n: numbers[n] for n in ("group", "part") if n in numbers}
        for axis, blocks in ("input", self.inputs), ("output", self.outputs):
            if BLOCKS[axis] in numbers:
                block[axis] = blocks[numbers[BLOCKS[axis]]]
        if BLOCKS["tile"] in numbers:
            block |= k.point(self.tiles, numbers[BLOCKS["tile"]])
        return block


@dataclass(frozen=True)
class SharedTransform:
    """Takes the whole of a factor to the points, for all the tasks of a later `Winograd`."""

    side: Side
    cuts: Cuts
    # The two axes that the factor has in the products.
    axes: tuple[str, str]

    def emit(self, k: KernelBuilder) -> None:
        side = self.side
        for task in k.parallel(f"share_{side.view.buffer.name}", **self.cuts.grid(*self.axes)):
            block = self.cuts.block(k, task)
            side.to_points(k, block, side.points_of(task, block))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return f"Transform all of {self.side.view.buffer.name} to {self.side.spelled_points}."


@dataclass(frozen=True)
class Winograd:
    """At each point, result[m, output] = the sum over k of left[m, k] * right[k, output].

    The left factor is the source. For data m is the tiles and k the inputs, and for the gradient of
    the weights it is the other way round. With several `parts` of K, the result has a `part` axis.
    """

    left: Side
    right: Side
    result: Side
    then: Epilogue
    # The gradient of the weights may come with that of a bias, which sums the right factor.
    bias: View | None
    m_axis: str
    k_axis: str
    cuts: Cuts
    parts: Blocks
    # The height of a register tile, and whether even tiles of it are known to cover every block.
    register_rows: int
    is_covered: bool
    unroll: int
    # Whether it prefetches what it will transform next.
    prefetches: bool
    # Whether its micro-kernels run long enough to do that, a line in each pass.
    has_long_sums: bool

    def emit(self, k: KernelBuilder) -> None:
        own = [side for side in (self.left, self.right) if not side.is_shared]
        grid = self.cuts.grid(self.m_axis, "output")
        for task in k.parallel("winograd", part=self.parts.count, **grid):
            part = self.parts[task["part"]]
            for step in k.range("block", part.size):
                numbers = {**task, BLOCKS[self.k_axis]: part.start + step}
                for side in own:
                    side.to_points(k, self.cuts.block(k, numbers), side.points)
                if self.bias:
                    self._add_to_bias(k, self.bias, self.cuts.block(k, numbers), step > 0)
                with k.routine("multiply"):
                    coming = self._coming(k, own, numbers, step) if self.prefetches else []
                    self._multiply(k, numbers, step > 0, coming)
            self.result.from_points(k, self.cuts.block(k, task), self.then)

    def _add_to_bias(
        self, k: KernelBuilder, bias: View, block: Mapping[str, Any], continues: Index
    ) -> None:
        terms, bias = self.right.elements(block), bias.at(**block)
        over = [name for name in terms.axes if name != "output"]
        # Tasks that differ only in their inputs have the same bias, so one sums it.
        with k.when(block["input"].start < 1), k.routine("bias"):
            for span in k.tiles("output", block["output"].tiles):
                sums = contract(k, [terms.at(output=span)], over, "output", bias.dtype)
                accumulate(sums, bias.at(output=span), continues)

    def _coming(
        self, k: KernelBuilder, own: list[Side], numbers: Numbers, step: Index
    ) -> list[View]:
        """What the next K block transforms, and where this task's results go."""
        task, _ = next_k_block(k, step + 1, self.parts[numbers["part"]].size)
        axis = BLOCKS[self.k_axis]
        number = (numbers[axis] + 1) % self.cuts.counts[self.k_axis]
        later = self.cuts.block(k, task | {axis: number})
        views = [side.footprint(later) for side in own]
        result = self.result.footprint(self.cuts.block(k, numbers))
        return [*views, result] if self.m_axis == "tile" else views

    def _multiply(
        self, k: KernelBuilder, numbers: Numbers, continues: Index, coming: list[View]
    ) -> None:
        block = self.cuts.block(k, numbers)
        left, right, sums = (
            self._matrices(side, numbers, block) for side in (self.left, self.right, self.result)
        )
        over = [n for n in ("subgrid", self.k_axis) if n in left.axes and n not in sums.axes]
        rows = even_tiles(left[self.m_axis].size, self.register_rows, self.is_covered)
        outer = {name: sums[name].size for name in ("point", "subgrid") if name in sums.axes}
        loops = {**outer, "output": block["output"].rounded_up().tiles, self.m_axis: rows}
        prefetcher = Prefetcher(
            k, coming, loop_count(loops), [int(self.has_long_sums)] * len(coming)
        )
        outputs = self.cuts.outputs
        following = [*outer][-1] if outputs.count == outputs.tiles.count else "output"
        for place in k.nest(loops):
            prefetcher.take_turn()
            factors = left.at(**place), right.at(**place)
            ahead: list[View | None] = [*prefetcher.flows(self.k_axis, left[self.k_axis].size)]
            # The register tiles that use one panel of shared weights prefetch the next.
            if self.right.is_shared:
                panel = replace(factors[1], offset=factors[1].offset + right[following].stride)
                ahead.append(
                    share_of_panel(panel, self.k_axis, place[self.m_axis], rows, self.unroll)
                )
            products = contract(k, factors, over, "output", sums.dtype, self.unroll, ahead)
            accumulate(products, sums.at(**place), continues)

    def _matrices(self, side: Side, numbers: Numbers, block: Mapping[str, Any]) -> View:
        """A block of a side's points, with one axis each for points, subgrids and tiles."""
        view = side.points_of(numbers, block)
        view = view.resized({n: span.size for n, span in block.items() if isinstance(span, Span)})
        endings: dict[str, str | tuple[str, ...]]
        endings = {"point": "_point", "subgrid": "_subgrid", "tile": (*self.cuts.tiles, "_residue")}
        for name, ending in endings.items():
            if parts := [axis for axis in view.axes if axis.endswith(ending)]:
                view = view.flattened(name, parts)
        return view

    def describe(self, sizes: Mapping[str, int]) -> str:
        left, right, result = (s.view.buffer.name for s in (self.left, self.right, self.result))
        cuts = self.cuts
        block = describe_block({**cuts.tiles, "input": cuts.inputs, "output": cuts.outputs}, sizes)
        text = (
            f"Multiply {left} and {right} at {self.left.spelled_points}, in register tiles of "
            f"{self.register_rows} {self.m_axis}s x {cuts.outputs.tiles.size} outputs, and "
            f"transform the sums to {result}. A block, in Winograd tiles: {block}."
        )
        for side in self.left, self.right:
            if not side.is_shared:
                text += f" A task transforms its own blocks of {side.view.buffer.name}."
        if (parts := evaluate(self.parts.count, sizes)) > 1:
            text += f" Weights are few, so the tiles are split into {parts} parts."
        return text
