"""Shuffle: a transpose within one axis."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from jitdnn.codegen.target import Target
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.core.attributes import primitive_attr
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.primitives.layouts import any_axes, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import OperationDesc, spelled_dims
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(OperationDesc):
    axis: int
    group_size: int

    def __post_init__(self) -> None:
        self._check_tensors()
        data = self._get("data")
        vars(self)["axis"] = axis = self._axis(self.axis, data)
        vars(self)["group_size"] = size = self._positive("group_size", self.group_size)
        if data.dims[axis] % size:
            self._refuse(
                f"group_size {size} does not divide {data.dims[axis]}, the size of axis {axis}"
            )

    def _get(self, name: str) -> MemoryDesc:
        return super()._get("data" if "data_desc" in vars(self) else "diff_data")


class _PrimitiveDesc(PrimitiveDesc):
    """primitive_desc(desc, engine, [hint_fwd_pd,] [attr], allow_empty=False), as in DNNL."""

    _may_flush_subnormals = False

    def _options(self, positional: list[Any], keywords: tuple[Any, ...]) -> list[Any]:
        positional.sort(key=lambda value: not isinstance(value, primitive_attr))
        return super()._options(positional, keywords)

    @classmethod
    def _choose_layouts(
        cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
    ) -> Mapping[str, MemoryDesc]:
        return {name: row_major(md) for name, md in tensors.items()}

    @classmethod
    def _plan(cls, desc: Any, lowering: Lowering) -> None:
        axes = any_axes(desc._get("data").ndims)
        axis, run_time = axes[desc.axis], axes[:1] * (desc.axis > 0)
        grouped, mixed = (
            lowering.view(name, axes, run_time) for name in (*cls._inputs, *cls._outputs)
        )
        sizes = {"group": grouped[axis].size // desc.group_size, "member": desc.group_size}
        orders = [("group", "member"), ("member", "group")]
        if cls._direction is PropKind.backward_data:
            orders.reverse()

        def unblocked(view: View) -> AbstractContextManager[View]:
            order = dict(sorted(view.sizes.items(), key=lambda item: item[0] == axis))
            dense = scratch(f"dense_{view.buffer.name}", view.dtype, order)
            return lowering.staged(view, dense if view[axis].blocks else None)

        def split(view: View, outer: str, inner: str) -> View:
            step = view[axis].stride
            halves = {
                outer: Axis(sizes[outer], step * sizes[inner]),
                inner: Axis(sizes[inner], step),
            }
            return view.at(**{axis: 0}).with_axes(**halves)

        with unblocked(grouped) as source, unblocked(mixed) as result:
            lowering.copy(split(source, *orders[0]), split(result, *orders[1]))

    def _problem(self) -> str:
        return spelled_dims(self._desc._get("data"))


class shuffle_forward(primitive):
    """Sees an axis as groups of `group_size`, and deals out the first of each, and so on."""

    kind = primitive_kind.shuffle

    @dataclass(frozen=True)
    class desc(_Desc):
        """`group_size` counts the elements in a group: a framework's channels / groups."""

        prop_kind: PropKind
        data_desc: MemoryDesc
        axis: int
        group_size: int

        def __post_init__(self) -> None:
            self._require_forward(self.prop_kind)
            super().__post_init__()

    class primitive_desc(_PrimitiveDesc):
        _inputs, _outputs = ("src",), ("dst",)


class shuffle_backward(primitive):
    """The inverse of `shuffle_forward` with the same axis and group size."""

    kind = primitive_kind.shuffle

    @dataclass(frozen=True)
    class desc(_Desc):
        """As `shuffle_forward.desc`."""

        diff_data_desc: MemoryDesc
        axis: int
        group_size: int

    class primitive_desc(_PrimitiveDesc):
        _inputs, _outputs = ("diff_dst",), ("diff_src",)
        _direction, _forward = PropKind.backward_data, shuffle_forward.primitive_desc
        _follows_hint = "diff_data"
