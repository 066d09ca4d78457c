"""`x[key]`."""

from typing import Any

from jitdnn.graph.arrays.shaping import reshape
from jitdnn.graph.arrays.slicing import as_integer, sliced
from jitdnn.graph.tracer import Tracer, implements


@implements("__getitem__")
def getitem(x: Tracer, key: Any) -> Tracer:
    parts = list(key) if isinstance(key, tuple) else [key]
    count = sum(part is not None and part is not ... for part in parts)
    if count > x.ndim:
        raise IndexError(f"too many indices: the array has {x.ndim} axes, but {count} are indexed")
    gaps = [n for n, part in enumerate(parts) if part is ...] or [len(parts)]
    if len(gaps) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    parts[gaps[0] : gaps[0] + 1] = [slice(None)] * (x.ndim - count)
    slices = {}
    for axis, part in enumerate(part for part in parts if part is not None):
        if not isinstance(part, slice):
            position, size = as_integer(part), x.shape[axis]
            if not -size <= position < size:
                raise IndexError(f"index {position} is out of bounds for axis {axis}")
            part = slice(position, position + 1 or None)
        slices[axis] = part
    x = sliced(x, slices)
    sizes = iter(x.shape)
    shape = [(1 if part is None else next(sizes), part) for part in parts]
    return reshape(x, [n for n, part in shape if part is None or isinstance(part, slice)])
