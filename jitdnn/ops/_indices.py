"""Indices from a caller, checked on a copy that no other thread can change."""

import numpy as np

from jitdnn.ops._arguments import Array, as_array, refusal
from jitdnn.primitives.routines.losses import IGNORED


def checked_indices(
    op: str, name: str, value: object, count: int, things: str, ignored: int | None = None
) -> Array:
    """A C-ordered int32 copy, with `IGNORED` for each `ignored`. The rest must be below `count`."""
    copy = as_array(op, name, value).copy()
    if copy.size and copy.dtype.kind not in "iu":
        raise refusal(
            op, f"{name} has type {copy.dtype}, but must hold integer indices of {things}"
        )
    indices, used = copy.astype(np.int32), copy
    if ignored is not None and (skips := copy == ignored).any():
        indices[skips], used = IGNORED, copy[~skips]
    for extreme in (used.min(), used.max()) if used.size else ():
        if not 0 <= int(extreme) < count:
            raise refusal(op, f"{name} has the value {extreme}, but there are {count} {things}")
    return indices
