"""How attention lies on the registers, and the small products of which both passes are made."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from jitdnn.codegen.contract import contract
from jitdnn.codegen.index import Index, ceil_div
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tile import INTERLEAVED, Tile, TileShape
from jitdnn.codegen.tiling import Span, Tiles, even_tiles, tiles
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type
from jitdnn.kernels.register_tiles import covering_rows, most_rows, unroll_for

# So many independent sums keep the multiply-add units busy.
_BUSY_SUMS = 8

Place = Mapping[str, Span]
Combine = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Form:
    """A panel of queries goes through a block of keys together.

    Usually the panel lies along the vectors. Each query then has a lane to itself, so the softmax
    needs no shuffles. If queries are too few to fill a vector, a panel is one query, and vectors
    lie along the features in the products and along the keys in the softmax.
    """

    dtype: data_type
    # The queries in a panel.
    panel: int
    # The keys in a register tile of scores.
    rows: int

    @property
    def is_wide(self) -> bool:
        return self.panel > 1

    def panels(self, k: KernelBuilder, queries: Index) -> Iterator[Span]:
        """The last is whole too. Its spare lanes hold garbage, which reaches no other lane."""
        for number in k.range("panel", ceil_div(queries, self.panel)):
            yield Span(number * self.panel, self.panel)

    def match(self, k: KernelBuilder, scores: View, keys: View, panel: View) -> None:
        """scores[key, query] = the sum of keys[key, feature] * panel[query, feature]."""
        count = keys["key"].size
        cut = tiles(count, self.rows)
        if keys.buffer.length is not None and not isinstance(count, int):
            # Scratch has room for a whole last tile, which saves the code for a short one.
            cut = tiles(cut.count * self.rows, self.rows)
        lanes = "query" if self.is_wide else "feature"
        for place, sums in self.product(k, keys, panel, "feature", lanes, {"key": cut}):
            sums.store(scores.at(**place))

    def mix(self, k: KernelBuilder, weights: View, values: View) -> Iterator[tuple[Place, Tile]]:
        """The tiles of the sum over keys of weights[key, query] * values[key, feature]."""
        lanes, cuts = "query" if self.is_wide else "feature", {"feature": self.features(k, values)}
        return self.product(k, values, weights, "key", lanes, cuts)

    def features(self, k: KernelBuilder, values: View) -> Tiles:
        """How `mix` cuts them into register tiles."""
        count, lanes = values["feature"].size, k.target.lanes(self.dtype)
        assert isinstance(count, int)
        if self.is_wide and count:
            most = most_rows(k.target, self.panel // lanes)
            return even_tiles(count, covering_rows(count, count, most))
        return tiles(count, _BUSY_SUMS * lanes)

    def product(
        self, k: KernelBuilder, a: View, b: View, over: str, lanes: str, cuts: Mapping[str, Tiles]
    ) -> Iterator[tuple[Place, Tile]]:
        unroll = unroll_for(k.target, self.dtype)
        for place in k.nest(cuts):
            factors = a.at(**place), b.at(**place)
            yield place, contract(k, factors, [over], lanes, self.dtype, unroll, in_order=True)

    # The softmax takes a panel's scores in strips of a few keys.

    def strip(self, k: KernelBuilder) -> TileShape:
        lanes = k.target.lanes(self.dtype)
        keys = max(1, INTERLEAVED * lanes // self.panel)
        along = "query" if self.is_wide else "key"
        return TileShape(k, {"key": keys, "query": self.panel}, along, lanes, self.dtype)

    def strips(self, k: KernelBuilder, scores: View) -> Iterator[Span]:
        """The last is whole too, so the scores need room after their end."""
        keys = self.strip(k).sizes["key"]
        for number in k.range("strip", ceil_div(scores["key"].size, keys)):
            yield Span(number * keys, keys)

    def across(self, k: KernelBuilder) -> TileShape:
        """One number for each query of a panel."""
        width = min(self.panel, k.target.lanes(self.dtype))
        return TileShape(k, {"query": self.panel}, "query", width, self.dtype)

    def along_keys(
        self, k: KernelBuilder, combine: Combine, start: float, strips: Iterator[Tile]
    ) -> Tile:
        """Combines all the elements of each query. `strips` emits the loop that gives them."""
        across, initial = self.across(k), k.constant(self.strip(k).vector_type, start)
        running = [k.variable(initial) for _ in across.positions]
        for strip in strips:
            for first, variable in enumerate(running):
                vectors = [*strip.vectors.values()][first :: len(running)]
                variable.set(combine(variable.get(), reduce(combine, vectors)))
        return across.tile(each.get().folded(combine, across.width) for each in running)
