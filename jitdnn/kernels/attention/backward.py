"""The backward pass, which computes the weights again from each query's greatest score and total.

With w = exp(score - greatest) and g = diff_dst / total:

    diff_value = the sum over queries of w * g
    diff_score = w * (g . value - g . dst)
    diff_query = scale * the sum over keys of diff_score * key
    diff_key   = scale * the sum over queries of diff_score * query

The log-sum-exp would save one number, but a huge score, as from a mask of the lowest float, would
round the total away in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import add, mul

from jitdnn.codegen import functions
from jitdnn.codegen.contract import accumulate, contract
from jitdnn.codegen.index import Index, clamp, evaluate, maximum, minimum, round_up
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tile import INTERLEAVED
from jitdnn.codegen.tiling import Blocks, Span, tiles
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.kernels.attention.scores import Scores, Task, filled, pack
from jitdnn.kernels.attention.softmax import quick_exp, reciprocal
from jitdnn.kernels.register_tiles import panel_width, unroll_for


@dataclass(frozen=True)
class KeyGradient:
    """That of the keys or of the values."""

    result: View
    # Scratch for the sums of a task's keys, unless each is complete at once.
    sums: View | None
    # Scratch for its two factors: [key, query] for a pair of blocks, and [query, feature].
    weights: View
    rows: View


@dataclass(frozen=True)
class Backward:
    """A task takes a head of keys, or a part of one, through all the queries that read it.

    If the keys are in parts, `diff_query` has a `part` axis, which a later step sums over.
    """

    scores: Scores
    value: View
    dst: View
    diff_dst: View
    maximum: View
    total: View
    # What stands for 1 / total where a query sees no key: 0 or NaN.
    hidden_factor: float
    diff_query: View
    diff_key: KeyGradient
    diff_value: KeyGradient
    # If the mask's gradient is wanted, that of the scores is added here. It may lack `query`.
    diff_scores: View | None
    queries: Blocks
    # The keys in a register tile of their gradient.
    rows: int
    packed_values: View | None
    # Scratch for each query of a block: g in panels, its gradient, its greatest score, 1 / total,
    # and g . dst.
    diff_panels: View
    sums: View
    maxima: View
    factors: View
    means: View

    def emit(self, k: KernelBuilder) -> None:
        scores, blocks = self.scores, self.queries
        heads, key_count = scores.key.at(key=0, feature=0).sizes, scores.key["key"].size
        for head in k.parallel("attend", **heads, part=scores.parts):
            for visit in k.nest({"member": scores.query["member"].size, "query": blocks.count}):
                queries = blocks[visit["query"]]
                task = {**head, "member": visit["member"], "query": queries}
                continues = visit["member"] + visit["query"]
                self._begin(k, task)
                keys = key_count
                if scores.reach is not None:
                    # The first visit sets the sums of all keys, even those that it does not see.
                    keys = maximum(self._needed_by(queries), key_count * (continues < 1))
                for block in scores.key_blocks(k, task["part"], keys):
                    self._differentiate_scores(k, task, block)
                    for gradient in self.diff_value, self.diff_key:
                        self._sum_over_queries(k, task, block, gradient, continues)
                result = self.diff_query.at(**task)
                sweep(k, result, self.sums.resized(result.sizes), function=scores.scaled)
            for block in scores.key_blocks(k, head["part"], key_count):
                for gradient in self.diff_value, self.diff_key:
                    if gradient.sums:
                        result = gradient.result.at(**head, key=block)
                        sweep(k, result, self._sums_of(gradient, head, block))

    def _begin(self, k: KernelBuilder, task: Task) -> None:
        """Packs a block of queries and their results' gradients, each in rows and in panels."""
        scores, own = self.scores, {"query": task["query"].size}
        factors = self.factors.resized(own)
        query, diff_dst = self.diff_key.rows.resized(own), self.diff_value.rows.resized(own)
        sweep(k, self.maxima.resized(own), self.maximum.at(**task))
        sweep(k, factors, self.total.at(**task), function=self._reciprocal)
        sweep(k, query, scores.query.at(**task), function=scores.scaled)
        sweep(k, diff_dst, self.diff_dst.at(**task), factors, function=mul)
        sweep(k, scores.panels.resized(own), query)
        sweep(k, self.diff_panels.resized(own), diff_dst)
        cuts, dst = {"query": tiles(own["query"], INTERLEAVED)}, self.dst.at(**task)
        for place, means in scores.form.product(k, diff_dst, dst, "feature", "feature", cuts):
            means.store(self.means.at(**place))
        for panel in scores.form.panels(k, own["query"]):
            sweep(k, self.sums.at(query=panel))

    def _needed_by(self, queries: Span) -> Index:
        """The keys that they see, up to the end of a register tile of `_sum_over_queries`."""
        scores = self.scores
        return minimum(round_up(scores.seen_by(queries), self.rows), scores.key["key"].size)

    def _reciprocal(self, total: Value) -> Value:
        return reciprocal(total, self.hidden_factor)

    def _differentiate_scores(self, k: KernelBuilder, task: Task, block: Span) -> None:
        """Leaves w and diff_score for a pair of blocks, and adds to the queries' gradient."""
        scores, form, queries = self.scores, self.scores.form, task["query"]
        keys = pack(k, scores.key.at(**task, key=block), scores.packed_keys)
        values = pack(k, self.value.at(**task, key=block), self.packed_values)
        for panel, seen in scores.seeing_panels(k, queries, block, self._needed_by):
            own_keys, own_values = keys.resized({"key": seen}), values.resized({"key": seen})
            space = self.diff_value.weights.at(query=panel)
            weights = scores.compute(k, task, panel, block, own_keys, space)
            slopes = self.diff_key.weights.at(query=panel, key=Span(0, seen))
            form.match(k, slopes, own_values, self.diff_panels.at(query=panel))
            self._through_softmax(k, weights, slopes, panel)
            for place, tile in form.mix(k, slopes, own_keys):
                accumulate(tile, self.sums.at(query=panel, **place), continues=True)
            if self.diff_scores:
                total = self.diff_scores.at(**task, key=Span(block.start, seen))
                _add_to_mask_gradient(k, total, slopes, filled(panel, queries.size))

    def _through_softmax(self, k: KernelBuilder, weights: View, slopes: View, panel: Span) -> None:
        """Turns the scores into w, and g . value into diff_score."""
        strip = self.scores.form.strip(k)
        maxima, means = self.maxima.at(query=panel), self.means.at(query=panel)
        for keys in self.scores.form.strips(k, weights):
            tile = strip.load(weights.at(key=keys)).map(_weight, maxima)
            tile.store(weights.at(key=keys))
            place = slopes.at(key=keys)
            tile.map(lambda weight, slope, mean: weight * (slope - mean), place, means).store(place)

    def _sum_over_queries(
        self, k: KernelBuilder, task: Task, block: Span, gradient: KeyGradient, continues: Index
    ) -> None:
        dtype, queries = self.scores.form.dtype, task["query"]
        sums = self._sums_of(gradient, task, block)
        keys = tiles(block.size, self.rows)
        if gradient.sums and not isinstance(block.size, int):
            keys = tiles(keys.count * self.rows, self.rows)
        features = tiles(sums["feature"].size, panel_width(k.target, dtype))
        for place in k.nest({"key": keys, "feature": features}):
            first: Index = 0
            if (reach := self.scores.reach) is not None:
                key = block.start + place["key"].start
                first = clamp(key + 1 - reach - queries.start, 0, queries.size)
            seeing = Span(first, queries.size - first)
            factors = [view.at(**place, query=seeing) for view in (gradient.weights, gradient.rows)]
            tile = contract(k, factors, ["query"], "feature", dtype, unroll_for(k.target, dtype))
            accumulate(tile, sums.at(**place), continues if gradient.sums else False)

    def _sums_of(self, gradient: KeyGradient, task: Task, block: Span) -> View:
        if gradient.sums is None:
            return gradient.result.at(**task, key=block)
        length = self.scores.block
        number = block.start // length // self.scores.parts
        return gradient.sums.at(key=Span(number * length, block.size))

    def describe(self, sizes: Mapping[str, int]) -> str:
        queries, parts = (evaluate(n, sizes) for n in (self.queries.longest, self.scores.parts))
        text = (
            f"Compute the scores again, and from them all the gradients. A task takes a head of "
            f"keys through blocks of up to {queries} queries. {self.scores.describe()}"
        )
        if parts > 1:
            text += f" Heads are few, so the keys are split into {parts} parts."
        return text


def _add_to_mask_gradient(k: KernelBuilder, total: View, slopes: View, queries: Span) -> None:
    total, terms = total.at(query=queries), slopes.resized({"query": queries.size})
    over = [] if "query" in total.axes else ["query"]
    sweep(k, total, terms, total, function=add, over=over)


def _weight(score: Value, greatest: Value) -> Value:
    # The greatest score may come from a kernel that rounded it otherwise.
    return quick_exp(functions.minimum(score - greatest, 0))
