"""An operator's tensors as a kernel sees them: from memory descriptors and attributes to Views."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import cast

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, ceil_div, product
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Axis, Buffer, View
from jitdnn.core.arguments import Parameter
from jitdnn.core.attributes import Attributes, Masked
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.keys import DST, key_of
from jitdnn.core.layout import Ints, factors
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.attributes import epilogue_of, masked_array


class Tensors:
    """The axes named in `run_time` get sizes that are symbols, so that other values share the code.

    So do the strides that depend on them. A size of 0 or 1 stays a constant.
    """

    def __init__(
        self, schedule: Schedule, parameters: Sequence[Parameter], attributes: Attributes
    ) -> None:
        self._schedule, self._attributes = schedule, attributes
        self._descs = {parameter.name: parameter.desc for parameter in parameters}
        self._outputs = {parameter.name for parameter in parameters if parameter.is_output}
        self._padding: list[View] = []
        self.run_time: Collection[str] = ("batch",)

    def __contains__(self, name: object) -> bool:
        return name in self._descs

    def shape(self, name: str) -> Ints:
        """That of the tensor or of its gradient, whichever is there."""
        return self._descs[name if name in self else f"diff_{name}"].dims

    def view(self, name: str, axes: Sequence[str]) -> View:
        """The tensor, with these names for its dims."""
        desc, found = self._descs[name], {}
        extent: Index = 1
        inside_out = sorted(enumerate(factors(desc)), key=lambda item: abs(item[1][0][1]))
        for dim, ((count, stride), *blocks) in inside_out:
            axis, size, step = axes[dim], cast(Index, desc.dims[dim]), cast(Index, stride)
            if axis in self.run_time and desc.dims[dim] > 1:
                size = self._schedule.run_time_size(axis, desc.dims[dim])
            elif count <= 1:
                found[axis] = Axis(size, 0, tuple(blocks))
                continue
            if not isinstance(extent, int) and stride == self._schedule.value(extent):
                step = extent
            elif not isinstance(extent, int):
                step = self._schedule.run_time_size(f"{name}.{axis}.stride", stride)
            extent = step * ceil_div(size, product(size for size, _ in blocks))
            found[axis] = Axis(size, step, tuple(blocks))
        view = View(Buffer(name, desc.data_type), {axis: found[axis] for axis in axes})
        if name in self._outputs and desc.inner_blocks and 0 not in desc.dims:
            self._note_padding(view, dict(zip(axes, desc.padded_dims, strict=True)))
        return view.with_axes(**{axis: found[axis].simplified() for axis in axes})

    def optional(self, name: str, axes: Sequence[str]) -> View | None:
        return self.view(name, axes) if name in self else None

    def views(self, names: Sequence[str], axes: Sequence[str]) -> dict[str, View]:
        """Those of these tensors that are there."""
        return {name: self.view(name, axes) for name in names if name in self}

    def operand(self, name: str, axes: Sequence[str]) -> View:
        """An input that broadcasts along its dims of 1."""
        view = self.view(name, axes)
        return view.at(**{axis: 0 for axis, size in view.sizes.items() if size == 1})

    def flatten(self) -> None:
        """Sees each tensor as one axis if all but single values are dense and lie alike.

        For an elementwise operator, every shape then shares a kernel.
        """
        whole = [desc for desc in self._descs.values() if math.prod(desc.dims) != 1]
        if len({(desc.dims, _live_strides(desc)) for desc in whole}) != 1:
            return
        size = math.prod(whole[0].dims)
        is_dense = all(desc.get_size() == size * desc.data_type.itemsize for desc in whole)
        is_blocked = any(desc.inner_blocks for desc in self._descs.values())
        if is_dense and not is_blocked and not self._attributes.scale_mask:
            for name, desc in self._descs.items():
                self._descs[name] = MemoryDesc((math.prod(desc.dims),), desc.data_type)

    def epilogue(self, dst: View) -> Epilogue:
        """The output scales, post-ops and zero points, for dst as `view` gave it."""
        attributes, scales = self._attributes, []
        if attributes.has_scales:
            scales.append(Masked(DST, attributes.scale_mask, attributes.scales))
        return epilogue_of(
            attributes,
            dst,
            self._masked("output scales", scales, dst),
            self.zero_points(dst),
            lambda name: self.operand(name, list(dst.axes)),
        )

    def zero_points(self, tensor: View) -> View | None:
        """Those that the attributes give a tensor, as `view` gave it."""
        return self._masked("zero points", self._attributes.zero_points, tensor)

    def scales(self, tensor: View) -> View | None:
        return self._masked("scales", self._attributes.argument_scales, tensor)

    def clear_padding(self) -> None:
        """No step relies on the padding of a blocked layout, but a result's may have been dirty."""
        for padding in self._padding:
            self._schedule.copy(None, padding, "the padding of ")

    def _masked(self, kind: str, entries: Sequence[Masked], tensor: View) -> View | None:
        """The values are a table, so other values share the code."""
        owner, dtype, axes = tensor.buffer.name, compute_type(tensor.dtype), list(tensor.axes)
        for entry in entries:
            if entry.argument == key_of(owner):
                values = masked_array(kind, entry, owner, self._descs[owner].dims)
                name = f"{owner}_{kind.replace(' ', '_')}"
                self._schedule.table(name, values, dtype, axes)
                self._descs[name] = MemoryDesc(values.shape, dtype)
                return self.operand(name, axes)
        return None

    def _note_padding(self, view: View, padded_dims: Mapping[str, int]) -> None:
        schedule = self._schedule
        for name, axis in view.axes.items():
            whole: Index = padded_dims[name]
            if padded_dims[name] <= schedule.value(axis.size):
                continue
            if not isinstance(axis.size, int):
                whole = schedule.run_time_size(
                    f"{view.buffer.name}.{name}.padded", padded_dims[name]
                )
            self._padding.append(view.at(**{name: Span(axis.size, whole - axis.size)}))
            view = view.at(**{name: Span(0, whole)})


def _live_strides(desc: MemoryDesc) -> Ints:
    return tuple(stride for size, stride in zip(desc.dims, desc.strides, strict=True) if size > 1)
