"""Gather and scatter. Each is the other's gradient.

All their tensors have one rank, and there is a tensor of indices for each of the table's `axes`.
As in `np.take_along_axis`, position p of what is gathered or scattered belongs to position p of
the table, but for those axes, where it is what the indices hold at p. The indices broadcast, and so
does the table along its other axes.

A negative index counts from the end, and one that is out of range is clamped. Whoever applies
these operators must check for that.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View
from jitdnn.core.layout import Ints
from jitdnn.kernels.gather import plan_gather
from jitdnn.kernels.scatter import plan_scatter
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.compute import broadcast_shape
from jitdnn.operators.layouts import any_axes
from jitdnn.operators.operator import AnyShape, Apply, Descs, Names, Shapes, Values
from jitdnn.operators.size_classes import DimNames
from jitdnn.operators.tensors import Tensors


@dataclass(frozen=True)
class _Lookup(AnyShape):
    axes: Ints

    direction = "undef"

    @cached_property
    def indices(self) -> Names:
        return tuple(f"indices_{number}" for number in range(len(self.axes)))

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        return tensors

    def looked_up(self, table: Ints, others: Sequence[Ints]) -> Ints:
        """The shape of what is gathered or scattered."""
        rest = tuple(1 if dim in self.axes else size for dim, size in enumerate(table))
        return broadcast_shape([rest, *others])

    def _table_axes(self, rank: int) -> list[str]:
        return [f"row{dim}" if dim in self.axes else own for dim, own in enumerate(any_axes(rank))]

    def _table(self, tensors: Tensors, name: str) -> View:
        return tensors.operand(name, self._table_axes(len(tensors.shape(name))))

    def _index_views(self, tensors: Tensors) -> dict[str, View]:
        rank = len(tensors.shape("dst"))
        views = [tensors.operand(name, any_axes(rank)) for name in self.indices]
        return dict(zip([self._table_axes(rank)[dim] for dim in self.axes], views, strict=True))

    def _dims(self, shapes: Shapes, tables: Names) -> dict[str, DimNames]:
        rank = len(shapes["dst"])
        return {n: self._table_axes(rank) if n in tables else any_axes(rank) for n in shapes}

    def _indices_in(self, tensors: Values) -> dict[str, Any]:
        return {name: tensors[name] for name in self.indices}


@dataclass(frozen=True)
class Gather(_Lookup):
    """src is the table."""

    # For an embedding: the row that gets no gradient, and whether the gradient of a row is divided
    # by the number of its uses.
    padding: int | None = None
    averages: bool = False

    kind = name = "gather"
    takes_epilogue = True

    @cached_property
    def inputs(self) -> Names:
        return "src", *self.indices

    def shapes(self, given: Shapes) -> Shapes:
        return {"dst": self.looked_up(given["src"], [given[name] for name in self.indices])}

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return self._dims(shapes, ("src",))

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        axes = any_axes(len(tensors.shape("dst")))
        then, dst = tensors.epilogue(tensors.view("dst", axes)), tensors.operand("dst", axes)
        plan_gather(schedule, self._table(tensors, "src"), self._index_views(tensors), dst, then)

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        method = "mean" if self.averages else "add"
        scatter = Scatter(self.axes, tensors["src"].shape, method, self.padding)
        given = {"updates": tensors["diff_dst"], **self._indices_in(tensors)}
        return {"diff_src": apply(scatter, given)["dst"]}


@dataclass(frozen=True)
class Scatter(_Lookup):
    """dst is the table. It starts as src, or as zeros if that is absent, and takes in `updates`.

    `updates` does not broadcast. Those with one target are taken in C order.
    """

    shape: Ints
    # "add", "set", or with no src "mean"; or, with no gradient, "multiply", "maximum" or "minimum".
    method: str = "add"
    # For an embedding's gradient: the row that takes no updates.
    padding: int | None = None

    kind = name = "scatter"
    optional = ("src",)

    @cached_property
    def inputs(self) -> Names:
        return "updates", *self.indices, "src"

    @property
    def layer_key(self) -> str:
        return repr(replace(self, shape=()))

    def shapes(self, given: Shapes) -> Shapes:
        updates = self.looked_up(self.shape, [given[name] for name in ("updates", *self.indices)])
        return {"updates": updates, "src": self.shape, "dst": self.shape}

    def result_order(self, name: str, shape: Ints, strides: Ints) -> Sequence[int] | None:
        return None

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return self._dims(shapes, ("src", "dst"))

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        base = self._table(tensors, "src") if "src" in tensors else None
        terms = tensors.operand("updates", any_axes(len(tensors.shape("dst"))))
        indices, dst = self._index_views(tensors), self._table(tensors, "dst")
        plan_scatter(schedule, base, indices, terms, dst, self.method, self.padding)

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        if self.method not in ("add", "set"):
            return {}
        indices, updates, diff_dst = (
            self._indices_in(tensors),
            tensors["updates"],
            tensors["diff_dst"],
        )

        def gathered(table: Any) -> Any:
            return apply(Gather(self.axes), {"src": table, **indices})["dst"]

        taken = np.broadcast_to(gathered(diff_dst), updates.shape)
        if self.padding is not None:
            taken = np.where(indices[self.indices[0]] == self.padding, 0, taken)
        if self.method == "add":
            return {"diff_src": diff_dst, "diff_updates": taken}
        # Of the updates with one target, only the last has any effect.
        numbers = np.arange(updates.size, like=updates).reshape(updates.shape)
        winners = gathered(apply(self, {"updates": numbers, **indices})["dst"])
        rest = apply(self, {"updates": np.zeros_like(updates), **indices, "src": diff_dst})["dst"]
        return {"diff_src": rest, "diff_updates": np.where(winners == numbers, taken, 0)}
