"""Embedding: rows of a table, picked by their indices."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from jitdnn.codegen.target import Target
from jitdnn.kernels.gather import plan_gather, plan_segment_sum
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.operator import Apply, Descs, Operator, Shapes, Values
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors


@dataclass(frozen=True)
class Embedding(Operator):
    """dst[place] = weights[indices[place]], with s32 indices."""

    # The row that gets no gradient.
    padding: int | None = None
    # Whether a row's gradient is divided by the number of its uses.
    averages: bool = False

    kind = "embedding"
    inputs = "weights", "indices"

    def shapes(self, given: Shapes) -> Shapes:
        (_, width), (places,) = given["weights"], given["indices"]
        return {"dst": (places, width)}

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return {"weights": ["rows", None], "indices": ["places"], "dst": ["places", None]}

    def specialises(self, tensors: Descs) -> bool:
        return False

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        table, indices = (
            tensors.view("weights", ["row", "column"]),
            tensors.view("indices", ["place"]),
        )
        plan_gather(schedule, table, indices, tensors.view("dst", ["place", "column"]))

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        """Each row sums its terms in the order of the indices, whatever the number of threads."""
        count, keys = len(tensors["weights"]), tensors["indices"]
        if self.padding is not None:
            keys = np.where(keys == self.padding, count, keys)
        # NumPy sorts 16-bit keys by radix, several times faster.
        order = np.argsort(keys.astype(np.min_scalar_type(count)), kind="stable").astype(np.int32)
        edges = np.zeros(count + 1, np.int32)
        np.cumsum(np.bincount(keys, minlength=count)[:count], out=edges[1:])
        segments = {"src": tensors["diff_dst"], "order": order, "edges": edges}
        return {"diff_weights": apply(SegmentSum(self.averages), segments)["dst"]}


@dataclass(frozen=True)
class SegmentSum(Operator):
    """Row r of dst sums the rows of src that `order` lists from `edges[r]` to `edges[r + 1]`."""

    averages: bool

    kind = "segment_sum"
    inputs = "src", "order", "edges"

    def shapes(self, given: Shapes) -> Shapes:
        (places, width), (edges,) = given["src"], given["edges"]
        return {"order": (places,), "dst": (edges - 1, width)}

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        matrices = {"src": ["places", None], "dst": ["rows", None]}
        return {**matrices, "order": ["places"], "edges": ["edge_count"]}

    def specialises(self, tensors: Descs) -> bool:
        return False

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        terms, result = (
            tensors.view("src", ["place", "column"]),
            tensors.view("dst", ["row", "column"]),
        )
        order, edges = tensors.view("order", ["place"]), tensors.view("edges", ["edge"])
        plan_segment_sum(schedule, terms, order, edges, result, self.averages)
