"""Attributes: options of a primitive that are not part of its operation."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

import numpy as np

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import scratchpad_mode
from jitdnn.core.errors import InvalidArgumentsError, checked_number
from jitdnn.core.keys import DST, key_name
from jitdnn.core.post_ops import PostOp, name_of, post_ops


class Masked(NamedTuple):
    """Numbers for one argument. Bit d of `mask` gives one to each index of its dim d."""

    argument: int
    mask: int
    values: tuple[float, ...]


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

    @property
    def has_scales(self) -> bool:
        return bool(self.scale_mask) or self.scales != (1.0,)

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
            "scales": list(map(_spelled, self.argument_scales)),
            "zero_points": list(map(_spelled, self.zero_points)),
            "post_ops": list(map(name_of, self.post_ops)),
        }
        words += [f"{name}:'{';'.join(items)};'" for name, items in lists.items() if items]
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

    def set_scales(self, arg: int, mask: int, scales: Iterable[float]) -> None:
        """Multiply a source of a binary primitive, `SRC_0` or `SRC_1`, before the operation."""
        entry = _masked("set_scales", arg, mask, scales)
        self._values = replace(
            self._values, argument_scales=_with(self._values.argument_scales, entry, 1)
        )

    def get_scales(self, arg: int) -> tuple[int, list[float]]:
        """The mask and the scales of an argument."""
        found = [entry for entry in self._values.argument_scales if entry.argument == arg]
        return (found[0].mask, list(found[0].values)) if found else (0, [1.0])

    def set_zero_points(self, arg: int, mask: int, values: Iterable[int]) -> None:
        """The integers that stand for 0 in `SRC`, `WEIGHTS` or `DST`, with a mask over its dims.

        Those of the inputs are subtracted first, and dst's are added after the post-ops.
        """
        entry = _masked("set_zero_points", arg, mask, values)
        if wrong := [value for value in entry.values if not value.is_integer()]:
            raise InvalidArgumentsError(f"set_zero_points: expected integers, but got {wrong[0]}")
        self._values = replace(self._values, zero_points=_with(self._values.zero_points, entry, 0))

    def get_zero_points(self, arg: int) -> tuple[int, list[int]]:
        """The mask and the zero points of an argument."""
        found = [entry for entry in self._values.zero_points if entry.argument == arg]
        return (found[0].mask, list(map(int, found[0].values))) if found else (0, [0])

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


def _masked(method: str, argument: int, mask: int, values: Iterable[float]) -> Masked:
    if not isinstance(argument, Integral):
        raise InvalidArgumentsError(f"{method}: expected a key such as SRC, but got {argument!r}")
    if not isinstance(mask, Integral) or int(mask) < 0 or not np.iterable(values):
        raise InvalidArgumentsError(
            f"{method}: expected a mask from 0 up and a sequence of numbers, "
            f"but got {mask!r} and {type(values).__name__}"
        )
    numbers = tuple(checked_number(f"{method}: a value", value) for value in values)
    return Masked(int(argument), int(mask), numbers)


def _with(entries: tuple[Masked, ...], new: Masked, neutral: float) -> tuple[Masked, ...]:
    others = [entry for entry in entries if entry.argument != new.argument]
    is_neutral = new.mask == 0 and new.values == (neutral,)
    return tuple(others if is_neutral else sorted([*others, new]))


def _spelled(entry: Masked) -> str:
    return f"{key_name(entry.argument).lower()}:{entry.mask}"
