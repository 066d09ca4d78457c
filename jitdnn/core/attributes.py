"""Attributes: options of a primitive that are not part of its mathematics."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Attributes:
    """The hashable value of a `primitive_attr`, as a primitive descriptor keeps it."""

    flush_subnormals: bool = True

    def thawed(self) -> primitive_attr:
        """A new `primitive_attr` with these values."""
        attr = primitive_attr()
        attr._values = self
        return attr


class primitive_attr:
    """Options for a primitive descriptor, which copies them when it is created."""

    def __init__(self) -> None:
        self._values = Attributes()

    def set_flush_subnormals(self, flush: bool) -> None:
        """Choose whether subnormal numbers count as zero, so that they cannot slow a kernel."""
        self._values = replace(self._values, flush_subnormals=bool(flush))

    def get_flush_subnormals(self) -> bool:
        """Whether subnormal numbers count as zero. They do by default."""
        return self._values.flush_subnormals

    def frozen(self) -> Attributes:
        """The current values, unaffected by later changes."""
        return self._values

    def __repr__(self) -> str:
        return f"primitive_attr(flush_subnormals={self._values.flush_subnormals})"
