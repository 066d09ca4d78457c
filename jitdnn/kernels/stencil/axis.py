"""One spatial axis as the stencil sees it, and the step that fills the tables of all axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from jitdnn.codegen import access
from jitdnn.codegen.index import Index, clamp
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tile import TileShape
from jitdnn.codegen.tiling import Blocks, Span
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.kernels.stencil.reads import Reads, Run, real, store_number

# An axis's factor of an average's divisor: a number, or for each window the count of its run.
Divisor = int | Reads
# The innermost loop over taps is unrolled if it always has this many or fewer.
_MOST_UNROLLED = 3


@dataclass(frozen=True)
class StencilAxis:
    name: str
    reads: Reads
    blocks: Blocks
    # How many inputs a task copies, if the source passes through a patch.
    reach: Index
    # Those of `reads`, by label.
    weights: View | None
    divisor: Divisor | None
    # For the gradient of an average, the reciprocal of each input's divisor, unless it is a number.
    shares: View | None

    @property
    def has_tables(self) -> bool:
        """Whether it has any of its own. It may use those of an earlier axis."""
        return self.reads.name == self.name and bool(self.reads.table or self.shares)

    def tabulate(self, k: KernelBuilder) -> None:
        if table := self.reads.table:
            self.reads.tabulate(k, table, self.weights)
        if self.shares:
            for position in k.range(self.name, self.reads.inputs):
                share = 1 / real(k, self.divisor_at(k, position))
                store_number(k, self.shares.at(input=position), share)

    def run(self, k: KernelBuilder, output: Index) -> Run:
        table, count = self.reads.table, self.reads.fixed_count
        run = table.run(k, output) if table else self.reads.run(k, output)
        return run if count is None else run._replace(count=count)

    def taps(self, k: KernelBuilder, run: Run, is_innermost: bool) -> Iterator[Index]:
        count, sure = self.reads.fixed_count, self.reads.sure_taps
        if count is None and sure is not None and (is_innermost or sure == 0):
            # A branch is quicker than a loop that runs once or twice.
            yield from range(sure)
            with k.when(run.count > sure):
                yield sure
        else:
            unroll = count if is_innermost and count and count <= _MOST_UNROLLED else 1
            yield from k.range(f"{self.name}_tap", run.count, unroll)

    def inputs_of(self, k: KernelBuilder, block: Span) -> Span:
        """Real inputs that include all that a block of outputs reads."""
        spare = self.reads.inputs - self.reach
        start = 0 if spare == 0 else clamp(self.run(k, block.start).start, 0, spare)
        return Span(start, self.reach)

    def divisor_at(self, k: KernelBuilder, window: Index) -> Index:
        assert self.divisor is not None
        return self.divisor if isinstance(self.divisor, int) else self.divisor.run(k, window).count

    def weight(self, shape: TileShape, label: Index) -> Value | None:
        if self.weights is None:
            return None
        return access.load_broadcast(
            shape.k, self.weights.at(label=label), shape.width, shape.dtype
        )

    def share(self, shape: TileShape, position: Index) -> Value:
        if self.shares is None:
            assert isinstance(self.divisor, int)
            return shape.k.constant(shape.vector_type, 1 / self.divisor)
        cell = self.shares.at(input=position)
        return access.load_broadcast(shape.k, cell, shape.width, shape.dtype)


@dataclass(frozen=True)
class Tabulate:
    """One task fills all the tables, since each is only as long as one side of an image."""

    axes: tuple[StencilAxis, ...]

    def emit(self, k: KernelBuilder) -> None:
        for _ in k.parallel("tables"):
            for axis in self.axes:
                axis.tabulate(k)

    def describe(self, sizes: Mapping[str, int]) -> str:
        names = " and ".join(axis.name for axis in self.axes)
        return f"Work out what each output reads along {names}."
