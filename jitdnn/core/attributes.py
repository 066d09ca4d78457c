"""Attributes: options of a primitive that are not part of its operation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jitdnn.core.data_types import as_data_type
from jitdnn.core.data_types import data_type as DataType
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import fpmath_mode, scratchpad_mode
from jitdnn.core.errors import (
    InvalidArgumentsError,
    UnimplementedError,
    checked_number,
    speaking_of,
)
from jitdnn.core.keys import DST, key_name
from jitdnn.core.post_ops import PostOp, name_of, post_ops

# The first is the default.
_SCALE_TYPES = DataType.f32, DataType.bf16, DataType.f16
_ZERO_POINT_TYPES = DataType.s32, DataType.s8, DataType.u8, DataType.s4, DataType.u4


class Masked(NamedTuple):
    """Numbers for one argument. Bit d of `mask` gives one to each index of its dim d."""

    argument: int
    mask: int
    values: tuple[float, ...]


class PerCall(NamedTuple):
    """The same for numbers that each call gives."""

    argument: int
    mask: int
    # Along each of the argument's last dims, how many neighbours share a number.
    groups: tuple[int, ...]
    data_type: DataType


@dataclass(frozen=True)
class Attributes:
    """The hashable value of a `primitive_attr`, as a primitive descriptor keeps it."""

    flush_subnormals: bool = True
    scale_mask: int = 0
    scales: tuple[float, ...] = (1.0,)
    post_ops: tuple[PostOp, ...] = ()
    scratchpad_mode: scratchpad_mode = scratchpad_mode.library
    zero_points: tuple[Masked, ...] = ()
    argument_scales: tuple[Masked, ...] = ()
    call_scales: tuple[PerCall, ...] = ()
    call_zero_points: tuple[PerCall, ...] = ()
    fpmath_mode: fpmath_mode = fpmath_mode.strict
    fpmath_applies_to_int: bool = False

    @property
    def has_scales(self) -> bool:
        return bool(self.scale_mask) or self.scales != (1.0,)

    @property
    def has_quantization(self) -> bool:
        """Whether any argument has scales or zero points of its own."""
        return bool(
            self.argument_scales or self.zero_points or self.call_scales or self.call_zero_points
        )

    def with_operands(self, descs: Iterable[MemoryDesc]) -> Attributes:
        """With these in place of the post-ops' tensors, in order."""
        remaining = iter(descs)
        chain = [op.with_operands([next(remaining) for _ in op.operands]) for op in self.post_ops]
        return replace(self, post_ops=tuple(chain))

    def thawed(self) -> primitive_attr:
        """A new `primitive_attr` with these values."""
        attr = primitive_attr()
        attr._values = self
        return attr

    def __str__(self) -> str:
        """What is not the default, as DNNL's verbose lines spell it."""
        words = [f"oscale:{self.scale_mask}"] if self.has_scales else []
        lists = {
            "scales": list(map(_spelled, self.argument_scales + self.call_scales)),
            "zero_points": list(map(_spelled, self.zero_points + self.call_zero_points)),
            "post_ops": list(map(name_of, self.post_ops)),
        }
        words += [f"{name}:'{';'.join(items)};'" for name, items in lists.items() if items]
        if self.fpmath_mode is not fpmath_mode.strict or self.fpmath_applies_to_int:
            words.append(f"fpmath:{self.fpmath_mode.name}" + ":true" * self.fpmath_applies_to_int)
        if self.scratchpad_mode is scratchpad_mode.user:
            words.append("scratchpad_mode:1")
        if not self.flush_subnormals:
            words.append("flush_subnormals:0")
        return "".join(f"{word};" for word in words)


_DEFAULTS = Attributes()


