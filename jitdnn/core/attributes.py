"""Attributes: options of a primitive that are not part of its operation."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from jitdnn.core.enums import scratchpad_mode
from jitdnn.core.errors import InvalidArgumentsError, checked_number
from jitdnn.core.post_ops import PostOp, name_of, post_ops


@dataclass(frozen=True)
class Attributes:
    """The hashable value of a `primitive_attr`, as a primitive descriptor keeps it."""

    flush_subnormals: bool = True
    scale_mask: int = 0
    scales: tuple[float, ...] = (1.0,)
    post_ops: tuple[PostOp, ...] = ()
    scratchpad_mode: scratchpad_mode = scratchpad_mode.library

    @property
    def has_scales(self) -> bool:
        return bool(self.scale_mask) or self.scales != (1.0,)

    def thawed(self) -> primitive_attr:
        """A new `primitive_attr` with these values."""
        attr = primitive_attr()
        attr._values = self
        return attr

    def __str__(self) -> str:
        """What is not the default, as DNNL's verbose lines spell it."""
        chain = "".join(f"{name_of(entry)};" for entry in self.post_ops)
        return (
            f"oscale:{self.scale_mask};" * self.has_scales
            + f"post_ops:'{chain}';" * bool(chain)
            + "scratchpad_mode:1;" * (self.scratchpad_mode is scratchpad_mode.user)
            + "flush_subnormals:0;" * (not self.flush_subnormals)
        )


class primitive_attr:
    """Options for a primitive descriptor, which copies them when it is created."""

    def __init__(self) -> None:
        self._values = Attributes()

    def set_output_scales(self, mask: int, scales: Iterable[float]) -> None:
        """Multiply each result, after its bias and before the post-ops.

        Bit d of `mask` gives a scale to each index of dst's dim d, in row-major order.
        """
        if not isinstance(mask, Integral) or int(mask) < 0 or not np.iterable(scales):
            raise InvalidArgumentsError(
                "set_output_scales: expected a mask from 0 up and a sequence of scales, "
                f"but got {mask!r} and {type(scales).__name__}"
            )
        values = tuple(checked_number("set_output_scales: a scale", scale) for scale in scales)
        self._values = replace(self._values, scale_mask=int(mask), scales=values)

    def get_output_scales(self) -> tuple[int, list[float]]:
        """The mask and the scales."""
        return self._values.scale_mask, list(self._values.scales)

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
