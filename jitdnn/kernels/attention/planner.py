"""Chooses attention's form, blocks and scratch.

Tensors come by the operator's names. Their axes are any batch axes, `head`, and then `member`,
`query`, `key` and `feature`, as far as each has them. Keys and values may differ in their features.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.index import Index, ceil_div, clamp, product
from jitdnn.codegen.tiling import Blocks, tiles
from jitdnn.codegen.view import View, odd_lines, scratch
from jitdnn.core import traced_reductions as along
from jitdnn.core.data_types import data_type, is_float
from jitdnn.core.traced_math import exp_of_nonpositive, where
from jitdnn.core.tracing import Number, Traced
from jitdnn.kernels import costs
from jitdnn.kernels.attention.backward import Backward, KeyGradient
from jitdnn.kernels.attention.form import Form
from jitdnn.kernels.attention.forward import Forward
from jitdnn.kernels.attention.scores import Scores
from jitdnn.kernels.register_tiles import most_rows, panel_vectors
from jitdnn.kernels.rows.planner import plan_rows
from jitdnn.kernels.schedule import SERVER_CORES, WANTED_TASKS, Schedule

# The keys in a block. Whole strips and register tiles of 4, 6, 8 or 12 rows fill it. The backward
# pass keeps scores for a whole block of queries, and so has shorter blocks.
_FORWARD_KEYS, _BACKWARD_KEYS = 192, 96
# A block that several queries pass through one by one should stay in the L1 cache.
_SHARED_KEYS = 48
# Up to this many queries do not repay a copy of the values, nor hide the wait for a prefetch.
_FEW_QUERIES = 32
# The queries in a block of the backward pass: the most that fit, and the fewest that repay packing.
_QUERY_BLOCKS = 256, 128, 64
# The keys in a register tile of dot products.
_DOT_ROWS = 8
# A part repeats some work for each query. It has this many keys for each task that there is
# already, up to a length at which that work no longer counts.
_PART_KEYS, _LONG_PART = 128, 1024
# Each part has its own copy of a result.
_MOST_PARTS = 16
# Rows at a multiple of this stride crowd a few sets of each cache.
_CROWDING_BYTES = 4096
# Room after a panel's scores, for a whole last strip or register tile.
_SPARE_KEYS = 64


@dataclass(frozen=True)
class Settings:
    scale: float
    # If it is causal, query i sees the keys before i + reach.
    reach: Index | None
    # What stands for 1 / total where a query sees no key: 0 or NaN.
    hidden_factor: float


def plan_attention(schedule: Schedule, views: Mapping[str, View], settings: Settings) -> None:
    planner = _Planner(schedule, views, settings)
    if planner.is_empty:
        planner.clear("dst", "maximum", "total")
    else:
        planner.forward()


def plan_attention_backward(
    schedule: Schedule, views: Mapping[str, View], settings: Settings
) -> None:
    planner = _Planner(schedule, views, settings)
    if planner.is_empty:
        planner.clear("diff_query", "diff_key", "diff_value", "diff_mask")
    else:
        planner.backward()


class _Planner:
    def __init__(self, schedule: Schedule, views: Mapping[str, View], settings: Settings) -> None:
        self.schedule, self.keys = schedule, views["key"]["key"].size
        if views["query"]["query"].size == 1:
            views, settings = _with_one_query(views, settings)
        self.views, self.settings = views, settings
        self.queries, self.dtype = views["query"]["query"].size, compute_type(views["query"].dtype)
        self.heads = views["query"].at(query=0, feature=0).sizes
        self.is_empty = not schedule.elements(views["dst"]) or self.keys == 0
        self.form = schedule.settle("form", self._form())

    def clear(self, *results: str) -> None:
        for name in results:
            if name in self.views:
                self.schedule.copy(None, self.views[name])

    def forward(self) -> None:
        schedule, views, form = self.schedule, self.views, self.form
        query, value = views["query"], views["value"]
        heads = product(self.heads.values())
        parts = self._parts(heads * ceil_div(self.queries, _QUERY_BLOCKS[-1]))
        results = {name: views[name] for name in ("dst", "maximum", "total") if name in views}
        written, hidden_factor = results, self.settings.hidden_factor
        if parts != 1:
            each = views["dst"].at(feature=0)
            models = {"dst": views["dst"], "maximum": each, "total": each}
            written = {name: self._in_parts(name, view, parts) for name, view in models.items()}
            hidden_factor = 0

        # A block of queries and their sums stay in the L2 cache while the keys pass.
        features = cast(int, query["feature"].size + value["feature"].size)
        most = max(1, schedule.block_room(self.dtype, 0.5) // features // form.panel)
        blocks = self._forward_blocks(most, heads * parts)
        length = blocks.longest
        keys = _FORWARD_KEYS if form.is_wide or self.queries == 1 else _SHARED_KEYS
        step = Forward(
            scores=self._scores(parts, length, keys),
            value=value,
            dst=written["dst"],
            maximum=written.get("maximum"),
            total=written.get("total"),
            hidden_factor=hidden_factor,
            queries=blocks,
            prefetches=schedule.prefetches(schedule.value(self.queries) > _FEW_QUERIES),
            packed_values=self._packed("values", value, keys),
            weights=self._score_space("weights", form.panel, keys),
            sums=self._panels("sums", length, value),
            maxima=self._own("maxima", query=length),
            totals=self._own("totals", query=length),
            factors=self._own("factors", query=length),
        )
        schedule.add(step, self._cycles(features))
        if parts != 1:
            plan_rows(schedule, partial(_pooled, self.settings.hidden_factor), written, results)

    def backward(self) -> None:
        schedule, views = self.schedule, self.views
        query, value = views["query"], views["value"]
        parts = self._parts(product(views["key"].at(key=0, feature=0).sizes.values()))
        diff_query = views["diff_query"]
        if parts != 1:
            diff_query = self._in_parts("diff_query", diff_query, parts)
        features = cast(int, 3 * query["feature"].size + 2 * value["feature"].size)
        length = self._backward_length(features)
        is_one_block = schedule.value(self.queries) <= length
        cut = tiles(self.queries, length)
        blocks = cut.in_blocks(1) if is_one_block else cut.in_runs(1)

        def key_gradient(name: str) -> KeyGradient:
            result, sums = views[f"diff_{name}"], None
            features = result["feature"].size
            if not (is_one_block and self.heads["member"] == 1 and result["feature"].step == 1):
                keys = ceil_div(ceil_div(self.keys, _BACKWARD_KEYS), parts) * _BACKWARD_KEYS
                sums = self._own(f"{name}_sums", key=keys, feature=features)
            weights = self._score_space(f"{name}_weights", length, _BACKWARD_KEYS)
            return KeyGradient(result, sums, weights, self._rows(name, "query", length, features))

        diff_scores = self._diff_scores()
        step = Backward(
            scores=self._scores(parts, length, _BACKWARD_KEYS),
            value=value,
            dst=views["dst"],
            diff_dst=views["diff_dst"],
            maximum=views["maximum"],
            total=views["total"],
            hidden_factor=self.settings.hidden_factor,
            diff_query=diff_query,
            diff_key=key_gradient("key"),
            diff_value=key_gradient("value"),
            diff_scores=diff_scores,
            queries=blocks,
            rows=most_rows(schedule.target, panel_vectors(schedule.target)),
            packed_values=self._packed("values", value, _BACKWARD_KEYS),
            diff_panels=self._panels("diff_panels", length, value),
            sums=self._panels("sums", length, query),
            maxima=self._own("maxima", query=length),
            factors=self._own("factors", query=length),
            means=self._own("means", query=length),
        )
        schedule.add(step, self._cycles(features))
        if parts != 1:
            self._sum(diff_query, views["diff_query"])
        if diff_scores and diff_scores.buffer.length is not None:
            self._sum(diff_scores, views["diff_mask"])

    def _form(self) -> Form:
        target, queries = self.schedule.target, self.schedule.value(self.queries)
        lanes = target.lanes(self.dtype)
        if queries <= lanes // 2:
            return Form(self.dtype, 1, _DOT_ROWS)
        vectors = 1
        while vectors < panel_vectors(target) and vectors * lanes < queries:
            vectors *= 2
        most = most_rows(target, vectors)
        rows = next(rows for rows in (12, 8, 6, 4) if rows <= most)
        return Form(self.dtype, vectors * lanes, rows)

    def _parts(self, tasks: Index) -> Index:
        """Into how many parts the keys are split, for the sake of more tasks than these."""
        schedule = self.schedule
        count, keys = schedule.value(tasks), schedule.value(self.keys)
        length = max(_FORWARD_KEYS, min(count * _PART_KEYS, _LONG_PART))
        wanted = min(math.ceil(SERVER_CORES / count), keys // length, _MOST_PARTS)
        parts = schedule.settle("key_parts", max(1, wanted))
        return 1 if parts == 1 else schedule.run_time_constant("key_parts", parts)

    def _forward_blocks(self, most: int, tasks: Index) -> Blocks:
        """Blocks of at most so many panels. Smaller ones pack the keys more often."""
        panels = tiles(self.queries, self.form.panel)
        if not self.form.is_wide:
            return panels.in_blocks(1)
        wanted = ceil_div(WANTED_TASKS, tasks)
        count = clamp(wanted, ceil_div(panels.count, most), panels.count)
        return panels.in_blocks(count)

    def _backward_length(self, features: int) -> int:
        """The queries in a block, for each of which scratch has so many elements."""
        target = self.schedule.target
        if not self.form.is_wide:
            return target.lanes(self.dtype)
        fitting = target.l2_bytes * 3 // 4 // (features * self.dtype.itemsize)
        # A shorter block will do if it holds all the queries.
        most = min(fitting, 2 * self.schedule.value(self.queries) - 1)
        return next((length for length in _QUERY_BLOCKS if length <= most), _QUERY_BLOCKS[-1])

    def _scores(self, parts: Index, queries: Index, keys: int) -> Scores:
        query, key, mask = self.views["query"], self.views["key"], self.views.get("mask")
        return Scores(
            query=query,
            key=key,
            scale=self.settings.scale,
            mask=mask,
            adds_mask=bool(mask and is_float(cast(data_type, mask.dtype).numpy_dtype)),
            reach=self.settings.reach,
            form=self.form,
            block=keys,
            parts=parts,
            panels=self._panels("panels", queries, query),
            packed_keys=self._packed("keys", key, keys),
        )

    def _diff_scores(self) -> View | None:
        """Where the tasks can add up the mask's gradient, with no two of them at one element."""
        diff_mask = self.views.get("diff_mask")
        if diff_mask is None:
            return None
        if "key" not in diff_mask.axes:  # The same number added to a whole row changes nothing.
            self.schedule.copy(None, diff_mask)
            return None
        sizes = self.heads | {a: diff_mask[a].size for a in ("query", "key") if a in diff_mask.axes}
        is_shared = any(size != 1 and axis not in diff_mask.axes for axis, size in sizes.items())
        if is_shared or diff_mask.dtype is not self.dtype:
            diff_mask = scratch("diff_scores", self.dtype, sizes)
        self.schedule.copy(None, diff_mask)
        return diff_mask

    def _sum(self, terms: View, total: View) -> None:
        summed = [axis for axis in terms.axes if axis not in total.axes]
        plan_rows(self.schedule, lambda x: {"y": along.sum(x, summed)}, {"x": terms}, {"y": total})

    def _cycles(self, features: int) -> float:
        """For so many multiply-adds with each score."""
        schedule, target = self.schedule, self.schedule.target
        rows = schedule.value(product(self.heads.values()) * self.queries)
        vectors = schedule.value(self.keys) * features / target.lanes(self.dtype)
        return costs.product_cycles(target, rows, vectors)

    # Scratch

    def _own(self, name: str, **sizes: Index) -> View:
        return scratch(name, self.dtype, sizes, per_worker=True)

    def _in_parts(self, name: str, result: View, parts: Index) -> View:
        return scratch(f"{name}_parts", self.dtype, {"part": parts, **result.sizes})

    def _rows(self, name: str, axis: str, count: Index, features: Index) -> View:
        space = self._own(f"{name}_rows", **{axis: count}, feature=odd_lines(features, self.dtype))
        return space.resized({"feature": features})

    def _packed(self, name: str, tensor: View, keys: int) -> View | None:
        """For a block of keys or values, unless they are better read in place."""
        features, stride = tensor["feature"], tensor["key"].stride * tensor.dtype.itemsize
        in_place = self.queries == 1
        if tensor.dtype is self.dtype:
            in_place = self.schedule.value(self.queries) <= _FEW_QUERIES
            # A register tile reads a few whole rows of keys, but a few columns of all the values.
            if name == "keys" and isinstance(stride, int) and stride % _CROWDING_BYTES != 0:
                in_place = True
        if in_place and features.step == 1:
            return None
        return self._rows(name, "key", keys, features.size)

    def _panels(self, name: str, queries: Index, model: View) -> View:
        sizes = {"query": queries, "feature": model["feature"].size}
        block = ("query", self.form.panel) if self.form.is_wide else None
        return scratch(name, self.dtype, sizes, block, per_worker=True)

    def _score_space(self, name: str, queries: int, block: int) -> View:
        """For a block of keys, with the axis of the softmax's vectors innermost."""
        keys = block + _SPARE_KEYS
        if not self.form.is_wide:
            return self._own(name, query=queries, key=keys)
        if queries == self.form.panel:
            return self._own(name, key=keys, query=queries)
        return self._own(name, key=keys, query=odd_lines(queries, self.dtype))


def _with_one_query(
    views: Mapping[str, View], settings: Settings
) -> tuple[Mapping[str, View], Settings]:
    """The members of a group read the same keys, so they can act as the queries of one head."""
    if settings.reach not in (None, views["key"]["key"].size):
        return views, settings
    renamed = {name: view.renamed(member="query", query="member") for name, view in views.items()}
    return renamed, replace(settings, reach=None)


def _pooled(hidden_factor: float, dst: Traced, maximum: Traced, total: Traced) -> dict[str, Number]:
    """The results for all the keys, from those for each part."""
    greatest = along.max(maximum, ["part"])
    weight = total * exp_of_nonpositive(maximum - greatest)
    whole = along.sum(weight, ["part"])
    factor = where(whole == 0, hidden_factor, 1 / whole)
    return {"dst": along.sum(dst * weight, ["part"]) * factor, "maximum": greatest, "total": whole}