class primitive_attr:
    """Options for a primitive descriptor, which copies them when it is created."""

    def __init__(self) -> None:
        self._values = _DEFAULTS

    def set_output_scales(self, mask: int, scales: Iterable[float]) -> None:
        """Multiply each result, after its bias and before the post-ops.

        Bit d of `mask` gives a scale to each index of dst's dim d, in row-major order.
        """
        _, mask, values = _masked("set_output_scales", DST, mask, scales)
        self._values = replace(self._values, scale_mask=mask, scales=values)

    def get_output_scales(self) -> tuple[int, list[float]]:
        """The mask and the scales."""
        return self._values.scale_mask, list(self._values.scales)

    def set_scales_mask(self, arg: int, mask: int) -> None:
        """Give an argument f32 scales, which each call passes as `ATTR_SCALES | arg`.

        Bit d of `mask` gives a scale to each index of the argument's dim d. Inputs are multiplied
        by theirs, and the result is divided by dst's after the post-ops.
        """
        self._set_scales(_per_call("set_scales_mask", arg, mask, (), "f32", _SCALE_TYPES))

    def set_scales(
        self,
        arg: int,
        mask: int,
        scales: Iterable[float] | None = None,
        data_type: DataType | DTypeLike | None = None,
        *,
        groups: Sequence[int] | None = None,
    ) -> None:
        """It has two forms, told apart by a fourth argument or the keyword `groups`.

            set_scales(arg, mask, groups, data_type)
            set_scales(arg, mask, scales)

        The first is `set_scales_mask` for scales in f32, bf16 or f16, each shared by a group of
        neighbours along the argument's last dims. The second gives binary's sources fixed values.
        """
        self._set_scales(_form("set_scales", arg, mask, scales, groups, data_type, _SCALE_TYPES))

    def _set_scales(self, entry: Masked | PerCall) -> None:
        old = self._values
        fixed, per_call = _with(old.argument_scales, old.call_scales, entry, 1)
        self._values = replace(old, argument_scales=fixed, call_scales=per_call)

    def get_scales(self, arg: int) -> tuple[int, list[float]]:
        """The mask and the scales of an argument. There are none if each call gives them."""
        return _found(self._values.argument_scales + self._values.call_scales, arg, 1.0)

    def set_zero_points_mask(self, arg: int, mask: int) -> None:
        """Give an argument s32 zero points, which each call passes as `ATTR_ZERO_POINTS | arg`.

        They are the integers that stand for 0. Those of the inputs are subtracted first, and dst's
        are added last.
        """
        entry = _per_call("set_zero_points_mask", arg, mask, (), "s32", _ZERO_POINT_TYPES)
        self._set_zero_points(entry)

    def set_zero_points(
        self,
        arg: int,
        mask: int,
        values: Iterable[int] | None = None,
        data_type: DataType | DTypeLike | None = None,
        *,
        groups: Sequence[int] | None = None,
    ) -> None:
        """It has two forms, told apart by a fourth argument or the keyword `groups`.

            set_zero_points(arg, mask, groups, data_type)
            set_zero_points(arg, mask, values)

        The first is `set_zero_points_mask` for zero points in s32, s8, u8, s4 or u4, each shared
        by a group of neighbours along the argument's last dims. The second gives fixed values.
        """
        entry = _form("set_zero_points", arg, mask, values, groups, data_type, _ZERO_POINT_TYPES)
        for value in entry.values if isinstance(entry, Masked) else ():
            if not value.is_integer():
                raise InvalidArgumentsError(f"set_zero_points: expected integers, but got {value}")
        self._set_zero_points(entry)

    def _set_zero_points(self, entry: Masked | PerCall) -> None:
        old = self._values
        fixed, per_call = _with(old.zero_points, old.call_zero_points, entry, 0)
        self._values = replace(old, zero_points=fixed, call_zero_points=per_call)

    def get_zero_points(self, arg: int) -> tuple[int, list[int]]:
        """The mask and the zero points of an argument. There are none if each call gives them."""
        mask, values = _found(self._values.zero_points + self._values.call_zero_points, arg, 0)
        return mask, list(map(int, values))

    def set_fpmath_mode(self, mode: fpmath_mode, apply_to_int: bool = False) -> None:
        """With `bf16` or `any`, f32 factors may be rounded to bf16 where that is faster.

        `apply_to_int` lets matmul and inner product multiply floats by integer weights.
        """
        if not isinstance(mode, fpmath_mode):
            raise InvalidArgumentsError(
                f"set_fpmath_mode: expected an fpmath_mode, but got {mode!r}"
            )
        self._values = replace(
            self._values, fpmath_mode=mode, fpmath_applies_to_int=bool(apply_to_int)
        )

    def get_fpmath_mode(self) -> fpmath_mode:
        """What f32 factors may be rounded to. The default is `strict`."""
        return self._values.fpmath_mode

    def set_post_ops(self, ops: post_ops) -> None:
        """Attach a copy of the chain."""
        if not isinstance(ops, post_ops):
            raise InvalidArgumentsError(f"set_post_ops: expected post_ops, but got {ops!r}")
        self._values = replace(self._values, post_ops=ops._chain)

    def get_post_ops(self) -> post_ops:
        """A copy of the chain."""
        ops = post_ops()
        ops._chain = self._values.post_ops
        return ops

    def set_scratchpad_mode(self, mode: scratchpad_mode) -> None:
        """With `user`, a call takes its temporary space as the argument `SCRATCHPAD`."""
        if not isinstance(mode, scratchpad_mode):
            raise InvalidArgumentsError(
                f"set_scratchpad_mode: expected a scratchpad_mode, but got {mode!r}"
            )
        self._values = replace(self._values, scratchpad_mode=mode)

    def get_scratchpad_mode(self) -> scratchpad_mode:
        """Who provides a call's temporary space. By default the library does."""
        return self._values.scratchpad_mode

    def set_flush_subnormals(self, flush: bool) -> None:
        """Choose whether subnormal numbers count as zero, so that they cannot slow a kernel."""
        self._values = replace(self._values, flush_subnormals=bool(flush))

    def get_flush_subnormals(self) -> bool:
        """Whether subnormal numbers count as zero. They do by default."""
        return self._values.flush_subnormals

    def __repr__(self) -> str:
        return f"primitive_attr({self._values})"


