"""`pad`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitdnn.core.errors import checked_number
from jitdnn.core.layout import Ints
from jitdnn.graph.arrays.rearranging import padded_or_cropped
from jitdnn.ops._arguments import (
    Array,
    check_rank,
    floats,
    integer,
    is_sequence,
    refusal,
)
from jitdnn.ops._composed import Composed
from jitdnn.ops._gradients import differentiable

_OP = "pad"
# NumPy's name for each.
_MODES: dict[str, Any] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
Widths = tuple[Ints, ...]


@differentiable("input")
def pad(
    input: ArrayLike,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """Extends the last axes. `pad` has the widths before and after each, from the last axis on.

    A negative width crops. `mode` is "constant", "reflect", "replicate" or "circular".
    """
    (x,) = floats(_OP, input=input)
    check_rank(_OP, x, 0)
    if not isinstance(mode, str) or mode not in _MODES:
        raise refusal(_OP, f"mode is {mode!r}, but must be one of {', '.join(_MODES)}")
    fill = 0.0 if value is None else checked_number(f"{_OP}: value", value)
    if fill and mode != "constant":
        raise refusal(_OP, f"value is for the constant mode, but mode is {mode!r}")
    widths = _widths(x.shape, pad, mode)
    return _PADDED((widths, mode), x, np.float64(fill), out=out)


def _widths(shape: Ints, given: Any, mode: str) -> Widths:
    """A pair for each axis."""
    if not is_sequence(given) or len(given) % 2 or len(given) > 2 * len(shape):
        raise refusal(_OP, f"pad is {given!r}, but must have pairs for at most {len(shape)} axes")
    numbers = [integer(_OP, "pad", each, -(2**31)) for each in given]
    pairs = [*zip(numbers[::2], numbers[1::2], strict=True)][::-1]
    widths = ((0, 0),) * (len(shape) - len(pairs)) + tuple(pairs)
    for size, (before, after) in zip(shape, widths, strict=True):
        kept = size + min(before, 0) + min(after, 0)
        if kept < 0 or (kept == 0 and mode != "constant" and (before or after)):
            raise refusal(_OP, f"pad is {given!r}, which leaves nothing of an axis of {shape}")
        most = {"reflect": size - 1, "circular": kept}.get(mode)
        if most is not None and max(before, after) > max(most, 0):
            raise refusal(
                _OP,
                f"pad is {given!r}, but mode={mode!r} can add at most {most} to an axis of {size}",
            )
    return widths


def _padded(settings: tuple[Widths, str], x: Any, fill: Any) -> Any:
    widths, mode = settings
    return padded_or_cropped(x, widths, _MODES[mode], fill)


_PADDED = Composed(_OP, _padded)
