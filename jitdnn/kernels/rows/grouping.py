"""Views of tensors whose channels are cut into groups, which rows can then span."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from jitdnn.codegen.view import View, scratch
from jitdnn.kernels.schedule import Schedule

MEMBER = "member"


class Grouping:
    """Splits `axis` into the groups, which keep its name, and the members of each.

    Groups may straddle the blocks of a blocked axis, so such a tensor goes through a copy, which
    lies as `guide` does.
    """

    def __init__(self, schedule: Schedule, guide: View, axis: str, groups: int) -> None:
        self._schedule, self._guide, self._axis = schedule, guide, axis
        self._halves = {axis: groups, MEMBER: guide[axis].size // groups}
        self._numbers = count()

    def read(self, view: View) -> View:
        if space := self._space_for(view):
            self._schedule.copy(view, space)
        return self._split(space or view)

    @contextmanager
    def written(self, view: View) -> Iterator[View]:
        space = self._space_for(view)
        yield self._split(space or view)
        if space:
            self._schedule.copy(space, view)

    def _split(self, view: View) -> View:
        return view.split(self._axis, self._halves) if self._axis in view.axes else view

    def _space_for(self, view: View) -> View | None:
        if not view[self._axis].blocks:
            return None
        varying = [axis for axis in self._guide.by_stride() if axis in view.axes]
        order = [axis for axis in view.axes if axis not in varying] + varying
        name = f"grouped{next(self._numbers)}_{view.buffer.name}"
        return scratch(name, view.dtype, {axis: view[axis].size for axis in order})