def frozen(attr: primitive_attr | None) -> Attributes:
    """The values that it has now."""
    return _DEFAULTS if attr is None else attr._values


def _form(
    method: str,
    argument: int,
    mask: int,
    third: Any,
    groups: Sequence[int] | None,
    dtype: DataType | DTypeLike | None,
    types: Sequence[DataType],
) -> Masked | PerCall:
    """The third argument is values, as in DNNL 1, unless the call can only be oneDNN 3's."""
    if groups is None and dtype is None:
        return _masked(method, argument, mask, third)
    if groups is not None and third is not None:
        raise InvalidArgumentsError(f"{method}: expected values or groups, but got both")
    sizes = next((each for each in (groups, third) if each is not None), ())
    return _per_call(method, argument, mask, sizes, types[0] if dtype is None else dtype, types)


def _per_call(
    method: str,
    argument: int,
    mask: int,
    groups: Iterable[int],
    dtype: DataType | DTypeLike,
    types: Sequence[DataType],
) -> PerCall:
    argument, mask, _ = _masked(method, argument, mask, ())
    sizes = list(groups) if np.iterable(groups) else [0]
    if not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise InvalidArgumentsError(
            f"{method}: groups must be whole numbers from 1 up, such as (32, 1), but got {groups!r}"
        )
    with speaking_of(method):
        if (member := as_data_type(dtype)) not in types:
            known = ", ".join(each.name for each in types)
            raise UnimplementedError(f"got the type {member.name}, but expected one of {known}")
    return PerCall(argument, mask, tuple(map(int, sizes)), member)


def _masked(method: str, argument: int, mask: int, values: Iterable[float]) -> Masked:
    if not isinstance(argument, Integral):
        raise InvalidArgumentsError(f"{method}: expected a key such as SRC, but got {argument!r}")
    if not isinstance(mask, Integral) or int(mask) < 0:
        raise InvalidArgumentsError(f"{method}: expected a mask from 0 up, but got {mask!r}")
    if not np.iterable(values):
        raise InvalidArgumentsError(
            f"{method}: expected a sequence of numbers, but got {type(values).__name__}"
        )
    numbers = tuple(checked_number(f"{method}: a value", value) for value in values)
    return Masked(int(argument), int(mask), numbers)


def _with(
    fixed: Iterable[Masked], per_call: Iterable[PerCall], new: Masked | PerCall, neutral: float
) -> tuple[tuple[Masked, ...], tuple[PerCall, ...]]:
    """Both kinds of entry, with `new` in place of any that its argument had."""
    fixed = [entry for entry in fixed if entry.argument != new.argument]
    per_call = [entry for entry in per_call if entry.argument != new.argument]
    if isinstance(new, PerCall):
        per_call.append(new)
    elif new.mask or new.values != (neutral,):
        fixed.append(new)
    return tuple(sorted(fixed)), tuple(sorted(per_call))


def _found(
    entries: Iterable[Masked | PerCall], argument: int, neutral: float
) -> tuple[int, list[float]]:
    for entry in entries:
        if entry.argument == argument:
            return entry.mask, list(entry.values) if isinstance(entry, Masked) else []
    return 0, [neutral]


def _spelled(entry: Masked | PerCall) -> str:
    parts = [key_name(entry.argument).lower(), str(entry.mask)]
    if isinstance(entry, PerCall):
        parts += [entry.data_type.name, "x".join(map(str, entry.groups))]
    return ":".join(filter(None, parts))
