"""`Resize`. The usual cases are the resampling kernel, and the others weighted lookups."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitdnn.core.data_types import is_float, wide_type
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.arrays.lookups import gather
from jitdnn.graph.arrays.shaping import expand_dims
from jitdnn.onnx.translation import choice, translates
from jitdnn.onnx.values import check_size, lifted, listed
from jitdnn.operators.resampling import Resampling

_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    size: int
    outputs: int
    # None for the exact ratio of those two, which may then be symbols.
    factor: float | None
    # The ends of the region that is resized, from 0 to 1.
    region: Sequence[float] = 0, 1

    @property
    def scale(self) -> float:
        return self.factor or self.outputs / self.size

    def places(self, transformation: str, dtype: Any) -> Any:
        """Where each output lies among the inputs."""
        size, count, scale, (low, high) = int(self.size), int(self.outputs), self.scale, self.region
        check_size([count, math.ceil(1 / scale)], is_known=True)
        outputs, length = np.arange(count, dtype=dtype), scale * size
        centred = (outputs + 0.5) / scale - 0.5
        along = outputs / (count - 1) if count > 1 else None
        ways = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + size / 2 * (1 - count / length),
            "pytorch_half_pixel": centred if count > 1 else outputs,
            "align_corners": outputs if along is None else along * (size - 1),
            "asymmetric": outputs / scale,
            "tf_half_pixel_for_nn": centred + 0.5,
            "tf_crop_and_resize": (low + (high - low) * (outputs + 0.5 if along is None else along))
            * (size - 1),
        }
        return choice("coordinate_transformation_mode", transformation, ways)


@translates("Resize", since=11, known="roi scales sizes")
def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    transformation, numbers = coordinate_transformation_mode, axes or range(x.ndim)
    whole = [_Axis(size, size, None) for size in x.shape]
    given = _axes([x.shape[n] for n in numbers], scales, sizes, keep_aspect_ratio_policy)
    crops = transformation == "tf_crop_and_resize"
    for place, (number, own) in enumerate(zip(numbers, given, strict=True)):
        whole[number] = own._replace(region=listed(roi)[place :: len(given)]) if crops else own
    kernel = None if antialias else _kernel_for(x, whole, mode, transformation, nearest_mode)
    if kernel:
        return x.trace.apply(kernel, {"src": x})["dst"]

    y = x
    if mode != "nearest":
        y = x.astype(wide_type(x.dtype) if is_float(x.dtype) else np.float64)
    # Exporters mean a scale of 1.2 to take output 6 to input 5, and only in f32 does it.
    precision = np.float32 if mode == "nearest" else np.float64
    is_outside: Any = np.False_
    for number, axis in enumerate(whole):
        if axis.outputs == axis.size and axis.factor is None and not crops:
            continue
        places, inner = axis.places(transformation, precision), (1,) * (x.ndim - number - 1)
        if crops:
            is_outside = is_outside | ((places < 0) | (places > axis.size - 1)).reshape(-1, *inner)
        if mode == "nearest":
            taps = choice("nearest_mode", nearest_mode, _ROUNDINGS)(places)
            y = np.take(y, taps.clip(0, int(axis.size) - 1).astype(np.int64), number)
            continue
        stretch = min(axis.scale, 1) if antialias else 1
        taps, weights = _filter(places, mode, stretch, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < int(axis.size))
        y = _weighted(y, number, taps, weights / weights.sum(0))
    if is_outside.any():
        y = np.where(is_outside, np.array(extrapolation_value, y.dtype), y)
    if mode != "nearest" and x.dtype.kind in "iu":
        # As in ONNX's reference. ONNX Runtime truncates, which can darken even a flat image.
        y = np.clip(np.rint(y), float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
    return y.astype(x.dtype, copy=False)


@translates("Upsample", "Resize", known="scales")
def upsample(x: Any, scales: Any, *, mode: str = "nearest") -> Any:
    if mode == "nearest" and min(listed(scales)) < 1:
        # The specification does not say how that rounds, and its implementations disagree.
        raise UnimplementedError("jitdnn lacks shrinking by nearest neighbours before opset 11")
    way = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return resize(x, None, np.array(scales, np.float32), mode=mode, **way)  # type: ignore[arg-type]


def _axes(shape: Sequence[int], scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    if sizes is None or not sizes.size:
        if scales is None or not (scales > 0).all():
            raise InvalidArgumentsError("it needs sizes, or scales above 0")
        return [_scaled(size, factor) for size, factor in zip(shape, listed(scales), strict=True)]
    if scales is not None and scales.size:
        raise InvalidArgumentsError("it has both sizes and scales")
    axes = [_Axis(size, count, None) for size, count in zip(shape, listed(sizes), strict=True)]
    if policy == "stretch":
        return axes
    pick = choice("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
    scale = pick(axis.scale for axis in axes)
    return [_Axis(size, int(scale * size + 0.5), scale) for size in shape]


def _scaled(size: int, factor: float) -> _Axis:
    if factor == int(factor):  # The size stays symbolic.
        return _Axis(size, size * int(factor), None)
    # The product is rounded to f32, so that 0.7 of 10 is 7.
    return _Axis(size, int(np.float32(size * factor)), factor)


def _kernel_for(
    x: Any, axes: Sequence[_Axis], mode: str, transformation: str, rounding: str
) -> Resampling | None:
    counts = tuple(axis.outputs for axis in axes[2:])
    if not is_float(x.dtype) or not 1 <= len(counts) <= 3 or any(axis.factor for axis in axes):
        return None
    if any(axis.size != axis.outputs for axis in axes[:2]) or any(n <= 1 for n in counts):
        return None
    if mode == "linear" and transformation in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        return Resampling(counts, "linear", None, transformation == "align_corners")
    if (mode, transformation, rounding) == ("nearest", "asymmetric", "floor"):
        return Resampling(counts, "nearest")
    return None


def _filter(places: Any, mode: str, stretch: float, slope: float) -> tuple[Any, Any]:
    """The inputs that each output reads, and their weights, with a row for each tap."""
    reach = math.ceil(choice("mode", mode, {"linear": 1, "cubic": 2}) / stretch)
    taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    gap = abs(taps - places) * stretch
    if mode == "linear":
        return taps, np.maximum(1 - gap, 0)
    near = ((slope + 2) * gap - (slope + 3)) * gap * gap + 1
    far = (((gap - 5) * gap + 8) * gap - 4) * slope
    return taps, np.where(gap <= 1, near, np.where(gap < 2, far, 0))


def _weighted(x: Any, axis: int, taps: Any, weights: Any) -> Any:
    shape = *(1,) * axis, *taps.shape, *(1,) * (x.ndim - axis - 1)
    positions = taps.clip(0, int(x.shape[axis]) - 1).astype(np.int64).reshape(shape)
    neighbours = gather(expand_dims(x, axis), {axis + 1: lifted(positions)})
    return (neighbours * weights.astype(x.dtype).reshape(shape)).sum(axis)
