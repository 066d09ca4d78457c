"""Sum and concat, which take a list of sources and have no descriptor of their own."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, ClassVar, overload

import numpy as np

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.index import Index, terms_of
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import scratch
from jitdnn.core import keys
from jitdnn.core.attributes import primitive_attr
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import Engine
from jitdnn.core.enums import primitive_kind, query
from jitdnn.core.errors import checked_number
from jitdnn.core.layout import block_sizes
from jitdnn.core.tracing import Traced
from jitdnn.primitives.definition import QUERIES
from jitdnn.primitives.layouts import any_axes, like, row_major
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.operation import ABSENT, OperationDesc, spelled_dims
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc

# The keys of one more would run into those of MULTIPLE_DST.
_MOST_SOURCES = keys.MULTIPLE_DST - keys.MULTIPLE_SRC
# With more sources in one loop, or sizes in one offset, compile time would outgrow the input.
_SOURCES_AT_A_TIME, _MOST_SIZES_IN_AN_OFFSET = 32, 8


@dataclass(frozen=True)
class _Desc(OperationDesc):
    dst_desc: MemoryDesc
    # The scales of a sum, or the axis of a concat.
    setting: Any
    srcs: tuple[MemoryDesc, ...]
    _optional = ("dst_desc",)

    def __post_init__(self) -> None:
        self._check_tensors()
        if not isinstance(self.srcs, Sequence) or not 1 <= len(self.srcs) <= _MOST_SOURCES:
            self._refuse(f"srcs must be a list of 1 to {_MOST_SOURCES} memory descriptors")
        vars(self)["srcs"] = tuple(
            self._tensor(f"source {i}", md) for i, md in enumerate(self.srcs)
        )
        for number, source in enumerate(self.srcs):
            if source.is_any:
                self._refuse(f"source {number} has the layout any, but needs a real one")
        dims = self._checked_dims()
        if self.dst_desc.is_zero():
            vars(self)["dst_desc"] = MemoryDesc(dims, self.srcs[0].data_type, "any")
        if self.dst_desc.dims != dims:
            self._refuse(f"dst has dims {self.dst_desc.dims}, but the sources give {dims}")

    def _checked_dims(self) -> tuple[int, ...]:
        """Those of dst, if the sources and the setting agree."""
        raise NotImplementedError

    def _get(self, name: str) -> MemoryDesc:
        return self.dst_desc if name == "dst" else self.srcs[int(name.rpartition("_")[2])]


class _PrimitiveDesc(PrimitiveDesc):
    _setting: ClassVar[str]
    _queries: ClassVar = {
        **QUERIES,
        query.src_md: tuple(range(keys.MULTIPLE_SRC, keys.MULTIPLE_DST)),
    }
    _may_flush_subnormals = False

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

    @classmethod
    def _arguments(cls, desc: Any) -> tuple[Sequence[str], Sequence[str]]:
        return [f"multiple_src_{number}" for number in range(len(desc.srcs))], ["dst"]


class sum(primitive):
    """dst = the sum of scales[i] * source i, whose key is `MULTIPLE_SRC + i`.

    Types and layouts may differ, and dst may be source 0 itself. Scales are data, so other values
    compile nothing.
    """

    kind = primitive_kind.sum

    class _desc(_Desc):
        def _checked_dims(self) -> tuple[int, ...]:
            scales = list(self.setting) if np.iterable(self.setting) else None
            if scales is None or len(scales) != len(self.srcs):
                self._refuse(
                    f"{len(self.srcs)} sources need as many scales, but got {self.setting!r}"
                )
            vars(self)["setting"] = tuple(checked_number("sum: a scale", each) for each in scales)
            for number, source in enumerate(self.srcs):
                if source.dims != (first := self.srcs[0].dims):
                    self._refuse(
                        f"source {number} has dims {source.dims}, but source 0 has {first}"
                    )
            return self.srcs[0].dims

    class primitive_desc(_PrimitiveDesc):
        """primitive_desc([dst,] scales, srcs, engine, [attr])"""

        _setting, _in_place, _takes_post_ops = "scales", (("multiple_src_0", "dst"),), True

        # fmt: off
        @overload
        def __init__(
            self, dst: MemoryDesc | None, scales: Iterable[float], srcs: Sequence[MemoryDesc],
            engine: Engine, attr: primitive_attr | None = None,
            *, plan: Mapping[str, int | str] | None = None,
        ) -> None: ...
        @overload
        def __init__(
            self, scales: Iterable[float], srcs: Sequence[MemoryDesc], engine: Engine,
            attr: primitive_attr | None = None, *, plan: Mapping[str, int | str] | None = None,
        ) -> None: ...
        @overload
        def __init__(
            self, other_pd: PrimitiveDesc, /, *, plan: Mapping[str, int | str] | None = None
        ) -> None: ...
        # fmt: on
        def __init__(self, *args: Any, **options: Any) -> None:
            self._create(sum._desc, args, options)

        @classmethod
        def _choose_layouts(
            cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
        ) -> Mapping[str, MemoryDesc]:
            model = next((md for md in desc.srcs if md.inner_blocks), desc.srcs[0])
            return tensors | {"dst": like(desc.dst_desc, model)}

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            axes, names = any_axes(desc.dst_desc.ndims), cls._arguments(desc)[0]
            dst, *sources = (lowering.view(name, axes, ["batch"]) for name in ("dst", *names))
            dtype = compute_type(*(view.dtype for view in (dst, *sources)))
            scales = lowering.constant("source_scales", desc.setting, dtype, ["source"])
            factors = [scales.at(source=number) for number in range(len(names))]
            order = [axis for axis in axes if axis not in dst.by_stride()] + dst.by_stride()
            subtotal = scratch("subtotal", dtype, {axis: dst[axis].size for axis in order})
            for start in range(0, len(names), _SOURCES_AT_A_TIME):
                end = start + _SOURCES_AT_A_TIME
                views = *sources[start:end], *factors[start:end], *([subtotal] if start else [])
                weighted = partial(_weighted_sum, len(sources[start:end]))
                if end < len(names):
                    lowering.apply(weighted, subtotal, *views)
                else:
                    lowering.apply(weighted, dst, *views, then=lowering.epilogue(dst, ["batch"]))

        def _problem(self) -> str:
            return spelled_dims(self.dst_desc())


def _weighted_sum(count: int, *values: Traced) -> Traced:
    """Of `count` elements, then their scales, and then the subtotal so far if there is one."""
    terms = map(Traced.__mul__, values[:count], values[count : 2 * count])
    return reduce(Traced.__add__, [*values[2 * count :], *terms])


class concat(primitive):
    """Joins the sources, whose keys are `MULTIPLE_SRC + i`, along an axis."""

    kind = primitive_kind.concat

    class _desc(_Desc):
        def _settings(self) -> str:
            return f"axis:{self.setting}"

        def _checked_dims(self) -> tuple[int, ...]:
            first = self.srcs[0]
            vars(self)["setting"] = axis = self._axis(self.setting, first)

            def across(source: MemoryDesc) -> tuple[object, ...]:
                return source.ndims, source.dims[:axis], source.dims[axis + 1 :], source.data_type

            for number, source in enumerate(self.srcs):
                if across(source) != across(first):
                    self._refuse(
                        f"source {number} is {source} and source 0 {first}, but they must agree in "
                        f"type and in every dim but {axis}"
                    )
            length = builtins.sum(source.dims[axis] for source in self.srcs)
            return (*first.dims[:axis], length, *first.dims[axis + 1 :])

    class primitive_desc(_PrimitiveDesc):
        """primitive_desc([dst,] axis, srcs, engine, [attr])"""

        _setting = "axis"

        # fmt: off
        @overload
        def __init__(
            self, dst: MemoryDesc | None, axis: int, srcs: Sequence[MemoryDesc], engine: Engine,
            attr: primitive_attr | None = None, *, plan: Mapping[str, int | str] | None = None,
        ) -> None: ...
        @overload
        def __init__(
            self, axis: int, srcs: Sequence[MemoryDesc], engine: Engine,
            attr: primitive_attr | None = None, *, plan: Mapping[str, int | str] | None = None,
        ) -> None: ...
        @overload
        def __init__(
            self, other_pd: PrimitiveDesc, /, *, plan: Mapping[str, int | str] | None = None
        ) -> None: ...
        # fmt: on
        def __init__(self, *args: Any, **options: Any) -> None:
            self._create(concat._desc, args, options)

        @classmethod
        def _choose_layouts(
            cls, desc: Any, tensors: dict[str, MemoryDesc], target: Target
        ) -> Mapping[str, MemoryDesc]:
            """Blocked like a source if the pieces are whole blocks, and else like a plain one."""
            axis, dst = desc.setting, desc.dst_desc
            for source in sorted(desc.srcs, key=lambda md: (not md.inner_blocks, 0 in md.dims)):
                block = block_sizes(source.ndims, source.inner_blocks)[axis]
                if all(piece.dims[axis] % block == 0 for piece in desc.srcs):
                    return tensors | {"dst": like(dst, source)}
            return tensors | {"dst": row_major(dst)}

        @classmethod
        def _plan(cls, desc: Any, lowering: Lowering) -> None:
            axes = any_axes(desc.dst_desc.ndims)
            dst, axis = lowering.view("dst", axes, ["batch"]), axes[desc.setting]
            start: Index = 0
            for name in cls._arguments(desc)[0]:
                # Along the batch, each source has a run-time size of its own.
                own = [f"{name}.{axis}" if each == axis else each for each in axes]
                piece = lowering.view(name, own, own[:1]).renamed(**{own[desc.setting]: axis})
                lowering.copy(piece, dst.at(**{axis: Span(start, piece[axis].size)}))
                start += piece[axis].size
                if len(terms_of(start)) > _MOST_SIZES_IN_AN_OFFSET:
                    start = lowering.run_time_size(f"{name}.end", lowering.value(start))

        def _problem(self) -> str:
            return spelled_dims(*(p.desc for p in self._lowered.parameters[: len(self.inputs)]))
