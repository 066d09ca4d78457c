"""Sum and concat, which take a list of sources and have no descriptor of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jitdnn.core import keys
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind, query
from jitdnn.core.errors import checked_number, speaking_of
from jitdnn.operators.copies import Concat
from jitdnn.operators.elementwise import WeightedSum
from jitdnn.operators.lowering import shapes_of
from jitdnn.operators.operator import Descs
from jitdnn.primitives.operation import ABSENT, OperationDesc, operation_name
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import QUERIES, PrimitiveDesc

# The keys of one more would run into those of MULTIPLE_DST.
_MOST_SOURCES = keys.MULTIPLE_DST - keys.MULTIPLE_SRC


@dataclass(frozen=True)
class _Desc(OperationDesc):
    dst_desc: MemoryDesc
    # The scales of a sum, or the axis of a concat.
    setting: Any
    srcs: tuple[MemoryDesc, ...]
    _optional = ("dst_desc",)

    def _check(self) -> None:
        if not isinstance(self.srcs, Sequence) or not 1 <= len(self.srcs) <= _MOST_SOURCES:
            self._refuse(f"srcs must be a list of 1 to {_MOST_SOURCES} memory descriptors")
        self._set("srcs", tuple(self.srcs))
        for number, source in enumerate(self.srcs):
            if self._tensor(f"source {number}", source).is_any:
                self._refuse(f"source {number} has the layout any, but needs a real one")
        self._set("setting", self._checked_setting())
        with speaking_of(operation_name(type(self))):
            dims = self._forward().shapes(shapes_of(self._tensors()))["dst"]
        self._expect("dst", dims, "the sources give")
        if self.dst_desc.is_zero():
            self._set("dst_desc", MemoryDesc(dims, self.srcs[0].data_type, "any"))

    def _checked_setting(self) -> object:
        """The setting as it is stored, if it agrees with the sources."""
        raise NotImplementedError

    def _get(self, name: str) -> MemoryDesc:
        return self.dst_desc if name == "dst" else self.srcs[int(name.rpartition("_")[2])]


class _PrimitiveDesc(PrimitiveDesc):
    _setting: ClassVar[str]
    _queries: ClassVar = {
        **QUERIES,
        query.src_md: tuple(range(keys.MULTIPLE_SRC, keys.MULTIPLE_DST)),
    }

    def _create(self, kind: type[_Desc], args: Sequence[Any], options: dict[str, Any]) -> None:
        if len(args) == 1 and isinstance(args[0], PrimitiveDesc):
            super().__init__(*args, **options)
            return
        names = ["dst", self._setting, "srcs", "engine", "attr"]
        names = names if args and isinstance(args[0], MemoryDesc | None) else names[1:]
        given = dict(zip(names, args, strict=False))
        if (
            len(args) > len(names)
            or options.keys() - {"dst", "allow_empty", "plan", *names[len(args) :]}
            or not {*given, *options} >= {self._setting, "srcs"}
        ):
            raise self._refusal(
                f"primitive_desc takes ([dst,] {self._setting}, srcs, engine, [attr])"
            )
        given |= options
        desc = kind(given.pop("dst", ABSENT), given.pop(self._setting), given.pop("srcs"))
        super().__init__(desc, **given)


class sum(primitive):
    """dst = the sum of scales[i] * source i, whose key is `MULTIPLE_SRC + i`.

    Types and layouts may differ, and dst may be source 0 itself. Scales are data, so other values
    compile nothing.
    """

    kind = primitive_kind.sum

    class _desc(_Desc):
        def _checked_setting(self) -> tuple[float, ...]:
            scales = list(self.setting) if np.iterable(self.setting) else None
            if scales is None or len(scales) != len(self.srcs):
                self._refuse(
                    f"{len(self.srcs)} sources need as many scales, but got {self.setting!r}"
                )
            return tuple(checked_number("sum: a scale", each) for each in scales)

        def _forward(self) -> WeightedSum:
            return WeightedSum(self.setting)

    class primitive_desc(_PrimitiveDesc):
        """primitive_desc([dst,] scales, srcs, engine, [attr])"""

        _setting, _takes_post_ops = "scales", True

        def __init__(self, *args: Any, **options: Any) -> None:
            self._create(sum._desc, args, options)


class concat(primitive):
    """Joins the sources, whose keys are `MULTIPLE_SRC + i`, along an axis."""

    kind = primitive_kind.concat

    class _desc(_Desc):
        def _settings(self) -> str:
            return f"axis:{self.setting}"

        def _checked_setting(self) -> int:
            first = self.srcs[0]
            axis = self._axis(self.setting, first.dims)

            def across(source: MemoryDesc) -> tuple[object, ...]:
                return source.ndims, source.dims[:axis], source.dims[axis + 1 :], source.data_type

            for number, source in enumerate(self.srcs):
                if across(source) != across(first):
                    self._refuse(
                        f"source {number} is {source} and source 0 {first}, but they must agree in "
                        f"type and in every dim but {axis}"
                    )
            return axis

        def _forward(self) -> Concat:
            return Concat(self.setting, len(self.srcs))

    class primitive_desc(_PrimitiveDesc):
        """primitive_desc([dst,] axis, srcs, engine, [attr])"""

        _setting = "axis"

        def __init__(self, *args: Any, **options: Any) -> None:
            self._create(concat._desc, args, options)

        @classmethod
        def _scaled(cls, tensors: Descs) -> tuple[str, ...]:
            return tuple(name for name in tensors if name != "dst")
