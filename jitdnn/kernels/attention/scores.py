"""The scores of a panel of queries against a block of keys, with what is hidden at -inf."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import add
from typing import Any

from jitdnn.codegen.index import Index, ceil_div, clamp, maximum, minimum
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.sweep import sweep
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.value import Value
from jitdnn.codegen.view import View, coordinate, scalar
from jitdnn.kernels.attention.form import Form

Task = Mapping[str, Any]


@dataclass(frozen=True)
class Scores:
    """scale * the sum of query[query, feature] * key[key, feature], under the masks.

    Several queries' heads, the `member`s of a group, may share one `head` of keys.
    """

    query: View
    key: View
    scale: float
    mask: View | None
    # Whether the mask is added. If not, it is zero where it hides a key.
    adds_mask: bool
    # If it is causal, query i sees the keys before i + reach.
    reach: Index | None
    form: Form
    # The keys in a block. The blocks are dealt in turn to `parts`, each of which is a task.
    block: int
    parts: Index
    # Scratch for a block of scaled queries, in panels, and for a block of keys unless it is read
    # in place.
    panels: View
    packed_keys: View | None

    def seen_by(self, queries: Span) -> Index:
        """How many keys any of these queries sees."""
        count = self.key["key"].size
        if self.reach is None:
            return count
        return clamp(queries.stop - 1 + self.reach, 0, count)

    def key_blocks(self, k: KernelBuilder, part: Index, keys: Index) -> Iterator[Span]:
        """Those of a part's blocks that are among so many keys."""
        count = ceil_div(ceil_div(keys, self.block) - part, self.parts)
        for number in k.range("block", count):
            start = (number * self.parts + part) * self.block
            yield Span(start, minimum(keys - start, self.block))

    def seeing_panels(
        self, k: KernelBuilder, queries: Span, block: Span, needed_by: Callable[[Span], Index]
    ) -> Iterator[tuple[Span, Index]]:
        """Each panel of the queries that needs any of the block's keys, and how many it needs."""
        for panel in self.form.panels(k, queries.size):
            seen = block.size
            if self.reach is not None:
                seen = clamp(needed_by(panel.moved(queries.start)) - block.start, 0, block.size)
            with k.when(seen):
                yield panel, seen

    def scaled(self, query: Value) -> Value:
        return query * self.scale

    def compute(
        self, k: KernelBuilder, task: Task, panel: Span, block: Span, keys: View, space: View
    ) -> View:
        """Fills the start of `space`. `task` has a block of queries, and `panel` lies in that.

        `keys` has those of the block that the panel needs.
        """
        scores = space.resized({"key": keys["key"].size})
        self.form.match(k, scores, keys, self.panels.at(query=panel))
        if self.mask:
            self._apply_mask(k, scores, self.mask.at(**task).at(key=block), panel)
        if self.reach is not None:
            first_query = task["query"].start + panel.start
            self._hide_later_keys(k, scores, first_query + self.reach - block.start)
        return scores

    def _apply_mask(self, k: KernelBuilder, scores: View, mask: View, panel: Span) -> None:
        if "query" in mask.axes:
            panel = filled(panel, mask["query"].size)
            scores = scores.resized({"query": panel.size})
        mask = mask.at(query=panel, key=Span(0, scores["key"].size))
        function = add if self.adds_mask else _unless_hidden
        sweep(k, scores, scores, mask, function=function, dtype=self.form.dtype)

    def _hide_later_keys(self, k: KernelBuilder, scores: View, reach: Index) -> None:
        """`reach` is that of the panel's first query, from the start of the block."""
        first, shape = maximum(reach, 0), self.form.across(k)
        for number in k.range("hidden", scores["key"].size - first):
            row = scores.at(key=first + number)
            positions = coordinate("query", self.form.panel), scalar(first + number - reach)
            shape.load(row).map(_unless_later, *positions).store(row)

    def describe(self) -> str:
        if self.form.is_wide:
            text = f"Panels of {self.form.panel} queries lie along the vectors"
        else:
            text = "Queries are few, so each takes dot products with the keys"
        return f"{text}, and keys come in blocks of up to {self.block}."


def pack(k: KernelBuilder, block: View, space: View | None) -> View:
    """A copy of keys or values at the start of `space`, or with no space the block itself."""
    if space is None:
        return block
    copy = space.resized(block.sizes)
    # With a function, a sweep moves several vectors at a time, and so has more loads under way.
    sweep(k, copy, block, function=lambda element: element)
    return copy


def filled(panel: Span, queries: Index) -> Span:
    """The part of a panel that has queries."""
    if queries % panel.size == 0:
        return panel
    return Span(panel.start, minimum(queries - panel.start, panel.size))


def _unless_hidden(score: Value, mask: Value) -> Value:
    return _hidden_if(mask.equals(0), score)


def _unless_later(score: Value, query: Value, last_blind_query: Value) -> Value:
    return _hidden_if(query <= last_blind_query, score)


def _hidden_if(condition: Value, score: Value) -> Value:
    # Without the fence LLVM makes this a store under a mask, which is slow on some processors.
    return score.like(-math.inf).where(condition, score).intrinsic("arithmetic.fence")
