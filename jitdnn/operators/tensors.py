"""An operator's tensors as a kernel sees them: from memory descriptors and attributes to Views."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, product
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, Buffer, View, scratch
from jitdnn.core.attributes import Attributes
from jitdnn.core.data_types import NIBBLES, data_type
from jitdnn.core.enums import fpmath_mode
from jitdnn.core.errors import UnimplementedError
from jitdnn.core.keys import key_of
from jitdnn.kernels.nibbles import Unpacked
from jitdnn.kernels.rounding import rounded_if_faster
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.attributes import epilogue_of, masked_array, masks_of
from jitdnn.operators.layouts import any_axes
from jitdnn.operators.per_call import quantities
from jitdnn.operators.size_classes import Layout


class Tensors:
    """For a general kernel, `symbols` has the Index of each name in the layouts."""

    def __init__(
        self,
        schedule: Schedule,
        layouts: Mapping[str, Layout],
        symbols: Mapping[str, Index],
        attributes: Attributes,
    ) -> None:
        self._schedule, self._attributes = schedule, attributes
        self._layouts, self._symbols = layouts, symbols
        self._padding: list[View] = []
        self._unpacked: dict[str, Unpacked] = {}
        self._quantities = {each.name: each for each in quantities(attributes, layouts)}

    def __contains__(self, name: object) -> bool:
        return name in self._layouts

    def shape(self, name: str) -> tuple[Index, ...]:
        """That of the tensor or of its gradient, whichever is there."""
        return self._layouts[name if name in self else f"diff_{name}"].shape(self._symbols)

    def view(self, name: str, axes: Sequence[str]) -> View:
        """The tensor, with these names for its dims. A copy in bytes stands for 4-bit elements."""
        layout, view = self._layouts[name], self._in_blocks(name, axes)
        if layout.data_type in NIBBLES:
            view = replace(view, buffer=self._in_bytes(name))
        if name in self._schedule.outputs and 0 not in layout.dims:
            self._note_padding(view, dict(zip(axes, layout.padding, strict=True)))
        return _simplified(view)

    def stored(self, name: str, axes: Sequence[str]) -> View:
        """An input as it lies. If it has 4-bit elements, a step can only read words of them."""
        return _simplified(self._in_blocks(name, axes))

    def optional(self, name: str, axes: Sequence[str]) -> View | None:
        return self.view(name, axes) if name in self else None

    def views(self, names: Sequence[str], axes: Sequence[str]) -> dict[str, View]:
        """Those of these tensors that are there."""
        return {name: self.view(name, axes) for name in names if name in self}

    def operand(self, name: str, axes: Sequence[str]) -> View:
        """An input that broadcasts along its dims of 1."""
        view = self.view(name, axes)
        return view.at(**{axis: 0 for axis, size in view.sizes.items() if size == 1})

    def epilogue(self, dst: View) -> Epilogue:
        """The output scales, post-ops, dst's scales and zero points, for dst as `view` gave it."""
        return epilogue_of(
            self._attributes,
            dst,
            self._masked("output scales", dst),
            self.scales(dst),
            self.narrow_zero_points(dst),
            lambda name: self.operand(name, list(dst.axes)),
        )

    def zero_points(self, tensor: View) -> View | None:
        """Those that the attributes give a tensor, as `view` gave it."""
        return self._masked("zero points", tensor) or self._per_call("zero_points", tensor)

    def narrow_zero_points(self, tensor: View) -> View | None:
        """The same in a type that does not make arithmetic on the tensor any wider, as s32 does."""
        view, dtype = self.zero_points(tensor), compute_type(tensor.dtype)
        if view is None or compute_type(view.dtype, dtype) is dtype:
            return view
        name = view.buffer.name
        floats = scratch(f"float_{name}", dtype, {"element": product(self.shape(name))})
        self._schedule.copy(replace(floats, buffer=view.buffer), floats)
        return replace(view, buffer=floats.buffer)

    def scales(self, tensor: View) -> View | None:
        return self._masked("scales", tensor) or self._per_call("scales", tensor)

    def scales_along(self, name: str, axes: Sequence[str], kept: Collection[str]) -> View | None:
        """An input's scales, as factors of the results. They may vary only along the `kept`."""
        if f"{name}_scales" not in self:
            return None
        scales = self.scales(self.stored(name, axes))
        for dim, axis in enumerate(axes):
            if scales and axis in scales.axes and axis not in kept:
                dims = ", ".join(str(dim) for dim, axis in enumerate(axes) if axis in kept)
                raise UnimplementedError(
                    f"the scales of {name} vary along dim {dim}, but "
                    + (f"can only along {dims}" if dims else "their mask must be 0")
                )
        return scales

    def common_scale(self, name: str) -> View | None:
        return self.scales_along(name, any_axes(len(self.shape(name))), kept=())

    def scaling(self, then: Epilogue, of_src: View | None, of_weights: View | None) -> Epilogue:
        """With both scales first. A single one joins the other beforehand, to spare registers."""
        if of_src is None or of_weights is None or of_src.axes:
            return then.after_multiplying(of_src).after_multiplying(of_weights)
        both = scratch("scales", compute_type(self._layouts["dst"].data_type), of_weights.sizes)
        self._schedule.map(lambda a, b: a * b, both, of_src, of_weights)
        return then.after_multiplying(both)

    def factors(
        self, a: View, b: View, result: View, along: Sequence[str], taps: int = 1
    ) -> tuple[View, View]:
        """Those of a product, rounded to bf16 if the math mode allows that and it is faster."""
        if self._attributes.fpmath_mode not in (fpmath_mode.bf16, fpmath_mode.any):
            return a, b
        return rounded_if_faster(self._schedule, a, b, result, along, taps)

    def finish(self) -> None:
        """Clears the padding of blocked results, which may have been dirty; packs 4-bit ones."""
        for padding in self._padding:
            self._schedule.copy(None, padding, "the padding of ")
        for name, unpacked in self._unpacked.items():
            if name in self._schedule.outputs:
                unpacked.pack(self._schedule)

    def _in_blocks(self, name: str, axes: Sequence[str]) -> View:
        layout = self._layouts[name]
        found = dict(zip(axes, layout.axes(self._symbols), strict=True))
        return View(Buffer(name, layout.data_type), found)

    def _in_bytes(self, name: str) -> Buffer:
        if name not in self._unpacked:
            layout, schedule = self._layouts[name], self._schedule
            padded = zip(self.shape(name), layout.padding, strict=True)
            elements = product(size + padding for size, padding in padded)
            self._unpacked[name] = unpacked = Unpacked(name, layout.data_type, elements)
            # A post-op may read the old result.
            if name not in schedule.outputs or self._attributes.post_ops:
                unpacked.unpack(schedule)
            else:
                unpacked.clear_last_pair(schedule)
        return self._unpacked[name].buffer

    def _owner(self, tensor: View) -> str:
        names = (name for name, own in self._unpacked.items() if own.buffer == tensor.buffer)
        return next(names, tensor.buffer.name)

    def _per_call(self, kind: str, tensor: View) -> View | None:
        """A group is a block whose elements are no distance apart."""
        quantity = self._quantities.get(f"{self._owner(tensor)}_{kind}")
        if quantity is None:
            return None
        view = self.operand(quantity.name, list(tensor.axes))
        for axis, group in zip(tensor.axes, quantity.groups(len(tensor.axes)), strict=True):
            if group > 1 and axis in view.axes:
                grouped = Axis(tensor[axis].size, view[axis].stride, ((group, 0),))
                view = view.with_axes(**{axis: grouped})
        return view

    def _masked(self, kind: str, tensor: View) -> View | None:
        """The values are a table, so other values share the code."""
        owner, schedule = self._owner(tensor), self._schedule
        for entry in masks_of(self._attributes)[kind]:
            if entry.argument == key_of(owner):
                dims = tuple(map(schedule.value, self.shape(owner)))
                values = masked_array(entry, dims)
                name = f"{owner}_{kind.replace(' ', '_')}"
                dtype = compute_type(tensor.dtype)
                if name == "src_zero_points" and _holds(self._layouts[owner].data_type, values):
                    dtype = self._layouts[
                        owner
                    ].data_type  # This tells a planner that padding can hold them.
                return schedule.table(name, values, dtype, list(tensor.axes))
        return None

    def _note_padding(self, view: View, padding: Mapping[str, int]) -> None:
        for name, axis in view.axes.items():
            if padding[name]:
                self._padding.append(view.at(**{name: Span(axis.size, padding[name])}))
                view = view.at(**{name: Span(0, axis.size + padding[name])})


def _simplified(view: View) -> View:
    return view.with_axes(**{name: axis.simplified() for name, axis in view.axes.items()})


def _holds(dtype: data_type, integers: NDArray[Any]) -> bool:
    limits = np.iinfo(dtype.numpy_dtype)
    return bool(np.all((limits.min <= integers) & (integers <= limits.max)))
