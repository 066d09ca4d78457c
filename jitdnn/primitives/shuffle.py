"""Shuffle: a transpose within one axis."""

from dataclasses import dataclass
from typing import Any

from jitdnn.core.attributes import primitive_attr
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.operators.copies import Shuffle
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(OperationDesc):
    axis: int
    group_size: int

    def _check(self) -> None:
        if (size := self._dims("data")[self.axis]) % self.group_size:
            self._refuse(
                f"group_size {self.group_size} does not divide {size}, the size of axis {self.axis}"
            )

    def _get(self, name: str) -> MemoryDesc:
        return super()._get(self._role("data"))

    def _forward(self) -> Shuffle:
        return Shuffle(self.axis, self.group_size)


class _PrimitiveDesc(PrimitiveDesc):
    """primitive_desc(desc, engine, [hint_fwd_pd,] [attr], allow_empty=False), as in DNNL."""

    def _options(self, positional: list[Any], keywords: tuple[Any, ...]) -> list[Any]:
        positional.sort(key=lambda value: not isinstance(value, primitive_attr))
        return super()._options(positional, keywords)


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

    class primitive_desc(_PrimitiveDesc):
        pass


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
        _forward = shuffle_forward.primitive_desc
        _follows_hint = "diff_data_desc"
