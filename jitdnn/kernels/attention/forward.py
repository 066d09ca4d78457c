"""The forward pass, with a running softmax.

For each query it keeps the greatest score so far, the total of exp(score - greatest), and the sum
of the values under those weights. A block that raises the greatest score first shrinks both sums.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import add

import numpy as np

from jitdnn.codegen.functions import maximum
from jitdnn.codegen.index import Index, ceil_div, evaluate, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tile import Tile, TileVariable
from jitdnn.codegen.tiling import Blocks, Span
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View
from jitdnn.kernels.attention.form import Place
from jitdnn.kernels.attention.lookahead import Lookahead
from jitdnn.kernels.attention.scores import Scores, Task, pack
from jitdnn.kernels.attention.softmax import quick_exp, reciprocal


@dataclass(frozen=True)
class Forward:
    """dst[query, feature] = the sum over keys of softmax(scores) * value[key, feature].

    If the keys are in parts, the results have a `part` axis, and a later step pools them.
    """

    scores: Scores
    value: View
    dst: View
    # Results for each query, if they are wanted: the greatest score, and the total.
    maximum: View | None
    total: View | None
    # What stands for 1 / total where a query sees no key: 0 or NaN.
    hidden_factor: float
    queries: Blocks
    prefetches: bool
    # Scratch for a block of values, unless it is read in place, and for a panel's scores.
    packed_values: View | None
    weights: View
    # Scratch for each query of a block.
    sums: View
    maxima: View
    totals: View
    factors: View

    def emit(self, k: KernelBuilder) -> None:
        scores = self.scores
        heads = scores.query.at(query=0, feature=0).sizes
        for point in k.parallel("attend", **heads, part=scores.parts, query=self.queries.count):
            task = self._task_at(point)
            self._begin(k, task)
            for block in scores.key_blocks(k, task["part"], scores.seen_by(task["query"])):
                self._take_block(k, task, block)
            self._finish(k, task)

    def _task_at(self, point: Task) -> Task:
        """Later queries see more keys if it is causal, so they go first and short tasks last."""
        return {**point, "query": self.queries[self.queries.count - 1 - point["query"]]}

    def _take_block(self, k: KernelBuilder, task: Task, block: Span) -> None:
        scores, form, queries = self.scores, self.scores.form, task["query"]
        keys = pack(k, scores.key.at(**task, key=block), scores.packed_keys)
        values = pack(k, self.value.at(**task, key=block), self.packed_values)
        continues = block.start > task["part"] * scores.block
        lookaheads = self._lookaheads(k, task, block)
        for panel, seen in scores.seeing_panels(k, queries, block, scores.seen_by):
            own_keys, own_values = keys.resized({"key": seen}), values.resized({"key": seen})
            weights = scores.compute(k, task, panel, block, own_keys, self.weights)
            self._exponentiate(k, weights, panel)
            for place, tile in form.mix(k, weights, own_values):
                self._add(k, tile, {"query": panel, **place}, continues)
                for each in lookaheads:
                    each.take_turn()

    def _begin(self, k: KernelBuilder, task: Task) -> None:
        form, query = self.scores.form, self.scores.query.at(**task)
        sweep(k, self.scores.panels.resized(query.sizes), query, function=self.scores.scaled)
        # Starting from -inf would make NaN of exp(score - greatest) for a hidden key.
        lowest = float(np.finfo(form.dtype.numpy_dtype).min)
        for panel in form.panels(k, query["query"].size):
            zeros = form.across(k).zeros()
            zeros.map(lambda zero: zero.like(lowest)).store(self.maxima.at(query=panel))
            zeros.store(self.totals.at(query=panel))

    def _exponentiate(self, k: KernelBuilder, scores: View, panel: Span) -> None:
        """Turns scores into weights, and leaves in `factors` how much earlier sums must shrink."""
        form, strip = self.scores.form, self.scores.form.strip(k)
        maxima, totals, factors = (
            view.at(query=panel) for view in (self.maxima, self.totals, self.factors)
        )
        hidden = strip.zeros().map(lambda zero: zero.like(-math.inf))
        hidden.store(scores.at(key=Span(scores["key"].size, strip.sizes["key"])))

        strips = (strip.load(scores.at(key=keys)) for keys in form.strips(k, scores))
        greatest = form.along_keys(k, maximum, -math.inf, strips).map(maximum, maxima)
        greatest.map(lambda new, old: quick_exp(old - new), maxima).store(factors)
        greatest.store(maxima)

        def weights(place: View) -> Tile:
            tile = strip.load(place).map(lambda score, top: quick_exp(score - top), maxima)
            tile.store(place)
            return tile

        strips = (weights(scores.at(key=keys)) for keys in form.strips(k, scores))
        form.along_keys(k, add, 0, strips).map(Value.add_product, totals, factors).store(totals)

    def _add(self, k: KernelBuilder, tile: Tile, place: Place, continues: Index) -> None:
        sums, whole = self.sums.at(**place), TileVariable(tile)
        with k.when(continues):
            whole.set(tile.map(Value.add_product, sums, self.factors.at(**place)))
        whole.get().store(sums)

    def _lookaheads(self, k: KernelBuilder, task: Task, block: Span) -> list[Lookahead]:
        """For the next block of keys. The last also looks to the results and the next queries."""
        scores, form, queries = self.scores, self.scores.form, task["query"]
        if not self.prefetches:
            return []
        start = block.start + scores.block * scores.parts
        is_last = start >= scores.seen_by(queries)  # This is 0 or 1 at run time.
        later = self._task_at(k.later_task(is_last))
        start = start * (1 - is_last) + later["part"] * scores.block * is_last
        coming = Span(start, minimum(scores.key["key"].size - start, scores.block))
        keys = [view.at(**later, key=coming) for view in (scores.key, self.value)]
        rows = [self.dst.at(**task), scores.query.at(**later)]
        turns = ceil_div(queries.size, form.panel) * form.features(k, self.value).count
        return [
            Lookahead(k, keys, "key", coming.size, turns),
            Lookahead(k, rows, "query", queries.size * is_last, turns),
        ]

    def _finish(self, k: KernelBuilder, task: Task) -> None:
        dst = self.dst.at(**task)
        own = {"query": dst["query"].size}
        totals, factors = self.totals.resized(own), self.factors.resized(own)
        sweep(k, factors, totals, function=lambda total: reciprocal(total, self.hidden_factor))
        sweep(k, dst, self.sums.resized(own), factors, function=_normalized)
        for result, running in (self.maximum, self.maxima), (self.total, self.totals):
            if result:
                sweep(k, result.at(**task), running.resized(own))

    def describe(self, sizes: Mapping[str, int]) -> str:
        queries, parts = (evaluate(n, sizes) for n in (self.queries.longest, self.scores.parts))
        text = f"Attend with a running softmax, up to {queries} queries to a task. "
        text += self.scores.describe()
        if parts > 1:
            text += f" Tasks are few, so the keys are split into {parts} parts."
        return text


def _normalized(weighted: Value, factor: Value) -> Value:
    """A query that sees no key has the factor 0 or NaN, and its sum may never have been set."""
    return (weighted * factor).where(factor > 0, factor)
