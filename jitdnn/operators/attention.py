"""Scaled dot-product attention."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.index import Index
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type, is_float
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints, broadcast_dims
from jitdnn.kernels.attention.planner import Settings, plan_attention, plan_attention_backward
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import row_major, spelled_dims
from jitdnn.operators.operator import Descs, Operator, Pass, Shapes
from jitdnn.operators.size_classes import DimNames, octave
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import common_float_type

# The axes of each tensor that follow its batch axes and its heads.
_AXES = {
    "query": ("query", "feature"),
    "key": ("key", "feature"),
    "value": ("key", "feature"),
    "mask": ("query", "key"),
    "dst": ("query", "feature"),
    "maximum": ("query",),
    "total": ("query",),
}
_LENGTHS = {"query": "queries", "key": "keys"}
# Up to this many keys make no difference to a plan.
_FEW_KEYS = 128


@dataclass(frozen=True)
class Attention(Operator):
    """dst = softmax(scale * query @ key.mT + mask) @ value, for tensors of one rank.

    query is (..., heads, queries, features), and key and value are (..., heads, keys, features).
    They may have fewer heads, each of which then serves a group of neighbours among the query's.
    The mask broadcasts to (..., heads, queries, keys). A boolean one hides keys where it is False.

    For each query, `maximum` is the greatest score and `total` the sum of exp(score - maximum).
    """

    scale: float
    # The corner of the scores from which the diagonal of the last visible keys runs.
    causal: Literal["top_left", "bottom_right"] | None = None
    # What a query gives if all its keys are hidden: NaN, as a softmax does, or else zeros.
    hidden_rows_are_nan: bool = False

    kind = "attention"
    flushes_subnormals = True
    inputs = "query", "key", "value", "mask"
    optional = ("mask",)
    saved = "maximum", "total"
    passes = (
        Pass(
            reads=(*inputs, "dst", *saved, "diff_dst"),
            writes=("diff_query", "diff_key", "diff_value"),
            may_write=("diff_mask",),
            direction="backward",
        ),
    )

    def shapes(self, given: Shapes) -> Shapes:
        query, key, value = given["query"], given["key"], given["value"]

        def refusal(complaint: str) -> InvalidArgumentsError:
            return InvalidArgumentsError(
                f"query has dims {query}, key {key} and value {value}, but {complaint}"
            )

        if not len(query) == len(key) == len(value) >= 2:
            raise refusal("they need the same rank, of 2 or more")
        if query[-1] != key[-1]:
            raise refusal("query and key need the same last dim")
        if key[:-1] != value[:-1]:
            raise refusal("key and value may differ only in their last dim")
        if query[:-3] != key[:-3]:
            raise refusal("their batch dims must be equal")
        if query[-3:-2] != key[-3:-2] and (key[-3] == 0 or query[-3] % key[-3] != 0):
            raise refusal("the heads of key must divide those of query")
        rows, scores = query[:-1], (*query[:-1], key[-2])
        mask = given.get("mask", scores)
        if len(mask) != len(scores) or broadcast_dims(mask, scores) != scores:
            raise InvalidArgumentsError(
                f"mask has dims {mask}, but needs those of the scores, {scores}, or 1 for any"
            )
        expected = {"dst": (*rows, value[-1]), "maximum": rows, "total": rows}
        return {"query": query, "key": key, "value": value, "mask": mask, **expected}

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return compute_type(types["query"]) if name in self.saved else types["query"]

    def result_order(self, name: str, shape: Ints, strides: Ints) -> Sequence[int] | None:
        """Heads that were cut from the rows of a product go back into rows without a copy."""
        *batch, heads, length, features = range(len(shape)) if len(shape) > 2 else [0] * 3
        if name != "diff_mask" and 0 < abs(strides[heads]) < abs(strides[length]):
            return *batch, length, heads, features
        return None

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        numbers = dict(tensors)
        if "mask" in tensors and not is_float(tensors["mask"].data_type.numpy_dtype):
            del numbers["mask"]
        common_float_type(numbers)
        return {name: row_major(tensor) for name, tensor in tensors.items()}

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        plan_attention(schedule, _views(tensors), self._settings(tensors))

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        plan_attention_backward(schedule, _views(tensors), self._settings(tensors))

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        leading: list[str | None] = [f"batch{dim}" for dim in range(len(shapes["query"]) - 2)]
        # A model's heads do not vary, but a lone leading dim usually has the batch in it too.
        if len(leading) > 1:
            leading[-1] = None
        return {name: [*leading, *map(_LENGTHS.get, axes)] for name, axes in _AXES.items()}

    def size_classes(self, sizes: Mapping[str, int], shapes: Shapes) -> Mapping[str, range]:
        ranges = {name: octave(size) for name, size in sizes.items()}
        for name, size in sizes.items():
            most = _FEW_KEYS if name == "keys" else 4
            if 1 < size <= most:
                ranges[name] = range(2, most + 1)
        return ranges

    @property
    def settings(self) -> str:
        return f"scale:{self.scale:g}" + (f" causal:{self.causal}" if self.causal else "")

    def operations(self, shapes: Shapes) -> int:
        query, value = shapes["query"], shapes["value"]
        return 2 * math.prod(query[:-1]) * value[-2] * (query[-1] + value[-1])

    def notation(self, shapes: Shapes) -> str:
        return spelled_dims(shapes["query"], shapes["key"], shapes["value"])

    def _settings(self, tensors: Tensors) -> Settings:
        queries, keys = tensors.shape("query")[-2], tensors.shape("key")[-2]
        reach = {None: None, "top_left": 1, "bottom_right": 1 + keys - queries}[self.causal]
        return Settings(self.scale, reach, math.nan if self.hidden_rows_are_nan else 0.0)


def _views(tensors: Tensors) -> dict[str, View]:
    """The query's heads become a `head` of the keys, and a `member` of the group that shares it."""
    *leading, _, _ = tensors.shape("query")
    axes = [*(f"batch{dim}" for dim in range(len(leading) - 1)), "head"][: len(leading)]
    heads, key_heads = (leading[-1], tensors.shape("key")[-3]) if leading else (1, 1)
    members: Index = 1
    if heads != key_heads:
        members = heads if key_heads == 1 else heads // key_heads
    views = {}
    for own, last in _AXES.items():
        for name in own, f"diff_{own}":
            if name not in tensors:
                continue
            # A mask broadcasts along its dims of 1.
            view = (tensors.operand if own == "mask" else tensors.view)(name, [*axes, *last])
            if own not in ("key", "value") and (own != "mask" or "head" in view.axes):
                view = view.split("head", {"head": key_heads, "member": members})
            views[name] = view
    return views
