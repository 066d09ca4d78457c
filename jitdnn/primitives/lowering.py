"""From memory descriptors to views, and from steps to a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, product
from jitdnn.codegen.kernel import Kernel
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, Buffer, View
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes, Masked
from jitdnn.core.choices import Choice, Choices, Setting
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.keys import SCRATCHPAD
from jitdnn.core.layout import factors
from jitdnn.kernels.schedule import Schedule
from jitdnn.primitives.attributed import epilogue_of, masked_array
from jitdnn.runtime.launch import Plan


@dataclass(frozen=True)
class Lowered:
    """A descriptor with its layouts chosen and its work planned."""

    parameters: tuple[Parameter, ...]
    plan: Plan
    choices: Mapping[str, Choice]

    def with_scratchpad(self) -> Lowered:
        """With its scratch, if it needs any, as a last argument that suits today's threads."""
        plan, size = self.plan.with_callers_scratch()
        scratchpad = Parameter(SCRATCHPAD, "scratchpad", MemoryDesc((size,), "u8"), is_output=True)
        return Lowered((*self.parameters, scratchpad), plan, self.choices) if size else self


class Lowering(Schedule):
    apply = Schedule.map

    """Collects the run-time sizes and the steps of one primitive."""

    def __init__(
        self,
        name: str,
        target: Target,
        parameters: Sequence[Parameter],
        attributes: Attributes,
        forced: Mapping[str, Setting],
    ) -> None:
        super().__init__(target, Choices(name, forced), {p.name for p in parameters if p.is_output})
        self.name = name
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._attributes = attributes
        self._padding: list[View] = []
        self.cycles = 0.0

    def view(self, name: str, axes: Sequence[str], run_time: Sequence[str] = ()) -> View:
        """The parameter with its dims named `axes`.

        The sizes of the `run_time` axes become symbols of those names, and the strides that depend
        on them follow, which keeps their values out of the kernel. Size 0 or 1 stays a constant.
        """
        parameter = self._parameters[name]
        desc, found = parameter.desc, {}
        extent: Index = 1
        inside_out = sorted(enumerate(factors(desc)), key=lambda item: abs(item[1][0][1]))
        for dim, ((count, stride), *blocks) in inside_out:
            axis, step = axes[dim], cast(Index, stride)
            varies = axis in run_time and desc.dims[dim] > 1
            size = self.run_time_size(axis, desc.dims[dim]) if varies else desc.dims[dim]
            if varies or count > 1:
                if not isinstance(extent, int):
                    dense = stride == self.value(extent)
                    step = extent if dense else self.run_time_size(f"{name}.{axis}.stride", stride)
                extent = step * ceil_div(size, product(size for size, _ in blocks))
            found[axis] = Axis(size, step if varies or count > 1 else 0, tuple(blocks))
        view = View(Buffer(name, desc.data_type), {axis: found[axis] for axis in axes})
        if parameter.is_output and desc.inner_blocks and 0 not in desc.dims:
            self._note_padding(view, dict(zip(axes, desc.padded_dims, strict=True)))
        return view.with_axes(**{axis: found[axis].simplified() for axis in axes})

    def optional_view(
        self, name: str, axes: Sequence[str], run_time: Sequence[str] = ()
    ) -> View | None:
        return self.view(name, axes, run_time) if name in self._parameters else None

    def operand(self, name: str, axes: Sequence[str], run_time: Sequence[str] = ()) -> View:
        """An input that broadcasts along its dims of 1."""
        view = self.view(name, axes, run_time)
        return view.at(**{axis: 0 for axis, size in view.sizes.items() if size == 1})

    def constant(
        self,
        name: str,
        values: ArrayLike,
        dtype: data_type,
        axes: Sequence[str],
        run_time: Sequence[str] = (),
    ) -> View:
        """A tensor that the primitive owns. Its values are data, so other values share the code."""
        with np.errstate(over="ignore"):
            array = self.tables[name] = np.array(values, dtype.numpy_dtype, order="C")
        self._parameters[name] = Parameter(0, name, MemoryDesc(array.shape, dtype), False)
        return self.operand(name, axes, run_time)

    def epilogue(self, dst: View, run_time: Sequence[str] = ()) -> Epilogue:
        """The output scales, post-ops and zero points, for dst as `view` gave it."""
        attributes, key = self._attributes, self._parameters[dst.buffer.name].key
        common = [Masked(key, attributes.scale_mask, attributes.scales)] * attributes.has_scales
        return epilogue_of(
            attributes,
            dst,
            self._masked("output scales", common, dst, run_time),
            self.zero_points(dst, run_time),
            lambda name: self.operand(name, list(dst.axes), run_time),
        )

    def zero_points(self, tensor: View, run_time: Sequence[str] = ()) -> View | None:
        """Those that the attributes give a parameter, as `view` gave it."""
        return self._masked("zero points", self._attributes.zero_points, tensor, run_time)

    def scales(self, tensor: View, run_time: Sequence[str] = ()) -> View | None:
        return self._masked("scales", self._attributes.argument_scales, tensor, run_time)

    def finish(self, may_flush_subnormals: bool, works_in_place: bool) -> Lowered:
        self.choose.check_all_used()
        for padding in self._padding:
            self.copy(None, padding, "the padding of ")
        flush = may_flush_subnormals and self._attributes.flush_subnormals
        names, sizes = (
            tuple(
                dict.fromkeys([*(n for n, p in self._parameters.items() if p.key), *self.tables])
            ),
            tuple(sorted(self.sizes)),
        )
        kernel = Kernel(
            self.name, self.target, flush, sizes, names, tuple(self.steps), works_in_place
        )
        plan = Plan(kernel, self.sizes, int(self.cycles), tuple(self.tables.values()))
        return Lowered(tuple(p for p in self._parameters.values() if p.key), plan, self.choose.made)

    def _masked(
        self, kind: str, entries: Sequence[Masked], tensor: View, run_time: Sequence[str]
    ) -> View | None:
        parameter = self._parameters[tensor.buffer.name]
        for entry in entries:
            if entry.argument == parameter.key:
                values = masked_array(self.name, kind, entry, parameter)
                name = f"{parameter.name}_{kind.replace(' ', '_')}"
                return self.constant(
                    name, values, compute_type(tensor.dtype), list(tensor.axes), run_time
                )
        return None

    def _note_padding(self, view: View, padded_dims: Mapping[str, int]) -> None:
        """No step relies on padding, but an output's is set to zero in case it was dirty."""
        for name, axis in view.axes.items():
            if (padded := padded_dims[name]) > self.value(axis.size):
                whole = (
                    padded
                    if isinstance(axis.size, int)
                    else self.run_time_size(f"{view.buffer.name}.{name}.padded", padded)
                )
                self._padding.append(view.at(**{name: Span(axis.size, whole - axis.size)}))
                view = view.at(**{name: Span(0, whole)})
