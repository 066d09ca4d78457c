"""The attributes that convolutions and pooling share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.onnx.translation import choice
from jitdnn.onnx.values import check_size

# Those that `Sliding.of` takes.
WINDOW = "auto_pad dilations kernel_shape pads strides"
# Some exporters write an empty string for NOTSET.
_PADDINGS = {
    "": "NOTSET",
    **{name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")},
}


def padding_of(auto_pad: str) -> str:
    return str(choice("auto_pad", auto_pad, _PADDINGS))


class Sliding(NamedTuple):
    """A value of each for every spatial axis."""

    kernel: Ints
    stride: Ints
    dilation: Ints
    before: Ints
    after: Ints

    @staticmethod
    def of(
        x: Any,
        weights: Any = None,
        *,
        auto_pad: str = "NOTSET",
        dilations: Any = None,
        kernel_shape: Any = None,
        pads: Any = None,
        strides: Any = None,
    ) -> "Sliding":
        """The window that slides over x. Any weights give its shape."""
        kernel = kernel_shape if weights is None else weights.shape[2:]
        if kernel_shape and tuple(kernel_shape) != tuple(kernel):
            raise InvalidArgumentsError(
                f"kernel_shape is {kernel_shape}, but weights have {kernel}"
            )
        if len(kernel) != x.ndim - 2:
            raise InvalidArgumentsError(f"a window of {kernel} does not suit an input {x.shape}")
        axes = len(kernel)
        pads = pads or [0] * 2 * axes
        given = kernel, strides or [1] * axes, dilations or [1] * axes, pads[:axes], pads[axes:]
        own = Sliding(*map(tuple, given))
        if (
            any(len(each) != axes for each in own)
            or min(*own[0], *own[1], *own[2]) < 1
            or min(pads) < 0
        ):
            raise InvalidArgumentsError(f"its window is impossible: {own}")
        for numbers in own:
            check_size(numbers, is_known=True)
        return own.padded(padding_of(auto_pad), x.shape[2:])

    @property
    def spans(self) -> list[int]:
        return [
            (taps - 1) * step + 1 for taps, step in zip(self.kernel, self.dilation, strict=True)
        ]

    def padded(self, auto_pad: str, sizes: Sequence[int]) -> "Sliding":
        """With the padding that `auto_pad` asks for, on an image of these sizes."""
        axes = zip(sizes, self.stride, self.spans, strict=True)
        if auto_pad == "NOTSET":
            return self
        if auto_pad == "VALID":
            return self.sharing([0] * len(sizes), "SAME_UPPER")
        return self.sharing([max(span - 1 - int((n - 1) % s), 0) for n, s, span in axes], auto_pad)

    def sharing(self, totals: Sequence[int], auto_pad: str) -> "Sliding":
        """With so much padding in all, of which one end gets any odd pixel."""
        odd = int(auto_pad != "SAME_UPPER")
        before = tuple((total + odd) // 2 for total in totals)
        after = tuple(total - own for total, own in zip(totals, before, strict=True))
        return self._replace(before=before, after=after)

    def counts(self, sizes: Sequence[int], ceil_mode: int) -> Ints:
        """How many windows there are. None starts in the padding at the far end."""
        counts = []
        for size, stride, span, before, after in zip(
            sizes, self.stride, self.spans, *self[3:], strict=True
        ):
            count = (size + before + after - span + (stride - 1 if ceil_mode else 0)) // stride + 1
            counts.append(
                count - 1 if ceil_mode and (count - 1) * stride >= size + before else count
            )
        if any(count < 1 for count in counts):
            raise InvalidArgumentsError(f"its window is larger than an image of {tuple(sizes)}")
        return tuple(counts)
