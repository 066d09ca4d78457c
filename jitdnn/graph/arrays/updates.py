"""An update in place gives one traced array a new value, and outdates those that share memory."""

from collections.abc import Iterator
from typing import Any

from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer


def check_updatable(name: str, target: Any) -> None:
    if type(target) is not Tracer:
        raise unsupported(
            f"{name} on a NumPy array", "make that with np.zeros_like, or with like=a_traced_array"
        )
    if target.is_weak:
        raise TypeError(f"{name} needs an array, but got a Python number")
    for each in _reached(target.trace.lifted(target)):
        # The caller would never see the update, and could not be told so by a later read.
        if each.is_view and each.trace.has_input(each.memory.owner):
            raise unsupported(
                f"{name} on a view of an argument", "update its .copy(), or the argument itself"
            )


def update(target: Tracer, new: Tracer) -> None:
    target.trace.update(target, new)
    for each in _reached(target):
        each.version = each.memory.version = each.memory.version + 1


def _reached(target: Tracer | None) -> Iterator[Tracer]:
    """The array, and those that `grad` made it from."""
    while target is not None:
        yield target
        target = target.aliased
