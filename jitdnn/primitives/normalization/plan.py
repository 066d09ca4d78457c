"""Chooses between one phase that does everything for a group, and phases that go through memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.reduction import Reduction, operands_of
from jitdnn.codegen.view import View, scratch
from jitdnn.core.traced_math import relu as rectified
from jitdnn.core.traced_math import sqrt, where
from jitdnn.core.tracing import Traced
from jitdnn.primitives.layouts import any_axes
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.normalization import steps

_RUN_TIME = ["batch"]
_SCALING = steps.Scaling._fields
# With fewer channels than this, long ones are cut into parts to give the threads work.
_FEW_CHANNELS, _LONG_CHANNEL = 32, 4096


class Planner:
    """A scale and shift belong to a channel: dim 1, or for layer normalization the last dim."""

    def __init__(self, lowering: Lowering, rank: int, is_layer: bool, epsilon: float) -> None:
        self.lowering, self.is_layer, self.epsilon = lowering, is_layer, epsilon
        axes = any_axes(rank)
        self.channel = axes[-1 if is_layer else 1]
        self.others = [axis for axis in axes if axis != self.channel]
        self.over = [self.channel] if is_layer else self.others
        self.kept = self.others if is_layer else [self.channel]

        self.views: dict[str, View] = {}
        for names, own_axes in (
            (("src", "dst", "diff_dst", "diff_src", "workspace"), axes),
            (("mean", "variance"), self.kept),
        ):
            for name in names:
                if view := lowering.optional_view(name, own_axes, _RUN_TIME):
                    self.views[name] = view
        self.src = self.views["src"]
        self.elements, self.dtype = lowering.elements(self.src), compute_type(self.src.dtype)
        for prefix in "", "diff_":
            if pair := lowering.optional_view(f"{prefix}scale_shift", ["row", self.channel]):
                self.views |= {f"{prefix}gamma": pair.at(row=0), f"{prefix}beta": pair.at(row=1)}
        if "gamma" not in self.views:
            pair = lowering.constant("identity", [1, 0], self.dtype, ["row"])
            self.views |= {"gamma": pair.at(row=0), "beta": pair.at(row=1)}

    @contextmanager
    def workspace_like_data(self) -> Iterator[None]:
        """The workspace has its channels last. For other data it goes through a transposed copy."""
        workspace, order = self.views.get("workspace"), self.src.by_stride()
        if workspace is None or order[-1:] == workspace.by_stride()[-1:]:
            yield
            return
        sizes = {axis: size for axis, size in workspace.sizes.items() if axis not in order}
        sizes |= {axis: workspace[axis].size for axis in order}
        space = scratch("dense_workspace", workspace.dtype, sizes)
        with self.lowering.staged(workspace, space) as self.views["workspace"]:
            yield

    def forward(self, is_training: bool, global_stats: bool, relu: bool) -> None:
        lowering, views = self.lowering, self.views
        then = lowering.epilogue(views["dst"], _RUN_TIME)
        if not self.elements:
            self._clear(["mean", "variance"] if is_training and not global_stats else [])
            return
        if not global_stats and not self._needs_parts():
            whole = Reduction.of(views | operands_of(then), self.over)
            lowering.add(steps.Normalize(whole, self.epsilon, relu, then), self.elements)
            return
        if not global_stats:
            self._measure_in_parts()
        self._find_scaling(global_stats, corrects_statistics=True)
        named = self._named("src", *_SCALING, "gamma", "beta")

        def normalized(*elements: Traced) -> Traced:
            at = dict(zip(named, elements, strict=True))
            y = _standardized(at) * at["gamma"] + at["beta"]
            return rectified(y) if relu else y

        sources = named.values()
        if workspace := views.get("workspace"):
            lowering.apply(lambda *each: where(normalized(*each) > 0, 1, 0), workspace, *sources)
        lowering.apply(normalized, views["dst"], *sources, then=then)

    def backward(self, global_stats: bool) -> None:
        views, wants_sums = self.views, "diff_gamma" in self.views
        if not self.elements:
            self._clear(["diff_gamma", "diff_beta"] if wants_sums else [])
            return
        is_fused = not global_stats and not self._needs_parts()
        sums_first = (wants_sums and self.is_layer) if is_fused else wants_sums or not global_stats
        if sums_first or not is_fused:
            self._find_scaling(global_stats, corrects_statistics=False)
        if sums_first:
            self._sum_gradients()
        if is_fused:
            done = ("diff_gamma", "diff_beta") if sums_first else ()
            whole = Reduction.of({n: view for n, view in views.items() if n not in done}, self.over)
            self.lowering.add(steps.Gradient(whole, self.epsilon, not self.is_layer), self.elements)
        else:
            self._apply_gradient(global_stats)

    def _needs_parts(self) -> bool:
        """Whether a channel is a poor task: scattered through memory, or one of only a few."""
        if self.is_layer:
            return False
        value, src = self.lowering.value, self.src
        pixels = math.prod(value(src[axis].size) for axis in self.over[1:])
        is_one_of_few = value(src[self.channel].size) < _FEW_CHANNELS and pixels >= _LONG_CHANNEL
        return is_one_of_few or src.by_stride()[-1:] == [self.channel]

    def _measure_in_parts(self) -> None:
        whole = Reduction.of(self._named("src"), self.over)
        parts, partials = whole.in_parts("means", "variances", "counts")
        self.lowering.add(steps.Measure(parts), self.elements / 2)
        with self._results(self.kept, "mean", "variance") as results:
            self.lowering.add(steps.Pool(Reduction.of(partials | results, [*self.over, "part"])), 0)

    def _sum_gradients(self) -> None:
        tensors = self._named("src", "diff_dst", "workspace", *_SCALING)
        parts, partials = Reduction.of(tensors, self.others).in_parts("gammas", "betas")
        self.lowering.add(steps.SumGradients(parts), self.elements / 2)
        with self._results([self.channel], "diff_gamma", "diff_beta") as results:
            whole = Reduction.of(partials | results, [*self.others, "part"])
            self.lowering.add(steps.AddParts(whole), 0)

    def _apply_gradient(self, global_stats: bool) -> None:
        sources = self._named("diff_dst", "workspace", "gamma", "scale")
        if not global_stats:
            # The count is data, so that other batch sizes share the code.
            share = self.lowering.value(self.src[self.channel].size) / self.elements
            sources["share"] = self.lowering.constant("share", [share], self.dtype, ["row"])
            sources |= self._named("src", *_SCALING, "diff_gamma", "diff_beta")

        def gradient(*elements: Traced) -> Traced:
            at = dict(zip(sources, elements, strict=True))
            g = (
                where(at["workspace"] > 0, at["diff_dst"], 0)
                if "workspace" in at
                else at["diff_dst"]
            )
            factor = at["gamma"] * at["scale"]
            if global_stats:
                return g * factor
            g = g - (at["diff_beta"] + _standardized(at) * at["diff_gamma"]) * at["share"]
            return g * factor * at["shrink"]

        self.lowering.apply(gradient, self.views["diff_src"], *sources.values())

    def _find_scaling(self, global_stats: bool, corrects_statistics: bool) -> None:
        """Statistics that are constants are taken as they are, so nothing is shrunk."""
        if global_stats:
            self._provide(self.kept, "scale")
            self.views["centre"] = self.views["mean"]
            scale, variance = self.views["scale"], self.views["variance"]
            self.lowering.apply(lambda square: 1 / sqrt(square + self.epsilon), scale, variance)
            return
        self._provide(self.kept, *_SCALING)
        whole = Reduction.of(self._named("src", "mean", "variance", *_SCALING), self.over)
        step = steps.FindScaling(whole, self.epsilon, corrects_statistics)
        self.lowering.add(step, self.lowering.elements(self.views["mean"]))

    def _provide(self, axes: Sequence[str], *names: str) -> None:
        """Scratch for those of the tensors that the caller does not pass."""
        sizes = {axis: self.src[axis].size for axis in axes}
        for name in names:
            self.views.setdefault(name, scratch(name, self.dtype, sizes))

    @contextmanager
    def _results(self, axes: Sequence[str], *names: str) -> Iterator[dict[str, View]]:
        """Room for results that later steps read, so a narrow output only gets a copy."""
        self._provide(axes, *names)
        narrow = {n: view for n, view in self._named(*names).items() if view.dtype != self.dtype}
        for name, view in narrow.items():
            self.views[name] = scratch(f"wide_{name}", self.dtype, view.sizes)
        yield self._named(*names)
        for name, view in narrow.items():
            self.lowering.copy(self.views[name], view)

    def _named(self, *names: str) -> dict[str, View]:
        return {name: self.views[name] for name in names if name in self.views}

    def _clear(self, names: Sequence[str]) -> None:
        for name in names:
            self.lowering.copy(None, self.views[name])


def _standardized(at: Mapping[str, Traced]) -> Traced:
    x = at["src"] * at["shrink"] if "shrink" in at else at["src"]
    return (x - at["centre"]) * at["scale"]
