"""The spatial part of benchdnn's notation, such as `ih56oh28kh3sh2`, and what it leaves unsaid."""

from dataclasses import astuple, dataclass, replace
from typing import Any

from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import Dims

# Input, output, kernel, stride, dilation and left padding, with what counts as not written.
UNSET = {"i": 0, "o": 0, "k": 0, "s": 1, "d": 0, "p": 0}
KEYS = [key + axis for axis in "dhw" for key in UNSET]


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis: over src, or over dst if it is transposed."""

    axis: str
    src: int
    dst: int
    kernel: int
    stride: int
    dilate: int
    padding_l: int
    padding_r: int
    transposed: bool

    def __str__(self) -> str:
        sizes = self.src, self.dst, self.kernel, self.stride, self.dilate, self.padding_l
        return "".join(f"{key}{self.axis}{size}" for key, size in zip(UNSET, sizes, strict=True))

    @property
    def taps_inside(self) -> int:
        """How many pairs of a position and a tap miss the padding."""
        size, positions = (self.dst, self.src) if self.transposed else (self.src, self.dst)
        count = 0
        for tap in range(self.kernel):
            start = tap * (self.dilate + 1) - self.padding_l
            first, last = -(start // self.stride), (size - 1 - start) // self.stride
            count += len(range(max(first, 0), min(last + 1, positions)))
        return count

    @property
    def misses_src(self) -> bool:
        """Whether every tap falls in the padding at some position."""
        step, positions = self.dilate + 1, [0, self.dst - 1]
        if step > self.src:  # Then src also fits between two taps. Absurd sizes must not hang.
            positions += range(min(self.dst, 1000))
        for position in positions:
            start = position * self.stride - self.padding_l
            first_tap = max(0, -(start // step))
            if first_tap >= self.kernel or start + first_tap * step >= self.src:
                return True
        return False


def deduce_windows(given: dict[str, int], transposed: bool) -> list[Window]:
    """Depth alone means a cube, height alone a square, and width alone one dimension."""
    stated = "".join(axis for axis in "dhw" if _is_stated(axis, given))
    # For each axis of the problem, the stated axis whose sizes it takes.
    sources = {"w": "w", "h": "hh", "hw": "hw", "d": "ddd", "dhw": "dhw"}.get(stated)
    if not sources:
        got = " and ".join(stated) or "no axis"
        raise BadInputError(
            f"got sizes for {got}, expected them for w, h, h and w, d, or all three"
        )
    axes = "dhw"[-len(sources) :]
    return [
        _deduce(axis, source, given, transposed) for axis, source in zip(axes, sources, strict=True)
    ]


def by_axis(windows: list[Window]) -> tuple[Dims, Dims, dict[str, Any]]:
    """The spatial dims of src and of dst, and the parameters that a primitive takes."""
    _, src, dst, *sizes, _ = zip(*map(astuple, windows), strict=True)
    names = "kernel", "strides", "dilates", "padding_l", "padding_r"
    return src, dst, dict(zip(names, sizes, strict=True))


def spell_windows(windows: list[Window], mb: int, ic: str, oc: str) -> str:
    """As benchdnn prints them: key by key, without the defaults or the copies of an axis."""
    if len({replace(window, axis="") for window in windows}) == 1:
        windows = windows[:1]

    def spell(key: str, field: str, unset: int | None = None) -> str:
        if all(getattr(window, field) == unset for window in windows):
            return ""
        return "".join(f"{key}{window.axis}{getattr(window, field)}" for window in windows)

    batch = "" if mb == 2 else f"mb{mb}"
    sizes = batch + ic + spell("i", "src") + oc + spell("o", "dst") + spell("k", "kernel")
    return sizes + spell("s", "stride", 1) + spell("p", "padding_l") + spell("d", "dilate", 0)


def _is_stated(axis: str, given: dict[str, int]) -> bool:
    """Whether the axis has a size of its own. Repeating the outermost dilation does not count."""
    keys = [key for key, unset in UNSET.items() if given.get(key + axis, unset) != unset]
    outermost = next((each for each in "dhw" if given.get(f"i{each}")), axis)
    if keys == ["d"] and axis != outermost:
        return given[f"d{axis}"] != given.get(f"d{outermost}")
    return bool(keys)


def _deduce(axis: str, source: str, given: dict[str, int], transposed: bool) -> Window:
    """The window on `axis`, from the sizes written for `source`."""
    i, o, k, s, d, p = (given.get(key + source, unset) for key, unset in UNSET.items())
    if not (i and k):
        raise BadInputError(f"i{source} and k{source} must be given, and be 1 or more")
    if not s:
        raise BadInputError(f"s{source} is 0, expected 1 or more")
    extent = (k - 1) * (d + 1) + 1
    deduce_padding = o and f"p{source}" not in given
    if not o:
        o = (i - 1) * s + extent - 2 * p if transposed else _divide(i - extent + 2 * p, s) + 1
    size, positions = (o, i) if transposed else (i, o)
    padding = (positions - 1) * s + extent - size
    if deduce_padding:
        p = _divide(padding, 2)
    if o < 1:
        raise BadInputError(f"o{source} comes to {o}, expected 1 or more")
    if p < 0:
        raise BadInputError(f"p{source} comes to {p}, expected 0 or more")
    return Window(axis, i, o, k, s, d, p, padding - p, transposed)


def _divide(dividend: int, divisor: int) -> int:
    """Towards zero, as in C."""
    return dividend // divisor if dividend >= 0 else -(-dividend // divisor)
