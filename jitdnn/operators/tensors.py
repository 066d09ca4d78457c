"""An operator's tensors as a kernel sees them: from memory descriptors and attributes to Views."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import Buffer, View
from jitdnn.core.attributes import Attributes
from jitdnn.core.data_types import data_type
from jitdnn.core.keys import key_of
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.attributes import epilogue_of, masked_array, masks_of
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

    def __contains__(self, name: object) -> bool:
        return name in self._layouts

    def shape(self, name: str) -> tuple[Index, ...]:
        """That of the tensor or of its gradient, whichever is there."""
        return self._layouts[name if name in self else f"diff_{name}"].shape(self._symbols)

    def view(self, name: str, axes: Sequence[str]) -> View:
        """The tensor, with these names for its dims."""
        layout = self._layouts[name]
        found = dict(zip(axes, layout.axes(self._symbols), strict=True))
        view = View(Buffer(name, layout.data_type), found)
        if name in self._schedule.outputs and 0 not in layout.dims:
            self._note_padding(view, dict(zip(axes, layout.padding, strict=True)))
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

    def epilogue(self, dst: View) -> Epilogue:
        """The output scales, post-ops and zero points, for dst as `view` gave it."""
        return epilogue_of(
            self._attributes,
            dst,
            self._masked("output scales", dst),
            self.zero_points(dst),
            lambda name: self.operand(name, list(dst.axes)),
        )

    def zero_points(self, tensor: View) -> View | None:
        """Those that the attributes give a tensor, as `view` gave it."""
        return self._masked("zero points", tensor)

    def scales(self, tensor: View) -> View | None:
        return self._masked("scales", tensor)

    def clear_padding(self) -> None:
        """No step relies on the padding of a blocked layout, but a result's may have been dirty."""
        for padding in self._padding:
            self._schedule.copy(None, padding, "the padding of ")

    def _masked(self, kind: str, tensor: View) -> View | None:
        """The values are a table, so other values share the code."""
        owner, schedule = tensor.buffer.name, self._schedule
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


def _holds(dtype: data_type, integers: NDArray[Any]) -> bool:
    limits = np.iinfo(dtype.numpy_dtype)
    return bool(np.all((limits.min <= integers) & (integers <= limits.max)))
